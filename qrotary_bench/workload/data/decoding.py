"""Bytes to text, a piece at a time: gzip, encodings and line ends. Every reader starts here."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from qrotary_bench.errors import InputError, one_line

MAX_ROW_CHARACTERS = 64 * 2**20

_BLOCK = 2**18
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")


def problem(path: Path | str, line: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line}: {cause}")


def read_text(path: Path) -> str:
    """A small file, such as a config, whole."""
    text = ""
    for piece in pieces(path):
        text += piece
        if len(text) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path} is far too large for a config. Check the path.")
    return text


def pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file's text with `\\n` line ends and no byte-order marks.

    Without a mark it is UTF-8, or else Windows-1252 if its other bytes look Western.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder, guessing, line = None, False, 1
    for block in _blocks(path):
        if decoder is None:
            name = encoding or _marked(block)
            decoder, guessing = _decoder(name or "utf-8"), name is None
        held = decoder.getstate()[0]
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            if not (guessing and _looks_western(held + block)):
                byte = error.object[error.start]
                cause = f"the byte 0x{byte:02x} is not valid {error.encoding}."
                remedy = "Save the file as UTF-8, or name its encoding with --encoding."
                raise problem(path, line, f"{cause} {remedy}") from error
            line -= error.object[: error.start].count(b"\n")
            decoder = _decoder("cp1252")
            text = decoder.decode(held + block)
        guessing = guessing and text.isascii()
        # Files joined with `cat` carry a mark at each seam, and old Windows tools end with Ctrl-Z.
        text = newlines.decode(text, final=not block).replace("\ufeff", "").removesuffix("\x1a")
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise problem(path, line, "this is binary data. Give text, JSON, CSV or Parquet.")
        line += text.count("\n")
        if text:
            yield text


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Lines with their ends. Only `\\n` ends one: a row may hold Unicode's other separators."""
    rest, number = "", 1
    for piece in pieces(path, encoding):
        *whole, tail = piece.split("\n")
        for line in whole:
            yield f"{rest}{line}\n"
            rest, number = "", number + 1
        rest += tail
        if len(rest) > MAX_ROW_CHARACTERS:
            raise too_long(path, number)
    if rest:
        yield rest


def too_long(path: Path, line: int) -> InputError:
    limit = f"{MAX_ROW_CHARACTERS:,} characters"
    return problem(
        path, line, f"one row is over the limit of {limit}. Put each row on its own line."
    )


def open_bytes(path: Path) -> io.BufferedIOBase:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if zipped else path.open("rb")


def _blocks(path: Path) -> Iterator[bytes]:
    """Ends with an empty block."""
    try:
        with open_bytes(path) as file:
            while block := file.read(_BLOCK):
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read {path} ({one_line(error)}). Check or copy it again."
        ) from error
    yield b""


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding).decode(encoding)
        return codecs.getincrementaldecoder(encoding)()
    except LookupError as error:
        raise InputError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from error


def _marked(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) / 8, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _looks_western(data: bytes) -> bool:
    """Accents stand alone or in pairs. Runs of high bytes are another script, or damaged UTF-8."""
    if re.search(rb"[\x81\x8d\x8f\x90\x9d]", data):
        return False
    high = len(re.findall(rb"[\x80-\xff]", data))
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", data)))
    return in_runs < high / 3 and len(_UTF8_CHARACTER.findall(data)) <= high / 20
