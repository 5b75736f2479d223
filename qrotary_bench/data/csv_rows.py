"""Rows from CSV and TSV as spreadsheets save them. A file that reads in two ways is refused."""

import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from qrotary_bench.data.columns import DataRow, find_columns, is_known, is_row, plain_name
from qrotary_bench.data.reading import (
    MAX_COLUMNS,
    MAX_VALUES,
    Budget,
    ReadOptions,
    too_many_columns,
    too_many_values,
)
from qrotary_bench.errors import InputError
from qrotary_bench.text_files import MAX_ROW_CHARACTERS, TextFile, problem, too_long

# The records of a CSV or TSV file, refused wherever they could be read in two ways.

SEPARATORS = ",;\t|"
_NAME_LENGTH = 64


class Table(NamedTuple):
    skipped: int  # Lines above the header.
    header: list[str]
    dialect: dict[str, Any]

    @property
    def separator(self) -> str:
        return self.dialect["delimiter"]

    @property
    def has_quoting(self) -> bool:
        return "quoting" not in self.dialect


class Record(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]  # As they stand in the file.


def records(file: TextFile, lines: Iterable[str], table: Table, budget: Budget) -> Iterator[Record]:
    """Those that are not empty. `lines` begin with the header."""
    taken: list[str] = []
    line, separator = table.skipped + 1, table.separator

    def within_limits() -> Iterator[str]:
        size = separators = 0
        for text in lines:
            if not taken:
                size = separators = 0
            size, separators = size + len(text), separators + text.count(separator)
            taken.append(text)
            if size > MAX_ROW_CHARACTERS:
                raise too_long(file.path, line)
            if separators + len(taken) > MAX_VALUES and budget.enforced:
                raise too_many_values(f"{file.path}, line {line}")
            budget.read(len(text))
            yield text

    try:
        for cells in csv.reader(within_limits(), strict=True, **table.dialect):
            if "".join(cells).strip() in ("", "```"):
                budget.skip()
            else:
                yield Record(line, cells, taken)
            line, taken = line + len(taken), []
    except csv.Error as error:
        cause = f"a quoted cell is not closed properly ({error})."
        raise problem(file.path, line, f'{cause} Write a quote inside a cell as "".') from error


def is_misquoted(found: Iterable[Record], table: Table) -> bool:
    """Whether quotes stand bare within cells, and no cell is in quotes because it has to be."""
    quoted = [record for record in found if any('"' in line for line in record.lines)]
    return any(_has_bare_quote(r) for r in quoted) and not any(
        _shows_quoting(r, table) or any(table.separator in cell for cell in r.cells) for r in quoted
    )


