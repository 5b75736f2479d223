"""Rows from Parquet and Arrow files, and from data sets on the Hub."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qrotary_bench.data.cells import DataRow, as_json
from qrotary_bench.data.limits import (
    MAX_COLUMNS,
    MAX_VALUES,
    Budget,
    check_nesting,
    too_many_columns,
    too_many_values,
)
from qrotary_bench.data.readers.folders import chosen_splits
from qrotary_bench.data.tally import Tally
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.text_files import MAX_ROW_CHARACTERS, TextFile, first_bytes, unpacked


def table_rows(source: TextFile, kind: str, budget: Budget) -> Iterator[DataRow]:
    """`kind` is Parquet or Arrow."""
    from qrotary_bench.data.readers import arrow_batches

    read = arrow_batches.parquet_batches if kind == "Parquet" else arrow_batches.ipc_batches
    number = 1
    try:
        with _uncompressed(source) as path:
            for part, weight in itertools.chain.from_iterable(
                map(arrow_batches.parts, read(path, budget))
            ):
                if part.num_columns > MAX_COLUMNS:
                    raise too_many_columns(str(source.path))
                _check_size(f"{source.path}, row {number}", *weight, budget)
                schema = part.schema
                for row in part.to_pylist():
                    where, number = f"{source.path}, row {number}", number + 1
                    check_nesting(where, row)
                    yield DataRow(where, _decoded(where, _unfilled_row(row), schema))
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(
            f"{source.path}, row {number}: there is too little memory to unpack it. Save the file "
            "in smaller row groups or batches."
        ) from error
    except Exception as error:  # Arrow raises many kinds.
        raise InputError(
            f"{source.path} is not whole {kind} ({one_line(error)}). Copy it again."
        ) from error


@contextlib.contextmanager
def _uncompressed(source: TextFile) -> Iterator[Path]:
    """Both formats are read from their end, which a compressed stream cannot seek."""
    with source.stored.open("rb") as file:
        is_plain = file.read(8) == first_bytes(source)[:8]
    if is_plain:
        yield source.stored
        return
    with tempfile.NamedTemporaryFile() as copy:
        try:
            copy.writelines(unpacked(source))
            copy.flush()
        except OSError as error:
            raise InputError(
                f"Cannot unpack {source.path} to {copy.name}: {error.strerror}. Unpack it first."
            ) from error
        yield Path(copy.name)


def _check_size(where: str, characters: int, values: int, budget: Budget) -> None:
    if characters > MAX_ROW_CHARACTERS and budget.enforced:
        raise InputError(
            f"{where}: one row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
        )
    if values > MAX_VALUES and budget.enforced:
        raise too_many_values(where)
    budget.read(characters + values)


def hub_rows(name: str, tally: Tally, held_out: bool, strict: bool) -> Iterator[DataRow]:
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
        splits = (
            [found] if split else [found[n] for n in chosen_splits(found, tally, held_out, strict)]
        )
        for number, row in enumerate(itertools.chain.from_iterable(splits), 1):
            where = f"{name}, row {number}"
            check_nesting(where, row)
            _check_size(where, *_size(row), Budget(name, enforced=strict))
            yield DataRow(where, _unfilled_row(row))
    except InputError:
        raise
    except Exception as error:  # The library raises many kinds, the network's among them.
        raise InputError(
            f"{name} is not a data file, and did not load as a data set ({one_line(error)[:160]}). "
            "Check the path, or write a Hub data set as owner/name[:config[:split]]."
        ) from error


def _size(value: Any) -> tuple[int, int]:
    """Its characters and its values."""
    if not isinstance(value, dict | list):
        return len(value) if isinstance(value, str) else 0, 1
    sizes = [*map(_size, value.values() if isinstance(value, dict) else value)]
    return sum(size[0] for size in sizes), 1 + sum(size[1] for size in sizes)


def _decoded(where: str, value: Any, kind: Any) -> Any:
    """With the values of Arrow's JSON type read, in which `datasets` keeps chats with tools."""
    if getattr(kind, "extension_name", None) == "arrow.json" and value is not None:
        return as_json(where, "a cell", value)
    if isinstance(value, dict) and hasattr(kind, "field"):
        return {key: _decoded(where, item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(where, item, kind.value_type) for item in value]
    return value


def _unfilled_row(row: dict[str, Any]) -> dict[str, Any]:
    return {key: _unfilled(value) for key, value in row.items()}


def _unfilled(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, so a call would get the
    arguments of every tool, as nulls."""
    if isinstance(value, dict):
        return {key: _unfilled(item) for key, item in value.items() if item is not None}
    return [_unfilled(item) for item in value] if isinstance(value, list) else value
