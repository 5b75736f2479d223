"""The encoding of text that is not UTF-8. chardet ranks the readings, and a close call is none.

It is shown only the words that are not ASCII: among English text, every code page scores alike.
"""

import codecs
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import chardet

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
