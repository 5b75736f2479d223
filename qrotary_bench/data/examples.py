"""What a row says to learn, in the layouts of TRL, OpenAI, ShareGPT and Alpaca."""

import contextlib
import itertools
import os
import re
from typing import Any, NamedTuple

from qrotary_bench.data.columns import (
    PREFERRED,
    Columns,
    DataRow,
    as_json,
    as_text,
    as_truth,
    is_empty,
    plain_name,
    with_numbers,
)
from qrotary_bench.data.messages import SYSTEM_ROLES, Turn, is_answer, is_turns, read_turns
from qrotary_bench.data.reading import Tally
from qrotary_bench.errors import InputError

_LABELS = ("label", "kto_tag")
_SYSTEMS = ("system", "system_prompt", "system_message")
# Columns that go to the template beside the turns, each with the name that it has there.
_BESIDE = {"tools": "tools", "functions": "tools", "documents": "documents"}


class Example(NamedTuple):
    """Plain text, or turns."""

    where: str
    text: str = ""
    turns: tuple[Turn, ...] = ()
    is_chat: bool = False
    variables: dict[str, Any] | None = None  # For the template, such as the tools.
    continues: bool = False  # Its answer goes on where its prompt ends, within a line.


def to_example(row: DataRow, columns: Columns, tally: Tally) -> Example | None:
    """None for a row with nothing to learn from. Whatever else is left of it is tallied."""
    fields: dict[str, Any] = {}
    ignored = set(row.ignored)
    for name, value in row.fields.items():
        if plain_name(name) in fields:
            ignored.add(f"a second column {name}")
        fields.setdefault(plain_name(name), value)
    example = _example(row.where, fields, columns, ignored)
    if isinstance(example, str):
        tally.skip(example)
        return None
    ignored.update(f"the column {name}" for name, value in fields.items() if not is_empty(value))
    if ignored:
        tally.ignored.update(sorted(ignored))
    return example


def _example(
    where: str, fields: dict[str, Any], columns: Columns, ignored: set[str]
) -> Example | str:
    """Or why there is none. It takes what it uses out of `fields`."""
    values = {name: fields.pop(name, None) for name in columns.names}
    *_, (last, answer) = values.items()
    if columns.kind == "text":
        text = as_text(where, last, answer)
        return Example(where, text=text) if text.strip() else f"an empty {last}"
    for name in _LABELS:
        good = as_truth(fields.get(name))
        if good is not None and _is_verdict(name, fields[name], columns):
            if not good:
                return f"a false {name}, which marks a bad answer"
            del fields[name]
    if is_empty(answer):
        return f"an empty {last}"
    if columns.kind == "chat":
        turns, is_chat = read_turns(where, answer, ignored), True
    else:
        values = _with_turns(where, values, fields)
        is_chat = any(map(is_turns, values.values()))
        turns = _pair(where, values, fields.get("rejected"), ignored)
    if not turns:
        return "an empty prompt"
    implicit = columns.names == (last,) and columns.kind == "pair"
    continues = implicit or (last in ("completion", *PREFERRED) and str(answer).startswith(" "))
    history = _history(where, fields, ignored)
    turns = _opened(where, fields, turns, history)
    is_chat = is_chat or any(turn.message["role"] != "system" for turn in history)
    return Example(where, "", tuple(turns), is_chat, _variables(where, fields), continues)


def _is_verdict(name: str, value: Any, columns: Columns) -> bool:
    """Outside TRL's layouts, a label of 0 or of no may as well be a class."""
    in_trl = columns.kind == "chat" or columns.names[-1] == "completion"
    return in_trl or name != "label" or plain_name(value) in ("true", "false")


def _structure(where: str, value: Any) -> Any:
    """The list or the object that a cell spells out, or else the cell as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(InputError):
            return as_json(where, "", value)
    return with_numbers(value)


def _with_turns(where: str, values: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Text may itself be about JSON or chats, so it counts as turns only where it fits as such."""
    *names, last = values
    found = {name: _structure(where, value) for name, value in values.items()}
    if last in PREFERRED:
        for name, value in found.items():
            if isinstance(value, dict) and "messages" in value:  # OpenAI's preferences.
                fields.update({key: item for key, item in value.items() if key != "messages"})
                found[name] = value["messages"]
        fitting = [*found]
    elif is_turns(values[last]) or (
        is_answer(found[last]) and (isinstance(found[last], list) or is_turns(found[names[0]]))
    ):
        fitting = [*found] if "instruction" not in names else []
    else:
        fitting = ["prompt"]
    return {
        name: found[name] if name in fitting and is_turns(found[name]) else value
        for name, value in values.items()
    }


