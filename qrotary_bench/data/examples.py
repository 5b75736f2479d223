"""What a row says to learn, in the layouts of TRL, OpenAI, ShareGPT and Alpaca."""

import contextlib
import os
import re
from typing import Any, NamedTuple

from qrotary_bench.data.cells import DataRow, as_json, as_text, as_truth, is_empty, plain_name
from qrotary_bench.data.chats.turns import Turn, is_turns, read_turns
from qrotary_bench.data.columns import PREFERRED, Columns
from qrotary_bench.data.tally import Tally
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
    ignored: set[str] = set()
    for name, value in row.fields.items():
        if plain_name(name) in fields:
            ignored.add(f"a second column {name}")
        fields.setdefault(plain_name(name), value)
    example = _example(row.where, fields, columns, ignored)
    if isinstance(example, str):
        tally.skip(example)
        return None
    ignored.update(f"the column {name}" for name, value in fields.items() if not is_empty(value))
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
        if (good := as_truth(fields.get(name))) is not None and _is_verdict(name, fields, last):
            if not good:
                return f"a false {name}, which marks a bad answer"
            del fields[name]
    if is_empty(answer):
        return f"an empty {last}"
    for name, value in values.items() if columns.kind == "pair" else ():
        value = values[name] = _turns_in_cell(where, value, last in PREFERRED)
        if isinstance(value, dict) and "messages" in value:  # OpenAI's preferences.
            fields.update({key: item for key, item in value.items() if key != "messages"})
            values[name] = value["messages"]
    is_chat = columns.kind == "chat" or any(map(is_turns, values.values()))
    if columns.kind == "chat":
        turns = read_turns(where, values[last], ignored)
    else:
        turns = _pair(where, values, fields.get("rejected"), ignored)
    if not turns:
        return "an empty prompt"
    before = _earlier_turns(where, fields, turns, ignored)
    continues = last in ("completion", *PREFERRED) and str(answer).startswith(" ")
    is_chat = is_chat or any(turn.message["role"] != "system" for turn in before)
    return Example(where, "", (*before, *turns), is_chat, _variables(where, fields), continues)


def _is_verdict(name: str, fields: dict[str, Any], answer: str) -> bool:
    """Outside TRL's layouts, a label of 0 or 1 may as well be a class."""
    in_words = not str(fields[name]).strip()[0].isdigit()
    return in_words or name != "label" or answer in ("completion", "messages", "conversations")


def _turns_in_cell(where: str, value: Any, objects: bool) -> Any:
    """A prompt or an answer may itself be JSON, so only what is clearly a chat counts."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{") if objects else "["):
        with contextlib.suppress(InputError):
            found = as_json(where, "", value)
            if is_turns(found.get("messages", found) if isinstance(found, dict) else found):
                return found
    return value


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
        if turns[0].message["role"] != "assistant" and last in PREFERRED:  # It is a whole chat.
            said = [turn.message["content"] for turn in turns]
            if any(turn.message["content"] not in said for turn in prompt):
                ignored.add(f"the column {'/'.join(values)}, as {last} has a prompt of its own")
            rejected = _turns_in_cell(where, rejected, True)
            other = read_turns(where, rejected, set()) if is_turns(rejected) else []
            shared = len(os.path.commonprefix([turns[:-1], other]))
            prompt, turns = turns[:shared], turns[shared:]
    else:
        text = as_text(where, last, answer)
        if not values:  # The two answers begin with their prompt.
            start = re.sub(r"\s*\S*\Z", "", os.path.commonprefix([text, str(rejected or "")]))
            prompt, text = [Turn.of("user", start)] if start else [], text[len(start) :]
        if not prompt:
            return []
        turns = [Turn.of("assistant", text)]
    return [*(Turn(turn.message) for turn in prompt), *turns]


def _earlier_turns(
    where: str, fields: dict[str, Any], turns: list[Turn], ignored: set[str]
) -> list[Turn]:
    """A system prompt, unless the chat has one, and Alpaca's history, which is learned too."""
    earlier = []
    name = next((n for n in _SYSTEMS if isinstance(fields.get(n), str) and fields[n]), None)
    if name and turns[0].message["role"] not in ("system", "developer"):
        earlier.append(Turn.of("system", as_text(where, name, fields.pop(name))))
    history = fields.get("history")
    if isinstance(history, str) and re.match(r"\s*\[\s*[\[{\]]", history):
        history = as_json(where, "history", history)
    if is_turns(history):
        earlier += read_turns(where, history, ignored)
    elif isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
        roles = ("user", "assistant")
        said = (item for pair in history for item in zip(roles, pair, strict=True))
        earlier += [Turn.of(role, as_text(where, "history", text)) for role, text in said]
    else:
        return earlier
    del fields["history"]
    return earlier


def _variables(where: str, fields: dict[str, Any]) -> dict[str, Any]:
    variables = {}
    for name, known in {**_BESIDE, "chat_template_kwargs": None}.items():
        value = fields.get(name)
        # Under such a name, a column of prose is the user's own, and is named as ignored.
        if isinstance(value, str) and re.match(r"\s*(\[\s*[{\]]|\{)", value):
            value = as_json(where, name, value)
        if known is None and isinstance(value, dict):
            variables.update(as_json(where, name, value))
        elif known and known not in variables and isinstance(value, list | dict):
            items = as_json(where, name, value if isinstance(value, list) else [value])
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
