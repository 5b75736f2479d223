"""Token sequences on disk: reading enough of them, splitting them, and drawing batches."""

import array
import codecs
import collections
import contextlib
import functools
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qrotary_bench.data.reading import ReadOptions, Rules, Tally, listed
from qrotary_bench.data.sources import examples
from qrotary_bench.data.tokenizing import ExampleTokenizer
from qrotary_bench.errors import InputError

# Token sequences on disk, and the batches drawn from them.
#
# A sequence is a row of int32: a token that the loss falls on is stored as its id, and any other as
# the id's complement. A split's file has its rows end to end, and a second file says where each
# ends. In a batch, padding is `PAD`, so it is known by position and never by a token's id.

PAD = np.iinfo(np.int32).min
# A file of further training sequences. They come last in the first epoch, so that until then
# `train` draws the batches of `compare`, which sets them apart for validation.
SPARE = "spare"


# How rows of unequal length go through the model: padded with a mask, or end to end. `gathered` is
# end to end without the variable-length attention kernel, to plan for a GPU that lacks it.
Layout = Literal["masked", "joined", "gathered"]


class Batch(NamedTuple):
    ids: Tensor  # (sequences, length), with padding on the right.
    label_positions: Tensor  # Flat indices of the positions whose next token the loss falls on.
    targets: Tensor
    tokens: int  # Without padding.
    inputs: dict[str, Any] | None = None  # More arguments for the model, such as a mask.
    lengths: tuple[int, ...] = ()  # Of the rows, unless all of them are `limit` long.
    limit: int = 0
    layout: Layout = "masked"

    @classmethod
    def of(cls, rows: NDArray[np.int32]) -> "Batch":
        real = rows != PAD
        lengths, limit = tuple(real.sum(axis=1).tolist()), rows.shape[1]
        length = max(lengths)
        rows = rows[:, :length].astype(np.int64)
        ids = np.where(real[:, :length], np.where(rows < 0, ~rows, rows), 0)
        sequence, position = np.nonzero(rows[:, 1:] >= 0)
        places, targets = sequence * length + position, ids[sequence, position + 1]
        tensors = [torch.from_numpy(array) for array in (ids, places, targets)]
        unequal = lengths if min(lengths) < limit else ()
        return cls(tensors[0], tensors[1], tensors[2], sum(lengths), None, unequal, limit)

    @property
    def num_loss_terms(self) -> int:
        return len(self.targets)

    @property
    def padding(self) -> int:
        return self.ids.numel() - self.tokens if self.layout == "masked" else 0

    def to(self, device: torch.device) -> "Batch":
        tensors = self.ids, self.label_positions, self.targets
        ids, places, targets = (tensor.to(device, non_blocking=True) for tensor in tensors)
        inputs = self.inputs and {
            name: value.to(device) if isinstance(value, Tensor) else value
            for name, value in self.inputs.items()
        }
        return self._replace(ids=ids, label_positions=places, targets=targets, inputs=inputs)


