"""Record batches from Parquet and Arrow files, each weighed before it is unpacked."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.ipc
import pyarrow.parquet

from qrotary_bench.data.limits import MAX_COLUMNS, Budget, too_many_columns
from qrotary_bench.errors import InputError
from qrotary_bench.text_files import MAX_RATIO, MAX_UNPACKED

_ROWS, _BYTES = 256, 2**22  # What is turned into Python objects at once.
_BYTES_A_VALUE = 8
_SHORT = 2**12  # Bytes in a column, which then is not worth a look.
_FRAMES = (0xFD2FB528, 0x184D2204)  # How zstd's and LZ4's begin.


class Weight(NamedTuple):
    characters: int  # In bytes of UTF-8.
    values: int


def parquet_batches(path: Path, budget: Budget) -> Iterator[Any]:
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
            packed = sum(chunk.total_compressed_size for chunk in chunks)
            size = sum(chunk.total_uncompressed_size for chunk in chunks)
            # Runs of equal values take no room, and one row's lists are unpacked whole.
            listed = sum(chunk.num_values - group.num_rows for chunk in chunks)
            _check_unpacked(budget, max(size, listed), packed, "row groups")
            size, encoded = size + _BYTES_A_VALUE * listed, []
            for chunk in (chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"):
                # A value may repeat the longest of its dictionary, or the one before it.
                name, longest = chunk.path_in_schema, chunk.total_uncompressed_size
                if chunk.has_dictionary_page and longest > _SHORT:
                    first = next(read(index, 1, [name], [name]), None)
                    longest = (first and _longest(first.columns)) or longest
                elif not chunk.has_dictionary_page and "DELTA_BYTE_ARRAY" not in chunk.encodings:
                    longest = 0
                most = longest * chunk.num_values
                in_list = chunk.num_values > group.num_rows
                if in_list and chunk.has_dictionary_page and most > _allowed(packed):
                    encoded.append(name)  # Not always, as Arrow copies the dictionary each batch.
                else:
                    size += most
            yield from read(index, max(1, min(_ROWS, _BYTES * group.num_rows // size)), encoded)


def ipc_batches(path: Path, budget: Budget) -> Iterator[Any]:
    """The file is mapped, so a batch takes memory only if it is compressed."""
    with pa.memory_map(str(path)) as file:
        content = file.read_buffer()
        if content[:6].to_pybytes() == b"ARROW1":
            table = pyarrow.ipc.open_file(content)
            batches = map(table.get_batch, range(table.num_record_batches))
            content = content[8:]
        else:
            batches = pyarrow.ipc.open_stream(content)
        for _ in _checked_batches(content, budget):
            if (batch := next(batches, None)) is None:
                return
            yield batch


def parts(batch: Any) -> Iterator[tuple[Any, Weight]]:
    """Slices that are small, or of one row."""
    for at in range(0, len(batch), _ROWS):
        yield from _halves(batch.slice(at, _ROWS))


def _halves(part: Any) -> Iterator[tuple[Any, Weight]]:
    weight = _sum(map(_weight, part.columns))
    if len(part) == 1 or weight.characters + _BYTES_A_VALUE * weight.values <= _BYTES:
        yield part, weight
    else:
        yield from _halves(part.slice(0, len(part) // 2))
        yield from _halves(part.slice(len(part) // 2))


def _allowed(packed: int) -> int:
    return MAX_UNPACKED + MAX_RATIO * packed


def _check_unpacked(budget: Budget, size: int, packed: int, unit: str) -> None:
    if size > _allowed(packed) and budget.enforced:
        raise InputError(
            f"{budget.name}: one of its {unit} unpacks from {packed:,} bytes to {size:,}, over the "
            f"limit of {MAX_UNPACKED:,} plus {MAX_RATIO} times its size. Check the file, or save "
            f"it in smaller {unit}."
        )


def _checked_batches(content: Any, budget: Budget) -> Iterator[None]:
    """Yields before each batch, once that is known to fit, and for ever after the last."""
    # A file that is whole by its footer need not hold a valid stream.
    with contextlib.suppress(pa.ArrowInvalid, OSError):
        for message in pyarrow.ipc.MessageReader.open_stream(content):
            body = message.body or b""
            words = np.frombuffer(body, "<i8", len(body) // 8)
            # In a compressed batch each buffer has its unpacked length before it, or else -1.
            if len(words) > 1 and (words[0] == -1 or words[1] & 0xFFFFFFFF in _FRAMES):
                lengths = words[:-1][np.isin(words[1:].view("<u4")[::2], _FRAMES)]
                size = int(lengths[(lengths > 0) & (lengths < 2**40)].sum())
                _check_unpacked(budget, size, len(body), "batches")
            if message.type == "record batch":
                yield
    while True:
        yield


def _children(array: Any) -> list[Any]:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return [array.storage]
    if pa.types.is_struct(kind):
        return [array.field(index) for index in range(kind.num_fields)]
    if pa.types.is_map(kind):
        return [array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()]]
    return (
        [array.flatten()] if hasattr(array, "value_lengths") or hasattr(kind, "list_size") else []
    )


def _lengths(array: Any) -> Any:
    """Of each string, or None if it holds none."""
    name = str(array.type)
    if name in ("string_view", "binary_view"):  # Each view is 16 bytes, and begins with it.
        views = np.frombuffer(array.buffers()[1], "<i4", 4 * (array.offset + len(array)))
        return pa.array(views[4 * array.offset :: 4])
    if name.partition("[")[0].endswith(("string", "binary")):
        return pyarrow.compute.binary_length(array)
    return None


def _weight(array: Any) -> Weight:
    if not len(array):
        return Weight(0, 0)
    if children := _children(array):
        inner = _sum(map(_weight, children))
        return Weight(inner.characters, inner.values + len(array))
    if not pa.types.is_dictionary(array.type):
        lengths = _lengths(array)
    elif len(array.dictionary) and (lengths := _lengths(array.dictionary)) is not None:
        lengths = lengths.take(array.indices)
    else:
        lengths = None
    return Weight(0 if lengths is None else pyarrow.compute.sum(lengths).as_py() or 0, len(array))


def _sum(weights: Iterator[Weight]) -> Weight:
    return Weight(*map(sum, zip(Weight(0, 0), *weights, strict=True)))


def _longest(arrays: list[Any]) -> int:
    """The longest string of the first dictionary among them, or 0."""
    for array in arrays:
        if pa.types.is_dictionary(array.type) and len(array.dictionary):
            return pyarrow.compute.max(_lengths(array.dictionary)).as_py() or 1
        if found := _longest(_children(array)):
            return found
    return 0
