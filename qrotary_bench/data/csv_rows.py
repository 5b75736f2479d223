"""Reading rows from CSV and TSV as spreadsheets save them. Every cell stays text.

The header and the dialect are detected from the file's start, and each later record is checked
against them. A file that could be parsed in two ways is refused.
"""

import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from qrotary_bench.data.columns import (
    DataRow,
    find_columns,
    has_known_layout,
    is_known_column,
    normalize_name,
)
from qrotary_bench.data.reading import (
    MAX_COLUMNS,
    MAX_VALUES,
    ReadBudget,
    ReadOptions,
    too_many_columns,
    too_many_values,
)
from qrotary_bench.errors import InputError
from qrotary_bench.text_files import MAX_ROW_CHARACTERS, TextFile, line_error, row_too_long_error

_SEPARATORS = ",;\t|"
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 500, 2**21
_MAX_TITLE_LINES = 30
_MAX_NAME_LENGTH = 64
_WIDE = 64  # From this many columns on, rows omit the empty cells of unknown columns.


class _Table(NamedTuple):
    offset: int  # The number of lines above the header.
    header: list[str]
    dialect: dict[str, Any]

    @property
    def separator(self) -> str:
        return self.dialect["delimiter"]

    @property
    def has_quoting(self) -> bool:
        return "quoting" not in self.dialect


class _Record(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]  # Unparsed. A quoted cell may span several.


def csv_rows(
    file: TextFile, options: ReadOptions, prefer_tabs: bool, budget: ReadBudget
) -> Iterator[DataRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    path, (blanks, sample) = file.path, _read_sample(file, budget)
    if not sample:
        return
    table = _detect_table(file, blanks, sample, options, "\t,;|" if prefer_tabs else _SEPARATORS)
    needed = find_columns(f"{path}, line {table.offset + 1}", table.header, options).names
    checker = _AmbiguityChecker(file, table, needed, budget.size)
    names = [name if name.strip() else f"number {n}" for n, name in enumerate(table.header, 1)]
    width = len(table.header)
    empty = {name: "" for name in names if width < _WIDE or is_known_column(name, options)}
    for record in _parse(file, itertools.islice(file.lines(), table.offset, None), table, budget):
        line, cells, _ = record
        # Legacy: before version 3, only an exact copy of the header counted as one.
        if checker.is_header(record) if file.strict else cells == table.header:
            budget.count_skipped()
            continue
        if _is_too_wide(file, cells, table):
            cause = f"the row has {len(cells)} cells, but the header has {width}."
            remedy = f"Put quotes around any cell that holds {table.separator!r}."
            raise line_error(path, line, f"{cause} {remedy}")
        if file.strict:  # Legacy: before version 3, an ambiguous record was accepted.
            checker.check(record)
        fields = {n: cell for n, cell in zip(names, cells, strict=False) if cell or n in empty}
        yield DataRow(f"{path}, line {line}", {**empty, **fields})


def _parse(
    file: TextFile, lines: Iterable[str], table: _Table, budget: ReadBudget
) -> Iterator[_Record]:
    """Yield the non-empty records of `lines`, which begin with the header."""
    consumed: list[str] = []
    line, separator = table.offset + 1, table.separator

    def within_limits() -> Iterator[str]:
        size = separators = 0
        for text in lines:
            if not consumed:
                size = separators = 0
            size, separators = size + len(text), separators + text.count(separator)
            consumed.append(text)
            if size > MAX_ROW_CHARACTERS:
                raise row_too_long_error(file.path, line)
            if separators + len(consumed) > MAX_VALUES and budget.enforced:  # Legacy: no limit.
                raise too_many_values(f"{file.path}, line {line}")
            budget.count_read(len(text))
            yield text

    try:
        for cells in csv.reader(within_limits(), strict=True, **table.dialect):
            if "".join(cells).strip() in ("", "```"):
                budget.count_skipped()
            else:
                yield _Record(line, cells, consumed)
            line, consumed = line + len(consumed), []
    except csv.Error as error:
        cause = f"a quoted cell is not closed properly ({error})."
        raise line_error(file.path, line, f'{cause} Write a quote inside a cell as "".') from error


def _read_sample(file: TextFile, budget: ReadBudget) -> tuple[int, list[str]]:
    """Return the number of leading blank lines, and the first lines after them."""
    blanks, remaining, sample = 0, _SAMPLE_CHARACTERS, list[str]()
    for line in file.lines():
        if not sample and line.isspace():
            blanks += 1
            budget.count_skipped()
            continue
        sample.append(line[:remaining])
        remaining -= len(line)
        if remaining <= 0 or len(sample) == _SAMPLE_LINES:
            break
    return blanks, sample


def _detect_table(
    file: TextFile, blanks: int, sample: list[str], options: ReadOptions, separators: str
) -> _Table:
    """Find the dialect, and the record that names known columns. A title may stand above it."""
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0]):
        separators = declared[1]
    tables, quoted = [], _lines_inside_quotes(sample, separators)
    for offset, line in enumerate(sample[:_MAX_TITLE_LINES]):
        for separator in separators if offset not in quoted else ():
            spaced = f"{separator} " in line
            dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced}
            # Many tab-separated files have no quoting.
            unquoted = [{**dialect, "quoting": csv.QUOTE_NONE}] * (separator == "\t")
            for candidate in (dialect, *unquoted):
                header = next(csv.reader(sample[offset:], **candidate), [])
                if len(header) <= MAX_COLUMNS:
                    tables.append(_Table(offset, header, candidate))
                elif not offset:
                    raise too_many_columns(f"{file.path}, line {blanks + 1}")
    known = [table for table in tables if has_known_layout(table.header, options)]
    if not known:
        widest = max(tables, key=lambda table: (_width(table), -table.offset))
        find_columns(f"{file.path}, line {blanks + widest.offset + 1}", widest.header, options)
        remedy = "Add a header such as prompt,answer."
        raise line_error(file.path, 1, f"no line names the columns. {remedy}")
    first = known[0]
    # A title can be one word that is also a column's name.
    plausible = [t for t in known if t.offset == first.offset or _has_split_rows(sample, t)]
    best = max(plausible, key=_width) if _width(first) == 1 else first
    ties = [t for t in known if t.offset == best.offset and _width(t) == _width(best)]
    table = next((tie for tie in ties if _fits_sample(file, sample, tie)), best)
    return table._replace(offset=blanks + table.offset)


