"""From the `--data` option to examples: a file, a folder, a Hub data set or the built-in text."""

import re
from collections.abc import Iterator
from pathlib import Path

from qrotary_bench.data.columns import Columns, DataRow, find_columns, is_row
from qrotary_bench.data.csv_rows import csv_rows
from qrotary_bench.data.examples import Example, to_example
from qrotary_bench.data.files import FORMATS, chosen_files, file_format, suffix
from qrotary_bench.data.json_rows import json_rows
from qrotary_bench.data.reading import (
    MAX_COLUMNS,
    Budget,
    ReadOptions,
    Rules,
    Tally,
    too_many_columns,
)
from qrotary_bench.errors import InputError
from qrotary_bench.text_files import TextFile, rereadable

_ROWS_TO_FIND_COLUMNS = 100
_MOST_LAYOUTS = 256  # Sets of columns that are remembered.
_TOKENIZED_IN_VAIN = 16  # Such a row takes as long as this many that are skipped here.
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]*){0,2}")

Document = Iterator[str]  # Running text, in pieces.


def examples(
    data: str | None, options: ReadOptions, tally: Tally, held_out: bool, rules: Rules
) -> Iterator[Example | Document]:
    if data is None:
        tally.rows += 1
        yield iter([built_in_text()])
        return
    path, strict = Path(data).expanduser(), rules.version >= 3
    if path.exists():
        for name in chosen_files(path, tally, held_out, strict) if path.is_dir() else [path]:
            with rereadable(
                TextFile(name, options.encoding, tally.note_guess, strict=strict)
            ) as file:
                yield from _from_file(file, options, tally)
    elif _HUB_NAME.fullmatch(data) and suffix(path) not in FORMATS:
        from qrotary_bench.data.table_rows import hub_rows  # pyarrow is slow to import.

        rows = hub_rows(data, tally, held_out, strict)
        yield from _from_rows(rows, options, tally, Budget(data, enforced=strict))
    else:
        raise InputError(f"There is no file or folder {data}. Check the path.")


def _from_file(file: TextFile, options: ReadOptions, tally: Tally) -> Iterator[Example | Document]:
    tally.files += 1
    kind = file_format(file, options)
    if kind == "text":
        tally.rows += 1
        yield file.pieces()
        return
    budget = Budget(str(file.path), file.size, file.strict)
    if kind == "json":
        rows = json_rows(file, options, budget)
    elif kind in ("csv", "tsv"):
        rows = csv_rows(file, options, kind == "tsv", budget)
    else:
        from qrotary_bench.data.table_rows import table_rows  # pyarrow is slow to import.

        rows = table_rows(file, kind, budget)
    yield from _from_rows(rows, options, tally, budget)


def built_in_text() -> str:
    """Python's own help topics. Several repeat others, which would leak into the held-out part."""
    from pydoc_data.topics import topics

    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs))


def _from_rows(
    rows: Iterator[DataRow], options: ReadOptions, tally: Tally, budget: Budget
) -> Iterator[Example]:
    known: dict[tuple[str, ...], Columns] = {}
    seen: set[str] = set()
    # It lacks a field, if a whole row has all that it has and more.
    doubtful: DataRow | None = None

    def lacks_a_field(row: DataRow) -> bool:
        return any(row.fields.keys() < set(names) for names in known)

    for row in rows:
        tally.rows += 1
        if row.fields is not None and not isinstance(row.fields, dict):
            raise InputError(f"{row.where}: a row must be an object or a string. Repair this one.")
        names = tuple(row.fields or ())
        columns = known.get(names)
        if not columns and row.fields and any(v not in (None, "") for v in row.fields.values()):
            seen.update(names)
            if len(seen) > MAX_COLUMNS and budget.enforced:
                raise too_many_columns(row.where)
            if is_row(names, options):
                columns = find_columns(row.where, names, options)
                tally.columns = tuple(dict.fromkeys(tally.columns + columns.names))
                if len(known) < _MOST_LAYOUTS or not budget.enforced:
                    known[names] = columns
            elif not lacks_a_field(row):
                doubtful = doubtful or row
        if doubtful and (known or tally.rows > _ROWS_TO_FIND_COLUMNS):
            if not lacks_a_field(doubtful):
                break
            doubtful = None
        if not columns:
            tally.skip("a missing column")
        if not columns or not (example := to_example(row, columns, tally)):
            budget.skip()
            continue
        skipped = tally.skipped
        yield example
        if tally.skipped > skipped:
            budget.skip(_TOKENIZED_IN_VAIN)
        else:
            budget.keep(_characters(example))
    if doubtful:
        find_columns(doubtful.where, doubtful.fields, options)  # Raises, with the names to use.


def _characters(example: Example) -> int:
    values = (value for turn in example.turns for value in turn.message.values())
    return len(example.text) + sum(len(str(value)) for value in (example.variables, *values))
