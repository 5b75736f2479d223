"""Normalizing the chat messages of TRL, OpenAI and ShareGPT, and adapting them to a template.

Templates differ in how they want content, tool arguments, roles and reasoning. Each habit is
detected by rendering a small probe chat, whose words start with "qr".
"""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from qrotary_bench.data.columns import (
    as_bool,
    as_json,
    as_text,
    is_empty,
    normalize_name,
    parse_numbers,
)
from qrotary_bench.errors import InputError

Message = dict[str, Any]

REASONING = ("reasoning_content", "reasoning", "thinking")  # The fields that may hold it.
SYSTEM_ROLES = ("system", "developer")
THINK_END = "</think>"
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")

_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # Their text is the tool calls, as JSON.
_KNOWN_ROLES = {"user", "assistant", "tool", "ipython", *SYSTEM_ROLES, *_CALL_ROLES}
_FIELD_ALIASES = {"from": "role", "value": "content", "function_call": "tool_calls"}
_LOSS_FIELDS = ("weight", "train", "training", "loss")  # At 0 or false, an answer has no loss.
_BODY_FIELDS = ("content", "tool_calls", *REASONING)
_KNOWN_FIELDS = {"role", "tool_call_id", "name", *_BODY_FIELDS, *_LOSS_FIELDS}

_USER: Message = {"role": "user", "content": "qruser"}
_ASSISTANT: Message = {"role": "assistant", "content": "qrassistant"}
_STRFTIME_CODE = re.compile(r"%[-_0^]?[aAbBcCdDeFgGhHIjklmMnpPrRsStTuUVwWxXyYzZf]")
_ABSENT = object()

_THINK_TAGS = "<think>\n", f"\n{THINK_END}\n\n"
_OTHER_TAGS = (("<|channel>thought\n", "\n<channel|>"), ("[THINK]", "[/THINK]"))  # Gemma, Mistral
_THINK_BLOCK = re.compile(r"\s*(<think>.*?</think>\s*)", re.DOTALL)
_DOUBLED_THINK = re.compile(r"</?think>\s*<think>")


class Turn(NamedTuple):
    message: Message  # It always has a `role`, and its `content` is text.
    has_loss: bool = False

    @classmethod
    def from_text(cls, role: str, text: str) -> "Turn":
        return cls({"role": role, "content": text}, role == "assistant" and bool(text.strip()))


def extra_fields(messages: Iterable[Message]) -> set[str]:
    return {name for message in messages for name in message} - {"role", *_BODY_FIELDS}


def is_turns(value: object) -> bool:
    """Return whether a value is one or more turns, with some known role and some content."""
    if not isinstance(value, list | dict):
        return False
    items = value if isinstance(value, list) else [value]
    roles = [_role(item) for item in items]
    if not all(roles) or _KNOWN_ROLES.isdisjoint(roles):
        return False
    return any(_field_name(key) in _BODY_FIELDS for item in items for key in item)


def is_answer(value: object) -> bool:
    """Return whether a value is turns that begin with the assistant or a tool."""
    first = value[0] if isinstance(value, list) and value else value
    return is_turns(value) and _role(first) in ("assistant", "tool", *_CALL_ROLES)


def _role(item: object) -> str:
    fields = item.items() if isinstance(item, dict) else ()
    role = next((normalize_name(v) for key, v in fields if _field_name(key) == "role" and v), "")
    return _ROLE_ALIASES.get(role, role)


def _field_name(key: object) -> str:
    return _FIELD_ALIASES.get(normalize_name(key), normalize_name(key))


def read_turns(where: str, value: object, ignored: set[str]) -> list[Turn]:
    """Parse a cell into turns, and add to `ignored` whatever cannot be given to a template."""
    if is_empty(value):
        return []
    value = as_json(where, "the chat", value) if isinstance(value, str) else value
    return [_read_turn(where, t, ignored) for t in (value if isinstance(value, list) else [value])]


