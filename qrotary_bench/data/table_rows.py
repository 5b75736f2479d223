"""Rows from Parquet and Arrow files, and from data sets on the Hub."""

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
from qrotary_bench.data.files import chosen_splits
from qrotary_bench.data.reading import (
    MAX_COLUMNS,
    MAX_VALUES,
    Budget,
    Tally,
    check_nesting,
    too_many_columns,
    too_many_values,
)
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.text_files import (
    MAX_RATIO,
    MAX_ROW_CHARACTERS,
    MAX_UNPACKED,
    TextFile,
    first_bytes,
    unpacked,
)

# Record batches from Parquet and Arrow files, each weighed before it is unpacked.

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


# Rows from Parquet and Arrow files, and from data sets on the Hub.


def table_rows(source: TextFile, kind: str, budget: Budget) -> Iterator[DataRow]:
    """`kind` is Parquet or Arrow."""

    read = parquet_batches if kind == "Parquet" else ipc_batches
    number = 1
    try:
        with _uncompressed(source) as path:
            for part, weight in itertools.chain.from_iterable(map(parts, read(path, budget))):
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
