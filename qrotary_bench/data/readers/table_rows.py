"""Rows from Parquet and Arrow files, and from data sets on the Hub."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from qrotary_bench.data.cells import DataRow
from qrotary_bench.data.readers.folders import chosen_splits
from qrotary_bench.data.tally import Tally
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.text_files import TextFile, open_bytes


def table_rows(source: TextFile, kind: str) -> Iterator[DataRow]:
    """`kind` is Parquet or Arrow."""
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        with open_bytes(source.stored) as file:
            is_whole_file = file.read(6) == b"ARROW1"
        with open_bytes(source.stored) as file:
            if kind == "Parquet":
                batches = pyarrow.parquet.ParquetFile(file, buffer_size=2**20).iter_batches(256)
            elif is_whole_file:
                table = pyarrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            parts = (b.slice(at, 256) for b in batches for at in range(0, len(b), 256))
            rows = (_decoded(_unfilled_row(r), p.schema) for p in parts for r in p.to_pylist())
            yield from _numbered(str(source.path), rows)
    except Exception as error:  # Arrow and each compression library raise their own kinds.
        raise InputError(
            f"{source.path} is not whole {kind} ({one_line(error)}). Copy it again."
        ) from error


def hub_rows(name: str, tally: Tally, held_out: bool) -> Iterator[DataRow]:
    """`owner/name[:config[:split]]`, streamed."""
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"{name} is not a file here, and a Hub data set needs `pip install datasets`."
        ) from error
    repository, config, split = [*name.split(":"), "", ""][:3]
    try:
        found: Any = datasets.load_dataset(
            repository, config or None, split=split or None, streaming=True
        )
        splits = [found] if split else [found[n] for n in chosen_splits(found, tally, held_out)]
        yield from _numbered(name, (_unfilled_row(row) for rows in splits for row in rows))
    except Exception as error:  # The library raises many kinds, the network's among them.
        raise InputError(
            f"{name} is not a data file, and did not load as a data set ({one_line(error)[:160]}). "
            "Check the path, or write a Hub data set as owner/name[:config[:split]]."
        ) from error


def _numbered(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[DataRow]:
    for number, row in enumerate(rows, 1):
        yield DataRow(f"{name}, row {number}", row)


def _decoded(value: Any, kind: Any) -> Any:
    """With the values of Arrow's JSON type read, in which `datasets` keeps chats with tools."""
    if getattr(kind, "extension_name", None) == "arrow.json" and value is not None:
        return json.loads(value)
    if isinstance(value, dict) and hasattr(kind, "field"):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value


def _unfilled_row(row: dict[str, Any]) -> dict[str, Any]:
    return {key: _unfilled(value) for key, value in row.items()}


def _unfilled(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, so a call would get the
    arguments of every tool, as nulls."""
    if isinstance(value, dict):
        return {key: _unfilled(item) for key, item in value.items() if item is not None}
    return [_unfilled(item) for item in value] if isinstance(value, list) else value
