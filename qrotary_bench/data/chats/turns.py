"""Turns as TRL, OpenAI and ShareGPT write them, in the form that chat templates read."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from qrotary_bench.data.cells import as_json, as_text, as_truth, is_empty, plain_name, with_numbers
from qrotary_bench.errors import InputError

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
