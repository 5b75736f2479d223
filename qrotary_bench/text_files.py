"""Streaming a user's file as text, whatever its compression and encoding. All readers use this."""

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

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_BLANK = 2**24
# A file may decompress to this much unused data, plus this many times its size.
MAX_DECOMPRESSED, MAX_RATIO = 2**27, 100
_BLOCK = 2**18


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A text file, possibly compressed. `on_guess` receives any detected non-UTF-8 encoding."""

    path: Path
    encoding: str | None = None
    on_guess: Callable[[str], None] = lambda encoding: None
    temp_copy: Path | None = None  # If set, this is read, and messages still name `path`.
    # False for a run that began under older reading rules, and must get the same tokens again.
    # Those rules had no code page but Windows-1252, no limit on a whole file, and fewer checks.
    strict: bool = True

    @property
    def local_path(self) -> Path:
        return self.temp_copy or self.path

    @property
    def size(self) -> int:
        return self.local_path.stat().st_size

    def chunks(self) -> Iterator[str]:
        """Yield the text in chunks, with LF line endings and no byte-order marks."""
        blank = nonblank = 0
        pending: list[str] = []  # Held back, so that no reader works on endless white space.
        for text, size in self._decode_blocks():
            pending.append(text)
            has_text = bool(text) and not text.isspace()
            visible = len(text) - sum(map(text.count, " \n\t")) if has_text else 0
            blank, nonblank = blank + max(len(text), size // 4) - visible, nonblank + visible
            if blank > MAX_BLANK + MAX_RATIO * nonblank and self.strict:
                raise InputError(
                    f"{self.path} is over the limit of {MAX_BLANK:,} characters of white space, "
                    "with next to no text among them. Check the file, or remove its blank lines."
                )
            if has_text:
                yield from filter(None, pending)
                pending = []
        yield from filter(None, pending)

    def _decode_blocks(self) -> Iterator[tuple[str, int]]:
        """Yield each block's text, and its size in bytes."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        decoder, undecided, line = _make_decoder(self.encoding or "utf-8"), self.encoding is None, 1
        for number, block in enumerate(_read_blocks(self)):
            final, buffered = not block, decoder.getstate()[0]
            if undecided and (guess := self._guess(buffered + block, number == 0, final, line)):
                decoder, block, undecided = _make_decoder(guess), buffered + block, False
                self.on_guess(guess)
            try:
                text = decoder.decode(block, final)
            except UnicodeDecodeError as error:
                raise self._decode_error(error, line) from error
            except UnicodeError as error:
                remedy = "Leave --encoding out, or add the byte order, as in utf-16-le."
                raise line_error(self.path, line, f"{one_line(error)}. {remedy}") from error
            undecided = undecided and text.isascii()  # The first accent may come late.
            # Files joined with `cat` have a BOM at each join. Old Windows tools end with Ctrl-Z.
            text = newlines.decode(text, final).replace("\ufeff", "").removesuffix("\x1a")
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise line_error(
                    self.path, line, "this is binary data. Give text, JSON, CSV or Parquet."
                )
            line += text.count("\n")
            yield text, len(block)

    def _guess(self, block: bytes, first: bool, final: bool, line: int) -> str | None:
        """Return the file's encoding if this block shows that it is not UTF-8."""
        if first and (b"\0" in block or block[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return _detect_utf16_or_32(block)
        try:
            codecs.getincrementaldecoder("utf-8")().decode(block, final)
        except UnicodeDecodeError as error:
            try:
                return self._code_page if self.strict else _WESTERN
            except _Ambiguous as unclear:
                raise self._decode_error(error, line, f", and {unclear}") from None
        # ISO-2022-JP uses only 7 bits, and switches to kanji with this escape.
        return "iso2022-jp" if self.strict and b"\x1b$B" in block and block.isascii() else None

    @functools.cached_property
    def _code_page(self) -> str:
        """Detect the code page from the whole file, as its first accents may fit several."""
        return _detect_code_page(_split_at_words(decompressed_blocks(self), MAX_ROW_CHARACTERS))

    def _decode_error(self, error: UnicodeDecodeError, line: int, detail: str = "") -> InputError:
        line += error.object[: error.start].count(b"\n")
        cause = f"the byte 0x{error.object[error.start]:02x} is not valid {error.encoding}{detail}."
        remedy = "Save the file as UTF-8, or name its encoding with --encoding."
        return line_error(self.path, line, f"{cause} {remedy}")

    def lines(self) -> Iterator[str]:
        """Yield lines with their endings. Only LF ends one: a row may contain U+2028 and such."""
        rest, number = "", 1
        for piece in self.chunks():
            *complete, tail = piece.split("\n")
            for line in complete:
                yield f"{rest}{line}\n"
                rest, number = "", number + 1
            rest += tail
            if len(rest) > MAX_ROW_CHARACTERS:
                raise row_too_long_error(self.path, number)
        if rest:
            yield rest


@contextlib.contextmanager
def rereadable(file: TextFile) -> Iterator[TextFile]:
    """Yield a file that can be read repeatedly. A pipe is copied to a temporary file for that."""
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
        yield dataclasses.replace(file, temp_copy=Path(copy.name))


def first_bytes(file: TextFile) -> bytes:
    return next(_read_blocks(file))[:4096]


def decompressed_blocks(file: TextFile) -> Iterator[bytes]:
    """Yield the decompressed bytes, up to a limit, for a reader that cannot stop early."""
    allowance = MAX_DECOMPRESSED + MAX_RATIO * file.size
    for block in _read_blocks(file):
        if (allowance := allowance - len(block)) < 0 and file.strict:
            raise InputError(
                f"{file.path} decompresses to over the limit of {MAX_DECOMPRESSED:,} bytes plus "
                f"{MAX_RATIO} times its size. Check the file, or decompress it first."
            )
        yield block


def read_text(path: Path) -> str:
    """Return the whole text of a small file, such as a config."""
    text = ""
    for piece in TextFile(path).chunks():
        text += piece
        if len(text) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path} is far too large for a config. Check the path.")
    return text


@contextlib.contextmanager
def _open_decompressed(path: Path) -> Iterator[BinaryIO]:
    """Hide the name, so that xopen goes by content: browsers decompress a .gz but keep its name."""
    with (
        path.open("rb") as named,
        os.fdopen(named.fileno(), "rb", closefd=False) as nameless,
        xopen(nameless, "rb", threads=0) as file,
    ):
        yield file


def line_error(path: Path | str, line: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line}: {cause}")


def row_too_long_error(path: Path, line: int) -> InputError:
    limit = f"{MAX_ROW_CHARACTERS:,} characters"
    return line_error(
        path, line, f"one row is over the limit of {limit}. Put each row on its own line."
    )


def _read_blocks(source: TextFile) -> Iterator[bytes]:
    """Yield the decompressed bytes in blocks, and then an empty block."""
    try:
        with _open_decompressed(source.local_path) as file:
            while block := file.read(_BLOCK):
                yield block
    except Exception as error:  # Each compression library raises its own kind.
        raise InputError(
            f"Cannot read {source.path} ({one_line(error)}). Check or copy it again."
        ) from error
    yield b""


def _make_decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding).decode(encoding)
        return codecs.getincrementaldecoder(encoding)()
    except LookupError as error:
        raise InputError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from error


