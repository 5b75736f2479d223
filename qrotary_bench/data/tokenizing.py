"""Tokenizing examples into sequences, in which a token that carries no loss is written as `~id`.

A text is tokenized as a whole, and spans are mapped onto its tokens. A part that is tokenized alone
may get other tokens: SentencePiece starts it with a space, and no token can cross its ends.
"""

import bisect
import functools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from qrotary_bench.data.chats import ChatRenderer, PlainTurn, plain_turns
from qrotary_bench.data.examples import Example
from qrotary_bench.data.messages import THINK_END, ChatTemplate, Message
from qrotary_bench.data.reading import ReadOptions, ReadStats, Rules
from qrotary_bench.data.sources import Document

_CHUNK = 2**16  # Characters that are tokenized at once.
_OVERLAP = 512  # Characters before a chunk that are tokenized with it.
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_SPACE = re.compile(r"\s*")
_ENCODE_OPTIONS = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}

Span = tuple[int, int]


class _TextTokenizer:
    def __init__(self, tokenizer: Any, rules_version: int) -> None:
        self._tokenizer, self._is_legacy = tokenizer, rules_version < 3

    def encode(self, text: str) -> list[int]:
        return self._tokenizer(text, **_ENCODE_OPTIONS)["input_ids"]

    def encode_with_spans(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """Return the text's ids, and for each character span the span of ids that overlap it."""
        if not getattr(self._tokenizer, "is_fast", False):
            ids = self.encode(text)
            return ids, [*self._spans_without_offsets(text, ids, spans)]
        encoded = self._tokenizer(text, return_offsets_mapping=True, **_ENCODE_OPTIONS)
        offsets, left, right = encoded["offset_mapping"], *map(operator.itemgetter, (0, 1))
        return encoded["input_ids"], [
            (bisect.bisect(offsets, start, key=right), bisect.bisect_left(offsets, end, key=left))
            for start, end in spans
        ]

    def _spans_without_offsets(
        self, text: str, ids: list[int], spans: list[Span]
    ) -> Iterator[Span]:
        """Find token spans with a slow tokenizer, by counting the tokens up to each span's ends."""
        anchor, skipped = 0, 0  # Counting from the previous span avoids quadratic time.
        for start, end in spans:
            before, through = self.encode(text[anchor:start]), self.encode(text[anchor:end])
            first = len(os.path.commonprefix([before, through if anchor else ids]))
            yield skipped + first, skipped + len(through)
            if not self._is_legacy:  # Legacy: before version 3, it counted from the text's start.
                anchor, skipped = start, skipped + len(through) - len(self.encode(text[start:end]))

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """Yield the ids of a text that may be too long for memory, a chunk at a time."""
        if self._is_legacy:  # Legacy: before version 3, each chunk was tokenized on its own.
            yield from map(self.encode, _chunks(pieces))
            return
        ids: list[int] = []
        before = ""
        for chunk in _chunks(pieces):
            ids, following = self._stitch(ids, before, chunk)
            if ids:
                yield ids
            ids, before = following, chunk[-_OVERLAP:]
        if ids:
            yield ids

    def _stitch(self, ids: list[int], before: str, chunk: str) -> tuple[list[int], list[int]]:
        """Extend `ids`, whose text ends in `before`. Return the ids that stay, and the new ones."""
        # In a run of digits or of one letter, only some starts give the token boundaries of `ids`.
        for start in range(len(before)):
            alone = self.encode(before[start:])
            if (half := len(alone) // 2) and alone[-half:] == ids[-half:]:
                joined = self.encode(before[start:] + chunk)
                if joined[: len(alone) - half] == alone[:-half]:
                    return ids[:-half], joined[len(alone) - half :]
                break
        return ids, self.encode(chunk)


def _chunks(pieces: Iterable[str]) -> Iterator[str]:
    """Cut a text between words, at places that do not depend on the pieces in which it was read."""
    text, started = "", False
    for piece in pieces:
        text += piece
        if not started:  # Leading blank lines and trailing white space come from the editor.
            text = re.sub(r"\A\s*\n", "", text)
            started = bool(text.strip())
        at = 0
        while len(text) - at > 2 * _CHUNK:
            gap = _BETWEEN_WORDS.search(text, at + _CHUNK // 2, at + _CHUNK)
            end = gap.start() if gap else at + _CHUNK
            yield text[at:end]
            at = end
        text = text[at:]
    if text.strip():
        yield text.rstrip()


class ExampleTokenizer:
    """Turns examples into sequences. `stops` are the ids at which the model ends generation."""

    def __init__(
        self,
        tokenizer: Any,
        stops: Sequence[int],
        seq_len: int,
        options: ReadOptions,
        rules: Rules,
        stats: ReadStats,
    ) -> None:
        self._seq_len, self._stats, self._rules = seq_len, stats, rules
        self._text = _TextTokenizer(tokenizer, rules.version)
        self._stop_ids = functools.lru_cache(maxsize=64)(self._text.encode)
        self._only_answers = options.loss_on == "answers"
        self._max_chars = max(_CHUNK, 64 * seq_len)  # Only the start of a longer turn is tokenized.
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._bos = [bos] if bos is not None and tokenizer("a")["input_ids"][0] == bos else []
        self._eos = [] if eos is None else [eos]
        valid = [n for n in dict.fromkeys([*self._eos, *stops]) if 0 <= n < len(tokenizer)]
        self._stops = [text for n in valid if (text := tokenizer.decode([n]).strip())]
        if rules.version >= 3:  # Legacy: before, no stop token stood in for a missing EOS token.
            self._eos = self._eos or valid[:1]
        self._eos_text = tokenizer.decode(self._eos).strip()
        if self._text.encode(f"a{self._eos_text}")[-1:] != self._eos:
            self._eos_text = ""  # The tokenizer does not parse that token from text.
        self.template, self._renderer = None, None
        if tokenizer.chat_template and not options.no_chat_template:
            self.template = ChatTemplate(tokenizer, rules.date)
            self._renderer = ChatRenderer(
                self.template, self._stops, self._is_token, rules.version, stats
            )

    def tokenize(self, item: Example | Document) -> Iterator[list[int]]:
        if not isinstance(item, Example):
            yield from self._split_text(item)
        elif not item.turns:
            yield from self._split_text([item.text])
        else:
            head, renderer = self._truncate(item), self._renderer
            tokens = self._encode_chat(head, renderer) if renderer else self._encode_plain(head)
            kept = tokens[: self._seq_len]
            if max(kept[1:], default=-1) >= 0:
                self._stats.cut += len(tokens) > len(kept) or head.turns != item.turns
                yield kept
            elif any(turn.has_loss for turn in item.turns):
                self._stats.skip(f"no answer within --seq-len {self._seq_len}")
            else:
                self._stats.skip("no answer to learn")

    def _split_text(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """Split plain text into sequences. Add BOS and EOS, unless it is rendered and has them."""
        tokens: list[int] = []
        last: list[int] | None = None
        size = self._rules.text_len or self._seq_len
        for ids in self._text.encode_stream(pieces):
            tokens, last = tokens + (self._with_bos(ids) if last is None else ids), ids[-1:]
            full = len(tokens) - len(tokens) % size
            yield from (tokens[i : i + size] for i in range(0, full, size))
            tokens = tokens[full:]
        tokens += self._eos if tokens and last != self._eos else []
        if len(tokens) > 1:
            yield tokens

    def _truncate(self, example: Example) -> Example:
        """Drop what no sequence can hold of a huge row, so that it is not tokenized whole."""
        # Legacy: before version 3, all turns were kept.
        if self._rules.version >= 3 and len(example.turns) > 2 * self._seq_len:
            example = example._replace(turns=example.turns[: 2 * self._seq_len])
        if all(len(turn.message["content"]) <= self._max_chars for turn in example.turns):
            return example
        turns = (
            turn._replace(message={**turn.message, "content": self._truncate_text(turn.message)})
            for turn in example.turns
        )
        return example._replace(turns=tuple(turns))

    def _truncate_text(self, message: Message) -> str:
        if self._rules.version < 3:  # Legacy: a turn was cut here, however few tokens that left.
            return message["content"][: self._max_chars]
        parts = []
        for part in message["content"].rpartition(THINK_END):  # Templates look for that tag.
            limit = self._max_chars
            while limit < len(part) and len(self._text.encode(part[:limit])) <= 2 * self._seq_len:
                limit *= 4
            parts.append(part[:limit])
        return "".join(parts)

    def _encode_plain(self, example: Example) -> list[int]:
        turns = plain_turns(example, self._stats)
        tokens = self._as_one_text(turns) if self._rules.version >= 3 else self._turn_by_turn(turns)
        self._record_stop(self._eos)
        has_bos = [max(token, ~token) for token in tokens[:1]] == self._bos
        return tokens if has_bos else self._mask(self._bos, []) + tokens

    def _as_one_text(self, turns: list[PlainTurn]) -> list[int]:
        tokens: list[int] = []
        text, spans = "", list[Span]()
        for context, answer, has_loss in turns:
            text += context
            if answer is None:
                continue
            start = len(text)
            text += answer if answer.endswith(self._eos_text) else answer + self._eos_text
            spans += [(start, len(text))] * has_loss
            if self._eos and not self._eos_text:
                tokens += self._mask(*self._text.encode_with_spans(text, spans))
                tokens += self._mask(self._eos, [(0, 1)] * has_loss)
                text, spans = "", []
        return tokens + self._mask(*self._text.encode_with_spans(text, spans))

    def _turn_by_turn(self, turns: list[PlainTurn]) -> list[int]:
        # Legacy: before version 3, each context and each answer was tokenized on its own.
        tokens: list[int] = []
        for context, answer, has_loss in turns:
            tokens += self._mask(self._text.encode(context[: self._max_chars]), [])
            if answer is not None:
                ids = self._text.encode(answer[: self._max_chars])
                ids += self._eos if ids[-1:] != self._eos else []
                tokens += self._mask(ids, [(0, len(ids))] * has_loss)
        return tokens

    def _encode_chat(self, example: Example, renderer: ChatRenderer) -> list[int]:
        text, answers, stops = renderer.render(example, self._max_chars)
        for stop in dict.fromkeys(stops):
            self._record_stop(self._stop_ids(stop))
        spans = [(answer.start, answer.end) for answer in answers]
        if self._rules.version == 1:  # Legacy: white space after the stop token carried loss too.
            spans = [(start, end + len(_SPACE.match(text, end)[0])) for start, end in spans]  # type: ignore[index]
        return self._mask(*self._text.encode_with_spans(text, spans))

    def _is_token(self, stop: str) -> bool:
        return stop in self._stops or len(self._stop_ids(stop)) == 1

    def _record_stop(self, ids: list[int]) -> None:
        if len(ids) == 1 and ids[0] not in self._stats.stop_tokens:
            self._stats.stop_tokens += ids

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._bos else self._bos + ids

    def _mask(self, ids: list[int], answers: list[Span]) -> list[int]:
        """Complement the ids outside the answers, unless all tokens carry loss."""
        if not self._only_answers:
            return list(ids)
        tokens = [~token for token in ids]
        for start, end in answers:
            tokens[start:end] = ids[start:end]
        return tokens
