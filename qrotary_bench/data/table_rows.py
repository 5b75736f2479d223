"""Reading rows from Parquet and Arrow files, and from data sets on the Hub.

A small file can expand enormously, so each batch is measured before it is decompressed.
"""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.ipc
import pyarrow.parquet

from qrotary_bench.data.columns import DataRow, as_json
from qrotary_bench.data.files import select_splits
from qrotary_bench.data.reading import (
    MAX_COLUMNS,
    MAX_VALUES,
    ReadBudget,
    ReadStats,
    check_nesting,
    too_many_columns,
    too_many_values,
)
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.text_files import (
    MAX_DECOMPRESSED,
    MAX_RATIO,
    MAX_ROW_CHARACTERS,
    TextFile,
    decompressed_blocks,
    first_bytes,
)

_SLICE_ROWS, _SLICE_BYTES = 256, 2**22  # How much is converted to Python objects at once.
_BYTES_PER_VALUE = 8
_SMALL_CHUNK_BYTES = 2**12  # The dictionary of so small a column chunk is not worth inspecting.
_FRAME_MAGIC = (0xFD2FB528, 0x184D2204)  # Of zstd and LZ4.


class _Size(NamedTuple):
    characters: int  # For Arrow arrays, in bytes of UTF-8.
    values: int


def table_rows(source: TextFile, kind: str, budget: ReadBudget) -> Iterator[DataRow]:
    """Yield the rows of a file whose `kind` is "Parquet" or "Arrow"."""
    read = _parquet_batches if kind == "Parquet" else _ipc_batches
    number = 1
    try:
        with _seekable_path(source) as path:
            for part, size in itertools.chain.from_iterable(map(_slices, read(path, budget))):
                if part.num_columns > MAX_COLUMNS:
                    raise too_many_columns(str(source.path))
                _check_row_size(f"{source.path}, row {number}", size, budget)
                schema = part.schema
                for row in part.to_pylist():
                    where, number = f"{source.path}, row {number}", number + 1
                    check_nesting(where, row)
                    yield DataRow(where, _parse_json_cells(where, _drop_nested_nulls(row), schema))
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(
            f"{source.path}, row {number}: there is too little memory to decompress it. Save the "
            "file in smaller row groups or batches."
        ) from error
    except Exception as error:  # Arrow raises many kinds.
        raise InputError(
            f"{source.path} is not a complete {kind} file ({one_line(error)}). Copy it again."
        ) from error


def hub_rows(name: str, stats: ReadStats, held_out: bool, strict: bool) -> Iterator[DataRow]:
    """Stream the rows of the data set `owner/name[:config[:split]]`."""
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"{name} is not a local file, and a Hub data set needs `pip install datasets`."
        ) from error
    repo, config, split = [*name.split(":"), "", ""][:3]
    try:
        data: Any = datasets.load_dataset(repo, config or None, split=split or None, streaming=True)
        parts = [data] if split else [data[n] for n in select_splits(data, stats, held_out, strict)]
        for number, row in enumerate(itertools.chain.from_iterable(parts), 1):
            where = f"{name}, row {number}"
            check_nesting(where, row)
            _check_row_size(where, _object_size(row), ReadBudget(name, enforced=strict))
            yield DataRow(where, _drop_nested_nulls(row))
    except InputError:
        raise
    except Exception as error:  # The library raises many kinds, including network errors.
        raise InputError(
            f"{name} is not a data file, and did not load as a data set ({one_line(error)[:160]}). "
            "Check the path, or write a Hub data set as owner/name[:config[:split]]."
        ) from error


@contextlib.contextmanager
def _seekable_path(source: TextFile) -> Iterator[Path]:
    """Decompress a file to a temporary one if needed, since both formats are read from the end."""
    with source.local_path.open("rb") as file:
        is_uncompressed = file.read(8) == first_bytes(source)[:8]
    if is_uncompressed:
        yield source.local_path
        return
    with tempfile.NamedTemporaryFile() as copy:
        try:
            copy.writelines(decompressed_blocks(source))
            copy.flush()
        except OSError as error:
            raise InputError(
                f"Cannot decompress {source.path} to {copy.name}: {error.strerror}. "
                "Decompress it yourself first."
            ) from error
        yield Path(copy.name)