# Detecting encodings other than UTF-8. chardet ranks the candidates, and a close call is an error.
# It sees only the words that are not ASCII, because on English text every code page scores alike.

_WESTERN = "cp1252"
_UNICODE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_LATIN = (_WESTERN, "cp1250", "cp1254", "cp1257", "iso8859-2", "mac-roman", "cp850")
_EAST_ASIAN = ("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949")
_OTHER_SCRIPTS = ("cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256", "cp874")

# An encoding other than the Western one needs this many non-ASCII bytes and this score, and the
# runner-up may have at most this fraction of that score.
_MIN_BYTES, _MIN_SCORE, _NEAR_TIE = 8, 0.05, 0.8
_RULED_OUT = 0.3  # A candidate below this fraction of the best score is ruled out.
_MAX_WORDS, _GROUP_WORDS = 4096, 32
_SAMPLE_BYTES = 2**14  # chardet scores no more.

_ASCII = bytes(range(128))
# No code page has these inside a character.
_SEPARATORS = bytes(range(0x30)) + b":;<=>?"
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
# Punctuation and symbols, in the positions where Western text has them. They hint at no language.
_SYMBOLS = re.compile(
    r"[‘’“–—…•«»°®©™·µ²€\xa0]|(?<![^\W\d])„|”(?!\w)|^[¡¿]|(?<=m)³"  # noqa: RUF001
    r"|(?<![^\W\d])(?<![¡-¿])[¡-¿×÷‰†‡](?![^\W\d]|[¡-¿])"  # noqa: RUF001
)
# Characters whose UTF-8 bytes do not occur by chance in text in a Latin code page.
_CERTAIN_UTF8 = re.compile("[\xa0-\u017f\u2000-\u27ff\U0001f000-\U0001ffff]|[^\0-\x7f]{3}")


