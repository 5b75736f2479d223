"""A source of data as a stream of token sequences, with an account of what was read."""

import codecs
import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qrotary_bench.data.options import ReadOptions, Rules
from qrotary_bench.data.readers.sources import examples
from qrotary_bench.data.sequences import PAD
from qrotary_bench.data.tally import Tally, listed
from qrotary_bench.data.tokenizing import ExampleTokenizer
from qrotary_bench.errors import InputError


class Vocabulary(NamedTuple):
    """What the data must know of the model."""

    tokenizer: Any
    size: int  # Of the embedding.
    is_bytes: bool  # The model has no tokenizer of its own.
    model: str  # Its name, for messages.
    stops: tuple[int, ...] = ()  # The ids at which it ends generation.


class Reader:
    """One source's sequences as stored rows, with a running account of what was read.

    With `held_out`, a folder or a data set gives its held-out part.
    """

    def __init__(
        self,
        data: str | None,
        vocabulary: Vocabulary,
        seq_len: int,
        options: ReadOptions,
        rules: Rules | None = None,
        held_out: bool = False,
    ) -> None:
        self.name = data or "the built-in text"
        self.tokenizer, self.tally = vocabulary.tokenizer, Tally()
        self.sequences, self.tokens, self.whole = 0, 0, False
        self.rules = rules = rules or Rules()
        # The length that a digest pads rows to. Whole rows are not padded.
        self.width = None if rules.text_len else seq_len
        self._data, self._vocabulary = data, vocabulary
        self._options, self._held_out = options, held_out
        self._tokenizing = ExampleTokenizer(
            self.tokenizer, vocabulary.stops, seq_len, options, rules, self.tally
        )
        self._digest, self._targets = hashlib.sha256(), set[int]()

    def __iter__(self) -> Iterator[bytes]:
        for item in examples(self._data, self._options, self.tally, self._held_out, self.rules):
            for tokens in self._tokenizing.sequences(item):
                row = self._stored(tokens)
                self.sequences, self.tokens = self.sequences + 1, self.tokens + len(tokens)
                self._targets.update(tokens)
                self._digest.update(digested(row, self.width))
                yield row
        self.whole = True
        if not self.tokens:
            skipped = f"all {self.tally.skipped} rows have {' or '.join(self.tally.skips)}"
            cause = skipped if self.tally.skipped else "it is empty"
            cause += f". Ignored: {listed([*self.tally.ignored])}" if self.tally.ignored else ""
            raise InputError(f"There is too little data in {self.name}: {cause}.")

    def account(self) -> dict[str, Any]:
        template = self._tokenizing.template
        templated = bool(template) and self.tally.columns not in ((), ("text",))
        read = {"tokens": self.tokens, "digest": self._digest.hexdigest(), "whole": self.whole}
        read["rules"] = self.rules.version
        if self.rules.text_len:
            read["text_len"] = self.rules.text_len
        if template and template.has_date:  # Held-out or general data may go through it.
            read["date"] = self.rules.date
        if (encoding := self._options.encoding) and self.tally.files:
            with contextlib.suppress(LookupError):  # Parquet has no use for one.
                if not codecs.lookup(encoding).name.startswith("utf-8"):
                    read["encoding"] = encoding
        return {"source": self.name, **self.tally.facts(), "chat_template": templated, **read}

    def special_targets(self) -> list[int]:
        """The special and added tokens that have carried loss so far."""
        special = {*self.tokenizer.all_special_ids, *self.tokenizer.get_added_vocab().values()}
        return sorted(self._targets & {*special, *self.tally.stop_tokens})

    def decoded(self, row: bytes) -> list[tuple[str, bool]]:
        """A stored row as stretches of text, each with whether the loss falls on it."""
        tokens = np.frombuffer(row, "<i4").tolist()
        stretches = itertools.groupby(tokens, key=lambda token: token >= 0)
        return [(self.tokenizer.decode([max(t, ~t) for t in ids]), loss) for loss, ids in stretches]

    def _stored(self, tokens: list[int]) -> bytes:
        marked, size = np.array(tokens, dtype=np.int64), self._vocabulary.size
        ids = np.where(marked < 0, ~marked, marked)
        if self._vocabulary.is_bytes:  # A toy config may have fewer entries than there are bytes.
            ids %= size
        elif ids.max() >= size:
            raise InputError(
                f"The tokenizer gives id {ids.max()}, but {self._vocabulary.model} has only {size} "
                "embeddings. Use the tokenizer that belongs to the model."
            )
        return np.where(marked < 0, ~ids, ids).astype("<i4").tobytes()


def digested(row: bytes, width: int | None) -> bytes:
    """A row as a digest takes it in: padded to `width` tokens, or else ended by one `PAD`."""
    return row + PAD.to_bytes(4, "little", signed=True) * (width - len(row) // 4 if width else 1)
