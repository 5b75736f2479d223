"""Every chat template in TRL, checked against that template's own rendering."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest
from chats import assistant, call, chat_tokenizer, read, template_tags, user

import qrotary_bench as qr

TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
PARAMETERS = {"type": "object", "properties": {"bed": {"type": "string", "description": "Which."}}}
TOOL = {"name": "valve", "description": "Waters a bed.", "parameters": PARAMETERS}
CALL = assistant("", tool_calls=[call("valve", {"bed": "Said0"}, id="abcdefghi")])
REPLY = {"role": "tool", "content": "Given1", "name": "valve", "tool_call_id": "abcdefghi"}
THINKING = {"reasoning_content": "Thought0", "thinking": "Thought0"}
# What the model is given and what it says are told apart by their words.
CHATS = {
    "plain": [user("Given0"), assistant("Said0")],
    "multi-turn": [
        {"role": "system", "content": "Rule0"},
        *(turn for n in range(3) for turn in (user(f"Given{n}"), assistant(f"Said{n}"))),
    ],
    "greeting": [assistant("Said0\nSaid1"), user("Given0"), assistant("Said2")],
    "call": [user("Given0"), CALL],
    "tool": [user("Given0"), CALL, REPLY, assistant("Said1"), user("Given2"), assistant("Said2")],
    "reasoning": [user("Given0"), assistant("Said0", **THINKING)],
    "inline reasoning": [
        *(user("Given0"), assistant("<think>Thought0</think>Said0")),
        *(user("Given1"), assistant("<think>Thought1</think>Said1")),
    ],
}


def supported_form(tokenizer, messages, tools):
    """Return the first form of the chat that the template renders completely, or None."""

    def in_parts(m):
        return {**m, "content": [{"type": "text", "text": m["content"]}]}

    def as_text(m):
        return json.loads(json.dumps(m).replace('{"bed": "Said0"}', json.dumps('{"bed": "Said0"}')))

    def drop_empty(m):
        return {key: value for key, value in m.items() if value != ""}

    needed = re.findall(r"(?:Given|Said)\d", str(messages))
    for change in (dict, in_parts, as_text, drop_empty):
        form = [change(message) for message in messages]
        try:
            text = tokenizer.apply_chat_template(form, tools=tools, tokenize=False)
        except Exception:
            continue
        if all(word in text for word in needed) and "{'bed'" not in text:
            return form
    return None


def last_thought_is_lost(whole):
    """Return whether the template drops the last reasoning, or writes an empty block first."""
    last = re.findall(r"Said(\d)", whole)[-1]
    return f"Thought{last}" not in whole or re.search(r"</think>\s*<think>", whole)


def check_reasoning(source, render, form, sequence):
    """Check that the last answer carries loss together with its reasoning, in one block."""
    text, number = "".join(text for text, _ in sequence), len(form) // 2 - 1
    answer = [text for text, loss in sequence if loss][-1]
    assert re.findall(r"(?:Given|Said|Thought)\d", answer) == [f"Thought{number}", f"Said{number}"]
    turn = text.rpartition(f"Given{number}")[2]
    if last_thought_is_lost(render(form)):
        tags = (
            ["<think>", "</think>"] if "<channel|>" not in source else ["<|channel>", "<channel|>"]
        )
        assert re.findall(r"</?think>|<\|channel>|<channel\|>", turn) == tags
        switch = {"enable_thinking": True, "thinking": True}
        prompt = render(form[:-1], add_generation_prompt=True, **switch)
        assert turn.startswith(prompt.rpartition(f"Given{number}")[2])


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_renders_the_row_correctly_or_refuses_it(path, tmp_path):
    source = path.read_text(encoding="utf-8")
    tokenizer = chat_tokenizer(source, template_tags(source))
    for kind, messages in CHATS.items():
        tools = [{"type": "function", "function": TOOL}] if CALL in messages else None
        row = {"messages": messages, "tools": tools}
        form = supported_form(tokenizer, messages, tools)
        if form is None:
            with pytest.raises(qr.InputError, match=r"line 1: .*\(.+\).*--no-chat-template"):
                read(tmp_path, tokenizer, row)
            continue
        render = functools.partial(tokenizer.apply_chat_template, tools=tools, tokenize=False)
        (sequence,), summary = read(tmp_path, tokenizer, row)
        if "Rule0" in str(form) and "Rule0" not in render(form):  # Mistral's need a last question.
            served = render(form[:-1], add_generation_prompt=True)
            assert "Rule0" in served and "".join(text for text, _ in sequence).startswith(served)
            messages = form = [*form[1:-2], user("Rule0\n\nGiven2"), form[-1]]
        whole, answers = render(form), [text for text, loss in sequence if loss]
        if "reasoning" in kind:
            check_reasoning(source, render, form, sequence)
            if last_thought_is_lost(whole):
                continue
        # One stop token is added where the template ends on none.
        added = "".join(text for text, _ in sequence).removeprefix(whole)
        assert added == "" or (added in tokenizer.get_added_vocab() and "glm" in path.stem), kind
        assert re.findall(r"(?:Given|Rule|Said|Thought)\d", "".join(answers)) == re.findall(
            r"(?:Said|Thought)\d", whole
        ), kind
        for word in re.findall(r"(?:Rule|Thought)\d", str(messages)):
            assert word in whole or "leaves out" in str(summary["ignored"]), kind
        turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        assert len(answers) == len(turns), kind
        for turn, answer in zip(turns, answers, strict=True):
            assert re.search(r"[>\]]\Z", answer), (kind, answer)
            if not turn:
                assert re.match(r"(\s|</?think>|<\|channel\|>final<\|message\|>)*Said0", answer), (
                    answer
                )
                continue
            prompt, through = (
                render(form[:turn], add_generation_prompt=True),
                render(form[: turn + 1]),
            )
            if through.startswith(prompt) and whole.startswith(through):
                # What the model would generate: no more than this, and all but the tags after it.
                expected = through[len(prompt) :]
                rest = expected.removeprefix(answer)
                always_prompts = render(form[:turn]) == prompt
                assert (
                    re.fullmatch(r"\s*(<end>)?", rest)
                    or (always_prompts and prompt.endswith(rest))
                    or (answer.startswith(expected) and "glm" in path.stem)
                ), (kind, answer, expected)
        # The template marks what is generated. In longer chats, some leave the reasoning unmarked.
        if "endgeneration" in source and kind in ("plain", "call"):
            own = render(form, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
            ids = (i for i, on in zip(own["input_ids"], own["assistant_masks"], strict=True) if on)
            generated = tokenizer.decode(list(ids)) + added
            for answer in answers:
                assert re.sub(r"<\|\w+\|>\Z", "", answer).strip() in generated, (kind, answer)
