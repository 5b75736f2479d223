"""Reading the examples that `--data` names: a file, a folder, a Hub data set or built-in data."""

import re
from collections.abc import Iterator
from pathlib import Path

from qrotary_bench.data.columns import Columns, DataRow, find_columns, has_known_layout
from qrotary_bench.data.csv_rows import csv_rows
from qrotary_bench.data.examples import Example, to_example
from qrotary_bench.data.files import FORMATS, data_suffix, detect_format, select_files
from qrotary_bench.data.json_rows import json_rows
from qrotary_bench.data.reading import (
    MAX_COLUMNS,
    ReadBudget,
    ReadOptions,
    ReadStats,
    Rules,
    too_many_columns,
)
from qrotary_bench.errors import InputError
from qrotary_bench.text_files import TextFile, rereadable

_ROWS_TO_FIND_COLUMNS = 100
_MAX_CACHED_LAYOUTS = 256
_LATE_SKIP_COST = 16  # A row that is skipped after tokenizing takes as long as this many others.
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]*){0,2}")

# Short functions of Python's standard library, each with its entry in an API reference to write.
BUILT_IN_EXAMPLES_FILE = str(Path(__file__).parent / "built_in" / "examples.jsonl")

Document = Iterator[str]  # A plain text file, streamed in pieces.


def read_examples(
    data: str | None, options: ReadOptions, stats: ReadStats, held_out: bool, rules: Rules
) -> Iterator[Example | Document]:
    if data is None:
        stats.rows += 1
        yield iter([built_in_text()])
        return
    # Legacy: before version 3, reading was not `strict`: it had fewer limits and refusals.
    path, strict = Path(data).expanduser(), rules.version >= 3
    if path.exists():
        for name in select_files(path, stats, held_out, strict) if path.is_dir() else [path]:
            source = TextFile(name, options.encoding, stats.add_guessed_encoding, strict=strict)
            with rereadable(source) as file:
                yield from _from_file(file, options, stats)
    elif _HUB_NAME.fullmatch(data) and data_suffix(path) not in FORMATS:
        from qrotary_bench.data.table_rows import hub_rows  # pyarrow is slow to import.

        rows = hub_rows(data, stats, held_out, strict)
        yield from _from_rows(rows, options, stats, ReadBudget(data, enforced=strict))
    else:
        raise InputError(f"There is no file or folder {data}. Check the path.")


def built_in_text() -> str:
    """Return Python's help topics, without repeats, which would leak into the held-out split."""
    from pydoc_data.topics import topics

    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs))


def _from_file(
    file: TextFile, options: ReadOptions, stats: ReadStats
) -> Iterator[Example | Document]:
    stats.files += 1
    kind = detect_format(file, options)
    if kind == "text":
        stats.rows += 1
        yield file.chunks()
        return
    budget = ReadBudget(str(file.path), file.size, file.strict)
    if kind == "json":
        rows = json_rows(file, options, budget)
    elif kind in ("csv", "tsv"):
        rows = csv_rows(file, options, kind == "tsv", budget)
    else:
        from qrotary_bench.data.table_rows import table_rows  # pyarrow is slow to import.

        rows = table_rows(file, kind, budget)
    yield from _from_rows(rows, options, stats, budget)


def _from_rows(
    rows: Iterator[DataRow], options: ReadOptions, stats: ReadStats, budget: ReadBudget
) -> Iterator[Example]:
    layouts: dict[tuple[str, ...], Columns] = {}
    seen_names: set[str] = set()
    # A row with no known layout is an error, unless a complete row shows that it lacks a field.
    unmatched: DataRow | None = None

    def lacks_a_field(row: DataRow) -> bool:
        return any(row.fields.keys() < set(names) for names in layouts)

    for row in rows:
        stats.rows += 1
        if row.fields is not None and not isinstance(row.fields, dict):
            raise InputError(f"{row.where}: a row must be an object or a string. Repair this one.")
        names = tuple(row.fields or ())
        columns = layouts.get(names)
        if not columns and row.fields and any(v not in (None, "") for v in row.fields.values()):
            seen_names.update(names)
            if len(seen_names) > MAX_COLUMNS and budget.enforced:  # Legacy: no limit on columns.
                raise too_many_columns(row.where)
            if has_known_layout(names, options):
                columns = find_columns(row.where, names, options)
                stats.columns = tuple(dict.fromkeys(stats.columns + columns.names))
                if len(layouts) < _MAX_CACHED_LAYOUTS or not budget.enforced:  # Legacy: no limit.
                    layouts[names] = columns
            elif not lacks_a_field(row):
                unmatched = unmatched or row
        if unmatched and (layouts or stats.rows > _ROWS_TO_FIND_COLUMNS):
            if not lacks_a_field(unmatched):
                break
            unmatched = None
        if not columns:
            stats.skip("a missing column")
        if not columns or not (example := to_example(row, columns, stats)):
            budget.count_skipped()
            continue
        skipped = stats.skipped
        yield example
        if stats.skipped > skipped:
            budget.count_skipped(_LATE_SKIP_COST)
        else:
            budget.count_kept(_num_characters(example))
    if unmatched:
        find_columns(unmatched.where, unmatched.fields, options)  # Raises, with the flags to use.


def _num_characters(example: Example) -> int:
    values = (value for turn in example.turns for value in turn.message.values())
    return len(example.text) + sum(len(str(value)) for value in (example.variables, *values))