class Doubts:
    """The dialect comes from a file's start. This holds each later record against it."""

    def __init__(self, file: TextFile, table: Table, needed: tuple[str, ...], size: int) -> None:
        self._file, self._table, self._size = file, table, size
        self._names = [plain_name(name) for name in table.header]
        self._needed = set(needed if len(needed) > 1 else filter(None, self._names))
        self._opened: int | None = None  # The line before, if it leaves a quotation open.
        self._bare = self._stripped = False

    def is_header(self, record: Record) -> bool:
        """Files that were joined have one each. One that differs is refused."""
        cells = record.cells
        if cells == self._table.header:
            return True
        if len(self._needed) < 2 or max(map(len, cells)) > _NAME_LENGTH:
            return False
        if len(cells) == 1:
            cells = re.split(f'"?[{SEPARATORS}]"?', cells[0])
        names = [plain_name(cell) for cell in cells]
        if not self._needed <= set(names):
            return False
        if cells is record.cells and names == self._names:
            return True
        raise self._problem(
            record.line,
            "a second header has other columns or another separator than the first. Put each "
            "table in a file of its own, and give their folder.",
        )

    def check(self, record: Record) -> None:
        table, width = self._table, len(self._table.header)
        if len(record.cells) == 1 < width:
            for other in SEPARATORS.replace(table.separator, ""):
                if _is_full(record.cells[0].split(other), width, spaced=False):
                    cause = f"the row is split by {other!r}, but the header by {table.separator!r}."
                    raise self._problem(record.line, f"{cause} Use one separator.")
        if not table.has_quoting:
            self._check_unquoted(record)
        elif '"' in record.lines[0]:
            self._check_quoted(record)

    def _check_unquoted(self, record: Record) -> None:
        opens = any(cell.startswith('"') and cell.count('"') % 2 for cell in record.cells)
        is_short = len(record.cells) < len(self._table.header)
        if is_short and (line := self._opened or (opens and record.line)):
            raise self._problem(
                line,
                "a quoted cell seems to go on in the next line, but other quotes in this file are "
                'not escaped. Write each quote inside a cell as "", or save it as JSON Lines.',
            )
        self._opened = record.line if opens else None

    def _check_quoted(self, record: Record) -> None:
        table = self._table
        if _could_be_rows(record, table):
            if not self._quotes_cells:
                last = record.line + len(record.lines) - 1
                raise self._problem(
                    record.line,
                    f"a quote opens here and closes in line {last}, with what look like other "
                    "cells between. If they are, put each cell that holds a quote in quotes, and "
                    'double its own ("""I came."). If it is one cell, put the header\'s names in '
                    "quotes too. Or save the data as JSON Lines.",
                )
        elif table.separator == "\t" and len(record.lines) == 1:
            raw = record.lines[0].rstrip("\n").split("\t")
            self._bare |= _has_bare_quote(record)
            self._stripped |= len(raw) == len(record.cells) and any(c[:1] == '"' for c in raw)
            if self._bare and self._stripped and not self._quotes_cells:
                raise self._problem(
                    record.line,
                    "some cells are in quotes and others hold bare ones, so the quotes may be "
                    'text. Write each quote inside a cell as "", or save the data as JSON Lines.',
                )

    @functools.cached_property
    def _quotes_cells(self) -> bool:
        """Whether anything in the whole file shows that its writer quotes cells."""
        file, table = self._file, self._table
        lines = itertools.islice(file.lines(), table.skipped, None)
        found = records(file, lines, table, budget := Budget(str(file.path), self._size))
        if next(found).lines[0].startswith('"'):
            return True
        balance = joined = 0
        for record in found:
            if _shows_quoting(record, table):
                return True
            budget.keep(sum(map(len, record.cells)))
            joined += len(record.lines) > 1
            balance += 1 if len(record.lines) > 1 else -1
        return joined > 2 and balance > 0  # Quotations do not join most of a file's rows.

    def _problem(self, line: int, cause: str) -> InputError:
        return problem(self._file.path, line, cause)


def _could_be_rows(record: Record, table: Table) -> bool:
    """Whether it joins what, with its quotes taken for text, would be whole rows or cells."""
    width = len(table.header)
    if width == 1 or (len(record.lines) == 1 and len(record.cells) >= width):
        return False
    rows = [line.rstrip("\n").split(table.separator) for line in record.lines if line.strip()]
    if any(len(row) > width for row in rows):
        return False
    if 1 < len(rows[0]) == len(record.cells):  # Rows may leave out their last cells.
        width = len(rows[0])
    spaced = table.dialect["skipinitialspace"] or table.separator == "\t"
    # A tab that begins a line is an indent, unless the first row begins so too.
    full = [row for row in rows if _is_full(row, width, spaced) and (row[0] or not rows[0][0])]
    return 3 * len(full) >= 2 * len(rows)


def _is_full(cells: list[str], width: int, spaced: bool) -> bool:
    """A comma is one of prose if a space follows, or if it is the only one and ends the line."""
    is_prose = cells[1:] == [""] or any(cell.startswith(" ") for cell in cells[1:])
    return len(cells) == width and (spaced or not is_prose)


def _shows_quoting(record: Record, table: Table) -> bool:
    """Whether it has an escaped quote, or lines that only quoting makes a row of."""
    if len(record.lines) > 1 and not _could_be_rows(record, table):
        return True
    raw = "".join(record.lines)
    return '""' in raw and any('"' in cell and _escaped(cell) in raw for cell in record.cells)


def _has_bare_quote(record: Record) -> bool:
    raw = "".join(record.lines)
    return any('"' in cell and _escaped(cell) not in raw for cell in record.cells)


def _escaped(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


# Rows from CSV and TSV as spreadsheets save them. Every cell stays text.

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
