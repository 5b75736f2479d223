"""Converting a row to a training example, in the layouts of TRL, OpenAI, ShareGPT and Alpaca."""

import contextlib
import itertools
import os
import re
from typing import Any, NamedTuple

from qrotary_bench.data.columns import (
    PREFERRED,
    Columns,
    DataRow,
    as_bool,
    as_json,
    as_text,
    is_empty,
    normalize_name,
    parse_numbers,
)
from qrotary_bench.data.messages import SYSTEM_ROLES, Turn, is_answer, is_turns, read_turns
from qrotary_bench.data.reading import ReadStats
from qrotary_bench.errors import InputError

_LABEL_COLUMNS = ("label", "kto_tag")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
# Columns that are passed to the chat template, each with the name of its template variable.
_VARIABLE_COLUMNS = {"tools": "tools", "functions": "tools", "documents": "documents"}


class Example(NamedTuple):
    where: str
    text: str = ""  # An example has either plain text or turns.
    turns: tuple[Turn, ...] = ()
    is_chat: bool = False
    variables: dict[str, Any] | None = None  # For the chat template, such as the tools.
    continues_prompt: bool = False  # The answer starts on the line on which the prompt ends.


def to_example(row: DataRow, columns: Columns, stats: ReadStats) -> Example | None:
    """Convert a row, or skip it if it has nothing to train on. Count unused fields in `stats`."""
    fields: dict[str, Any] = {}
    ignored = set(row.ignored)
    for name, value in row.fields.items():
        if normalize_name(name) in fields:
            ignored.add(f"a second column {name}")
        fields.setdefault(normalize_name(name), value)
    example = _pop_example(row.where, fields, columns, ignored)
    if isinstance(example, str):
        stats.skip(example)
        return None
    ignored.update(f"the column {name}" for name, value in fields.items() if not is_empty(value))
    if ignored:
        stats.ignored.update(sorted(ignored))
    return example


def _pop_example(
    where: str, fields: dict[str, Any], columns: Columns, ignored: set[str]
) -> Example | str:
    """Return the example, or the reason to skip the row. Remove what is used from `fields`."""
    values = {name: fields.pop(name, None) for name in columns.names}
    *_, (last, answer) = values.items()
    if columns.kind == "text":
        text = as_text(where, last, answer)
        return Example(where, text=text) if text.strip() else f"an empty {last}"
    for name in _LABEL_COLUMNS:
        good = as_bool(fields.get(name))
        if good is not None and _is_quality_label(name, fields[name], columns):
            if not good:
                return f"a false {name}, which marks a bad answer"
            del fields[name]
    if is_empty(answer):
        return f"an empty {last}"
    if columns.kind == "chat":
        turns, is_chat = read_turns(where, answer, ignored), True
    else:
        values = _parse_turn_cells(where, values, fields)
        is_chat = any(map(is_turns, values.values()))
        turns = _pair_turns(where, values, fields.get("rejected"), ignored)
    if not turns:
        return "an empty prompt"
    implicit = columns.names == (last,) and columns.kind == "pair"
    continues = implicit or (last in ("completion", *PREFERRED) and str(answer).startswith(" "))
    history = _pop_history(where, fields, ignored)
    turns = _prepend_context(where, fields, turns, history)
    is_chat = is_chat or any(turn.message["role"] != "system" for turn in history)
    return Example(where, "", tuple(turns), is_chat, _pop_variables(where, fields), continues)


def _is_quality_label(name: str, value: object, columns: Columns) -> bool:
    # Outside TRL's layouts, a `label` of 0 or "no" could be a class.
    in_trl = columns.kind == "chat" or columns.names[-1] == "completion"
    return in_trl or name != "label" or normalize_name(value) in ("true", "false")


def _try_parse(where: str, value: object) -> Any:
    """Return the list or object that a cell spells out, or else the cell itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(InputError):
            return as_json(where, "", value)
    return parse_numbers(value)


def _parse_turn_cells(where: str, values: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Parse cells as turns only where the layout expects them, since text may be about chats."""
    *names, last = values
    parsed = {name: _try_parse(where, value) for name, value in values.items()}
    if last in PREFERRED:
        for name, value in parsed.items():
            if isinstance(value, dict) and "messages" in value:  # OpenAI's preference format.
                fields.update({key: item for key, item in value.items() if key != "messages"})
                parsed[name] = value["messages"]
        eligible = [*parsed]
    elif is_turns(values[last]) or (
        is_answer(parsed[last]) and (isinstance(parsed[last], list) or is_turns(parsed[names[0]]))
    ):
        eligible = [*parsed] if "instruction" not in names else []
    else:
        eligible = ["prompt"]
    return {n: parsed[n] if n in eligible and is_turns(parsed[n]) else v for n, v in values.items()}