def _lines_inside_quotes(sample: list[str], separators: str) -> set[int]:
    """Return the indices of the lines that continue a quoted cell. The sample may end in one."""
    text, seps = "".join(sample), re.escape(separators)
    quoted = re.finditer(rf'(?m)(?:^|[{seps}]) *"[^"]*(?:""[^"]*)*(?:"(?=[{seps}]|$)|\Z)', text)
    limit = sum(map(len, sample[:_MAX_TITLE_LINES]))
    cells = (c for c in itertools.takewhile(lambda c: c.start() < limit, quoted) if "\n" in c[0])
    ends = ((text.count("\n", 0, c.start()), text.count("\n", 0, c.end())) for c in cells)
    return {line for first, last in ends for line in range(first + 1, last + 1)}


def _width(table: _Table) -> int:
    return sum(bool(cell.strip()) for cell in table.header)


def _has_split_rows(sample: list[str], table: _Table) -> bool:
    """Return whether most rows have several cells. If not, the header is prose in one column."""
    _, *rows = filter(any, csv.reader(sample[table.offset :], **table.dialect))
    return sum(len(cells) > 1 for cells in rows) > 2 / 3 * len(rows)


def _fits_sample(file: TextFile, sample: list[str], table: _Table) -> bool:
    """Test a dialect on the rows. A header shows no quoting, and with one column no separator."""
    records: list[_Record] = []
    try:
        for record in _parse(file, sample[table.offset :], table, ReadBudget(str(file.path))):
            if any(record.cells[len(table.header) :]) or _is_too_wide(file, record.cells, table):
                return False
            records.append(record)
    except InputError as error:  # The sample may end inside a quoted cell.
        return "end of data" in str(error)
    # Legacy: before version 3, a TSV's quotes were syntax whenever they parsed.
    may_be_text = file.strict and table.separator == "\t" and table.has_quoting
    return not (may_be_text and _quotes_are_text(records, table))


def _is_too_wide(file: TextFile, cells: list[str], table: _Table) -> bool:
    """Allow trailing empty cells, except with one column, where a trailing separator is text."""
    if len(table.header) == 1 and file.strict:  # Legacy: before version 3, it was dropped.
        return len(cells) > 1
    return any(cell.strip() for cell in cells[len(table.header) :])


