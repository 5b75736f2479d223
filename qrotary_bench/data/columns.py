"""What a row means: plain text, a prompt with its answer, or a chat."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from qrotary_bench.data.options import ReadOptions
from qrotary_bench.errors import InputError, check_choice

# In each, the last column is the answer and the others make the prompt.
_PAIRS = (
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("instruction", "input", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "answer"),
    ("prompt", "response"),
    ("input", "output"),
    ("context", "question", "answer"),
    ("question", "answer"),
    ("question", "response"),
)
_CHATS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class DataRow(NamedTuple):
    where: str  # The file and the line, for messages.
    fields: Any


class Columns(NamedTuple):
    kind: str  # "text", "pair" or "chat"
    names: tuple[str, ...]


class Example(NamedTuple):
    """Plain text, or turns of (role, text)."""

    where: str
    text: str = ""
    turns: tuple[tuple[str, str], ...] = ()
    is_chat: bool = False


def is_row(names: Iterable[Any], options: ReadOptions) -> bool:
    return bool(_candidates({_plain(name) for name in names}, options))


def find_columns(where: str, names: Iterable[Any], options: ReadOptions) -> Columns:
    plain = [_plain(name) for name in names]
    found = _candidates(set(plain), options)
    flags = "--text-column, --messages-column, or --prompt-column and --answer-column"
    if not found:
        try:
            for name in asked.names if (asked := _asked(options)) else ():
                check_choice("column", name, plain)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        listed = ", ".join(repr(name[:30]) for name in plain[:12])
        raise InputError(f"{where}: cannot tell what to train on among {listed}. Use {flags}.")
    if len(found) > 1:
        listed = " or ".join("/".join(columns.names) for columns in found)
        raise InputError(f"{where}: the data could be {listed}. Choose with {flags}.")
    for name in found[0].names:
        if plain.count(name) > 1:
            raise InputError(f"{where}: two columns are called {name!r}. Rename one.")
    return found[0]


def to_example(row: DataRow, columns: Columns) -> Example | None:
    """None for a row with nothing to learn from."""
    fields = {_plain(name): value for name, value in row.fields.items()}
    values = [fields.get(name) for name in columns.names]
    if columns.kind == "chat" or (columns.kind == "pair" and all(map(_is_turns, values))):
        turns = [turn for value in values for turn in _turns(row.where, value)]
        return Example(row.where, turns=tuple(turns), is_chat=True) if turns else None
    texts = [_text(row.where, name, v) for name, v in zip(columns.names, values, strict=True)]
    if not texts[-1].strip():
        return None
    if columns.kind == "text":
        return Example(row.where, text=texts[0])
    prompt = "\n\n".join(text for text in texts[:-1] if text.strip())
    system = fields.get("system") if isinstance(fields.get("system"), str) else None
    turns = [("system", system)] if system else []
    return (
        Example(row.where, turns=(*turns, ("user", prompt), ("assistant", texts[-1])))
        if prompt
        else None
    )


def _plain(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def _asked(options: ReadOptions) -> Columns | None:
    if options.prompt_column and options.answer_column:
        return Columns("pair", (_plain(options.prompt_column), _plain(options.answer_column)))
    if options.messages_column:
        return Columns("chat", (_plain(options.messages_column),))
    return Columns("text", (_plain(options.text_column),)) if options.text_column else None


def _candidates(names: set[str], options: ReadOptions) -> list[Columns]:
    if asked := _asked(options):
        return [asked] if names >= set(asked.names) else []
    pairs = [pair for pair in _PAIRS if names >= set(pair)]
    found = [Columns("pair", p) for p in pairs if not any(set(p) < set(other) for other in pairs)]
    found += [Columns("chat", (name,)) for name in _CHATS if name in names]
    # Alpaca's own files carry a `text` column that only repeats the three fields.
    if "text" in names and not (found and found[0].names[0] == "instruction"):
        found.append(Columns("text", ("text",)))
    return found


def _text(where: str, name: str, value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, dict | list | bytes):
        kind = "bytes" if isinstance(value, bytes) else "a list or an object"
        raise InputError(
            f"{where}: {name} holds {kind}, not text. Name another column, or flatten it."
        )
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{where}: {name} holds half of a Unicode surrogate pair. Remove it.")
    return text.replace("\r\n", "\n")


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) for turn in value)


def _turns(where: str, value: Any) -> list[tuple[str, str]]:
    if isinstance(value, str) and value.strip():  # A spreadsheet holds a chat as JSON in one cell.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = [None]
    turns = []
    for turn in value if isinstance(value, list) else [value] if value else []:
        fields = {_plain(k): v for k, v in turn.items()} if isinstance(turn, dict) else {}
        role = fields.get("role") or fields.get("from")
        if not isinstance(role, str) or not fields.keys() & {"content", "value", "tool_calls"}:
            raise InputError(
                f"{where}: a chat must be a JSON list of turns, each with role and content, or "
                "from and value."
            )
        content = fields.get("content", fields.get("value"))
        if (
            isinstance(content, list)
            and _is_turns(content)
            and all("text" in part for part in content)
        ):
            content = "".join(_text(where, "content", part["text"]) for part in content)
        turns.append((_ROLES.get(_plain(role), _plain(role)), _text(where, "content", content)))
    return turns