def _read_turn(where: str, item: object, ignored: set[str]) -> Turn:
    fields: Message = {}
    for key, value in item.items() if isinstance(item, dict) else ():
        name = _field_name(key) if _field_name(key) in _KNOWN_FIELDS else key
        if is_empty(fields.get(name)):
            fields[name] = value
        elif not is_empty(value):
            ignored.add(f"the turn field {key}")
    if not isinstance(fields.get("role"), str):
        raise InputError(
            f"{where}: a chat must be a JSON list of turns, each with the keys 'role' and "
            "'content', or 'from' and 'value'."
        )
    role, content = normalize_name(fields.pop("role")), fields.pop("content", None)
    if role in _CALL_ROLES:
        thought = _THINK_BLOCK.match(content) if isinstance(content, str) else None
        fields["tool_calls"] = content[thought.end() :] if thought else content
        role, content = "assistant", thought and thought[1]
    role = _ROLE_ALIASES.get(role, role)
    if role not in _KNOWN_ROLES:
        ignored.add(f"the speaker {role} as one to learn from, since it is no known assistant")
    loss_flags = {name: as_bool(fields[name]) for name in _LOSS_FIELDS if name in fields}
    for name, on in loss_flags.items():
        if not is_empty(fields.pop(name)) and (on is None or (on and role != "assistant")):
            ignored.add(f"a turn's {name}, which can only switch an answer on or off")
    message: Message = {"role": role, "content": _read_text(where, role, content, fields, ignored)}
    message.update({k: parse_numbers(v) for k, v in fields.items() if not is_empty(v)})
    if "tool_calls" in message:
        calls = as_json(where, "a tool call", message["tool_calls"])
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_read_call(where, call) for call in calls]
    if role != "assistant":
        return Turn(message)
    has_body = any(not is_empty(message.get(name)) for name in _BODY_FIELDS)
    if not has_body:
        ignored.add("an empty answer, which carries no loss")
    return Turn(message, has_body and False not in loss_flags.values())


def _read_text(where: str, role: str, content: object, fields: Message, ignored: set[str]) -> str:
    """Flatten a turn's content to text. Parts that hold reasoning move to `fields`."""
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and isinstance(content, dict | list) and not all(map(_is_part, parts)):
        content = json.dumps(parse_numbers(content), ensure_ascii=False, default=str)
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
            extra = (k for k, v in part.items() if k not in ("type", "text") and not is_empty(v))
            ignored.update(f"the field {key} of a content part" for key in extra)
        elif part.get("type") in ("tool_use", "tool_call", "tool_result"):
            raise InputError(
                f"{where}: a turn has a part of type {part['type']}. Write calls as the turn's "
                "tool_calls, and their results as turns with the role tool."
            )
        else:
            ignored.add(f"content parts of type {part.get('type')}, as only text is trained on")
    return text


