"""Chat messages as TRL, OpenAI and ShareGPT write them, in the form that a chat template reads."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from qrotary_bench.data.columns import (
    as_json,
    as_text,
    as_truth,
    is_empty,
    plain_name,
    with_numbers,
)
from qrotary_bench.errors import InputError

# Turns as TRL, OpenAI and ShareGPT write them, in the form that chat templates read.

REASONING = ("reasoning_content", "reasoning", "thinking")
SYSTEM_ROLES = ("system", "developer")

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALLERS = ("function_call", "tool_call")  # Roles whose text is the calls, as JSON.
_SWITCHES = ("weight", "train", "training", "loss")  # Set to 0 or false, an answer is not learned.
_RENAMED = {"from": "role", "value": "content", "function_call": "tool_calls"}
_SPEAKERS = {"user", "assistant", "tool", "ipython", *SYSTEM_ROLES, *_CALLERS}
_SAYINGS = ("content", "tool_calls", *REASONING)
_KNOWN = {"role", "tool_call_id", "name", *_SAYINGS, *_SWITCHES}
_THOUGHT = re.compile(r"\s*(<think>.*?</think>\s*)", re.DOTALL)


class Turn(NamedTuple):
    message: dict[str, Any]  # It always has a `role`, and its `content` is text.
    learned: bool = False

    @classmethod
    def of(cls, role: str, text: str) -> "Turn":
        return cls({"role": role, "content": text}, role == "assistant" and bool(text.strip()))


def other_fields(messages: Iterable[dict[str, Any]]) -> set[str]:
    """Those beside who speaks and what is said."""
    return {name for message in messages for name in message} - {"role", *_SAYINGS}


def is_turns(value: Any) -> bool:
    """One turn or a list of them, of which some speaker is known and something is said."""
    if not isinstance(value, list | dict):
        return False
    items = value if isinstance(value, list) else [value]
    roles = [_role(item) for item in items]
    if not all(roles) or _SPEAKERS.isdisjoint(roles):
        return False
    return any(_field_name(key) in _SAYINGS for item in items for key in item)


def is_answer(value: Any) -> bool:
    """Turns with which an assistant goes on."""
    first = value[0] if isinstance(value, list) and value else value
    return is_turns(value) and _role(first) in ("assistant", "tool", *_CALLERS)


def _role(item: Any) -> str:
    fields = item.items() if isinstance(item, dict) else ()
    role = next((plain_name(v) for key, v in fields if _field_name(key) == "role" and v), "")
    return _ROLES.get(role, role)


def _field_name(key: Any) -> str:
    return _RENAMED.get(plain_name(key), plain_name(key))


def read_turns(where: str, value: Any, ignored: set[str]) -> list[Turn]:
    """Adds to `ignored` whatever cannot reach a template."""
    if is_empty(value):
        return []
    value = as_json(where, "the chat", value) if isinstance(value, str) else value
    return [_turn(where, item, ignored) for item in (value if isinstance(value, list) else [value])]


def _turn(where: str, given: Any, ignored: set[str]) -> Turn:
    fields: dict[str, Any] = {}
    for key, value in given.items() if isinstance(given, dict) else ():
        name = _field_name(key) if _field_name(key) in _KNOWN else key
        if is_empty(fields.get(name)):
            fields[name] = value
        elif not is_empty(value):
            ignored.add(f"the turn field {key}")
    if not isinstance(fields.get("role"), str):
        raise InputError(
            f"{where}: a chat must be a JSON list of turns, each with role and content, or "
            "from and value."
        )
    role, content = plain_name(fields.pop("role")), fields.pop("content", None)
    if role in _CALLERS:
        thought = _THOUGHT.match(content) if isinstance(content, str) else None
        fields["tool_calls"] = content[thought.end() :] if thought else content
        role, content = "assistant", thought and thought[1]
    role = _ROLES.get(role, role)
    if role not in _SPEAKERS:
        ignored.add(f"the speaker {role} as one to learn from, since it is no known assistant")
    switches = {name: as_truth(fields[name]) for name in _SWITCHES if name in fields}
    for name, on in switches.items():
        if not is_empty(fields.pop(name)) and (on is None or (on and role != "assistant")):
            ignored.add(f"a turn's {name}, which can only switch an answer on or off")
    text = _content(where, role, content, fields, ignored)
    message: dict[str, Any] = {"role": role, "content": text}
    message.update({k: with_numbers(v) for k, v in fields.items() if not is_empty(v)})
    if "tool_calls" in message:
        calls = as_json(where, "a tool call", message["tool_calls"])
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(where, call) for call in calls]
    if role != "assistant":
        return Turn(message)
    says = any(not is_empty(message.get(name)) for name in _SAYINGS)
    if not says:
        ignored.add("an empty answer, which carries no loss")
    return Turn(message, says and False not in switches.values())


def _content(where: str, role: str, content: Any, fields: dict[str, Any], ignored: set[str]) -> str:
    """A list of parts becomes its text. Parts that hold reasoning move to `fields`."""
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and isinstance(content, dict | list) and not all(map(_is_part, parts)):
        content = json.dumps(with_numbers(content), ensure_ascii=False, default=str)
    if not isinstance(content, list) and not _is_part(content):
        return as_text(where, "content", content)
    text = ""
    for part in parts:
        if not isinstance(part, dict):
            text += as_text(where, "content", part)
        elif part.get("type") in REASONING:
            thought = as_text(where, "reasoning", part.get(part["type"]) or part.get("text"))
            fields[REASONING[0]] = (fields.get(REASONING[0]) or "") + thought
        elif part.get("text") is not None:
            text += as_text(where, "content", part["text"])
            more = (k for k, v in part.items() if k not in ("type", "text") and not is_empty(v))
            ignored.update(f"the field {key} of a content part" for key in more)
        elif part.get("type") in ("tool_use", "tool_call", "tool_result"):
            raise InputError(
                f"{where}: a turn has a part of type {part['type']}. Write calls as the turn's "
                "tool_calls, and their results as turns with the role tool."
            )
        else:
            ignored.add(f"content parts of type {part.get('type')}, as only text is trained on")
    return text


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image", "image_url")


def _call(where: str, call: Any) -> dict[str, Any]:
    if isinstance(call, dict) and "function" not in call:
        outer = {key: call[key] for key in ("id", "type") if key in call}
        call = {**outer, "function": {k: v for k, v in call.items() if k not in outer}}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{where}: a tool call must be an object with a name and arguments.")
    function = dict(function)
    if is_empty(function.get("arguments")):  # Llama's own format calls them parameters.
        function["arguments"] = function.pop("parameters", None) or {}
    return {**call, "type": call.get("type") or "function", "function": function}


# A tokenizer's chat template, given messages in the form that it can read.

Message = dict[str, Any]

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
ASK: Message = {"role": "user", "content": "qruser"}
SAY: Message = {"role": "assistant", "content": "qrassistant"}
_DIRECTIVE = re.compile(r"%[-_0^]?[aAbBcCdDeFgGhHIjklmMnpPrRsStTuUVwWxXyYzZf]")
_ABSENT = object()


class ChatTemplate:
    """Templates differ in what they want of content, arguments and roles. Small trials tell."""

    def __init__(self, tokenizer: Any, date: str) -> None:
        self._tokenizer, self._day = tokenizer, datetime.date.fromisoformat(date)
        self._pinned = functools.cache(self._with_the_date)
        self._wants_parts = False
        if "qruser" not in self.trial([ASK, SAY]):
            self._wants_parts = True
            self._wants_parts = "qruser" in self.trial([ASK, SAY])

    @property
    def has_date(self) -> bool:
        return self.mentions("strftime_now")

    def mentions(self, text: str) -> bool:
        return text in str(self._tokenizer.chat_template)

    def render(self, messages: list[Message], variables: dict[str, Any], prompt: bool) -> str:
        """Raises whatever the template does. With `prompt`, an answer is about to begin."""
        if not messages:  # Templates want a turn, so this is what stands before a first answer.
            return self.render([SAY, ASK], variables, False).partition(SAY["content"])[0]
        source = self._tokenizer.get_chat_template(tools=variables.get("tools"))
        fixed = {"chat_template": self._pinned(source), "tokenize": False}
        return self._tokenizer.apply_chat_template(
            [self._in_parts(m) for m in messages] if self._wants_parts else messages,
            **{**variables, **fixed, "add_generation_prompt": prompt},
        )

    @functools.cached_property
    def first_tags(self) -> list[str]:
        """Those with which a rendered chat begins, such as its BOS token and the user's tag."""
        start = self.trial([ASK, SAY]).partition(ASK["content"])[0]
        return [tag for tag in TAG.findall(start)[:2] if "think" not in tag]

    def trial(
        self, messages: list[Message], prompt: bool = False, variables: dict[str, Any] | None = None
    ) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, variables or {}, prompt)
        except Exception:  # A template raises what it likes.
            return ""

    def forms(self, messages: list[Message]) -> Iterator[list[Message]]:
        """The ways to give these, the closest first. They differ in a call's missing text."""
        messages = [self._suited(message) for message in messages]
        silent = ["tool_calls" in message and not message["content"] for message in messages]
        yield messages
        for content in (_ABSENT, None) if any(silent) else ():
            changed = (
                {**m, "content": content} if s else m for m, s in zip(messages, silent, strict=True)
            )
            yield [{k: v for k, v in m.items() if v is not _ABSENT} for m in changed]

    def _suited(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._knows_developer:
            return {**message, "role": "system"}
        if "tool_calls" not in message:
            return message
        calls = [
            {**c, "function": {**c["function"], "arguments": self._arguments(c["function"])}}
            for c in message["tool_calls"]
        ]
        return {**message, "tool_calls": calls}

    def _arguments(self, function: dict[str, Any]) -> Any:
        """OpenAI's files hold them as JSON text, which most templates would quote once more."""
        arguments = function["arguments"]
        if isinstance(arguments, str) and "text" not in self._argument_kinds:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(arguments)
        elif not isinstance(arguments, str) and "object" not in self._argument_kinds:
            return json.dumps(arguments, ensure_ascii=False, default=str)
        return arguments

    @functools.cached_property
    def _argument_kinds(self) -> set[str]:
        def rendered(arguments: Any) -> str:
            call = {"id": "qrcall000", "type": "function"}
            call["function"] = {"name": "qrcall", "arguments": arguments}  # type: ignore[assignment]
            return self.trial([ASK, {**SAY, "content": "", "tool_calls": [call]}])

        text = '{"qrkey": 1}'
        of_text, of_object = rendered(text), rendered(json.loads(text))
        if text in of_text and ("qrkey" not in of_object or "{'qrkey': 1}" in of_object):
            return {"text"}
        return {"text", "object"} if text in of_text == of_object else {"object"}

    @functools.cached_property
    def _knows_developer(self) -> bool:
        return "qrrules" in self.trial([{"role": "developer", "content": "qrrules"}, ASK, SAY])

    def _in_parts(self, message: Message) -> Message:
        text = message.get("content")
        return message if text is None else {**message, "content": [{"type": "text", "text": text}]}

    def _with_the_date(self, source: str) -> str:
        """Or the tokens would change at midnight, and a run could not be resumed.

        A macro hides transformers' `strftime_now`, since a template cannot be given a function.
        """
        if "strftime_now" not in source:
            return source
        values = {code: self._day.strftime(code) for code in _DIRECTIVE.findall(source)}
        steps = [("%%", "\0"), *values.items(), ("\0", "%")]
        calls = "".join(f".replace({json.dumps(old)}, {json.dumps(new)})" for old, new in steps)
        return "{% macro strftime_now(format) %}{{ format" + calls + " }}{% endmacro %}\n" + source


# An answer's reasoning, in the form that the model generates it.

END_OF_THOUGHT = "</think>"
_THINK = "<think>\n", f"\n{END_OF_THOUGHT}\n\n"
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_OTHER_TAGS = (("<|channel>thought\n", "\n<channel|>"), ("[THINK]", "[/THINK]"))  # Gemma, Mistral
_THOUGHT_TWICE = re.compile(r"</?think>\s*<think>")


class ReasoningStyle:
    """What a template does with reasoning. Small trials tell."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        own = (tags for tags in _OTHER_TAGS if template.mentions(tags[1].strip()))
        self.tags = next(own, _THINK)  # Those that open and close a thought.

    @functools.cached_property
    def switches(self) -> dict[str, bool]:
        """The variables that turn on a model's thinking, where that is off by default."""
        prompt = functools.partial(self._template.trial, [ASK], True)
        return {
            name: True for name in _THINKING_SWITCHES if prompt({name: True}) not in ("", prompt())
        }

    def suited(self, message: Message) -> Message:
        """With reasoning moved from the text to the field, if the template mishandles it there."""
        for opening, closing in self._mishandled:
            thought, found, text = message["content"].rpartition(closing)
            if found and message["role"] == "assistant":
                thoughts = [*_thoughts(message), thought.strip().removeprefix(opening).strip()]
                fields = dict.fromkeys(REASONING, "\n\n".join(dict.fromkeys(thoughts)))
                return {**message, **fields, "content": text.lstrip()}
        return message

    @functools.cached_property
    def _mishandled(self) -> list[tuple[str, str]]:
        def written(opening: str, closing: str) -> str:
            answer = {**SAY, "content": f"{opening}qrthought{closing}qr"}
            return self._template.trial([ASK, answer]).partition(ASK["content"])[2]

        tags = [_THINK] if _THOUGHT_TWICE.search(written(*_THINK)) else []
        tags += (
            [self.tags] if self.tags != _THINK and "qrthought" not in written(*self.tags) else []
        )
        return [(opening.strip(), closing.strip()) for opening, closing in tags]

    def generated(self, message: Message, prompt: str, rest: str) -> str | None:
        """What the model writes after `prompt`: the turn's reasoning, and then `rest`.

        `rest` is the answer as the template writes it without reasoning. None if the prompt has
        closed the thought already.
        """
        opening, closing = self.tags
        start, end, asked = opening.strip(), closing.strip(), prompt.rstrip()
        if asked.endswith(end):
            return None
        inline, found, text = message["content"].rpartition(END_OF_THOUGHT)
        inline = inline.lstrip().removeprefix("<think>")
        fields = [thought for thought in _thoughts(message) if thought not in inline]
        empty = re.match(rf"\s*(?:{re.escape(start)})?\s*({re.escape(end)}\s*)", rest)
        if found and not fields and self.tags == _THINK:  # It stays as it was written.
            thought, opening = inline, start
            closing = end + text[: len(text) - len(text.lstrip())]
        else:
            thought = "\n\n".join(filter(None, [*fields, inline.strip()]))
            closing = empty[1] if empty else closing
        if asked.endswith(start):
            opening, thought = "", thought.removeprefix(prompt[len(asked) :])
        return opening + thought + closing + (rest[empty.end() :] if empty else rest).lstrip()


def under_every_name(message: Message) -> Message:
    """Templates differ in the field that they read reasoning from."""
    thoughts = _thoughts(message)
    return {**message, **dict.fromkeys(REASONING, "\n\n".join(thoughts))} if thoughts else message


def without_reasoning(message: Message) -> Message:
    text = message["content"].rpartition(END_OF_THOUGHT)[2].lstrip()
    return {
        **{key: value for key, value in message.items() if key not in REASONING},
        "content": text,
    }


def _thoughts(message: Message) -> list[str]:
    thoughts = (message.get(name) for name in REASONING)
    return [*dict.fromkeys(t.strip() for t in thoughts if isinstance(t, str) and t.strip())]