def write_rows(path: Path, rows: Iterable[bytes]) -> int:
    """Store a split, and return the number of its rows."""
    lengths = array.array("q")
    with path.open("wb") as file:
        lengths.extend(file.write(row) // 4 for row in rows)
    np.cumsum(lengths, dtype="<i8").tofile(path.with_suffix(".ends"))
    return len(lengths)


def row_lengths(path: Path) -> NDArray[np.int64]:
    return np.diff(np.fromfile(path.with_suffix(".ends"), "<i8"), prepend=0)


def stored_rows(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from (file.read(4 * length) for length in row_lengths(path))


class Sequences:
    """A stored split. Its batches are laid out for rows of `seq_len`, or of its longest."""

    def __init__(self, path: Path, seq_len: int = 0) -> None:
        spare = path.with_name(SPARE)
        self._paths = [path, *[spare] * (path.name == "train" and spare.exists())]
        lengths = [*map(row_lengths, self._paths)]
        self.lengths, self._own = np.concatenate(lengths), len(lengths[0])
        self._starts = np.concatenate([np.cumsum(each) - each for each in lengths])
        self.seq_len = int(self.lengths.max(initial=seq_len))

    def __len__(self) -> int:
        return len(self.lengths)

    def row(self, index: int) -> NDArray[np.int32]:
        # Read and not mapped, so that memory does not grow as the run goes through the data.
        path, start = self._paths[index >= self._own], int(self._starts[index])
        return np.fromfile(path, "<i4", self.lengths[index], offset=4 * start)

    def rows(self, indices: list[int]) -> NDArray[np.int32]:
        padded = np.full((len(indices), self.seq_len), PAD, np.int32)
        for place, index in enumerate(indices):
            padded[place, : self.lengths[index]] = self.row(index)
        return padded

    def has_short_rows(self) -> bool:
        return bool((self.lengths < self.seq_len).any())

    def in_order(self, batch_size: int) -> list[Batch]:
        starts = range(0, len(self), batch_size)
        return [Batch.of(self.rows([*range(i, min(i + batch_size, len(self)))])) for i in starts]

    def shuffled(self, seed: int, start: int, count: int) -> Batch:
        """Sequences `start` onward of an endless stream, reshuffled for each epoch."""
        places = (divmod(index, len(self)) for index in range(start, start + count))
        return Batch.of(self.rows([self._drawn(seed, epoch, i) for epoch, i in places]))

    def _drawn(self, seed: int, epoch: int, place: int) -> int:
        count = len(self) if epoch else self._own
        return int(_order(count, seed, epoch)[place]) if place < count else place


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # NumPy keeps this generator's stream fixed, so another interpreter draws the same batches.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(count)


# A source of data as a stream of token sequences, with an account of what was read.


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


# Reading as much data as a run needs, and setting held-out and validation sequences apart.

SPLITS = ("train", "heldout", "validation", SPARE)


class Amount(NamedTuple):
    sequences: int = 0
    tokens: int = 0


# However short a run is, it reads until it has one of these, and draws its sequences from all that
# it read. So a sorted file does not give it one topic, and an endless stream does not hold it up.
LEAST = Amount(100_000, 10_000_000)
_EARLY_POOL = 4096  # Before version 3 of the rules, held-out sequences came from so many.


def write_splits(
    folder: Path,
    training: Reader,
    held_out: Reader | None,
    wanted: Amount | None,
    apart: int,
    validate: bool = True,
    pooled: int | None = None,
) -> dict[str, Any]:
    """Write `train`, `heldout` and `validation`, and return an account of them.

    `wanted` is enough to train on (None: all), and up to `apart` sequences go to each other split.
    Copies of those are not trained on. Unless `validate`, the validation sequences are spare ones
    to train on. They are all drawn from what is read, or from its first `pooled` sequences: a run
    that is made longer gives the `pool` of its account, and so keeps its held-out sequences.
    """
    early, copies = training.rules.version < 3, collections.Counter[bytes]()
    stream = iter(training) if early else _as_needed(training, wanted, apart)
    pool = _Pool(folder / "pool", stream, max(_EARLY_POOL, 10 * apart) if early else pooled)
    count = min(apart, max(1, len(pool.order) // 10))
    if held_out is None:
        heldout = [*itertools.islice(pool.drawn(), count)]
    else:
        rows = iter(held_out) if early else _as_needed(held_out, Amount(), apart)
        others = _Pool(folder / "others", rows, max(_EARLY_POOL, apart) if early else None)
        heldout = [*itertools.islice(others.drawn(), apart)]
    unheld = itertools.filterfalse(set(heldout).__contains__, pool.drawn())
    candidates = [*itertools.islice(unheld, count + 1)]
    if not candidates:
        raise InputError(
            f"There is too little data in {training.name}: no sequence is left to train on beside "
            "the held-out ones. Give more or other data, or a shorter --seq-len."
        )
    validation = candidates[:-1]
    reserved = {*heldout, *validation}
    spare = set() if validate or early else set(validation)  # Of these, the copies are trained on.

    def kept(rows: Iterable[bytes]) -> Iterator[bytes]:
        for row in rows:
            if row not in reserved or (row in spare and copies[row]):
                yield row
            else:
                copies[row] += 1

    train, later = kept(stored_rows(pool.path)), kept(stream)
    if early:
        first = sum(row not in reserved for row in stored_rows(pool.path))
        limit = None if wanted is None else max(wanted.sequences, first)
        train, later = itertools.islice(itertools.chain(train, later), limit), iter(())
    splits = {"train": train, "heldout": heldout, "validation": validation if validate else []}
    if not validate:
        splits[SPARE] = itertools.chain(validation, later)
    sizes = {name: write_rows(folder / name, rows) for name, rows in splits.items()}
    sizes["train"] += sizes.pop(SPARE, 0)
    pool.path.unlink()
    account = {**training.account(), "sequences": sizes}
    account["digest"] = splits_digest(folder, training.width)
    # A sequence that was taken from this data is not a copy of itself.
    if (dropped := copies.total() - len(validation) - len(heldout) * (held_out is None)) > 0:
        account["heldout_copies"] = dropped
    if not early and (pooled or not training.whole):
        account["pool"] = pool.size
    if not training.width:
        account["longest"] = max(int(row_lengths(folder / n).max(initial=2)) for n in splits)
    readers = filter(None, (training, held_out))
    if guessed := dict.fromkeys(name for r in readers for name in r.tally.guessed_encodings):
        account["guessed_encodings"] = list(guessed)
    if held_out:
        account["heldout"] = held_out.account()
    return {**account, "heldout_source": held_out.name if held_out else None}


def splits_digest(folder: Path, width: int | None, shorter: Mapping[str, Any] | None = None) -> str:
    """With the account of a `shorter` run, of only as many sequences as that read."""
    counts = {n: len(row_lengths(folder / n)) for n in SPLITS if (folder / n).exists()}
    if shorter:
        grown = SPARE if "pool" in shorter else "train"
        counts[grown] -= len(Sequences(folder / "train")) - shorter["sequences"]["train"]
    digest = hashlib.sha256()
    for name, count in counts.items():
        digest.update(name.encode())
        for row in itertools.islice(stored_rows(folder / name), max(0, count)):
            digest.update(digested(row, width))
    return digest.hexdigest()


def _as_needed(reader: Reader, wanted: Amount | None, apart: int) -> Iterator[bytes]:
    for row in reader:
        yield row
        read = Amount(reader.sequences - 2 * apart, reader.tokens)
        least = read.sequences >= LEAST.sequences or read.tokens >= LEAST.tokens
        if least and wanted and read.sequences >= wanted.sequences and read.tokens >= wanted.tokens:
            return


class _Pool:
    """Up to `most` of the rows, on disk. Only a hash of each stays in memory."""

    def __init__(self, path: Path, rows: Iterator[bytes], most: int | None) -> None:
        hashes = bytearray()

        def hashed(row: bytes) -> bytes:
            hashes.extend(hashlib.blake2b(row, digest_size=8).digest())
            return row

        self.path, self.size = path, write_rows(path, map(hashed, itertools.islice(rows, most)))
        firsts = np.unique(np.frombuffer(hashes, np.int64), return_index=True)[1]
        self.order = array.array("q", np.sort(firsts).astype(np.int64).tobytes())
        random.Random(0).shuffle(self.order)

    def drawn(self) -> Iterator[bytes]:
        """The distinct rows, in an order that is random and always the same."""
        stored = Sequences(self.path)
        return (stored.row(index).tobytes() for index in self.order)
