"""Reading as much data as a run needs, and setting held-out and validation sequences apart."""

import dataclasses
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qrotary_bench.data.options import ReadOptions
from qrotary_bench.data.sequences import PAD
from qrotary_bench.data.sources import Tally, examples
from qrotary_bench.data.tokenizing import ExampleTokenizer
from qrotary_bench.errors import InputError

# Held-out sequences are drawn from this many at the start, however many steps a run takes.
POOL = 4096


class Vocabulary(NamedTuple):
    """What the data must know of the model."""

    tokenizer: Any
    size: int  # Of the embedding.
    is_bytes: bool  # The model has no tokenizer of its own.
    model: str  # Its name, for messages.


class Reader:
    """One source's sequences as stored rows, with a running account of what was read."""

    def __init__(
        self, data: str | None, vocabulary: Vocabulary, seq_len: int, options: ReadOptions
    ) -> None:
        self.name = data or "the built-in text"
        self.tokenizer, self.tally = vocabulary.tokenizer, Tally()
        self.tokens, self.whole = 0, False
        self._data, self._vocabulary = data, vocabulary
        self._seq_len, self._options = seq_len, options
        self._tokenizing = ExampleTokenizer(self.tokenizer, seq_len, options, self.tally)
        self._digest = hashlib.sha256()

    def __iter__(self) -> Iterator[bytes]:
        for item in examples(self._data, self._options, self.tally):
            for tokens in self._tokenizing.sequences(item):
                row = self._stored(tokens)
                self.tokens += len(tokens)
                self._digest.update(row)
                yield row
        self.whole = True
        if not self.tokens:
            skipped = f"all {self.tally.skipped} rows are empty, or have no answer within"
            cause = f"{skipped} --seq-len {self._seq_len}" if self.tally.skipped else "it is empty"
            raise InputError(f"There is too little data in {self.name}: {cause}.")

    def account(self) -> dict[str, Any]:
        tally = {**dataclasses.asdict(self.tally), "columns": list(self.tally.columns)}
        if guessed := tally.pop("guessed_encodings"):
            tally["guessed_encodings"] = list(guessed)
        templated = self._tokenizing.templated and self.tally.columns not in ((), ("text",))
        read = {"tokens": self.tokens, "digest": self._digest.hexdigest(), "whole": self.whole}
        return {"source": self.name, **tally, "chat_template": templated, **read}

    def decoded(self, row: bytes) -> list[tuple[str, bool]]:
        """A stored row as stretches of text, each with whether the loss falls on it."""
        tokens = [token for token in np.frombuffer(row, "<i4").tolist() if token != PAD]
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
        row = np.full(self._seq_len, PAD, dtype="<i4")
        row[: len(ids)] = np.where(marked < 0, ~ids, ids)
        return row.tobytes()


def write_splits(
    folder: Path, training: Reader, held_out: Reader | None, wanted: int | None, apart: int
) -> dict[str, Any]:
    """Write `train`, `heldout` and `validation`, and return an account of them.

    `wanted` training sequences are enough (None: all), and up to `apart` go to each other split.
    A training sequence that equals one set apart is dropped.
    """
    stream = iter(training)
    pool = list(itertools.islice(stream, max(POOL, 10 * apart)))
    distinct = list(dict.fromkeys(pool))
    random.Random(0).shuffle(distinct)
    count = min(apart, max(1, len(distinct) // 10))
    if held_out is None:
        heldout, distinct = distinct[:count], distinct[count:]
    else:
        heldout = list(dict.fromkeys(itertools.islice(held_out, max(POOL, apart))))
        random.Random(0).shuffle(heldout)
        heldout = heldout[:apart]
        distinct = list(itertools.filterfalse(set(heldout).__contains__, distinct))
    if not distinct:
        raise InputError(
            f"There is too little data in {training.name}: no sequence is left to train on beside "
            "the held-out ones. Give more or other data, or a shorter --seq-len."
        )
    validation = distinct[: min(count, len(distinct) - 1)]
    reserved = {*heldout, *validation}
    kept = itertools.filterfalse(reserved.__contains__, itertools.chain(pool, stream))
    limit = None if wanted is None else max(wanted, sum(row not in reserved for row in pool))
    splits = {"train": itertools.islice(kept, limit), "heldout": heldout, "validation": validation}
    digest = hashlib.sha256()
    sizes = {name: _write(folder / name, rows, digest) for name, rows in splits.items()}
    account = {**training.account(), "sequences": sizes, "digest": digest.hexdigest()}
    readers = filter(None, (training, held_out))
    if guessed := dict.fromkeys(name for r in readers for name in r.tally.guessed_encodings):
        account["guessed_encodings"] = list(guessed)
    return {**account, "heldout_source": held_out.name if held_out else None}


def _write(path: Path, rows: Iterable[bytes], digest: Any) -> int:
    count = 0
    digest.update(path.name.encode())
    with path.open("wb") as file:
        for row in rows:
            file.write(row)
            digest.update(row)
            count += 1
    return count


def describe(account: dict[str, Any]) -> str:
    """What was read, in a sentence or two."""
    extent = "" if account["whole"] else "the first "
    text = f"Read {extent}{account['tokens']:,} tokens in {account['rows']:,} "
    text += f"{'row' if account['rows'] == 1 else 'rows'} of {account['source']}"
    text += f" ({account['files']} files)" if account["files"] > 1 else ""
    text += f", from {', '.join(account['columns'])}" if account["columns"] else ", as plain text"
    text += " through the chat template" if account["chat_template"] else ""
    text += f"; {account['skipped']:,} rows skipped, {account['cut']:,} cut to the sequence length."
    if guessed := account.get("guessed_encodings"):
        text += f" The encoding was guessed as {' and '.join(guessed)}."
        text += " If that is wrong, name it with --encoding."
    if sizes := account.get("sequences"):
        text += f" Sequences: {sizes['train']:,} to train on, {sizes['heldout']} held out, "
        text += f"{sizes['validation']} for validation."
    return text
