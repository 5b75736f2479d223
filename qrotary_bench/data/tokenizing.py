"""From examples to sequences of tokens, marked with where the loss falls."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from qrotary_bench.data.columns import Example
from qrotary_bench.data.options import ReadOptions
from qrotary_bench.data.sources import Document, Tally
from qrotary_bench.errors import InputError, one_line

_CHUNK = 2**16  # Characters tokenized at once.
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")


class ExampleTokenizer:
    """Gives lists of ids in which a token that carries no loss is complemented (`~id`)."""

    def __init__(self, tokenizer: Any, seq_len: int, options: ReadOptions, tally: Tally) -> None:
        self._tokenizer, self._seq_len, self._tally = tokenizer, seq_len, tally
        self._only_answers = options.loss_on == "answers"
        self.templated = bool(tokenizer.chat_template) and not options.no_chat_template
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._start = [bos] if bos is not None and tokenizer("a")["input_ids"][0] == bos else []
        self._end = [] if eos is None else [eos]

    def sequences(self, item: Example | Document) -> Iterator[list[int]]:
        if not isinstance(item, Example):
            yield from self._windows(item)
        elif not item.turns:
            yield from self._windows([item.text])
        else:
            tokens = self._from_template(item) if self.templated else self._from_turns(item)
            kept = tokens[: self._seq_len]
            if any(token >= 0 for token in kept[1:]):
                self._tally.cut += len(tokens) > len(kept)
                yield kept
            else:
                self._tally.skipped += 1

    def _windows(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        tokens, empty = list(self._start), True
        for chunk in _chunks(pieces):
            tokens, empty = tokens + self._ids(chunk), False
            whole = len(tokens) - len(tokens) % self._seq_len
            yield from (tokens[i : i + self._seq_len] for i in range(0, whole, self._seq_len))
            tokens = tokens[whole:]
        if tokens and not empty and len(tokens + self._end) > 1:
            yield tokens + self._end

    def _from_turns(self, example: Example) -> list[int]:
        tokens = self._marked(self._start, False)
        for role, text in example.turns:
            label = f"{role}: " if example.is_chat else ""
            if role == "assistant":
                tokens += self._marked(self._ids(label), False) + self._head(text) + self._end
            else:
                tokens += self._marked(self._head(f"{label}{text}\n"), False)
        return tokens

    def _from_template(self, example: Example) -> list[int]:
        turns = [{"role": role, "content": text[: self._reach]} for role, text in example.turns]
        try:
            whole = self._render(turns, False)
            spans = [
                self._span(whole, turns, i) for i, t in enumerate(turns) if t["role"] == "assistant"
            ]
        except Exception as error:  # A template raises what it likes.
            raise InputError(
                f"{example.where}: the model's chat template refuses this row ({one_line(error)}). "
                "Repair the row, or pass --no-chat-template."
            ) from error
        encoded = self._tokenizer(
            whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return [
            self._marked([token], any(start < to and since < end for start, end in spans))[0]
            for token, (since, to) in zip(
                encoded["input_ids"], encoded["offset_mapping"], strict=True
            )
        ]

    def _span(self, whole: str, turns: list[dict[str, str]], index: int) -> tuple[int, int]:
        """The characters of one answer, with the marker that ends it."""
        before = self._render(turns[:index], True) if index else ""
        through = self._render(turns[: index + 1], False)
        if before and whole.startswith(through) and through.startswith(before):
            return len(before), len(through)
        # Some templates write earlier turns otherwise once later ones follow.
        answer = turns[index]["content"].strip()
        shared = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, before, whole)))
        start = whole.find(answer, shared)
        return (start, start + len(answer) + 1) if start >= 0 else (0, 0)

    def _render(self, turns: list[dict[str, str]], prompt: bool) -> str:
        return self._tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=prompt
        )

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
