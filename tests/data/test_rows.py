"""The layouts of TRL, OpenAI, ShareGPT and Alpaca: what reaches the template, and with loss."""

import datetime
import json
import re

import pandas as pd
import pytest
from chats import FULL, PLAIN, assistant, call, chat_tokenizer, read, read_file, shown, user
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing
from transformers import ByT5Tokenizer

import qrotary_bench as qr
from qrotary_bench.data.chats.template import ChatTemplate

TOOL = {"name": "f", "description": "d"}
TOOLS = [{"type": "function", "function": TOOL}]
RESULT = {"role": "tool", "content": "r"}
SYSTEM = {"role": "system", "content": "s"}
ONE = "[user]q<end>[assistant]«a<end>»"
TWO = "[user]p<end>[assistant]«b<end>»" + ONE
AFTER_PROMPT = "[user]p<end>[assistant]b<end>" + ONE
CALLING = (
    f'[tools]{json.dumps(TOOLS)}<end>[user]q<end>[assistant]«<call>f{{"n": 7}}</call><end>»'
    "[tool]r<end>[assistant]«a<end>»"
)
EARLIER = [user("p"), assistant("b"), user("q")]
IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}


def said(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


# A row, how it is read, and what the summary must name as ignored.
LAYOUTS = {
    "trl prompt and completion": (
        {"prompt": EARLIER, "completion": [assistant("a")]},
        AFTER_PROMPT,
        None,
    ),
    "trl text and turns": ({"prompt": "q", "completion": [assistant("a")]}, ONE, None),
    "trl preference": (
        {"prompt": [user("q")], "chosen": [assistant("a")], "rejected": [assistant("x")]},
        ONE,
        "rejected",
    ),
    "trl implicit prompt": (
        {"chosen": [*EARLIER, assistant("a")], "rejected": [*EARLIER, assistant("x")]},
        AFTER_PROMPT,
        "rejected",
    ),
    "trl implicit text": (
        {"chosen": "q ab", "rejected": "q ac"},
        "[user]q<end>[assistant]« ab<end>»",
        "rejected",
    ),
    "ultrafeedback": (
        {"prompt": "q", **{name: [user("q"), assistant("a")] for name in ("chosen", "messages")}},
        ONE,
        "prompt",
    ),
    "trl unpaired": ({"prompt": "q", "completion": "a", "label": True}, ONE, None),
    "json as an answer": (
        {"prompt": "q", "completion": '[{"from": "x", "value": 1}]'},
        '[user]q<end>[assistant]«[{"from": "x", "value": 1}]<end>»',
        None,
    ),
    "a class is no verdict": ({"question": "q", "answer": "a", "label": 0}, ONE, "label"),
    "trl tools": (
        {
            "messages": [
                user("q"),
                {"role": "assistant", "tool_calls": [call("f", {"n": 7})]},
                RESULT,
                assistant("a"),
            ],
            "tools": json.dumps(TOOLS),
        },
        CALLING,
        None,
    ),
    "openai tools": (
        {
            "messages": [
                user("q"),
                assistant(None, tool_calls=[call("f", '{"n":7}', id="1")]),
                {**RESULT, "tool_call_id": "1"},
                assistant("a"),
            ],
            "tools": TOOLS,
            "parallel_tool_calls": False,
        },
        CALLING,
        "parallel_tool_calls.*tool_call_id",
    ),
    "openai functions": (
        {
            "messages": [
                user("q"),
                {"role": "assistant", "function_call": {"name": "f", "arguments": '{"n": 7}'}},
                {**RESULT, "role": "function"},
                assistant("a"),
            ],
            "functions": [TOOL],
        },
        CALLING,
        None,
    ),
    "openai weights": (
        {"messages": [user("p"), assistant("b", weight=0), user("q"), assistant("a", weight=1)]},
        AFTER_PROMPT,
        None,
    ),
    "half a weight": ({"messages": [user("q"), assistant("a", weight=0.5)]}, ONE, "weight"),
    "openai preference": (
        {
            "input": {"messages": [user("q")], "tools": []},
            "preferred_output": [assistant("a")],
            "non_preferred_output": [assistant("x")],
        },
        ONE,
        "non_preferred_output",
    ),
    "parts": (
        {"messages": [user([IMAGE, {"type": "text", "text": "q"}]), assistant("a")]},
        ONE,
        "image_url",
    ),
    "reasoning": (
        {"messages": [user("q"), assistant("a", reasoning_content="t")]},
        "[user]q<end>[assistant]«<think>t</think>a<end>»",
        None,
    ),
    "earlier reasoning": (
        {"messages": [user("p"), assistant("b", reasoning_content="t"), user("q"), assistant("a")]},
        TWO,
        "reasoning of an earlier answer",
    ),
    "sharegpt tools": (
        {
            "conversations": said(
                ("human", "q"),
                ("function_call", '{"name": "f", "arguments": {"n": 7}}'),
                ("observation", "r"),
                ("gpt", "a"),
            ),
            "tools": json.dumps([TOOL]),
        },
        CALLING,
        None,
    ),
    "sharegpt system": (
        {"conversations": said(("human", "q"), ("gpt", "a")), "system": "s", "id": 1},
        f"[system]s<end>{ONE}",
        "column id",
    ),
    "two systems": (
        {"messages": [SYSTEM, user("q"), assistant("a")], "system": "other"},
        f"[system]s<end>{ONE}",
        "column system",
    ),
    "sharegpt preference": (
        {
            "conversations": said(("human", "p"), ("gpt", "b"), ("human", "q")),
            "chosen": said(("gpt", "a"))[0],
        },
        AFTER_PROMPT,
        None,
    ),
    "alpaca": (
        {"instruction": "q", "input": "", "output": "a", "system": "s", "history": [["p", "b"]]},
        f"[system]s<end>{TWO}",
        None,
    ),
    "a last question": (
        {"messages": [user("q"), assistant("a"), user("z")]},
        f"{ONE}[user]z<end>",
        None,
    ),
    "an unused variable": (
        {"messages": [user("q"), assistant("a", mood="x")], "chat_template_kwargs": {"fast": 1}},
        ONE,
        "fast.*mood",
    ),
}


@pytest.fixture(scope="module")
def tokenizer():
    return chat_tokenizer(FULL)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_in_each_kind_of_file(name, form, tokenizer, tmp_path):
    row, expected, ignored = LAYOUTS[name]
    path = tmp_path / f"rows.{form}"
    if form == "jsonl" or (form, name) == ("parquet", "parts"):  # Arrow has no text-or-list.
        path = path.with_suffix(".jsonl")
        path.write_text(json.dumps(row))
    elif form == "parquet":
        pd.DataFrame([row]).to_parquet(path)
    else:
        cells = {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
        pd.DataFrame([cells]).to_csv(path, index=False)
    (sequence,), summary = read_file(path, tokenizer)
    assert shown(sequence).replace("\n", "") == expected
    assert re.search(f"Ignored:.*{ignored}", summary) if ignored else "Ignored" not in summary


@pytest.mark.parametrize("bad", [False, 0, "False"])
@pytest.mark.parametrize("label", ["label", "kto_tag"])
def test_a_bad_answer_is_skipped_and_counted(label, bad, tokenizer, tmp_path):
    rows = [
        {"messages": [user("q"), assistant(a)], label: good} for a, good in (("x", bad), ("a", 1))
    ]
    (sequence,), summary = read(tmp_path, tokenizer, *rows, loss_on="all")
    assert shown(sequence) == "«[user]q<end>\n[assistant]a<end>\n»"
    assert f"Skipped: a false {label}, which marks a bad answer (1 row)" in summary


def test_arrow_does_not_give_a_call_the_arguments_of_another(tokenizer, tmp_path):
    chats = [[user("q"), assistant("", tool_calls=[call("f", {name: 1})])] for name in "xy"]
    pd.DataFrame({"messages": chats}).to_parquet(tmp_path / "a.parquet")
    first, second = read_file(tmp_path / "a.parquet", tokenizer)[0]
    assert 'f{"x": 1}<' in shown(first) and 'f{"y": 1}<' in shown(second)


@pytest.mark.parametrize(
    ("turn", "cause"),
    [(assistant("", tool_calls=[call("f", {})]), "a tool call"), (RESULT, "the role tool")],
)
def test_what_a_template_cannot_hold_is_refused(turn, cause, tmp_path):
    template = PLAIN.replace("in messages", "in messages if m.role != 'tool'")
    with pytest.raises(qr.InputError, match=f"line 1: .*leaves out.* {cause}.*--no-chat-template"):
        read(tmp_path, chat_tokenizer(template), {"messages": [user("q"), turn, assistant("a")]})


def test_without_a_template_nothing_is_dropped_either(tmp_path):
    row = LAYOUTS["trl tools"][0]
    (sequence,), _ = read(tmp_path, chat_tokenizer(None), row)
    assert shown(sequence) == (
        f"tools: {json.dumps(TOOLS)}\nuser: q\nassistant: "
        '«<tool_call>{"name": "f", "arguments": {"n": 7}}</tool_call><end>»'
        "tool: r\nassistant: «a<end>»"
    )
    (sequence,), _ = read(
        tmp_path, chat_tokenizer(None), {"prompt": "It is", "completion": " blue"}
    )
    assert shown(sequence) == "It is« blue<end>»"


def test_answers_that_end_with_the_next_speakers_tag(tmp_path):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %}<assistant>{% endif %}"
    tokenizer, row = chat_tokenizer(template, ["<user>"]), {"messages": [*EARLIER, assistant("a")]}
    for stops, last in ((["<user>"], "<user>"), ([], "<end>")):
        (sequence,), _ = read(tmp_path, tokenizer, row, stops=stops)
        assert shown(sequence) == f"<user>p<assistant>«b<user>»q<assistant>«a{last}»"


def test_reasoning_that_the_template_drops_is_warned_of(tmp_path):
    tokenizer = chat_tokenizer(PLAIN.replace("m.content", "m.content.split('</think>')[-1]"))
    row = {"messages": [user("q"), assistant("<think>t</think>a")]}
    (sequence,), summary = read(tmp_path, tokenizer, row)
    assert (
        shown(sequence) == ONE and "Warning: The chat template leaves out the answers'" in summary
    )


def test_a_template_that_wants_parts_and_one_that_wants_no_developer(tmp_path):
    template = PLAIN.replace("m.content", "m.content[0].text")
    template = template.replace("in messages", "in messages if m.role != 'developer'")
    row = {"messages": [{"role": "developer", "content": "s"}, user("q"), assistant("a")]}
    assert shown(read(tmp_path, chat_tokenizer(template), row)[0][0]) == f"[system]s<end>{ONE}"


def test_a_tokenizer_without_offsets(tmp_path):
    tokenizer = ByT5Tokenizer()
    tokenizer.chat_template = PLAIN.replace("<end>", "</s>")
    (sequence,), _ = read(tmp_path, tokenizer, {"messages": [*EARLIER, assistant("a")]})
    assert shown(sequence) == TWO.replace("<end>", "</s>")


def test_rendered_text_gets_no_second_first_or_last_token(tmp_path):
    tokenizer = chat_tokenizer(PLAIN)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
    )
    sequences, _ = read(tmp_path, tokenizer, {"text": "<bos>q<end>\n"}, {"text": "q"})
    assert [*map(shown, sequences)] == ["«<bos>q<end>»"] * 2
    row = {"prompt": "<bos>q", "answer": "a<end>"}
    assert shown(read(tmp_path, tokenizer, row, no_chat_template=True)[0][0]) == "<bos>q\n«a<end>»"
    assert "hold <end> already" in read(tmp_path, tokenizer, row)[1]


def test_the_date_is_the_one_that_was_pinned():
    tokenizer = chat_tokenizer("{{ strftime_now('%d %b %Y') }}" + PLAIN)
    assert ChatTemplate(tokenizer, "2020-02-03").trial([user("q")]) == "03 Feb 2020[user]q<end>"
    today = ChatTemplate(tokenizer, datetime.date.today().isoformat())
    assert today.trial([user("q")]) == tokenizer.apply_chat_template([user("q")], tokenize=False)


TEXT = st.text("ab <>[]?\n/é", min_size=1, max_size=6).filter(str.strip)


@given(st.lists(st.tuples(TEXT, TEXT, st.booleans()), min_size=1, max_size=4))
def test_the_loss_is_on_the_answers_whatever_they_say(tmp_path_factory, rounds):
    messages, expected = [], ""
    for question, answer, learned in (*rounds, ("q", "a", True)):
        messages += [user(question), assistant(answer, weight=int(learned))]
        expected += f"[user]{question}<end>[assistant]"
        expected += f"«{answer}<end>»" if learned else f"{answer}<end>"
    folder = tmp_path_factory.mktemp("rows")
    assert shown(read(folder, chat_tokenizer(PLAIN), {"messages": messages})[0][0]) == expected
