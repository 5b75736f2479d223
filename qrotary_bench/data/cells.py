"""The values of a row, as every kind of file may hold them."""

import ast
import json
import re
from typing import Any, NamedTuple

from qrotary_bench.data.limits import check_json, check_nesting, may_be_crowded
from qrotary_bench.errors import InputError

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