def _pair_turns(where: str, values: dict[str, Any], rejected: Any, ignored: set[str]) -> list[Turn]:
    """Return a prompt's turns and its answer's. No turn of the prompt carries loss."""
    last, answer = values.popitem()
    prompt, texts = [], []
    for name, value in values.items():
        if is_turns(value):
            prompt += read_turns(where, value, ignored)
        elif not is_empty(value):
            texts.append(as_text(where, name, value))
    prompt += [Turn.from_text("user", "\n\n".join(texts))] if texts else []
    if is_turns(answer):
        turns = read_turns(where, answer, ignored)
        contents = {turn.message["content"] for turn in turns[:-1]}
        repeated = all(turn.message["content"] in contents for turn in prompt)
        if last in PREFERRED and (repeated or not is_answer(answer)):  # It is a whole chat.
            if not repeated:
                ignored.add(f"the column {'/'.join(values)}, as {last} has a prompt of its own")
            rejected = _try_parse(where, rejected)
            other = read_turns(where, rejected, set()) if is_turns(rejected) else []
            shared = max(_common_length(turns[:-1], other), _common_length(turns[:-1], prompt))
            prompt, turns = turns[:shared], turns[shared:]
    else:
        text = as_text(where, last, answer)
        if not values:  # The prompt is the common prefix of the chosen and the rejected answer.
            start = os.path.commonprefix([text[:-1], str(rejected or "")])
            start = re.sub(r"(?<!\s)\s+\S*\Z", "", start)
            prompt, text = [Turn.from_text("user", start)] if start else [], text[len(start) :]
        if not prompt:
            return []
        turns = [Turn.from_text("assistant", text)]
    return [*(Turn(turn.message) for turn in prompt), *turns]


def _common_length(turns: list[Turn], other: list[Turn]) -> int:
    """Return the number of turns with which both lists begin."""
    same = (a.message == b.message for a, b in zip(turns, other, strict=False))
    return sum(itertools.takewhile(bool, same))


def _pop_history(where: str, fields: dict[str, Any], ignored: set[str]) -> list[Turn]:
    """Return the turns of Alpaca's `history` column, whose answers carry loss too."""
    history = _try_parse(where, fields.get("history"))
    if is_turns(history):
        turns = read_turns(where, history, ignored)
    elif isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
        items = (item for pair in history for item in zip(("user", "assistant"), pair, strict=True))
        turns = [Turn.from_text(role, as_text(where, "history", text)) for role, text in items]
    else:
        return []
    del fields["history"]
    return turns


def _prepend_context(
    where: str, fields: dict[str, Any], turns: list[Turn], history: list[Turn]
) -> list[Turn]:
    """Put a system turn first (the chat's, or else the row's system column), then the history."""
    has_system = turns[0].message["role"] in SYSTEM_ROLES
    turns = [*turns[:has_system], *history, *turns[has_system:]]
    name = next((n for n in _SYSTEM_COLUMNS if isinstance(fields.get(n), str) and fields[n]), None)
    if name is None or turns[0].message["role"] in SYSTEM_ROLES:
        return turns
    return [Turn.from_text("system", as_text(where, name, fields.pop(name))), *turns]


def _pop_variables(where: str, fields: dict[str, Any]) -> dict[str, Any]:
    variables = {}
    for name, variable in {**_VARIABLE_COLUMNS, "chat_template_kwargs": None}.items():
        value = _try_parse(where, fields.get(name))  # Prose stays, and is reported as ignored.
        if variable is None and isinstance(value, dict):
            variables.update(value)
        elif variable and variable not in variables and isinstance(value, list | dict):
            items = value if isinstance(value, list) else [value]
            if not all(isinstance(item, dict) for item in items):
                continue
            if items:
                variables[variable] = [*map(_wrap_tool, items)] if variable == "tools" else items
        else:
            continue
        del fields[name]
    return variables


def _wrap_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Wrap a bare function, as ShareGPT and OpenAI's older files give it, into a tool."""
    bare = "name" in tool and "function" not in tool and "type" not in tool
    return {"type": "function", "function": tool} if bare else tool
