"""From examples to sequences of tokens, marked with where the loss falls."""

import bisect
import functools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from qrotary_bench.data.chats import ChatRenderer, PlainTurn, plain_turns
from qrotary_bench.data.examples import Example
from qrotary_bench.data.messages import END_OF_THOUGHT, ChatTemplate
from qrotary_bench.data.reading import ReadOptions, Rules, Tally
from qrotary_bench.data.sources import Document

# The tokens that a tokenizer gives a whole text, and which of them cover parts of it.
#
# A part that is tokenized alone may get other tokens: SentencePiece starts it with a space, and no
# token can span its ends.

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


# From examples to sequences of tokens, marked with where the loss falls.

_SPACE = re.compile(r"\s*")


class ExampleTokenizer:
    """Gives lists of ids in which a token that carries no loss is complemented (`~id`).

    `stops` are the ids at which the model ends generation.
    """

    def __init__(
        self,
        tokenizer: Any,
        stops: Sequence[int],
        seq_len: int,
        options: ReadOptions,
        rules: Rules,
        tally: Tally,
    ) -> None:
        self._seq_len, self._tally, self._rules = seq_len, tally, rules
        self._text = TextTokenizer(tokenizer, rules.version)
        self._stop_ids = functools.lru_cache(maxsize=64)(self._text.ids)
        self._only_answers = options.loss_on == "answers"
        # Of a longer turn only the start is tokenized.
        self._reach = max(CHUNK, 64 * seq_len)
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._start = [bos] if bos is not None and tokenizer("a")["input_ids"][0] == bos else []
        self._end = [] if eos is None else [eos]
        known = [n for n in dict.fromkeys([*self._end, *stops]) if 0 <= n < len(tokenizer)]
        self._stops = [text for n in known if (text := tokenizer.decode([n]).strip())]
        if rules.version >= 3:
            self._end = self._end or known[:1]
        # Empty if the tokenizer does not read that token from text.
        self._ending = tokenizer.decode(self._end).strip()
        if self._text.ids(f"a{self._ending}")[-1:] != self._end:
            self._ending = ""
        self.template, self._chats = None, None
        if tokenizer.chat_template and not options.no_chat_template:
            self.template = ChatTemplate(tokenizer, rules.date)
            self._chats = ChatRenderer(
                self.template, self._stops, self._is_token, rules.version, tally
            )

    def sequences(self, item: Example | Document) -> Iterator[list[int]]:
        if not isinstance(item, Example):
            yield from self._windows(item)
        elif not item.turns:
            yield from self._windows([item.text])
        else:
            head = self._head(item)
            tokens = self._from_template(head, self._chats) if self._chats else self._plain(head)
            kept = tokens[: self._seq_len]
            if max(kept[1:], default=-1) >= 0:
                self._tally.cut += len(tokens) > len(kept) or head.turns != item.turns
                yield kept
            elif any(turn.learned for turn in item.turns):
                self._tally.skip(f"no answer within --seq-len {self._seq_len}")
            else:
                self._tally.skip("no answer to learn")

    def _windows(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """Text that a template has rendered holds its first and last tokens already."""
        tokens: list[int] = []
        last: list[int] | None = None
        size = self._rules.text_len or self._seq_len
        for ids in self._text.running(pieces):
            tokens, last = tokens + (self._opened(ids) if last is None else ids), ids[-1:]
            whole = len(tokens) - len(tokens) % size
            yield from (tokens[i : i + size] for i in range(0, whole, size))
            tokens = tokens[whole:]
        tokens += self._end if tokens and last != self._end else []
        if len(tokens) > 1:
            yield tokens

    def _head(self, example: Example) -> Example:
        """Without what no sequence can hold of a huge row, so that it is not tokenized whole."""
        if self._rules.version >= 3 and len(example.turns) > 2 * self._seq_len:
            example = example._replace(turns=example.turns[: 2 * self._seq_len])
        if all(len(turn.message["content"]) <= self._reach for turn in example.turns):
            return example
        turns = (
            turn._replace(message={**turn.message, "content": self._clipped(turn.message)})
            for turn in example.turns
        )
        return example._replace(turns=tuple(turns))

    def _clipped(self, message: dict[str, Any]) -> str:
        if self._rules.version < 3:
            return message["content"][: self._reach]
        parts = []
        for part in message["content"].rpartition(END_OF_THOUGHT):  # Templates look for that tag.
            reach = self._reach
            while reach < len(part) and len(self._text.ids(part[:reach])) <= 2 * self._seq_len:
                reach *= 4
            parts.append(part[:reach])
        return "".join(parts)

    def _plain(self, example: Example) -> list[int]:
        turns = plain_turns(example, self._tally)
        tokens = self._joined(turns) if self._rules.version >= 3 else self._turn_by_turn(turns)
        self._note_stop(self._end)
        opened = [max(token, ~token) for token in tokens[:1]] == self._start
        return tokens if opened else self._marked(self._start, []) + tokens

    def _joined(self, turns: list[PlainTurn]) -> list[int]:
        tokens: list[int] = []
        text, spans = "", list[Span]()
        for context, answer, learned in turns:
            text += context
            if answer is None:
                continue
            start = len(text)
            text += answer if answer.endswith(self._ending) else answer + self._ending
            spans += [(start, len(text))] * learned
            if self._end and not self._ending:
                tokens += self._marked(*self._text.covering(text, spans))
                tokens += self._marked(self._end, [(0, 1)] * learned)
                text, spans = "", []
        return tokens + self._marked(*self._text.covering(text, spans))

    def _turn_by_turn(self, turns: list[PlainTurn]) -> list[int]:
        """As runs under versions 1 and 2 began."""
        tokens: list[int] = []
        for context, answer, learned in turns:
            tokens += self._marked(self._text.ids(context[: self._reach]), [])
            if answer is not None:
                ids = self._text.ids(answer[: self._reach])
                ids += self._end if ids[-1:] != self._end else []
                tokens += self._marked(ids, [(0, len(ids))] * learned)
        return tokens

    def _from_template(self, example: Example, chats: ChatRenderer) -> list[int]:
        text, answers, stops = chats.render(example, self._reach)
        for stop in dict.fromkeys(stops):
            self._note_stop(self._stop_ids(stop))
        spans = [(answer.start, answer.end) for answer in answers]
        if self._rules.version == 1:
            spans = [(start, end + len(_SPACE.match(text, end)[0])) for start, end in spans]  # type: ignore[index]
        return self._marked(*self._text.covering(text, spans))

    def _is_token(self, stop: str) -> bool:
        return stop in self._stops or len(self._stop_ids(stop)) == 1

    def _note_stop(self, ids: list[int]) -> None:
        if len(ids) == 1 and ids[0] not in self._tally.stop_tokens:
            self._tally.stop_tokens += ids

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._start else self._start + ids

    def _marked(self, ids: list[int], answers: list[Span]) -> list[int]:
        if not self._only_answers:
            return list(ids)
        tokens = [~token for token in ids]
        for start, end in answers:
            tokens[start:end] = ids[start:end]
        return tokens