class _Ambiguous(Exception):
    """No single encoding clearly fits. The message is the cause, as a clause."""


class _Candidate(NamedTuple):
    encoding: str
    score: float
    relative: float  # The score as a fraction of the best one.
    text: str


def _detect_utf16_or_32(start: bytes) -> str | None:
    """Return the variant of UTF-16 or UTF-32 that a file's first bytes are in, if any."""
    sample = start * 16 if len(start) < 256 else start  # chardet ignores very short input.
    encoding = chardet.detect(
        sample, include_encodings=_UNICODE, no_match_encoding=None, compat_names=False
    )["encoding"]
    if encoding in ("utf-16-le", "utf-16-be"):  # Symbols fool chardet's byte order, so count zeros.
        return "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    return encoding


def _detect_code_page(blocks: Iterable[bytes]) -> str:
    """Return the code page of a whole file, given as blocks that end between words."""
    words, lines = _collect_words(blocks)
    if not words:
        return _WESTERN
    groups = [words[at : at + _GROUP_WORDS] for at in range(0, len(words), _GROUP_WORDS)]
    if any(
        2 * sum(bool(_as_utf8(word)) for word in group) > max(2, len(group)) for group in groups
    ):
        raise _Ambiguous("other parts of the file are UTF-8")
    encoding = _choose_encoding(random.Random(0).sample(words, min(len(words), _MAX_WORDS)), lines)
    if encoding in _LATIN:
        if any(_CERTAIN_UTF8.search(_as_utf8(word)) for word in words if not word.isupper()):
            raise _Ambiguous("other parts of the file are UTF-8")
    for group in groups[: -1 if len(groups[-1]) < _MIN_BYTES else None]:
        ranked = _rank(group)
        if ranked and _relative_score(ranked, group, encoding) < _RULED_OUT / 2:
            raise _Ambiguous(f"the file is partly in {encoding} and partly in {ranked[0].encoding}")
    return encoding


def _split_at_words(blocks: Iterable[bytes], max_bytes: int) -> Iterator[bytes]:
    """Yield the same bytes, split only where a word ends or exceeds `max_bytes`."""
    rest: list[bytes] = []
    for block in blocks:
        end = block.translate(_TO_SPACES).rfind(b" ") + 1
        if end or sum(map(len, rest)) > max_bytes:
            yield b"".join([*rest, block[:end]])
            rest = []
        rest.append(block[end:])
    yield b"".join(rest)


