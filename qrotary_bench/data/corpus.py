"""Reading as much data as a run needs, and setting held-out and validation sequences apart."""

import codecs
import contextlib
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qrotary_bench.data.options import ReadOptions, Rules
from qrotary_bench.data.readers.sources import examples
from qrotary_bench.data.sequences import PAD, SPARE
from qrotary_bench.data.tally import Tally, listed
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
        self.tokens, self.whole = 0, False
        self._data, self._vocabulary = data, vocabulary
        self._seq_len, self._options = seq_len, options
        self._rules, self._held_out = rules or Rules(), held_out
        self._tokenizing = ExampleTokenizer(
            self.tokenizer, vocabulary.stops, seq_len, options, self._rules, self.tally
        )
        self._digest = hashlib.sha256()

    def __iter__(self) -> Iterator[bytes]:
        for item in examples(self._data, self._options, self.tally, self._held_out, self._rules):
            for tokens in self._tokenizing.sequences(item):
                row = self._stored(tokens)
                self.tokens += len(tokens)
                self._digest.update(row)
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
        read["rules"] = self._rules.version
        if template and templated and template.has_date:
            read["date"] = self._rules.date
        if (encoding := self._options.encoding) and self.tally.files:
            with contextlib.suppress(LookupError):  # Parquet has no use for one.
                if not codecs.lookup(encoding).name.startswith("utf-8"):
                    read["encoding"] = encoding
        return {"source": self.name, **self.tally.facts(), "chat_template": templated, **read}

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
    folder: Path,
    training: Reader,
    held_out: Reader | None,
    wanted: int | None,
    apart: int,
    validate: bool = True,
) -> dict[str, Any]:
    """Write `train`, `heldout` and `validation`, and return an account of them.

    `wanted` training sequences are enough (None: all), and up to `apart` go to each other split.
    A training sequence that equals one set apart is dropped. Unless `validate`, the validation
    sequences are spare ones to train on.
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
    if not validate:
        splits.update({"validation": [], SPARE: validation})
    sizes = {name: _write(folder / name, rows) for name, rows in splits.items()}
    sizes["train"] += sizes.pop(SPARE, 0)
    account = {**training.account(), "sequences": sizes, "digest": splits_digest(folder)}
    readers = filter(None, (training, held_out))
    if guessed := dict.fromkeys(name for r in readers for name in r.tally.guessed_encodings):
        account["guessed_encodings"] = list(guessed)
    if held_out:
        account["heldout"] = held_out.account()
    return {**account, "heldout_source": held_out.name if held_out else None}


def splits_digest(folder: Path, train_bytes: int | None = None) -> str:
    """With `train_bytes`, what it was when a shorter run read only that much to train on."""
    names = [name for name in ("train", "heldout", "validation", SPARE) if (folder / name).exists()]
    digest, sizes = hashlib.sha256(), {name: (folder / name).stat().st_size for name in names}
    if train_bytes:
        sizes["train"] = train_bytes - sizes.get(SPARE, 0)
    for name, left in sizes.items():
        digest.update(name.encode())
        with (folder / name).open("rb") as file:
            while block := file.read(min(left, 2**22)):
                digest.update(block)
                left -= len(block)
    return digest.hexdigest()


def _write(path: Path, rows: Iterable[bytes]) -> int:
    count = 0
    with path.open("wb") as file:
        for row in rows:
            file.write(row)
            count += 1
    return count
