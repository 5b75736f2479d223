"""A user's file as text, a piece at a time, in whichever encoding it has."""

import codecs
import contextlib
import dataclasses
import functools
import io
import itertools
import os
import random
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import chardet
from xopen import xopen

from qrotary_bench.errors import InputError, one_line

# The encoding of text that is not UTF-8. chardet ranks the readings, and a close call is none.
#
# It is shown only the words that are not ASCII: among English text, every code page scores alike.

WESTERN = "cp1252"
_UNICODE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_LATIN = (WESTERN, "cp1250", "cp1254", "cp1257", "iso8859-2", "mac-roman", "cp850")
_EAST_ASIAN = ("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949")
_OTHER_SCRIPTS = ("cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256", "cp874")

# To be taken, a reading other than the Western one rests on this many bytes that are not ASCII,
# has this score, and leaves the next one at most this share of it.
_LEAST_BYTES, _LEAST_SCORE, _CLOSE = 8, 0.05, 0.8
# With less than this share of the best score, a reading is out of the question.
_FAR = 0.3
_WORDS, _GROUP = 4096, 32
_SAMPLE_BYTES = 2**14  # chardet scores no more.

_ASCII = bytes(range(128))
# No code page has these inside a character.
_BETWEEN_WORDS = bytes(range(0x30)) + b":;<=>?"
_TO_SPACES = bytes.maketrans(_BETWEEN_WORDS, b" " * len(_BETWEEN_WORDS))
# Punctuation and signs where Western text has them. They tell nothing of a language.
_SIGNS = re.compile(
    r"[‘’“–—…•«»°®©™·µ²€\xa0]|(?<![^\W\d])„|”(?!\w)|^[¡¿]|(?<=m)³"  # noqa: RUF001
    r"|(?<![^\W\d])(?<![¡-¿])[¡-¿×÷‰†‡](?![^\W\d]|[¡-¿])"  # noqa: RUF001
)
# What Latin text in a code page does not spell in UTF-8 by chance.
_SURELY_UTF8 = re.compile("[\xa0-\u017f\u2000-\u27ff\U0001f000-\U0001ffff]|[^\0-\x7f]{3}")


class Unclear(Exception):
    """The cause, as a clause."""


class _Reading(NamedTuple):
    encoding: str
    score: float
    share: float  # Of the best score.
    text: str


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file that begins so is in one."""
    sample = start * 16 if len(start) < 256 else start  # chardet passes over a few characters.
    found = chardet.detect(
        sample, include_encodings=_UNICODE, no_match_encoding=None, compat_names=False
    )["encoding"]
    if found in ("utf-16-le", "utf-16-be"):  # It mistakes the order of signs. The zeros do not.
        return "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    return found


def code_page(blocks: Iterable[bytes]) -> str:
    """Of a whole file, whose blocks end between words."""
    words, lines = _evidence(blocks)
    if not words:
        return WESTERN
    groups = [words[at : at + _GROUP] for at in range(0, len(words), _GROUP)]
    if any(
        2 * sum(bool(_as_utf8(word)) for word in group) > max(2, len(group)) for group in groups
    ):
        raise Unclear("other parts of the file are UTF-8")
    encoding = _choice(random.Random(0).sample(words, min(len(words), _WORDS)), lines)
    if encoding in _LATIN:
        if any(_SURELY_UTF8.search(_as_utf8(word)) for word in words if not word.isupper()):
            raise Unclear("other parts of the file are UTF-8")
    for group in groups[: -1 if len(groups[-1]) < _LEAST_BYTES else None]:
        readings = _readings(group)
        if readings and _share(readings, group, encoding) < _FAR / 2:
            raise Unclear(f"the file is partly in {encoding} and partly in {readings[0].encoding}")
    return encoding


def between_words(blocks: Iterable[bytes], most: int) -> Iterator[bytes]:
    """The same bytes, cut only where a word ends or has `most` bytes."""
    rest: list[bytes] = []
    for block in blocks:
        end = block.translate(_TO_SPACES).rfind(b" ") + 1
        if end or sum(map(len, rest)) > most:
            yield b"".join([*rest, block[:end]])
            rest = []
        rest.append(block[end:])
    yield b"".join(rest)


def _evidence(blocks: Iterable[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Distinct telling words from all over the file, in its order, and some of their lines."""
    words: dict[bytes, None] = {}
    lines: list[bytes] = []
    seen = _ASCII
    for block in itertools.filterfalse(bytes.isascii, blocks):
        found = dict.fromkeys(block.translate(_TO_SPACES).split())
        new = [word for word in found if not word.isascii() and word not in words]
        if len(words) < _WORDS:
            new = [*filter(_is_telling, new)]
            if new and len(lines) < _WORDS:
                lines += itertools.filterfalse(bytes.isascii, dict.fromkeys(block.splitlines()))
        else:
            unseen = (
                [w for w in new if w.translate(None, seen)] if block.translate(None, seen) else []
            )
            new = [*filter(_is_telling, unseen[:_GROUP] + new[-_GROUP:])]
        words.update(dict.fromkeys(new))
        seen += bytes(set(b"".join(new).translate(None, seen)))
    return [*words], lines


