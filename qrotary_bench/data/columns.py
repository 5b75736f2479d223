"""Converting a row's cells to text, booleans and JSON, and choosing the columns to train on."""

import ast
import json
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from qrotary_bench.data.reading import (
    ReadOptions,
    check_json_size,
    check_nesting,
    may_exceed_max_values,
)
from qrotary_bench.errors import InputError, check_choice

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?"""
# NumPy prints no comma between the objects of an array.
_STRING_OR_GAP = re.compile(rf"({_STRING})|(?<=\}})\s+(?=\{{)")
# The limit on escapes, and on characters outside of strings, in a Python literal. Python's parser
# takes up to a kilobyte for each.
_MAX_SYNTAX = 2**18

# In each layout, the last column is the answer and the others make the prompt.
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
# A preference row's prompt columns, the fullest first. With none, the answer includes the prompt.
_PROMPTS = (
    ("instruction", "input"),
    ("instruction",),
    *((name,) for name in (*_CHATS, "prompt", "question", "input")),
    (),
)
PREFERRED = ("chosen", "preferred_output")
_REJECTED = ("rejected", "non_preferred_output")
_KNOWN = {*_CHATS, *PREFERRED, *_REJECTED, "text", *(name for pair in _PAIRS for name in pair)}


class DataRow(NamedTuple):
    where: str  # The file and the line, for messages.
    fields: Any
    ignored: tuple[str, ...] = ()  # What the file holds besides its rows.


class Columns(NamedTuple):
    kind: Literal["text", "pair", "chat"]  # A pair is a prompt with its answer.
    names: tuple[str, ...]


class RawNumber(str):
    """A JSON number that keeps its spelling, so that 1.50 stays 1.50 as text."""

    __slots__ = ()


def normalize_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or (isinstance(value, list | dict) and not value)


def as_text(where: str, name: str, value: object) -> str:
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


def as_bool(value: object) -> bool | None:
    return _BOOLEANS.get(re.sub(r"\.0+$", "", str(value).strip().casefold()))


def as_json(where: str, name: str, value: object) -> Any:
    """Parse a cell that holds a list or an object, as JSON or as pandas prints it."""
    if not isinstance(value, str):
        return parse_numbers(value)
    if may_exceed_max_values(value):
        check_json_size(where, value.lstrip())
    try:
        parsed = json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            parsed = _parse_python_literal(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            remedy = "Write it as JSON, with double quotes."
            raise InputError(f"{where}: {name} is not valid JSON ({error}). {remedy}") from error
    check_nesting(where, parsed)
    return parsed


def _parse_python_literal(text: str) -> Any:
    if len(text) > _MAX_SYNTAX and (
        text.count("\\") > _MAX_SYNTAX
        or len(re.sub(_STRING, "'", text, count=_MAX_SYNTAX)) > _MAX_SYNTAX
    ):
        raise ValueError
    literal = _STRING_OR_GAP.sub(lambda match: match[1] or ", ", text)
    return json.loads(json.dumps(ast.literal_eval(literal)))


def parse_numbers(value: object) -> Any:
    if isinstance(value, dict):
        return {key: parse_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [parse_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, RawNumber) else value


def has_known_layout(names: Iterable[object], options: ReadOptions) -> bool:
    return bool(_matching_layouts({normalize_name(name) for name in names}, options))


def is_known_column(name: object, options: ReadOptions) -> bool:
    """Return whether a column of this name can affect which columns are trained on."""
    requested = _requested_columns(options)
    return normalize_name(name) in (requested.names if requested else _KNOWN)


def find_columns(where: str, names: Iterable[object], options: ReadOptions) -> Columns:
    """Return the columns to train on. Raise unless exactly one layout matches `names`."""
    normalized = [normalize_name(name) for name in names]
    layouts = _matching_layouts(set(normalized), options)
    flags = "--text-column, --messages-column, or --prompt-column and --answer-column"
    if not layouts:
        try:
            for name in requested.names if (requested := _requested_columns(options)) else ():
                check_choice("column", name, normalized)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        listed = ", ".join(repr(name[:30]) for name in normalized[:12])
        raise InputError(f"{where}: cannot tell what to train on among {listed}. Use {flags}.")
    if len(layouts) > 1:
        listed = " or ".join("/".join(columns.names) for columns in layouts)
        raise InputError(f"{where}: the data could be {listed}. Choose with {flags}.")
    for name in layouts[0].names:
        if normalized.count(name) > 1:
            raise InputError(f"{where}: two columns are called {name!r}. Rename one.")
    return layouts[0]


def _requested_columns(options: ReadOptions) -> Columns | None:
    prompt, answer, text = options.prompt_column, options.answer_column, options.text_column
    if prompt and answer:
        return Columns("pair", (normalize_name(prompt), normalize_name(answer)))
    if options.messages_column:
        return Columns("chat", (normalize_name(options.messages_column),))
    return Columns("text", (normalize_name(text),)) if text else None


def _matching_layouts(names: set[str], options: ReadOptions) -> list[Columns]:
    if requested := _requested_columns(options):
        return [requested] if names >= set(requested.names) else []
    pairs = [pair for pair in _PAIRS if names >= set(pair)]
    layouts = [Columns("pair", p) for p in pairs if not any(set(p) < set(other) for other in pairs)]
    chosen = next((name for name in PREFERRED if name in names), None)
    # Next to a chat or a text, `chosen` without `rejected` is an annotation and not an answer.
    if chosen and not layouts and (names & {*_REJECTED} or not names & {*_CHATS, "text"}):
        prompt = next(prompt for prompt in _PROMPTS if names >= set(prompt))
        return [Columns("pair", (*prompt, chosen))]
    layouts += [Columns("chat", (name,)) for name in _CHATS if name in names]
    # Alpaca's own files carry a `text` column that only repeats the three fields.
    if "text" in names and not (layouts and layouts[0].names[0] == "instruction"):
        layouts.append(Columns("text", ("text",)))
    return layouts
