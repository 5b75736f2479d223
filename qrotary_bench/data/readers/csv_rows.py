"""Rows from CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from qrotary_bench.data.cells import DataRow
from qrotary_bench.data.columns import find_columns, is_row
from qrotary_bench.data.options import ReadOptions
from qrotary_bench.errors import InputError
from qrotary_bench.text_files import MAX_ROW_CHARACTERS, TextFile, problem

_SAMPLE_LINES = 500
_TITLE_LINES = 30


class _Table(NamedTuple):
    skipped: int  # Lines above the header.
    header: list[str]
    dialect: dict[str, Any]


def csv_rows(file: TextFile, options: ReadOptions, tabs: bool) -> Iterator[DataRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    path, source = file.path, file.lines()
    sample = list(itertools.islice(source, _SAMPLE_LINES))
    if not any(line.strip() for line in sample):
        return
    table = _find_table(path, sample, options, "\t,;|" if tabs else ",;\t|")
    names = [name if name.strip() else f"number {n}" for n, name in enumerate(table.header, 1)]
    width = len(table.header)
    for line, cells in _records(path, itertools.chain(sample[table.skipped :], source), table):
        if cells == table.header or "".join(cells).strip() in ("", "```"):
            continue
        if any(cell.strip() for cell in cells[width:]):
            separator = table.dialect["delimiter"]
            cause = f"the row has {len(cells)} cells, but the header has {width}."
            raise problem(
                path, line, f"{cause} Put quotes around any cell that holds {separator!r}."
            )
        cells += [""] * (width - len(cells))
        yield DataRow(f"{path}, line {line}", dict(zip(names, cells, strict=False)))


def _records(path: Path, source: Iterable[str], table: _Table) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(source, strict=True, **table.dialect)
    while True:
        line = table.skipped + reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"a quoted cell is not closed properly ({error})."
            raise problem(path, line, f'{cause} Write a quote inside a cell as "".') from error


def _find_table(path: Path, sample: list[str], options: ReadOptions, separators: str) -> _Table:
    """The header is the record that names the columns. A title may stand above it."""
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0]):
        separators = declared[1]
    tables, quoted = [], _inside_quotes(sample, separators)
    for skipped, line in enumerate(sample[:_TITLE_LINES]):
        for separator in separators if skipped not in quoted else ():
            spaced = f"{separator} " in line
            dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced}
            # Many tab-separated files know no quoting.
            unquoted = [{**dialect, "quoting": csv.QUOTE_NONE}] * (separator == "\t")
            for tried in (dialect, *unquoted):
                header = next(csv.reader(sample[skipped:], **tried), [])
                tables.append(_Table(skipped, header, tried))
    named = [table for table in tables if is_row(table.header, options)]
    if not named:
        widest = max(tables, key=lambda table: (_width(table), -table.skipped))
        find_columns(f"{path}, line {widest.skipped + 1}", widest.header, options)
        raise problem(path, 1, "no line names the columns. Add a header such as prompt,answer.")
    first = named[0]
    # A title can be one word that is also a column's name.
    wider = [t for t in named if t.skipped == first.skipped or _has_rows(sample, t)]
    best = max(wider, key=_width) if _width(first) == 1 else first
    rivals = [t for t in named if t.skipped == best.skipped and _width(t) == _width(best)]
    table = next((rival for rival in rivals if _fits(path, sample, rival)), best)
    find_columns(f"{path}, line {table.skipped + 1}", table.header, options)
    return table


def _inside_quotes(sample: list[str], separators: str) -> set[int]:
    """The lines that go on with a quoted cell. The sample may end inside one."""
    text, apart = "".join(sample), re.escape(separators)
    cells = re.finditer(rf'(?m)(?:^|[{apart}]) *"[^"]*(?:""[^"]*)*(?:"(?=[{apart}]|$)|\Z)', text)
    ends = ((text.count("\n", 0, c.start()), text.count("\n", 0, c.end())) for c in cells)
    return {line for first, last in ends for line in range(first + 1, last + 1)}


def _width(table: _Table) -> int:
    return sum(bool(cell.strip()) for cell in table.header)


def _has_rows(sample: list[str], table: _Table) -> bool:
    """Or it is only a line of prose in a table of one column."""
    _, *rows = filter(any, csv.reader(sample[table.skipped :], **table.dialect))
    return sum(len(cells) > 1 for cells in rows) > 2 / 3 * len(rows)


def _fits(path: Path, sample: list[str], table: _Table) -> bool:
    """A header of one column does not show its separator, so the rows must."""
    try:
        for _, cells in _records(path, sample[table.skipped :], table):
            if any(cells[len(table.header) :]):
                return False
    except InputError as error:  # The sample may well end inside a quoted cell.
        return "end of data" in str(error)
    return True