def _collect_words(blocks: Iterable[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Return distinct informative words from the whole file, in order, and some of their lines."""
    words: dict[bytes, None] = {}
    lines: list[bytes] = []
    seen = _ASCII
    for block in itertools.filterfalse(bytes.isascii, blocks):
        distinct = dict.fromkeys(block.translate(_TO_SPACES).split())
        new = [word for word in distinct if not word.isascii() and word not in words]
        if len(words) < _MAX_WORDS:
            new = [*filter(_is_informative, new)]
            if new and len(lines) < _MAX_WORDS:
                lines += itertools.filterfalse(bytes.isascii, dict.fromkeys(block.splitlines()))
        else:
            unseen = (
                [w for w in new if w.translate(None, seen)] if block.translate(None, seen) else []
            )
            new = [*filter(_is_informative, unseen[:_GROUP_WORDS] + new[-_GROUP_WORDS:])]
        words.update(dict.fromkeys(new))
        seen += bytes(set(b"".join(new).translate(None, seen)))
    return [*words], lines


def _is_informative(word: bytes) -> bool:
    """Return whether a word hints at an encoding. A lone à is a word in Cyrillic and Greek too."""
    core = _strip_symbols(word)
    return bool(_as_utf8(word)) or (not core.isascii() and (len(core) > 1 or not core.isalpha()))


def _strip_symbols(word: bytes) -> str:
    return _SYMBOLS.sub("", word[:_SAMPLE_BYTES].decode(_WESTERN, "replace"))


def _as_utf8(word: bytes) -> str:
    try:
        return word.decode()
    except UnicodeDecodeError:
        return ""


def _choose_encoding(words: list[bytes], lines: list[bytes]) -> str:
    candidates = _rank(words)
    if not candidates:
        raise _Ambiguous("no other common encoding fits")
    (best, *others), western = candidates, _relative_score(candidates, words, _WESTERN)
    letters = {
        char for word in words for char in _strip_symbols(word).lower() if not char.isascii()
    }
    # Without the other letters of Icelandic, these are likelier Turkish, Baltic or Croatian ones.
    is_odd = not letters.isdisjoint("ðýþ") and letters.isdisjoint("áéíóúæ")
    if western == 1 and not (is_odd and others and others[0].relative >= _RULED_OUT):
        return _WESTERN
    # A few Italian or Catalan accents pass for Baltic or Czech ones, so their whole lines decide.
    is_plausible = western >= _RULED_OUT and letters <= set("àáâãäåæçèéêëìíîïñòóôöøùúüßœ")
    if is_plausible and _relative_score(_rank(lines), lines, _WESTERN) == 1:
        return _WESTERN
    is_close = is_plausible or western >= _NEAR_TIE or (others and others[0].relative > _NEAR_TIE)
    evidence = len(b"".join(words).translate(None, _ASCII))
    if is_close or evidence < _MIN_BYTES or best.score < _MIN_SCORE:
        names = " or ".join(candidate.encoding for candidate in candidates[:3])
        raise _Ambiguous(f"the file's encoding is unclear: it could be {names}")
    return best.encoding


def _rank(words: Sequence[bytes]) -> list[_Candidate]:
    """Return the encodings that decode `words` to distinct texts, best first."""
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
    for result in ranked:
        if encoding := result["encoding"]:
            text = _decode_sample(sample, encoding)
            # DOS has box drawing where other code pages have letters.
            boxes = "" if encoding in _EAST_ASIAN else "\u2550-\u259f"
            if not re.search(f"[\x80-\x9f\ufffd{boxes}]", text):
                scores.setdefault(text, (codecs.lookup(encoding).name, result["confidence"]))
    top = max((score for _, score in scores.values()), default=0)
    return [
        _Candidate(name, score, score / top, text) for text, (name, score) in scores.items() if top
    ]


def _sample(words: Sequence[bytes]) -> bytes:
    return b" ".join([b"", *(word[:_SAMPLE_BYTES] for word in words), b""])[:_SAMPLE_BYTES]


def _decode_sample(sample: bytes, encoding: str) -> str:
    """Decode bytes that may end in the middle of a character."""
    return codecs.getincrementaldecoder(encoding)("replace").decode(sample)


def _relative_score(candidates: list[_Candidate], words: Sequence[bytes], encoding: str) -> float:
    """Return the relative score of the text that `encoding` gives, whichever name ranked it."""
    text = _decode_sample(_sample(words), encoding)
    return next((candidate.relative for candidate in candidates if candidate.text == text), 0.0)