class _AmbiguityChecker:
    """Refuses a record that casts doubt on the dialect that was detected at the file's start."""

    def __init__(self, file: TextFile, table: _Table, needed: tuple[str, ...], size: int) -> None:
        self._file, self._table, self._size = file, table, size
        self._names = [normalize_name(name) for name in table.header]
        self._needed = set(needed if len(needed) > 1 else filter(None, self._names))
        self._open_quote: int | None = None  # The previous line, if it leaves a quote open.
        self._saw_bare_quote = self._saw_quoted_cell = False

    def is_header(self, record: _Record) -> bool:
        """Detect a repeated header, as concatenated files have. Refuse one that differs."""
        cells = record.cells
        if cells == self._table.header:
            return True
        if len(self._needed) < 2 or max(map(len, cells)) > _MAX_NAME_LENGTH:
            return False
        if len(cells) == 1:
            cells = re.split(f'"?[{_SEPARATORS}]"?', cells[0])
        names = [normalize_name(cell) for cell in cells]
        if not self._needed <= set(names):
            return False
        if cells is record.cells and names == self._names:
            return True
        raise self._error(
            record.line,
            "a second header has other columns or another separator than the first. Put each "
            "table in a file of its own, and give their folder.",
        )

    def check(self, record: _Record) -> None:
        table, width = self._table, len(self._table.header)
        if len(record.cells) == 1 < width:
            for other in _SEPARATORS.replace(table.separator, ""):
                if _is_full_row(record.cells[0].split(other), width, spaced=False):
                    cause = f"the row is split by {other!r}, but the header by {table.separator!r}."
                    raise self._error(record.line, f"{cause} Use one separator.")
        if not table.has_quoting:
            self._check_unquoted(record)
        elif '"' in record.lines[0]:
            self._check_quoted(record)

    def _check_unquoted(self, record: _Record) -> None:
        opens = any(cell.startswith('"') and cell.count('"') % 2 for cell in record.cells)
        is_short = len(record.cells) < len(self._table.header)
        if is_short and (line := self._open_quote or (opens and record.line)):
            raise self._error(
                line,
                "a quoted cell seems to continue on the next line, but this file's other quotes "
                'are not escaped. Write each quote inside a cell as "", or save it as JSON Lines.',
            )
        self._open_quote = record.line if opens else None

    def _check_quoted(self, record: _Record) -> None:
        table = self._table
        if _could_be_several_rows(record, table):
            if not self._file_uses_quoting:
                last = record.line + len(record.lines) - 1
                raise self._error(
                    record.line,
                    f"a quote opens here and closes in line {last}, with what look like other "
                    "cells between. If they are, put each cell that holds a quote in quotes, and "
                    'double the inner ones ("""I came."). If it is one cell, put the header\'s '
                    "names in quotes too. Or save the data as JSON Lines.",
                )
        elif table.separator == "\t" and len(record.lines) == 1:
            raw = record.lines[0].rstrip("\n").split("\t")
            self._saw_bare_quote |= _has_bare_quote(record)
            self._saw_quoted_cell |= len(raw) == len(record.cells) and '"' in (c[:1] for c in raw)
            if self._saw_bare_quote and self._saw_quoted_cell and not self._file_uses_quoting:
                raise self._error(
                    record.line,
                    "some cells are quoted and others hold unescaped quotes, so the quotes may be "
                    'text. Write each quote inside a cell as "", or save the data as JSON Lines.',
                )

    @functools.cached_property
    def _file_uses_quoting(self) -> bool:
        """Whether anything in the whole file shows that its writer quotes cells."""
        file, table = self._file, self._table
        lines = itertools.islice(file.lines(), table.offset, None)
        records = _parse(file, lines, table, budget := ReadBudget(str(file.path), self._size))
        if next(records).lines[0].startswith('"'):
            return True
        balance = multiline = 0
        for record in records:
            if _proves_quoting(record, table):
                return True
            budget.count_kept(sum(map(len, record.cells)))
            multiline += len(record.lines) > 1
            balance += 1 if len(record.lines) > 1 else -1
        return multiline > 2 and balance > 0  # Quotes in prose would not join most of the rows.

    def _error(self, line: int, cause: str) -> InputError:
        return line_error(self._file.path, line, cause)


def _quotes_are_text(records: Iterable[_Record], table: _Table) -> bool:
    """Return whether cells hold unescaped quotes, and no cell is quoted because it has to be."""
    quoted = [record for record in records if any('"' in line for line in record.lines)]
    return any(_has_bare_quote(r) for r in quoted) and not any(
        _proves_quoting(r, table) or any(table.separator in c for c in r.cells) for r in quoted
    )


def _could_be_several_rows(record: _Record, table: _Table) -> bool:
    """Return whether a record's quotes join what would be whole rows or cells if they were text."""
    width = len(table.header)
    if width == 1 or (len(record.lines) == 1 and len(record.cells) >= width):
        return False
    rows = [line.rstrip("\n").split(table.separator) for line in record.lines if line.strip()]
    if any(len(row) > width for row in rows):
        return False
    if 1 < len(rows[0]) == len(record.cells):  # Rows may leave out their last cells.
        width = len(rows[0])
    spaced = table.dialect["skipinitialspace"] or table.separator == "\t"
    # A tab that begins a line is an indent, unless the first row begins with one too.
    full = [row for row in rows if _is_full_row(row, width, spaced) and (row[0] or not rows[0][0])]
    return 3 * len(full) >= 2 * len(rows)


def _is_full_row(cells: list[str], width: int, spaced: bool) -> bool:
    # A comma is punctuation if a space follows it, or if it is the only one and ends the line.
    is_prose = cells[1:] == [""] or any(cell.startswith(" ") for cell in cells[1:])
    return len(cells) == width and (spaced or not is_prose)


def _proves_quoting(record: _Record, table: _Table) -> bool:
    """Return whether a record has an escaped quote, or lines that form a row only by quoting."""
    if len(record.lines) > 1 and not _could_be_several_rows(record, table):
        return True
    raw = "".join(record.lines)
    return '""' in raw and any('"' in cell and _quote(cell) in raw for cell in record.cells)


def _has_bare_quote(record: _Record) -> bool:
    raw = "".join(record.lines)
    return any('"' in cell and _quote(cell) not in raw for cell in record.cells)


def _quote(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'