def _is_part(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image", "image_url")


def _read_call(where: str, call: Any) -> dict[str, Any]:
    if isinstance(call, dict) and "function" not in call:
        outer = {key: call[key] for key in ("id", "type") if key in call}
        call = {**outer, "function": {k: v for k, v in call.items() if k not in outer}}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{where}: a tool call must be an object with a name and arguments.")
    function = dict(function)
    if is_empty(function.get("arguments")):  # Llama's format calls them parameters.
        function["arguments"] = function.pop("parameters", None) or {}
    return {**call, "type": call.get("type") or "function", "function": function}


class ChatTemplate:
    """A tokenizer's chat template, which gets messages in the form it expects, and a fixed date."""

    def __init__(self, tokenizer: Any, date: str) -> None:
        self._tokenizer, self._date = tokenizer, datetime.date.fromisoformat(date)
        self._pinned_source = functools.cache(self._pin_date)
        self._wants_parts = False
        if "qruser" not in self.try_render([_USER, _ASSISTANT]):
            self._wants_parts = True
            self._wants_parts = "qruser" in self.try_render([_USER, _ASSISTANT])

    @property
    def has_date(self) -> bool:
        return self.contains("strftime_now")

    def contains(self, text: str) -> bool:
        return text in str(self._tokenizer.chat_template)

    def render(self, messages: list[Message], variables: dict[str, Any], prompt: bool) -> str:
        """Render a chat, with the generation prompt if `prompt`. A template may raise anything."""
        if not messages:  # Templates need a turn, so return what precedes an opening answer.
            return self.render([_ASSISTANT, _USER], variables, False).partition("qrassistant")[0]
        source = self._tokenizer.get_chat_template(tools=variables.get("tools"))
        fixed = {"chat_template": self._pinned_source(source), "tokenize": False}
        return self._tokenizer.apply_chat_template(
            [self._as_parts(m) for m in messages] if self._wants_parts else messages,
            **{**variables, **fixed, "add_generation_prompt": prompt},
        )

    def try_render(
        self, messages: list[Message], prompt: bool = False, variables: dict[str, Any] | None = None
    ) -> str:
        try:
            return self.render(messages, variables or {}, prompt)
        except Exception:  # A template may raise anything.
            return ""

    @functools.cached_property
    def first_tags(self) -> list[str]:
        """The tags with which a rendered chat begins, such as the BOS token and the user's tag."""
        start = self.try_render([_USER, _ASSISTANT]).partition("qruser")[0]
        return [tag for tag in TAG.findall(start)[:2] if "think" not in tag]

    def variants(self, messages: list[Message]) -> Iterator[list[Message]]:
        """Yield the forms to try, in which a call without text has "", no content, or None."""
        messages = [self._adapt(message) for message in messages]
        textless = ["tool_calls" in message and not message["content"] for message in messages]
        yield messages
        for content in (_ABSENT, None) if any(textless) else ():
            pairs = zip(messages, textless, strict=True)
            changed = ({**m, "content": content} if is_textless else m for m, is_textless in pairs)
            yield [{k: v for k, v in m.items() if v is not _ABSENT} for m in changed]

    def _adapt(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._has_developer_role:
            return {**message, "role": "system"}
        if "tool_calls" not in message:
            return message
        calls = [
            {**c, "function": {**c["function"], "arguments": self._adapt_arguments(c["function"])}}
            for c in message["tool_calls"]
        ]
        return {**message, "tool_calls": calls}

    def _adapt_arguments(self, function: dict[str, Any]) -> object:
        # OpenAI's files hold arguments as JSON text, which most templates would quote again.
        arguments = function["arguments"]
        if isinstance(arguments, str) and "text" not in self._argument_kinds:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(arguments)
        elif not isinstance(arguments, str) and "object" not in self._argument_kinds:
            return json.dumps(arguments, ensure_ascii=False, default=str)
        return arguments

    @functools.cached_property
    def _argument_kinds(self) -> set[str]:
        def render_call(arguments: object) -> str:
            function = {"name": "qrcall", "arguments": arguments}
            call = {"id": "qrcall000", "type": "function", "function": function}
            return self.try_render([_USER, {**_ASSISTANT, "content": "", "tool_calls": [call]}])

        text = '{"qrkey": 1}'
        from_text, from_object = render_call(text), render_call(json.loads(text))
        if text in from_text and ("qrkey" not in from_object or "{'qrkey': 1}" in from_object):
            return {"text"}
        return {"text", "object"} if text in from_text == from_object else {"object"}

    @functools.cached_property
    def _has_developer_role(self) -> bool:
        developer = {"role": "developer", "content": "qrrules"}
        return "qrrules" in self.try_render([developer, _USER, _ASSISTANT])

    def _as_parts(self, message: Message) -> Message:
        text = message.get("content")
        return message if text is None else {**message, "content": [{"type": "text", "text": text}]}

    def _pin_date(self, source: str) -> str:
        """Fix the template's date, or tokens would change at midnight and no run could resume."""
        if "strftime_now" not in source:
            return source
        values = {code: self._date.strftime(code) for code in _STRFTIME_CODE.findall(source)}
        steps = [("%%", "\0"), *values.items(), ("\0", "%")]
        calls = "".join(f".replace({json.dumps(old)}, {json.dumps(new)})" for old, new in steps)
        # A macro shadows transformers' `strftime_now`, since a template cannot be given a function.
        return "{% macro strftime_now(format) %}{{ format" + calls + " }}{% endmacro %}\n" + source


class ReasoningStyle:
    """How a template writes an answer's reasoning, and how the model generates it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        used = (tags for tags in _OTHER_TAGS if template.contains(tags[1].strip()))
        self.tags = next(used, _THINK_TAGS)  # They open and close the reasoning.

    @functools.cached_property
    def switches(self) -> dict[str, bool]:
        """The template variables that turn thinking on, where it is off by default."""
        prompt = functools.partial(self._template.try_render, [_USER], True)
        names = ("enable_thinking", "thinking")
        return {name: True for name in names if prompt({name: True}) not in ("", prompt())}

    def adapt(self, message: Message) -> Message:
        """Move reasoning from the text to its own field, if the template mishandles it inline."""
        for opening, closing in self._mishandled_tags:
            thought, tag, text = message["content"].rpartition(closing)
            if tag and message["role"] == "assistant":
                thoughts = [*_thoughts(message), thought.strip().removeprefix(opening).strip()]
                fields = dict.fromkeys(REASONING, "\n\n".join(dict.fromkeys(thoughts)))
                return {**message, **fields, "content": text.lstrip()}
        return message

    @functools.cached_property
    def _mishandled_tags(self) -> list[tuple[str, str]]:
        def render_inline(opening: str, closing: str) -> str:
            answer = {**_ASSISTANT, "content": f"{opening}qrthought{closing}qr"}
            return self._template.try_render([_USER, answer]).partition("qruser")[2]

        tags = [_THINK_TAGS] if _DOUBLED_THINK.search(render_inline(*_THINK_TAGS)) else []
        if self.tags != _THINK_TAGS and "qrthought" not in render_inline(*self.tags):
            tags.append(self.tags)
        return [(opening.strip(), closing.strip()) for opening, closing in tags]

    def as_generated(self, message: Message, prompt: str, rest: str) -> str | None:
        """Return what the model writes after `prompt`: the turn's reasoning, and then `rest`.

        `rest` is the answer as the template writes it without reasoning. Return None if the prompt
        has closed the reasoning already.
        """
        opening, closing = self.tags
        start, end, trimmed = opening.strip(), closing.strip(), prompt.rstrip()
        if trimmed.endswith(end):
            return None
        inline, tag, text = message["content"].rpartition(THINK_END)
        inline = inline.lstrip().removeprefix("<think>")
        fields = [thought for thought in _thoughts(message) if thought not in inline]
        empty = re.match(rf"\s*(?:{re.escape(start)})?\s*({re.escape(end)}\s*)", rest)
        if tag and not fields and self.tags == _THINK_TAGS:  # Keep it as the row wrote it.
            thought, opening = inline, start
            closing = end + text[: len(text) - len(text.lstrip())]
        else:
            thought = "\n\n".join(filter(None, [*fields, inline.strip()]))
            closing = empty[1] if empty else closing
        if trimmed.endswith(start):
            opening, thought = "", thought.removeprefix(prompt[len(trimmed) :])
        return opening + thought + closing + (rest[empty.end() :] if empty else rest).lstrip()


def fill_reasoning_fields(message: Message) -> Message:
    """Copy the reasoning into every field, since templates differ in the one that they read."""
    thoughts = _thoughts(message)
    return {**message, **dict.fromkeys(REASONING, "\n\n".join(thoughts))} if thoughts else message


def strip_reasoning(message: Message) -> Message:
    others = {key: value for key, value in message.items() if key not in REASONING}
    return {**others, "content": message["content"].rpartition(THINK_END)[2].lstrip()}


def _thoughts(message: Message) -> list[str]:
    thoughts = (message.get(name) for name in REASONING)
    return [*dict.fromkeys(t.strip() for t in thoughts if isinstance(t, str) and t.strip())]
