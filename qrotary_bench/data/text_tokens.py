"""The tokens that a tokenizer gives a whole text, and which of them cover parts of it.

A part that is tokenized alone may get other tokens: SentencePiece starts it with a space, and no
token can span its ends.
"""

import bisect
import operator
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

CHUNK = 2**16  # Characters tokenized at once.
_OVERLAP = 512  # Characters before a chunk that are tokenized with it.
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_BARE = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}

Span = tuple[int, int]


class TextTokenizer:
    """`version` is that of the reading rules."""

    def __init__(self, tokenizer: Any, version: int) -> None:
        self._tokenizer, self._is_early = tokenizer, version < 3

    def ids(self, text: str) -> list[int]:
        return self._tokenizer(text, **_BARE)["input_ids"]

    def covering(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """The text's ids, and for each span of characters the span of ids that overlap it."""
        if not getattr(self._tokenizer, "is_fast", False):
            ids = self.ids(text)
            return ids, [*self._counted(text, ids, spans)]
        encoded = self._tokenizer(text, return_offsets_mapping=True, **_BARE)
        offsets, since, to = encoded["offset_mapping"], *map(operator.itemgetter, (0, 1))
        return encoded["input_ids"], [
            (bisect.bisect(offsets, start, key=to), bisect.bisect_left(offsets, end, key=since))
            for start, end in spans
        ]

    def _counted(self, text: str, ids: list[int], spans: list[Span]) -> Iterator[Span]:
        """A slow tokenizer has no offsets, so the text up to each end of a span is tokenized.

        It is taken from the span before, and not from the start, which would take quadratic time.
        """
        anchor, skipped = 0, 0
        for start, end in spans:
            before, through = self.ids(text[anchor:start]), self.ids(text[anchor:end])
            first = len(os.path.commonprefix([before, through if anchor else ids]))
            yield skipped + first, skipped + len(through)
            if not self._is_early:
                anchor, skipped = start, skipped + len(through) - len(self.ids(text[start:end]))

    def running(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The ids of a text that may be too long to hold, some at a time."""
        if self._is_early:
            yield from map(self.ids, _chunks(pieces))
            return
        ids: list[int] = []
        before = ""
        for chunk in _chunks(pieces):
            ids, following = self._continued(ids, before, chunk)
            if ids:
                yield ids
            ids, before = following, chunk[-_OVERLAP:]
        if ids:
            yield ids

    def _continued(self, ids: list[int], before: str, chunk: str) -> tuple[list[int], list[int]]:
        """Those of `ids`, which end with the text `before`, that stay, and those that follow."""
        # In a run of digits or of one letter, only some starts fall in step with `ids`.
        for start in range(len(before)):
            alone = self.ids(before[start:])
            if (half := len(alone) // 2) and alone[-half:] == ids[-half:]:
                joined = self.ids(before[start:] + chunk)
                if joined[: len(alone) - half] == alone[:-half]:
                    return ids[:-half], joined[len(alone) - half :]
                break
        return ids, self.ids(chunk)


def _chunks(pieces: Iterable[str]) -> Iterator[str]:
    """Running text, cut where a token ends anyway, and at the same places however it was read.

    Blank lines at its start and white space at its end are the editor's, and are dropped.
    """
    text, started = "", False
    for piece in pieces:
        text += piece
        if not started:
            text = re.sub(r"\A\s*\n", "", text)
            started = bool(text.strip())
        at = 0
        while len(text) - at > 2 * CHUNK:
            gap = _BETWEEN_WORDS.search(text, at + CHUNK // 2, at + CHUNK)
            end = gap.start() if gap else at + CHUNK
            yield text[at:end]
            at = end
        text = text[at:]
    if text.strip():
        yield text.rstrip()