def _pair(where: str, values: dict[str, Any], rejected: Any, ignored: set[str]) -> list[Turn]:
    """The prompt carries no loss, whoever speaks in it."""
    last, answer = values.popitem()
    prompt, texts = [], []
    for name, value in values.items():
        if is_turns(value):
            prompt += read_turns(where, value, ignored)
        elif not is_empty(value):
            texts.append(as_text(where, name, value))
    prompt += [Turn.of("user", "\n\n".join(texts))] if texts else []
    if is_turns(answer):
        turns = read_turns(where, answer, ignored)
        said = {turn.message["content"] for turn in turns[:-1]}
        repeated = all(turn.message["content"] in said for turn in prompt)
        if last in PREFERRED and (repeated or not is_answer(answer)):  # It is a whole chat.
            if not repeated:
                ignored.add(f"the column {'/'.join(values)}, as {last} has a prompt of its own")
            rejected = _structure(where, rejected)
            other = read_turns(where, rejected, set()) if is_turns(rejected) else []
            shared = max(_shared(turns[:-1], other), _shared(turns[:-1], prompt))
            prompt, turns = turns[:shared], turns[shared:]
    else:
        text = as_text(where, last, answer)
        if not values:  # The two answers begin with their prompt.
            start = os.path.commonprefix([text[:-1], str(rejected or "")])
            start = re.sub(r"(?<!\s)\s+\S*\Z", "", start)
            prompt, text = [Turn.of("user", start)] if start else [], text[len(start) :]
        if not prompt:
            return []
        turns = [Turn.of("assistant", text)]
    return [*(Turn(turn.message) for turn in prompt), *turns]


def _shared(turns: list[Turn], other: list[Turn]) -> int:
    """How many turns both begin with."""
    same = (a.message == b.message for a, b in zip(turns, other, strict=False))
    return sum(itertools.takewhile(bool, same))


def _history(where: str, fields: dict[str, Any], ignored: set[str]) -> list[Turn]:
    """Alpaca's, whose answers are learned too."""
    history = _structure(where, fields.get("history"))
    if is_turns(history):
        turns = read_turns(where, history, ignored)
    elif isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
        said = (item for pair in history for item in zip(("user", "assistant"), pair, strict=True))
        turns = [Turn.of(role, as_text(where, "history", text)) for role, text in said]
    else:
        return []
    del fields["history"]
    return turns


def _opened(
    where: str, fields: dict[str, Any], turns: list[Turn], history: list[Turn]
) -> list[Turn]:
    """With a system turn first: the chat's own, or else the row's."""
    own = turns[0].message["role"] in SYSTEM_ROLES
    turns = [*turns[:own], *history, *turns[own:]]
    name = next((n for n in _SYSTEMS if isinstance(fields.get(n), str) and fields[n]), None)
    if name is None or turns[0].message["role"] in SYSTEM_ROLES:
        return turns
    return [Turn.of("system", as_text(where, name, fields.pop(name))), *turns]


def _variables(where: str, fields: dict[str, Any]) -> dict[str, Any]:
    variables = {}
    for name, known in {**_BESIDE, "chat_template_kwargs": None}.items():
        value = _structure(where, fields.get(name))  # Prose under such a name is named as ignored.
        if known is None and isinstance(value, dict):
            variables.update(value)
        elif known and known not in variables and isinstance(value, list | dict):
            items = value if isinstance(value, list) else [value]
            if not all(isinstance(item, dict) for item in items):
                continue
            if items:
                variables[known] = [*map(_tool, items)] if known == "tools" else items
        else:
            continue
        del fields[name]
    return variables


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT and OpenAI's older files give the function alone."""
    bare = "name" in tool and "function" not in tool and "type" not in tool
    return {"type": "function", "function": tool} if bare else tool
