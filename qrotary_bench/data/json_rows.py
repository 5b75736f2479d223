"""Rows from JSON: one value a line, a list, or values one after another. Read as a stream."""

import json
import re
from collections.abc import Iterator
from typing import Any

from qrotary_bench.data.columns import DataRow, Number, is_empty, is_row
from qrotary_bench.data.messages import is_turns
from qrotary_bench.data.reading import (
    Budget,
    ReadOptions,
    check_json,
    check_nesting,
    may_be_crowded,
    too_deep,
)
from qrotary_bench.text_files import MAX_ROW_CHARACTERS, TextFile, problem, too_long

# Between rows: commas, comment lines, and the fence of a block pasted from a chat.
_GAP = re.compile(r"(?:[\s,]+|(?:```|//|#)[^\n]*\n|```\Z)*")
_CONVERSATION = re.compile(
    r'\[\s*\{\s*("(content|value)"\s*:\s*"[^"\\]*(\\.[^"\\]*)*"\s*,\s*)?'
    r'"(role|from)"\s*:\s*"(system|developer|user|human)"'
)


def json_rows(file: TextFile, options: ReadOptions, budget: Budget) -> Iterator[DataRow]:
    path = file.path
    for index, (line, value) in enumerate(_values(file, budget)):
        where = f"{path}, line {line}"
        check_nesting(where, value)
        rows = _unwrapped(value, options) if index == 0 else None
        if rows is not None:
            beside = () if is_row(value, options) else value.items()
            ignored = tuple(
                f"the file's {key}" for key, v in beside if v is not rows and not is_empty(v)
            )
            for number, row in enumerate(rows, 1):
                yield DataRow(f"{path}, row {number}", _as_row(row), ignored)
        else:
            yield DataRow(where, _as_row(value))


def _as_row(value: Any) -> Any:
    if isinstance(value, list):
        return {"messages": value}
    return {"text": value} if type(value) is str else value


def _unwrapped(value: Any, options: ReadOptions) -> list[Any] | None:
    """The rows of a file that is one object: around a list, or column by column as pandas saves."""
    if not isinstance(value, dict) or not value:
        return None
    columns = [list(c.values()) if isinstance(c, dict) else c for c in value.values()]
    if not is_row(value, options):
        lists = [item for item in value.values() if isinstance(item, list) and item]
        lists = [item for item in lists if isinstance(item[0], dict)]
        return lists[0] if len(lists) == 1 else None
    if all(isinstance(c, list) and c and len(c) == len(columns[0]) for c in columns):
        if not any(map(is_turns, value.values())) and not any(
            isinstance(c[0], dict) for c in columns
        ):
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in pairs:
        if row.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} appears twice")
    return row


def _values(file: TextFile, budget: Budget) -> Iterator[tuple[int, Any]]:
    """Top-level values with their lines. A list that opens the file gives its items instead."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_unique,
        parse_int=Number,
        parse_float=Number,
        parse_constant=lambda _: None,
    )
    path, source, text, at, line = file.path, file.pieces(), "", 0, 1
    first, in_list, ended, crowded = True, False, False, False

    def read_more() -> None:
        nonlocal text, at, ended, crowded
        text, at = text[at:], 0
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_long(path, line)
        goal = min(2 * len(text), MAX_ROW_CHARACTERS)  # Doubling keeps a long row linear.
        pieces, size = [text], len(text)
        while not ended and size <= goal:
            pieces.append(piece := next(source, ""))
            size, ended = size + len(piece), not piece
            budget.read(len(piece))
        text = "".join(pieces)
        crowded = file.strict and may_be_crowded(text)

    while True:
        gap = _GAP.match(text, at).end()  # type: ignore[union-attr]
        lines = text.count("\n", at, gap)
        line, at = line + lines, gap
        if lines > 1:
            budget.skip(lines - 1)
        # A comment's end may be yet to come.
        if not ended and (len(text) - at < 256 or text.startswith(("```", "//", "#"), at)):
            read_more()
            continue
        if at == len(text):
            break
        if first and text[at] == "[" and not _CONVERSATION.match(text, at):
            first, in_list, at = False, True, at + 1
            continue
        if in_list and text[at] == "]":
            first, in_list, at = True, False, at + 1
            budget.skip()  # Or endless empty lists would never count.
            continue
        if crowded:
            check_json(f"{path}, line {line}", text, at)
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cut_short = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
            if cut_short and not ended:
                read_more()
                continue
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            later = text.count("\n", at, error.pos)
            cause += f" of line {line + later}" if later else ""
            raise problem(path, line, f"not valid JSON ({cause}). Repair this row.") from error
        except RecursionError as error:
            raise too_deep(f"{path}, line {line}") from error
        except ValueError as error:
            raise problem(path, line, f"{error}. Keep one of the two.") from error
        if end - at > MAX_ROW_CHARACTERS and file.strict:
            raise too_long(path, line)
        yield line, value
        first, line, at = False, line + text.count("\n", at, end), end
    if in_list:
        raise problem(path, line, "the list never ends, so the file is cut short. Copy it again.")
