"""Streaming rows from JSON: JSON Lines, a list, or values that follow one another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from qrotary_bench.data.columns import DataRow, RawNumber, has_known_layout, is_empty
from qrotary_bench.data.messages import is_turns
from qrotary_bench.data.reading import (
    ReadBudget,
    ReadOptions,
    check_json_size,
    check_nesting,
    may_exceed_max_values,
    too_deep,
)
from qrotary_bench.text_files import MAX_ROW_CHARACTERS, TextFile, line_error, row_too_long_error

# What may stand between rows: commas, comment lines, and the fence of a pasted Markdown block.
_GAP = re.compile(r"(?:[\s,]+|(?:```|//|#)[^\n]*\n|```\Z)*")
_CHAT_START = re.compile(
    r'\[\s*\{\s*("(content|value)"\s*:\s*"[^"\\]*(\\.[^"\\]*)*"\s*,\s*)?'
    r'"(role|from)"\s*:\s*"(system|developer|user|human)"'
)


def json_rows(file: TextFile, options: ReadOptions, budget: ReadBudget) -> Iterator[DataRow]:
    for index, (line, value) in enumerate(_stream_values(file, budget)):
        where = f"{file.path}, line {line}"
        check_nesting(where, value)
        rows = _unwrap_rows(value, options) if index == 0 else None
        if rows is not None:
            siblings = () if has_known_layout(value, options) else value.items()
            ignored = tuple(
                f"the file's {key}" for key, v in siblings if v is not rows and not is_empty(v)
            )
            for number, row in enumerate(rows, 1):
                yield DataRow(f"{file.path}, row {number}", _as_row(row), ignored)
        else:
            yield DataRow(where, _as_row(value))


def _as_row(value: object) -> object:
    if isinstance(value, list):
        return {"messages": value}
    return {"text": value} if type(value) is str else value


def _unwrap_rows(value: object, options: ReadOptions) -> list[Any] | None:
    """Return the rows of an object that wraps a list of them, or holds columns as pandas saves."""
    if not isinstance(value, dict) or not value:
        return None
    columns = [list(c.values()) if isinstance(c, dict) else c for c in value.values()]
    if not has_known_layout(value, options):
        lists = [item for item in value.values() if isinstance(item, list) and item]
        lists = [item for item in lists if isinstance(item[0], dict)]
        return lists[0] if len(lists) == 1 else None
    is_table = all(isinstance(c, list) and c and len(c) == len(columns[0]) for c in columns)
    if is_table and not any(map(is_turns, value.values())):
        if not any(isinstance(column[0], dict) for column in columns):
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def _dict_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in pairs:
        if row.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} appears twice")
    return row


def _stream_values(file: TextFile, budget: ReadBudget) -> Iterator[tuple[int, Any]]:
    """Yield top-level values with their line numbers. A list that opens the file yields items."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_dict_without_conflicts,
        parse_int=RawNumber,
        parse_float=RawNumber,
        parse_constant=lambda _: None,
    )
    path, source, text, at, line = file.path, file.chunks(), "", 0, 1
    first, in_list, ended, check_size = True, False, False, False

    def read_more() -> None:
        nonlocal text, at, ended, check_size
        text, at = text[at:], 0
        if len(text) > MAX_ROW_CHARACTERS:
            raise row_too_long_error(path, line)
        goal = min(2 * len(text), MAX_ROW_CHARACTERS)  # Doubling parses a long row in linear time.
        pieces, size = [text], len(text)
        while not ended and size <= goal:
            pieces.append(piece := next(source, ""))
            size, ended = size + len(piece), not piece
            budget.count_read(len(piece))
        text = "".join(pieces)
        check_size = file.strict and may_exceed_max_values(text)  # Legacy: no limit on values.

    while True:
        gap = _GAP.match(text, at).end()  # type: ignore[union-attr]
        lines = text.count("\n", at, gap)
        line, at = line + lines, gap
        if lines > 1:
            budget.count_skipped(lines - 1)
        # The buffer may end inside a comment.
        if not ended and (len(text) - at < 256 or text.startswith(("```", "//", "#"), at)):
            read_more()
            continue
        if at == len(text):
            break
        if first and text[at] == "[" and not _CHAT_START.match(text, at):
            first, in_list, at = False, True, at + 1
            continue
        if in_list and text[at] == "]":
            first, in_list, at = True, False, at + 1
            budget.count_skipped()  # Otherwise endless empty lists would reach no limit.
            continue
        if check_size:
            check_json_size(f"{path}, line {line}", text, at)
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            incomplete = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
            if incomplete and not ended:
                read_more()
                continue
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            later = text.count("\n", at, error.pos)
            cause += f" of line {line + later}" if later else ""
            raise line_error(path, line, f"not valid JSON ({cause}). Repair this row.") from error
        except RecursionError as error:
            raise too_deep(f"{path}, line {line}") from error
        except ValueError as error:
            raise line_error(path, line, f"{error}. Keep one of the two.") from error
        if end - at > MAX_ROW_CHARACTERS and file.strict:  # Legacy: only `read_more` checked this.
            raise row_too_long_error(path, line)
        yield line, value
        first, line, at = False, line + text.count("\n", at, end), end
    if in_list:
        raise line_error(
            path, line, "the list never ends, so the file is truncated. Copy it again."
        )
