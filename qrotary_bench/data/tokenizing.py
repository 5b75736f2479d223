"""From examples to sequences of tokens, marked with where the loss falls."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from qrotary_bench.data.chats.rendering import ChatRenderer, plain_turns
from qrotary_bench.data.chats.template import ChatTemplate
from qrotary_bench.data.examples import Example
from qrotary_bench.data.options import ReadOptions, Rules
from qrotary_bench.data.readers.sources import Document
from qrotary_bench.data.tally import Tally

_CHUNK = 2**16  # Characters tokenized at once.
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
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
        self._tokenizer, self._seq_len, self._tally, self._rules = tokenizer, seq_len, tally, rules
        self._only_answers = options.loss_on == "answers"
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._start = [bos] if bos is not None and tokenizer("a")["input_ids"][0] == bos else []
        self._end = [] if eos is None else [eos]
        known = [n for n in dict.fromkeys([*self._end, *stops]) if 0 <= n < len(tokenizer)]
        self._stops = [text for n in known if (text := tokenizer.decode([n]).strip())]
        self.template, self._chats = None, None
        if tokenizer.chat_template and not options.no_chat_template:
            self.template = ChatTemplate(tokenizer, rules.date)
            self._chats = ChatRenderer(self.template, self._stops, tally)

    def sequences(self, item: Example | Document) -> Iterator[list[int]]:
        if not isinstance(item, Example):
            yield from self._windows(item)
        elif not item.turns:
            yield from self._windows([item.text])
        else:
            tokens = self._from_template(item, self._chats) if self._chats else self._plain(item)
            kept = tokens[: self._seq_len]
            if any(token >= 0 for token in kept[1:]):
                self._tally.cut += len(tokens) > len(kept)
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
        for chunk in _chunks(pieces):
            ids = self._ids(chunk)
            tokens, last = tokens + (self._opened(ids) if last is None else ids), ids[-1:]
            whole = len(tokens) - len(tokens) % size
            yield from (tokens[i : i + size] for i in range(0, whole, size))
            tokens = tokens[whole:]
        tokens += self._end if tokens and last != self._end else []
        if len(tokens) > 1:
            yield tokens

    def _plain(self, example: Example) -> list[int]:
        tokens: list[int] = []
        turns = plain_turns(example, self._tally)
        labelled = example.is_chat or turns[0][0] == "tools"
        for role, text, learned in turns:
            label = f"{role}: " if labelled else ""
            if role == "assistant":
                answer = self._head(text)
                answer += self._end if answer[-1:] != self._end else []
                tokens += self._marked(self._ids(label), False) + self._marked(answer, learned)
            else:
                gap = "" if example.continues and role == "user" and not labelled else "\n"
                tokens += self._marked(self._head(f"{label}{text}{gap}"), False)
        self._note_stop(self._end)
        opened = [max(token, ~token) for token in tokens[:1]] == self._start
        return tokens if opened else self._marked(self._start, False) + tokens

    def _from_template(self, example: Example, chats: ChatRenderer) -> list[int]:
        text, answers, stops = chats.render(example, self._reach)
        said = [turn.message["content"] for turn in example.turns]
        if found := next((s for s in self._stops if any(s in turn for turn in said)), None):
            self._tally.warn(
                f"Some turns hold {found} already. If they have been through the chat template, "
                "pass --no-chat-template."
            )
        for stop in dict.fromkeys(stops):
            self._note_stop(self._ids(stop))
        spans = [(answer.start, answer.end) for answer in answers]
        if self._rules.version == 1:
            spans = [(start, end + len(_SPACE.match(text, end)[0])) for start, end in spans]  # type: ignore[index]
        ids, ranges = self._covering(text, spans)
        learned = {index for covered in ranges for index in covered}
        return [self._marked([token], index in learned)[0] for index, token in enumerate(ids)]

    def _covering(
        self, text: str, spans: list[tuple[int, int]]
    ) -> tuple[list[int], list[Sequence[int]]]:
        """The text's ids, and for each span of characters those that overlap it."""
        if getattr(self._tokenizer, "is_fast", False):
            encoded = self._tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            offsets = list(enumerate(encoded["offset_mapping"]))
            return encoded["input_ids"], [
                [index for index, (since, to) in offsets if start < to and since < end]
                for start, end in spans
            ]
        ids, ranges = self._ids(text), list[Sequence[int]]()
        for start, end in spans:  # It has no offsets, so the text up to each end is tokenized.
            before, through = self._ids(text[:start]), self._ids(text[:end])
            ranges.append(range(len(os.path.commonprefix([before, ids])), len(through)))
        return ids, ranges

    def _note_stop(self, ids: list[int]) -> None:
        if len(ids) == 1 and ids[0] not in self._tally.stop_tokens:
            self._tally.stop_tokens += ids

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._start else self._start + ids

    @property
    def _reach(self) -> int:
        """More characters than one sequence can hold, so that a huge row is not tokenized whole."""
        return max(_CHUNK, 64 * self._seq_len)

    def _head(self, text: str) -> list[int]:
        return self._ids(text[: self._reach])

    def _marked(self, tokens: list[int], is_answer: bool) -> list[int]:
        return (
            [~token for token in tokens] if self._only_answers and not is_answer else list(tokens)
        )

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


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
        while len(text) - at > 2 * _CHUNK:
            gap = _BETWEEN_WORDS.search(text, at + _CHUNK // 2, at + _CHUNK)
            end = gap.start() if gap else at + _CHUNK
            yield text[at:end]
            at = end
        text = text[at:]
    if text.strip():
        yield text.rstrip()
