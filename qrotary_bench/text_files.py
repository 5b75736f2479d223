"""A user's file as text, a piece at a time. Every reader starts here."""

import codecs
import contextlib
import dataclasses
import functools
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from qrotary_bench import charsets
from qrotary_bench.errors import InputError, one_line

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_BLANK = 2**24
# What a file may unpack to without being of use: this, and so many times its size.
MAX_UNPACKED, MAX_RATIO = 2**27, 100
_BLOCK = 2**18


@dataclasses.dataclass(frozen=True)
class TextFile:
    """Compressed or not. `on_guess` is told the encoding if it was not given and is not UTF-8."""

    path: Path
    encoding: str | None = None
    on_guess: Callable[[str], None] = lambda encoding: None
    copy: Path | None = None  # Read in place of `path`, which messages name.
    # False for a run that began under earlier rules, and must get its own tokens again. Those had
    # no code page but Windows-1252, no limit on a whole file, and fewer refusals.
    strict: bool = True

    @property
    def stored(self) -> Path:
        return self.copy or self.path

    @property
    def size(self) -> int:
        return self.stored.stat().st_size

    def pieces(self) -> Iterator[str]:
        """The text with `\\n` line ends and no byte-order marks."""
        blank = others = 0
        held: list[str] = []  # Endless white space is refused before anything works on it.
        for text, size in self._decoded():
            held.append(text)
            has_more = bool(text) and not text.isspace()
            found = len(text) - sum(map(text.count, " \n\t")) if has_more else 0
            blank, others = blank + max(len(text), size // 4) - found, others + found
            if blank > MAX_BLANK + MAX_RATIO * others and self.strict:
                raise InputError(
                    f"{self.path} is over the limit of {MAX_BLANK:,} characters of white space, "
                    "with next to no text among them. Check the file, or remove its blank lines."
                )
            if has_more:
                yield from filter(None, held)
                held = []
        yield from filter(None, held)

    def _decoded(self) -> Iterator[tuple[str, int]]:
        """Each block's text, with its size in bytes."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        decoder, undecided, line = _decoder(self.encoding or "utf-8"), self.encoding is None, 1
        for number, block in enumerate(_blocks(self)):
            final, held = not block, decoder.getstate()[0]
            if undecided and (guess := self._guess(held + block, number == 0, final, line)):
                decoder, block, undecided = _decoder(guess), held + block, False
                self.on_guess(guess)
            try:
                text = decoder.decode(block, final)
            except UnicodeDecodeError as error:
                raise self._undecodable(error, line) from error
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
            yield text, len(block)

    def _guess(self, block: bytes, first: bool, final: bool, line: int) -> str | None:
        """The file's encoding, if this block shows that it is not UTF-8."""
        if first and (b"\0" in block or block[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return charsets.wide_encoding(block)
        try:
            codecs.getincrementaldecoder("utf-8")().decode(block, final)
        except UnicodeDecodeError as error:
            try:
                return self._code_page if self.strict else charsets.WESTERN
            except charsets.Unclear as unclear:
                raise self._undecodable(error, line, f", and {unclear}") from None
        # Japanese mail is in 7 bits, and switches to kanji by this escape.
        return "iso2022-jp" if self.strict and b"\x1b$B" in block and block.isascii() else None

    @functools.cached_property
    def _code_page(self) -> str:
        """It takes the whole file to tell: its first accents may fit several code pages."""
        return charsets.code_page(charsets.between_words(unpacked(self), MAX_ROW_CHARACTERS))

    def _undecodable(self, error: UnicodeDecodeError, line: int, more: str = "") -> InputError:
        line += error.object[: error.start].count(b"\n")
        cause = f"the byte 0x{error.object[error.start]:02x} is not valid {error.encoding}{more}."
        remedy = "Save the file as UTF-8, or name its encoding with --encoding."
        return problem(self.path, line, f"{cause} {remedy}")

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


def unpacked(file: TextFile) -> Iterator[bytes]:
    """All of its bytes, for a reader that cannot stop where the run has enough."""
    left = MAX_UNPACKED + MAX_RATIO * file.size
    for block in _blocks(file):
        if (left := left - len(block)) < 0 and file.strict:
            raise InputError(
                f"{file.path} unpacks to over the limit of {MAX_UNPACKED:,} bytes plus "
                f"{MAX_RATIO} times its size. Check the file, or unpack it first."
            )
        yield block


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
