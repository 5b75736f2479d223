"""Rows from CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from qrotary_bench.data.cells import DataRow
from qrotary_bench.data.columns import find_columns, is_known, is_row
from qrotary_bench.data.limits import MAX_COLUMNS, Budget, too_many_columns
from qrotary_bench.data.options import ReadOptions
from qrotary_bench.data.readers.csv_records import (
    SEPARATORS,
    Doubts,
    Record,
    Table,
    is_misquoted,
    records,
)
from qrotary_bench.errors import InputError
from qrotary_bench.text_files import MAX_ROW_CHARACTERS, TextFile, problem

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 500, 2**21
_TITLE_LINES = 30
_WIDE = 64  # Columns, from which on empty cells are not passed on.


def csv_rows(file: TextFile, options: ReadOptions, tabs: bool, budget: Budget) -> Iterator[DataRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    path, (above, sample) = file.path, _sample(file, budget)
    if not sample:
        return
    table = _find_table(file, above, sample, options, "\t,;|" if tabs else SEPARATORS)
    needed = find_columns(f"{path}, line {table.skipped + 1}", table.header, options).names
    doubts = Doubts(file, table, needed, budget.size)
    names = [name if name.strip() else f"number {n}" for n, name in enumerate(table.header, 1)]
    width = len(table.header)
    empty = {name: "" for name in names if width < _WIDE or is_known(name, options)}
    for record in records(file, itertools.islice(file.lines(), table.skipped, None), table, budget):
        line, cells, _ = record
        if doubts.is_header(record) if file.strict else cells == table.header:
            budget.skip()
            continue
        if _is_too_wide(file, cells, table):
            cause = f"the row has {len(cells)} cells, but the header has {width}."
            raise problem(
                path, line, f"{cause} Put quotes around any cell that holds {table.separator!r}."
            )
        if file.strict:
            doubts.check(record)
        fields = (
            field for field in zip(names, cells, strict=False) if field[1] or field[0] in empty
        )
        yield DataRow(f"{path}, line {line}", {**empty, **dict(fields)})


def _sample(file: TextFile, budget: Budget) -> tuple[int, list[str]]:
    """How many blank lines the file begins with, and the first lines after them."""
    above, left, sample = 0, _SAMPLE_CHARACTERS, list[str]()
    for line in file.lines():
        if not sample and line.isspace():
            above += 1
            budget.skip()
            continue
        sample.append(line[:left])
        left -= len(line)
        if left <= 0 or len(sample) == _SAMPLE_LINES:
            break
    return above, sample


def _is_too_wide(file: TextFile, cells: list[str], table: Table) -> bool:
    """Empty cells may follow a row, but in one column a separator at the end is text."""
    if len(table.header) == 1 and file.strict:
        return len(cells) > 1
    return any(cell.strip() for cell in cells[len(table.header) :])


def _find_table(
    file: TextFile, above: int, sample: list[str], options: ReadOptions, separators: str
) -> Table:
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
                if len(header) <= MAX_COLUMNS:
                    tables.append(Table(skipped, header, tried))
                elif not skipped:
                    raise too_many_columns(f"{file.path}, line {above + 1}")
    named = [table for table in tables if is_row(table.header, options)]
    if not named:
        widest = max(tables, key=lambda table: (_width(table), -table.skipped))
        find_columns(f"{file.path}, line {above + widest.skipped + 1}", widest.header, options)
        raise problem(
            file.path, 1, "no line names the columns. Add a header such as prompt,answer."
        )
    first = named[0]
    # A title can be one word that is also a column's name.
    wider = [t for t in named if t.skipped == first.skipped or _has_rows(sample, t)]
    best = max(wider, key=_width) if _width(first) == 1 else first
    rivals = [t for t in named if t.skipped == best.skipped and _width(t) == _width(best)]
    table = next((rival for rival in rivals if _fits(file, sample, rival)), best)
    return table._replace(skipped=above + table.skipped)


def _inside_quotes(sample: list[str], separators: str) -> set[int]:
    """The lines that go on with a quoted cell. The sample may end inside one."""
    text, apart = "".join(sample), re.escape(separators)
    found = re.finditer(rf'(?m)(?:^|[{apart}]) *"[^"]*(?:""[^"]*)*(?:"(?=[{apart}]|$)|\Z)', text)
    titles = sum(map(len, sample[:_TITLE_LINES]))
    cells = (c for c in itertools.takewhile(lambda c: c.start() < titles, found) if "\n" in c[0])
    ends = ((text.count("\n", 0, c.start()), text.count("\n", 0, c.end())) for c in cells)
    return {line for first, last in ends for line in range(first + 1, last + 1)}


def _width(table: Table) -> int:
    return sum(bool(cell.strip()) for cell in table.header)


def _has_rows(sample: list[str], table: Table) -> bool:
    """Or it is only a line of prose in a table of one column."""
    _, *rows = filter(any, csv.reader(sample[table.skipped :], **table.dialect))
    return sum(len(cells) > 1 for cells in rows) > 2 / 3 * len(rows)


def _fits(file: TextFile, sample: list[str], table: Table) -> bool:
    """A header shows neither the quoting nor, if it has one column, the separator. Rows must."""
    found: list[Record] = []
    try:
        for record in records(file, sample[table.skipped :], table, Budget(str(file.path))):
            if any(record.cells[len(table.header) :]) or _is_too_wide(file, record.cells, table):
                return False
            found.append(record)
    except InputError as error:  # The sample may well end inside a quoted cell.
        return "end of data" in str(error)
    may_be_text = file.strict and table.separator == "\t" and table.has_quoting
    return not (may_be_text and is_misquoted(found, table))
