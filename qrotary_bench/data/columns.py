"""The values of a row, and which of its columns to train on."""

import ast
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from qrotary_bench.data.reading import ReadOptions, check_json, check_nesting, may_be_crowded
from qrotary_bench.errors import InputError, check_choice

# The values of a row, as every kind of file may hold them.

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# NumPy prints no comma between the objects of an array.
_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?"""
_STRING_OR_GAP = re.compile(rf"({_STRING})|(?<=\}})\s+(?=\{{)")
# Characters outside of strings, and escapes, in a cell as pandas prints it. Python's parser takes
# up to a kilobyte for each.
_MAX_SYNTAX = 2**18


class DataRow(NamedTuple):
    where: str  # The file and the line, for messages.
    fields: Any
    ignored: tuple[str, ...] = ()  # What its file holds beside the rows.


class Number(str):
    """A number as it was typed: 1.50 stays 1.50."""

    __slots__ = ()


def plain_name(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or (isinstance(value, list | dict) and not value)


def as_text(where: str, name: str, value: Any) -> str:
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


def as_truth(value: Any) -> bool | None:
    """None if it says neither."""
    return _TRUTHS.get(re.sub(r"\.0+$", "", str(value).strip().casefold()))


def as_json(where: str, name: str, value: Any) -> Any:
    """A list or an object, with real numbers. A cell holds one as JSON, or as pandas prints it."""
    if not isinstance(value, str):
        return with_numbers(value)
    if may_be_crowded(value):
        check_json(where, value.lstrip())
    try:
        found = json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            found = _python_literal(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            remedy = "Write it as JSON, with double quotes."
            raise InputError(f"{where}: {name} is not valid JSON ({error}). {remedy}") from error
    check_nesting(where, found)
    return found


def _python_literal(text: str) -> Any:
    if len(text) > _MAX_SYNTAX:
        if (
            text.count("\\") > _MAX_SYNTAX
            or len(re.sub(_STRING, "'", text, count=_MAX_SYNTAX)) > _MAX_SYNTAX
        ):
            raise ValueError
    literal = _STRING_OR_GAP.sub(lambda found: found[1] or ", ", text)
    return json.loads(json.dumps(ast.literal_eval(literal)))


def with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, Number) else value


# Which columns of a row to train on: plain text, a prompt with its answer, or a chat.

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
# What the good answer of a preference may follow, the fullest first. Without any, it holds the
# prompt itself.
_PROMPTS = (
    ("instruction", "input"),
    ("instruction",),
    *((name,) for name in (*_CHATS, "prompt", "question", "input")),
    (),
)
PREFERRED = ("chosen", "preferred_output")
_REJECTED = ("rejected", "non_preferred_output")
_KNOWN = {*_CHATS, *PREFERRED, *_REJECTED, "text", *(name for pair in _PAIRS for name in pair)}


class Columns(NamedTuple):
    kind: str  # "text", "pair" or "chat"
    names: tuple[str, ...]


def is_row(names: Iterable[Any], options: ReadOptions) -> bool:
    return bool(_candidates({plain_name(name) for name in names}, options))


def is_known(name: Any, options: ReadOptions) -> bool:
    """Whether a column of that name has a say in what is trained on."""
    asked = _asked(options)
    return plain_name(name) in (asked.names if asked else _KNOWN)


def find_columns(where: str, names: Iterable[Any], options: ReadOptions) -> Columns:
    plain = [plain_name(name) for name in names]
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


def _asked(options: ReadOptions) -> Columns | None:
    if options.prompt_column and options.answer_column:
        return Columns(
            "pair", (plain_name(options.prompt_column), plain_name(options.answer_column))
        )
    if options.messages_column:
        return Columns("chat", (plain_name(options.messages_column),))
    return Columns("text", (plain_name(options.text_column),)) if options.text_column else None


def _candidates(names: set[str], options: ReadOptions) -> list[Columns]:
    if asked := _asked(options):
        return [asked] if names >= set(asked.names) else []
    pairs = [pair for pair in _PAIRS if names >= set(pair)]
    found = [Columns("pair", p) for p in pairs if not any(set(p) < set(other) for other in pairs)]
    good = next((name for name in PREFERRED if name in names), None)
    # Beside whole rows, a lone `chosen` is somebody's mark.
    if good and not found and (names & {*_REJECTED} or not names & {*_CHATS, "text"}):
        prompt = next(prompt for prompt in _PROMPTS if names >= set(prompt))
        return [Columns("pair", (*prompt, good))]
    found += [Columns("chat", (name,)) for name in _CHATS if name in names]
    # Alpaca's own files carry a `text` column that only repeats the three fields.
    if "text" in names and not (found and found[0].names[0] == "instruction"):
        found.append(Columns("text", ("text",)))
    return found