def _is_telling(word: bytes) -> bool:
    """A word of one letter, such as à, is a word in Cyrillic and Greek too."""
    bare = _bare(word)
    return bool(_as_utf8(word)) or (not bare.isascii() and (len(bare) > 1 or not bare.isalpha()))


def _bare(word: bytes) -> str:
    return _SIGNS.sub("", word[:_SAMPLE_BYTES].decode(WESTERN, "replace"))


def _as_utf8(word: bytes) -> str:
    try:
        return word.decode()
    except UnicodeDecodeError:
        return ""


def _choice(words: list[bytes], lines: list[bytes]) -> str:
    readings = _readings(words)
    if not readings:
        raise Unclear("no other common encoding fits")
    (best, *others), western = readings, _share(readings, words, WESTERN)
    letters = {letter for word in words for letter in _bare(word).lower() if not letter.isascii()}
    # Without the other letters of Icelandic, these are sooner Turkish, Baltic or Croatian ones.
    is_odd = not letters.isdisjoint("ðýþ") and letters.isdisjoint("áéíóúæ")
    if western == 1 and not (is_odd and others and others[0].share >= _FAR):
        return WESTERN
    # A few Italian or Catalan accents pass for Baltic or Czech ones, so the lines around decide.
    is_plausible = western >= _FAR and letters <= set("àáâãäåæçèéêëìíîïñòóôöøùúüßœ")
    if is_plausible and _share(_readings(lines), lines, WESTERN) == 1:
        return WESTERN
    is_close = is_plausible or western >= _CLOSE or (others and others[0].share > _CLOSE)
    evidence = len(b"".join(words).translate(None, _ASCII))
    if is_close or evidence < _LEAST_BYTES or best.score < _LEAST_SCORE:
        names = " or ".join(reading.encoding for reading in readings[:3])
        raise Unclear(f"the file's encoding is unclear: it could be {names}")
    return best.encoding


def _readings(words: Sequence[bytes]) -> list[_Reading]:
    """Those that differ, the best first."""
    sample = _sample(words)
    accents = len(re.findall(rb"(?i)(?<=[a-z])[\x80-\xff]|[\x80-\xff](?=[a-z])", sample))
    is_latin = 2 * accents >= len(sample.translate(None, _ASCII))
    ranked = chardet.detect_all(
        sample,
        ignore_threshold=True,
        include_encodings=_LATIN + _EAST_ASIAN + (() if is_latin else _OTHER_SCRIPTS),
        no_match_encoding=None,
        compat_names=False,
    )
    scores: dict[str, tuple[str, float]] = {}
    for found in ranked:
        if encoding := found["encoding"]:
            text = _decoded(sample, encoding)
            # DOS has box drawing where other code pages have letters.
            boxes = "" if encoding in _EAST_ASIAN else "\u2550-\u259f"
            if not re.search(f"[\x80-\x9f\ufffd{boxes}]", text):
                scores.setdefault(text, (codecs.lookup(encoding).name, found["confidence"]))
    top = max((score for _, score in scores.values()), default=0)
    return [
        _Reading(name, score, score / top, text) for text, (name, score) in scores.items() if top
    ]


def _sample(words: Sequence[bytes]) -> bytes:
    return b" ".join([b"", *(word[:_SAMPLE_BYTES] for word in words), b""])[:_SAMPLE_BYTES]


def _decoded(sample: bytes, encoding: str) -> str:
    """It may end inside a character."""
    return codecs.getincrementaldecoder(encoding)("replace").decode(sample)


def _share(readings: list[_Reading], words: Sequence[bytes], encoding: str) -> float:
    """That of the text which `encoding` gives, under whichever name it was ranked."""
    text = _decoded(_sample(words), encoding)
    return next((reading.share for reading in readings if reading.text == text), 0.0)


# A user's file as text, a piece at a time. Every reader starts here.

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
            return wide_encoding(block)
        try:
            codecs.getincrementaldecoder("utf-8")().decode(block, final)
        except UnicodeDecodeError as error:
            try:
                return self._code_page if self.strict else WESTERN
            except Unclear as unclear:
                raise self._undecodable(error, line, f", and {unclear}") from None
        # Japanese mail is in 7 bits, and switches to kanji by this escape.
        return "iso2022-jp" if self.strict and b"\x1b$B" in block and block.isascii() else None

    @functools.cached_property
    def _code_page(self) -> str:
        """It takes the whole file to tell: its first accents may fit several code pages."""
        return code_page(between_words(unpacked(self), MAX_ROW_CHARACTERS))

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
