"""From the `--data` option to examples: a file, a folder, a Hub data set or the built-in text."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qrotary_bench.data.columns import (
    Columns,
    DataRow,
    Example,
    find_columns,
    is_row,
    to_example,
)
from qrotary_bench.data.csv_rows import csv_rows
from qrotary_bench.data.json_rows import json_rows
from qrotary_bench.data.options import ReadOptions
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.text_files import TextFile, open_bytes

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **{".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".pq": "parquet"},
}
_ROWS_TO_FIND_COLUMNS = 100
_PAPERWORK = re.compile(r"(readme|licen[cs]e|notice|dataset_(infos?|dict))\b", re.IGNORECASE)
_NOT_TRAINING = re.compile(r"(^|[/_.-])(test|val|valid|validation|dev|eval)([/_.-]|$)")


@dataclasses.dataclass
class Tally:
    rows: int = 0  # A text file is one.
    skipped: int = 0
    cut: int = 0
    files: int = 0
    columns: tuple[str, ...] = ()
    guessed_encodings: tuple[str, ...] = ()

    def note_guess(self, encoding: str) -> None:
        self.guessed_encodings = tuple(dict.fromkeys((*self.guessed_encodings, encoding)))


Document = Iterator[str]  # Running text, in pieces.


def examples(data: str | None, options: ReadOptions, tally: Tally) -> Iterator[Example | Document]:
    if data is None:
        tally.rows += 1
        yield iter([built_in_text()])
        return
    path = Path(data).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        yield from _from_rows(_dataset_rows(data, saved=True), options, tally)
    elif path.exists():
        for name in _files(path):
            file = TextFile(name, options.encoding, tally.note_guess)
            tally.files += 1
            kind = _format(file, options)
            if kind == "text":
                tally.rows += 1
                yield file.pieces()
            else:
                yield from _from_rows(_rows(file, kind, options), options, tally)
    elif (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]*){0,2}", data) and _suffix(path) not in _FORMATS
    ):
        yield from _from_rows(_dataset_rows(data, saved=False), options, tally)
    else:
        raise InputError(f"There is no file or folder {data}. Check the path.")


def built_in_text() -> str:
    """Python's own help topics. Several repeat others, which would leak into the held-out part."""
    from pydoc_data.topics import topics

    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs))


def _from_rows(rows: Iterator[DataRow], options: ReadOptions, tally: Tally) -> Iterator[Example]:
    known: dict[tuple[str, ...], Columns] = {}
    # It lacks a field, if a whole row has all that it has and more.
    doubtful: DataRow | None = None

    def lacks_a_field(row: DataRow) -> bool:
        return any(row.fields.keys() < set(names) for names in known)

    for row in rows:
        tally.rows += 1
        if row.fields is not None and not isinstance(row.fields, dict):
            raise InputError(f"{row.where}: a row must be an object or a string. Repair this one.")
        example, names = None, tuple(row.fields or ())
        if row.fields and any(value not in (None, "") for value in row.fields.values()):
            if names not in known and is_row(names, options):
                known[names] = find_columns(row.where, names, options)
                tally.columns = tuple(dict.fromkeys(tally.columns + known[names].names))
            if names in known:
                example = to_example(row, known[names])
            elif not lacks_a_field(row):
                doubtful = doubtful or row
        if doubtful and (known or tally.rows > _ROWS_TO_FIND_COLUMNS):
            if not lacks_a_field(doubtful):
                break
            doubtful = None
        if example is None:
            tally.skipped += 1
        else:
            yield example
    if doubtful:
        find_columns(doubtful.where, doubtful.fields, options)  # Raises, with the names to use.


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = {
        file.relative_to(path).as_posix().lower(): file
        for file in sorted(path.rglob("*"))
        if file.is_file() and _suffix(file) in _FORMATS and not _PAPERWORK.match(file.name)
        if not any(part.startswith((".", "__", "~$")) for part in file.relative_to(path).parts)
    }
    if not files:
        raise InputError(f"The folder {path} holds no data file ({', '.join(_FORMATS)}).")
    # A data set's folder holds its test split too, which must not be trained on.
    if any("train" in name for name in files):
        files = {
            n: file for n, file in files.items() if "train" in n or not _NOT_TRAINING.search(n)
        }
    return list(files.values())


def _suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower())).suffix


def _format(file: TextFile, options: ReadOptions) -> str:
    kind = _FORMATS.get(_suffix(file.path), "text")
    if kind != "text":
        return kind
    # Spreadsheets save tab-separated tables as .txt, and JSON Lines come under any name.
    start = next(file.pieces(), "").lstrip()
    if re.match(r'(\[\s*)?\{\s*"[^"\n]+"\s*:', start):
        return "json"
    header = start.partition("\n")[0].replace('"', "").split("\t")
    return "tsv" if len(header) > 1 and is_row(header, options) else "text"


def _rows(file: TextFile, kind: str, options: ReadOptions) -> Iterator[DataRow]:
    if kind == "json":
        return json_rows(file, options)
    return _parquet_rows(file.path) if kind == "parquet" else csv_rows(file, options, kind == "tsv")


def _parquet_rows(path: Path) -> Iterator[DataRow]:
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            batches = pyarrow.parquet.ParquetFile(file, buffer_size=2**20).iter_batches(256)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from (DataRow(f"{path}, row {n}", row) for n, row in enumerate(rows, 1))
    except Exception as error:  # Arrow and each compression library raise their own kinds.
        raise InputError(
            f"{path} is not whole Parquet ({one_line(error)}). Copy it again."
        ) from error


def _dataset_rows(name: str, saved: bool) -> Iterator[DataRow]:
    """`owner/name[:config[:split]]` on the Hub, streamed; or a folder from `save_to_disk`."""
    try:
        import datasets
    except ImportError as error:
        what = "a saved data set" if saved else "not a file here, and a Hub data set"
        raise InputError(f"{name} is {what}: that needs `pip install datasets`.") from error
    try:
        if saved:
            rows: Any = datasets.load_from_disk(name)
            rows = rows["train"] if isinstance(rows, dict) else rows
        else:
            repository, config, split = [*name.split(":"), "", ""][:3]
            rows = datasets.load_dataset(
                repository, config or None, split=split or "train", streaming=True
            )
        yield from (DataRow(f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
    except Exception as error:  # The library raises many kinds, the network's among them.
        raise InputError(
            f"{name} is not a data file, and did not load as a data set ({one_line(error)[:160]}). "
            "Check the path, or write a Hub data set as owner/name[:config[:split]]."
        ) from error