def _parquet_batches(path: Path, budget: ReadBudget) -> Iterator[pa.RecordBatch]:
    metadata = pyarrow.parquet.read_metadata(path)
    if metadata.num_columns > MAX_COLUMNS:
        raise too_many_columns(budget.name)
    with pa.OSFile(str(path)) as file:

        def read(group: int, rows: int, encoded: list[str], columns: Any = None) -> Iterator[Any]:
            return pyarrow.parquet.ParquetFile(
                file,
                metadata=metadata,
                read_dictionary=encoded,
                buffer_size=2**20,
                pre_buffer=False,
            ).iter_batches(rows, [group], columns, use_threads=False)

        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            if not group.num_rows:
                continue
            chunks = [group.column(column) for column in range(group.num_columns)]
            compressed = sum(chunk.total_compressed_size for chunk in chunks)
            size = sum(chunk.total_uncompressed_size for chunk in chunks)
            # Runs of equal values take no space on disk, and one row's lists are expanded whole.
            list_items = sum(chunk.num_values - group.num_rows for chunk in chunks)
            _check_expansion(budget, max(size, list_items), compressed, "row groups")
            size, encoded = size + _BYTES_PER_VALUE * list_items, []
            for chunk in (chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"):
                # Each value may repeat its dictionary's longest string, or the previous value.
                name, longest = chunk.path_in_schema, chunk.total_uncompressed_size
                if chunk.has_dictionary_page and longest > _SMALL_CHUNK_BYTES:
                    first = next(read(index, 1, [name], [name]), None)
                    longest = (first and _longest_dictionary_entry(first.columns)) or longest
                elif not chunk.has_dictionary_page and "DELTA_BYTE_ARRAY" not in chunk.encodings:
                    longest = 0
                worst_case = longest * chunk.num_values
                in_list = chunk.num_values > group.num_rows
                if in_list and chunk.has_dictionary_page and worst_case > _max_size(compressed):
                    encoded.append(name)  # Only here, as Arrow copies the dictionary per batch.
                else:
                    size += worst_case
            batch_rows = max(1, min(_SLICE_ROWS, _SLICE_BYTES * group.num_rows // size))
            yield from read(index, batch_rows, encoded)


def _ipc_batches(path: Path, budget: ReadBudget) -> Iterator[pa.RecordBatch]:
    """Memory-map an Arrow file, so that a batch takes memory only if it is compressed."""
    with pa.memory_map(str(path)) as file:
        content = file.read_buffer()
        if content[:6].to_pybytes() == b"ARROW1":
            table = pyarrow.ipc.open_file(content)
            batches = map(table.get_batch, range(table.num_record_batches))
            content = content[8:]
        else:
            batches = pyarrow.ipc.open_stream(content)
        for _ in _check_each_batch(content, budget):
            if (batch := next(batches, None)) is None:
                return
            yield batch


def _check_each_batch(content: pa.Buffer, budget: ReadBudget) -> Iterator[None]:
    """Yield once each batch is known to be within the limit, and endlessly after the last."""
    # A file with a valid footer need not hold a valid stream.
    with contextlib.suppress(pa.ArrowInvalid, OSError):
        for message in pyarrow.ipc.MessageReader.open_stream(content):
            body = message.body or b""
            words = np.frombuffer(body, "<i8", len(body) // 8)
            # In a compressed batch, each buffer follows its decompressed length, or else -1.
            if len(words) > 1 and (words[0] == -1 or words[1] & 0xFFFFFFFF in _FRAME_MAGIC):
                lengths = words[:-1][np.isin(words[1:].view("<u4")[::2], _FRAME_MAGIC)]
                size = int(lengths[(lengths > 0) & (lengths < 2**40)].sum())
                _check_expansion(budget, size, len(body), "batches")
            if message.type == "record batch":
                yield
    while True:
        yield


def _max_size(compressed: int) -> int:
    return MAX_DECOMPRESSED + MAX_RATIO * compressed


def _check_expansion(budget: ReadBudget, size: int, compressed: int, unit: str) -> None:
    if size > _max_size(compressed) and budget.enforced:  # Legacy: no limit before version 3.
        raise InputError(
            f"{budget.name}: one of its {unit} decompresses from {compressed:,} bytes to {size:,}, "
            f"over the limit of {MAX_DECOMPRESSED:,} plus {MAX_RATIO} times its size. Check the "
            f"file, or save it in smaller {unit}."
        )


def _check_row_size(where: str, size: _Size, budget: ReadBudget) -> None:
    if size.characters > MAX_ROW_CHARACTERS and budget.enforced:  # Legacy: no limit on length.
        raise InputError(
            f"{where}: one row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
        )
    if size.values > MAX_VALUES and budget.enforced:  # Legacy: no limit on values.
        raise too_many_values(where)
    budget.count_read(size.characters + size.values)


def _slices(batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, _Size]]:
    """Split a batch into slices that are small or have one row, and yield each with its size."""
    for at in range(0, len(batch), _SLICE_ROWS):
        yield from _halve_until_small(batch.slice(at, _SLICE_ROWS))


def _halve_until_small(part: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, _Size]]:
    size = _total_size(map(_array_size, part.columns))
    if len(part) == 1 or size.characters + _BYTES_PER_VALUE * size.values <= _SLICE_BYTES:
        yield part, size
    else:
        yield from _halve_until_small(part.slice(0, len(part) // 2))
        yield from _halve_until_small(part.slice(len(part) // 2))


def _children(array: pa.Array) -> list[pa.Array]:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return [array.storage]
    if pa.types.is_struct(kind):
        return [array.field(index) for index in range(kind.num_fields)]
    if pa.types.is_map(kind):
        return [array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()]]
    is_list = hasattr(array, "value_lengths") or hasattr(kind, "list_size")
    return [array.flatten()] if is_list else []


def _string_lengths(array: pa.Array) -> pa.Array | None:
    name = str(array.type)
    if name in ("string_view", "binary_view"):  # A view is 16 bytes, and begins with the length.
        views = np.frombuffer(array.buffers()[1], "<i4", 4 * (array.offset + len(array)))
        return pa.array(views[4 * array.offset :: 4])
    if name.partition("[")[0].endswith(("string", "binary")):
        return pyarrow.compute.binary_length(array)
    return None


def _array_size(array: pa.Array) -> _Size:
    if not len(array):
        return _Size(0, 0)
    if children := _children(array):
        inner = _total_size(map(_array_size, children))
        return _Size(inner.characters, inner.values + len(array))
    if not pa.types.is_dictionary(array.type):
        lengths = _string_lengths(array)
    elif len(array.dictionary) and (lengths := _string_lengths(array.dictionary)) is not None:
        lengths = lengths.take(array.indices)
    else:
        lengths = None
    return _Size(0 if lengths is None else pyarrow.compute.sum(lengths).as_py() or 0, len(array))


def _object_size(value: object) -> _Size:
    if not isinstance(value, dict | list):
        return _Size(len(value) if isinstance(value, str) else 0, 1)
    inner = _total_size(map(_object_size, value.values() if isinstance(value, dict) else value))
    return _Size(inner.characters, inner.values + 1)


def _total_size(sizes: Iterator[_Size]) -> _Size:
    return _Size(*map(sum, zip(_Size(0, 0), *sizes, strict=True)))


def _longest_dictionary_entry(arrays: list[pa.Array]) -> int:
    """Return the length of the longest string in the first dictionary among `arrays`, or 0."""
    for array in arrays:
        if pa.types.is_dictionary(array.type) and len(array.dictionary):
            return pyarrow.compute.max(_string_lengths(array.dictionary)).as_py() or 1
        if longest := _longest_dictionary_entry(_children(array)):
            return longest
    return 0


def _parse_json_cells(where: str, value: object, kind: Any) -> object:
    """Parse the values of Arrow's JSON type, in which `datasets` stores chats with tools."""
    if getattr(kind, "extension_name", None) == "arrow.json" and value is not None:
        return as_json(where, "a cell", value)
    if isinstance(value, dict) and hasattr(kind, "field"):
        return {k: _parse_json_cells(where, v, kind.field(k).type) for k, v in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parse_json_cells(where, item, kind.value_type) for item in value]
    return value


def _drop_nested_nulls(row: dict[str, object]) -> dict[str, object]:
    # Arrow gives each object the keys of all others in its column, so a tool call would get the
    # arguments of every tool, as nulls.
    return {key: _drop_nulls(value) for key, value in row.items()}


def _drop_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _drop_nulls(item) for key, item in value.items() if item is not None}
    return [_drop_nulls(item) for item in value] if isinstance(value, list) else value
