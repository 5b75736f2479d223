"""What kind of file this is, by its name and by how it begins."""

import re
from pathlib import Path

from qrotary_bench.data.columns import is_row
from qrotary_bench.data.options import ReadOptions
from qrotary_bench.errors import InputError
from qrotary_bench.text_files import TextFile, first_bytes

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **{".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "Parquet", ".pq": "Parquet"},
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "Arrow"),
}
_TABLES = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_WORKBOOK = "a workbook. Save its sheet as CSV UTF-8"
_ARCHIVE = "an archive. Unpack it, and give the folder"
_DOCUMENT = "a document. Save it as plain text"
_UNREAD = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"), _WORKBOOK),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), _ARCHIVE),
    **dict.fromkeys((".docx", ".doc", ".odt", ".pdf"), _DOCUMENT),
}
# The same under another name.
_UNREAD_STARTS = {
    rb"PK\x03\x04.*(\[Content_Types\]|xl/|docProps/|spreadsheet)|\xd0\xcf\x11\xe0": (
        "a workbook or a document. Save it as CSV UTF-8, or as plain text"
    ),
    rb"PK\x03\x04|7z\xbc\xaf|.{257}ustar[\0 ]{1,2}[0\0]": f"binary data, {_ARCHIVE}",
    rb"%PDF-": _DOCUMENT,
}


def suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zst|zstd)$", "", path.name.lower())).suffix


def why_unread(path: Path) -> str | None:
    return None if suffix(path) in FORMATS else _UNREAD.get(suffix(path), "not a data file")


def file_format(file: TextFile, options: ReadOptions) -> str:
    start = first_bytes(file)
    known = (what for magic, what in _UNREAD_STARTS.items() if re.match(magic, start, re.DOTALL))
    if unread := next(known, None):
        raise InputError(f"{file.path} is {_UNREAD.get(suffix(file.path), unread)}.")
    kind = FORMATS.get(suffix(file.path), "text")
    kind = next(
        (k for magic, k in _TABLES.items() if start.startswith(magic) and b"\0" in start), kind
    )
    if kind != "text":
        return kind
    # Spreadsheets save tables as .txt, JSON Lines come under any name, and a pipe has none.
    text = next(filter(str.strip, file.pieces()), "").lstrip()
    if re.match(r'(\[\s*)?\{\s*"[^"\n]+"\s*:', text):
        return "json"
    line = text.partition("\n")[0].replace('"', "")
    for separator in "\t" if suffix(file.path) in FORMATS else "\t,;":
        prose = separator != "\t" and f"{separator} " in line
        if separator in line and not prose and is_row(line.split(separator), options):
            return "tsv" if separator == "\t" else "csv"
    return "text"
