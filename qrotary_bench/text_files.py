"""A user's file as text, a piece at a time. Every reader starts here."""

import codecs
import contextlib
import dataclasses
import io
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from charset_normalizer import from_bytes
from xopen import xopen

from qrotary_bench.errors import InputError, one_line

MAX_ROW_CHARACTERS = 64 * 2**20
_BLOCK = 2**18
# Those that the manual names. Given every code page, the library mistakes short Western files.
_GUESSED = ["utf_8", "utf_16", "utf_32", "cp1252"]
# The library's score of garbled text, at which it refuses. Its default of 0.2 lets Hebrew pass.
_MOST_MESS = 0.1
# A sample of UTF-16 must not end inside a surrogate pair.
_HALF_A_PAIR = re.compile(rb"(?s)(.[\xd8-\xdb]|[\xd8-\xdb].)+\Z")


@dataclasses.dataclass(frozen=True)
class TextFile:
    """Compressed or not. `on_guess` is told the encoding if it was not given and is not UTF-8."""

    path: Path
    encoding: str | None = None
    on_guess: Callable[[str], None] = lambda encoding: None
    copy: Path | None = None  # Read in place of `path`, which messages name.

    @property
    def stored(self) -> Path:
        return self.copy or self.path

    def pieces(self) -> Iterator[str]:
        """The text with `\\n` line ends and no byte-order marks."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        decoder, undecided, line = _decoder(self.encoding or "utf-8"), self.encoding is None, 1
        for number, block in enumerate(_blocks(self)):
            final, held = not block, decoder.getstate()[0]
            if undecided and (guess := _other_than_utf8(held + block, number == 0, final)):
                decoder, block, undecided = _decoder(guess), held + block, False
                self.on_guess(guess)
            try:
                text = decoder.decode(block, final)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].count(b"\n")
                cause = f"the byte 0x{error.object[error.start]:02x} is not valid {error.encoding}."
                remedy = "Save the file as UTF-8, or name its encoding with --encoding."
                raise problem(self.path, line, f"{cause} {remedy}") from error
            except UnicodeError as error:
                remedy = "Leave --encoding out, or add the byte order, as in utf-16-le."
                raise problem(self.path, line, f"{one_line(error)}. {remedy}") from error
            undecided = undecided and text.isascii()  # The first accent may come late.
            # Files joined with `cat` have a mark at each seam. Old Windows tools end with Ctrl-Z.
            text = newlines.decode(text, final).replace("\ufeff", "").removesuffix("\x1a")
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise problem(
                    self.path, line, "this is binary data. Give text, JSON, CSV or Parquet."
                )
            line += text.count("\n")
            if text:
                yield text

    def lines(self) -> Iterator[str]:
        """Lines with their ends. Only `\\n` ends one: a row may hold Unicode's other separators."""
        rest, number = "", 1
        for piece in self.pieces():
            *whole, tail = piece.split("\n")
            for line in whole:
                yield f"{rest}{line}\n"
                rest, number = "", number + 1
            rest += tail
            if len(rest) > MAX_ROW_CHARACTERS:
                raise too_long(self.path, number)
        if rest:
            yield rest


@contextlib.contextmanager
def rereadable(file: TextFile) -> Iterator[TextFile]:
    """A pipe gives its bytes once, so they are kept in a temporary file."""
    if file.path.is_file():
        yield file
        return
    with tempfile.NamedTemporaryFile() as copy:
        try:
            with file.path.open("rb") as pipe, Path(copy.name).open("wb") as target:
                shutil.copyfileobj(pipe, target)
        except OSError as error:
            raise InputError(
                f"Cannot copy {file.path} to {copy.name}: {error.strerror}. Give a file instead."
            ) from error
        yield dataclasses.replace(file, copy=Path(copy.name))


def first_bytes(file: TextFile) -> bytes:
    return next(_blocks(file))[:4096]


def read_text(path: Path) -> str:
    """A small file, such as a config, whole."""
    text = ""
    for piece in TextFile(path).pieces():
        text += piece
        if len(text) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path} is far too large for a config. Check the path.")
    return text


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Without its name, so that xopen goes by the content: browsers unpack a .gz and keep that."""
    with (
        path.open("rb") as named,
        os.fdopen(named.fileno(), "rb", closefd=False) as nameless,
        xopen(nameless, "rb", threads=0) as file,
    ):
        yield file


def problem(path: Path | str, line: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line}: {cause}")


def too_long(path: Path, line: int) -> InputError:
    limit = f"{MAX_ROW_CHARACTERS:,} characters"
    return problem(
        path, line, f"one row is over the limit of {limit}. Put each row on its own line."
    )


def _blocks(source: TextFile) -> Iterator[bytes]:
    """Ends with an empty block."""
    try:
        with open_bytes(source.stored) as file:
            while block := file.read(_BLOCK):
                yield block
    except Exception as error:  # Each compression library raises its own kind.
        raise InputError(
            f"Cannot read {source.path} ({one_line(error)}). Check or copy it again."
        ) from error
    yield b""


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding).decode(encoding)
        return codecs.getincrementaldecoder(encoding)()
    except LookupError as error:
        raise InputError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from error


def _other_than_utf8(block: bytes, first: bool, final: bool) -> str | None:
    """The library's guess, for a block that is not UTF-8 text."""
    sample, offered, threshold = block, _GUESSED, math.inf
    if first and (b"\0" in block or block[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        if len(block) == _BLOCK:
            sample = block[:-64] + _HALF_A_PAIR.sub(b"", block[-64:])
        # Nearly any bytes pass for UTF-16 without a mark, in both orders. The zeros say which.
        halves = {"utf_16_be": block[::2], "utf_16_le": block[1::2]}
        offered = offered + [name for name, half in halves.items() if half.count(0) > len(half) / 4]
    else:
        # The library would also take UTF-8 that has one stray byte for cp1252, and garble it.
        text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(block, final)
        stray = len(re.findall("[\udc80-\udcff]", text))
        if not stray or stray <= 10 * len(re.findall("[^\0-\x7f\udc80-\udcff]", text)):
            return None
        # Another script shows as runs of such bytes, which ASCII around them would hide. Without
        # those the score means little: a lone bullet gets the worst.
        runs = re.findall(rb"[\x80-\xff]{4,}", block)
        if 3 * sum(map(len, runs)) >= stray:
            sample, threshold = b" ".join(runs), _MOST_MESS
    best = from_bytes(
        sample, cp_isolation=offered, threshold=threshold, preemptive_behaviour=False
    ).best()
    return best.encoding.replace("_", "-") if best and best.encoding != "utf_8" else None
