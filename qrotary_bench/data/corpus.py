"""Token sequences on disk: reading enough of them, splitting them, and drawing batches.

A sequence is a row of int32. A token that carries loss is stored as its id, and any other as `~id`.
A split's file holds its rows end to end, and a second file says where each ends. Rows are padded
with `PAD`, so padding is known by its position and never by a token's id.
"""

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

from qrotary_bench.data.reading import (
    ReadOptions,
    ReadStats,
    Rules,
    join_names,
)
from qrotary_bench.data.sources import BUILT_IN_EXAMPLES_FILE, read_examples
from qrotary_bench.data.tokenizing import ExampleTokenizer
from qrotary_bench.errors import InputError
from qrotary_bench.files import BUILT_IN_EXAMPLES, BUILT_IN_TEXT

PAD = np.iinfo(np.int32).min
# A file of extra training sequences, which `compare` would evaluate on. They come last in the
# first epoch, so that until then `train` draws the same batches as `compare`.
SPARE = "spare"
EXTRA = "extra"  # More held-out sequences, for a run of `compare` that the first leave undecided.
SPLITS = ("train", "heldout", "validation", SPARE, EXTRA)
# With more held-out sequences than this, training noise is nearly all that is left of an interval.
_ENOUGH_HELD_OUT, _EXTRA_FACTOR = 48, 3
_LEGACY_POOL = 4096

# How rows of unequal length go through the model: padded with a mask, or concatenated ("joined").
# "gathered" is concatenated without the variable-length attention kernel, for a GPU that lacks it.
Layout = Literal["masked", "joined", "gathered"]


class Batch(NamedTuple):
    ids: Tensor  # (sequences, length), with padding on the right.
    label_positions: Tensor  # Flat indices of the positions whose next token carries loss.
    targets: Tensor
    tokens: int  # Without padding.
    inputs: dict[str, Any] | None = None  # More arguments for the model, such as a mask.
    lengths: tuple[int, ...] = ()  # The rows' lengths. Empty if all of them are `limit` long.
    limit: int = 0  # The length of the longest row that any batch of the run can have.
    layout: Layout = "masked"

    @classmethod
    def from_rows(cls, rows: NDArray[np.int32]) -> "Batch":
        real = rows != PAD
        lengths, seq_len = tuple(real.sum(axis=1).tolist()), rows.shape[1]
        length = max(lengths)
        rows = rows[:, :length].astype(np.int64)
        ids = np.where(real[:, :length], np.where(rows < 0, ~rows, rows), 0)
        sequence, position = np.nonzero(rows[:, 1:] >= 0)
        positions, targets = sequence * length + position, ids[sequence, position + 1]
        tensors = [torch.from_numpy(array) for array in (ids, positions, targets)]
        unequal = lengths if min(lengths) < seq_len else ()
        return cls(tensors[0], tensors[1], tensors[2], sum(lengths), None, unequal, seq_len)

    @property
    def num_loss_terms(self) -> int:
        return len(self.targets)

    @property
    def padding(self) -> int:
        return self.ids.numel() - self.tokens if self.layout == "masked" else 0

    def to(self, device: torch.device) -> "Batch":
        tensors = self.ids, self.label_positions, self.targets
        ids, positions, targets = (tensor.to(device, non_blocking=True) for tensor in tensors)
        inputs = self.inputs and {
            name: value.to(device) if isinstance(value, Tensor) else value
            for name, value in self.inputs.items()
        }
        return self._replace(ids=ids, label_positions=positions, targets=targets, inputs=inputs)


def write_rows(path: Path, rows: Iterable[bytes]) -> int:
    """Store a split, and return the number of its rows."""
    lengths = array.array("q")
    with path.open("wb") as file:
        lengths.extend(file.write(row) // 4 for row in rows)
    np.cumsum(lengths, dtype="<i8").tofile(path.with_suffix(".ends"))
    return len(lengths)


def row_lengths(path: Path) -> NDArray[np.int64]:
    return np.diff(np.fromfile(path.with_suffix(".ends"), "<i8"), prepend=0)


def read_rows(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from (file.read(4 * length) for length in row_lengths(path))


class StoredSplit:
    """A split on disk. Rows are padded to `seq_len`, or to the longest row if that is longer."""

    def __init__(self, path: Path, seq_len: int = 0) -> None:
        spare = path.with_name(SPARE)
        self._paths = [path, *[spare] * (path.name == "train" and spare.exists())]
        lengths = [*map(row_lengths, self._paths)]
        self.lengths, self._first_spare = np.concatenate(lengths), len(lengths[0])
        self._starts = np.concatenate([np.cumsum(each) - each for each in lengths])
        self.seq_len = int(self.lengths.max(initial=seq_len))

    def __len__(self) -> int:
        return len(self.lengths)

    def row(self, index: int) -> NDArray[np.int32]:
        # Read and not memory-mapped, so that memory does not grow as the run goes through the data.
        path, start = self._paths[index >= self._first_spare], int(self._starts[index])
        return np.fromfile(path, "<i4", self.lengths[index], offset=4 * start)

    def rows(self, indices: list[int]) -> NDArray[np.int32]:
        padded = np.full((len(indices), self.seq_len), PAD, np.int32)
        for position, index in enumerate(indices):
            padded[position, : self.lengths[index]] = self.row(index)
        return padded

    def has_short_rows(self) -> bool:
        return bool((self.lengths < self.seq_len).any())

    def batches_in_order(self, batch_size: int) -> list[Batch]:
        chunks = (range(i, min(i + batch_size, len(self))) for i in range(0, len(self), batch_size))
        return [Batch.from_rows(self.rows([*chunk])) for chunk in chunks]

    def shuffled_batch(self, seed: int, start: int, count: int) -> Batch:
        """Return `count` sequences from `start` in an endless stream, reshuffled each epoch."""
        positions = (divmod(index, len(self)) for index in range(start, start + count))
        return Batch.from_rows(self.rows([self._shuffled_index(seed, *each) for each in positions]))

    def _shuffled_index(self, seed: int, epoch: int, position: int) -> int:
        count = len(self) if epoch else self._first_spare
        return int(_permutation(count, seed, epoch)[position]) if position < count else position


@functools.lru_cache(maxsize=2)
def _permutation(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # NumPy keeps this generator's stream fixed, so another interpreter draws the same batches.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(count)


class Vocabulary(NamedTuple):
    """What tokenizing needs to know about the model."""

    tokenizer: Any
    size: int  # The number of embeddings.
    is_bytes: bool  # The model has no tokenizer, so its tokens are bytes.
    model: str  # The model's name, for messages.
    stops: tuple[int, ...] = ()  # The ids at which the model ends generation.


class SequenceReader:
    """Streams one data source as rows in the stored format, and summarizes what it has read."""

    def __init__(
        self,
        data: str | None,
        vocabulary: Vocabulary,
        seq_len: int,
        options: ReadOptions,
        rules: Rules | None = None,
        held_out: bool = False,  # Read the held-out part of a folder or a data set.
    ) -> None:
        self.name = BUILT_IN_EXAMPLES if data == BUILT_IN_EXAMPLES_FILE else data or BUILT_IN_TEXT
        self.tokenizer, self.stats = vocabulary.tokenizer, ReadStats()
        self.num_sequences, self.num_tokens, self.exhausted = 0, 0, False
        self.rules = rules = rules or Rules()
        self.digest_width = None if rules.text_len else seq_len  # Uncut rows are hashed unpadded.
        self._data, self._vocabulary = data, vocabulary
        self._options, self._held_out = options, held_out
        self._encoder = ExampleTokenizer(
            self.tokenizer, vocabulary.stops, seq_len, options, rules, self.stats
        )
        self._digest, self._targets = hashlib.sha256(), set[int]()

    def __iter__(self) -> Iterator[bytes]:
        stats = self.stats
        for item in read_examples(self._data, self._options, stats, self._held_out, self.rules):
            for tokens in self._encoder.tokenize(item):
                row = self._to_bytes(tokens)
                self.num_sequences += 1
                self.num_tokens += len(tokens)
                self._targets.update(tokens)
                self._digest.update(pad_for_digest(row, self.digest_width))
                yield row
        self.exhausted = True
        if not self.num_tokens:
            skipped = f"all {stats.skipped} rows have {' or '.join(stats.skips)}"
            cause = skipped if stats.skipped else "it is empty"
            cause += f". Ignored: {join_names([*stats.ignored])}" if stats.ignored else ""
            raise InputError(f"There is too little data in {self.name}: {cause}.")

    def summary(self) -> dict[str, Any]:
        """Return the summary of what was read so far, as records and checkpoints store it."""
        template = self._encoder.template
        summary = {"source": self.name, **self.stats.to_dict()}
        summary["chat_template"] = bool(template) and self.stats.columns not in ((), ("text",))
        summary.update(tokens=self.num_tokens, digest=self._digest.hexdigest())
        summary.update(whole=self.exhausted, rules=self.rules.version)
        if self.rules.text_len:
            summary["text_len"] = self.rules.text_len
        if template and template.has_date:  # Held-out or general data may use the template.
            summary["date"] = self.rules.date
        if (encoding := self._options.encoding) and self.stats.files:
            with contextlib.suppress(LookupError):  # Parquet ignores it, so it may be unknown.
                if not codecs.lookup(encoding).name.startswith("utf-8"):
                    summary["encoding"] = encoding
        return summary

    def special_targets(self) -> list[int]:
        """Return the special and added tokens that have carried loss so far."""
        special = {*self.tokenizer.all_special_ids, *self.tokenizer.get_added_vocab().values()}
        return sorted(self._targets & {*special, *self.stats.stop_tokens})

    def decode_row(self, row: bytes) -> list[tuple[str, bool]]:
        """Decode a stored row into segments of text, each with whether it carries loss."""
        tokens = np.frombuffer(row, "<i4").tolist()
        segments = itertools.groupby(tokens, key=lambda token: token >= 0)
        return [(self.tokenizer.decode([max(t, ~t) for t in ids]), loss) for loss, ids in segments]

    def _to_bytes(self, tokens: list[int]) -> bytes:
        masked, size = np.array(tokens, dtype=np.int64), self._vocabulary.size
        ids = np.where(masked < 0, ~masked, masked)
        if self._vocabulary.is_bytes:  # A toy config may have fewer embeddings than byte values.
            ids %= size
        elif ids.max() >= size:
            raise InputError(
                f"The tokenizer gives id {ids.max()}, but {self._vocabulary.model} has only {size} "
                "embeddings. Use the tokenizer that belongs to the model."
            )
        return np.where(masked < 0, ~ids, ids).astype("<i4").tobytes()


def pad_for_digest(row: bytes, width: int | None) -> bytes:
    """Return a row as it is hashed: padded to `width` tokens, or else ended by one `PAD`."""
    return row + PAD.to_bytes(4, "little", signed=True) * (width - len(row) // 4 if width else 1)


class DataAmount(NamedTuple):
    sequences: int = 0
    tokens: int = 0


# Even a short run reads until it reaches one of these, and samples from all that it read. So a
# sorted file does not give it a single topic, and an endless stream does not hold it up.
MIN_READ = DataAmount(100_000, 10_000_000)


def write_splits(
    folder: Path,
    training: SequenceReader,
    held_out: SequenceReader | None,
    wanted: DataAmount | None,
    num_eval: int,
    validate: bool = True,
    pool_size: int | None = None,
) -> dict[str, Any]:
    """Write the splits `train`, `heldout`, `validation` and `extra`, and return their summary.

    `wanted` is enough to train on (None: all). The next two splits get up to `num_eval` sequences.
    Duplicates of evaluated sequences are not trained on. Without `validate`, the last two splits
    are spare training data. All are drawn from all that is read, or from its first `pool_size`
    sequences: an extended run passes its summary's `pool`, and so keeps its held-out sequences.
    """
    legacy, copies = training.rules.version < 3, collections.Counter[bytes]()
    # Legacy: before version 3, the pools were the first 4,096 sequences, or more for a large split.
    num_extra = max(0, min(_EXTRA_FACTOR * num_eval, _ENOUGH_HELD_OUT - num_eval))
    num_extra *= training.rules.version >= 4  # Legacy: there were no extra sequences.
    stream = iter(training) if legacy else _read_enough(training, wanted, 2 * num_eval + num_extra)
    pool = _Pool(folder / "pool", stream, max(_LEGACY_POOL, 10 * num_eval) if legacy else pool_size)
    count = min(num_eval, max(1, len(pool.order) // 10))
    if held_out is None:
        heldout = [*itertools.islice(pool.distinct_rows(), count)]
    else:
        rows = iter(held_out) if legacy else _read_enough(held_out, DataAmount(), 2 * num_eval)
        eval_pool = _Pool(folder / "others", rows, max(_LEGACY_POOL, num_eval) if legacy else None)
        heldout = [*itertools.islice(eval_pool.distinct_rows(), num_eval)]
    remaining = itertools.filterfalse(set(heldout).__contains__, pool.distinct_rows())
    candidates = [*itertools.islice(remaining, count + 1)]
    if not candidates:
        raise InputError(
            f"There is too little data in {training.name}: no sequence is left to train on besides "
            "the held-out ones. Give more or other data, or a shorter --seq-len."
        )
    validation = candidates[:-1]
    if held_out is None:  # At most a tenth of the data is held out.
        extra = [
            *itertools.islice(remaining, max(0, min(num_extra, len(pool.order) // 10 - count)))
        ]
    else:
        extra = [*itertools.islice(eval_pool.distinct_rows(), num_eval, num_eval + num_extra)]
        trained = set(extra).intersection(read_rows(pool.path) if extra else ())
        extra = [row for row in extra if row not in trained]
    set_aside = validation + extra * (held_out is None)
    reserved = {*heldout, *set_aside}
    # Duplicates of spare sequences are trained on. Legacy: before version 3, they were dropped.
    spare = set() if validate or legacy else set(set_aside)

    def drop_reserved(rows: Iterable[bytes]) -> Iterator[bytes]:
        for row in rows:
            if row not in reserved or (row in spare and copies[row]):
                yield row
            else:
                copies[row] += 1

    train, later = drop_reserved(read_rows(pool.path)), drop_reserved(stream)
    if legacy:  # Legacy: rows beyond the pool went into `train`, up to the number that was wanted.
        in_pool = sum(row not in reserved for row in read_rows(pool.path))
        limit = None if wanted is None else max(wanted.sequences, in_pool)
        train, later = itertools.islice(itertools.chain(train, later), limit), iter(())
    splits = {"train": train, "heldout": heldout, "validation": validation if validate else []}
    if not validate:
        splits[SPARE] = itertools.chain(set_aside, later)
    elif extra:
        splits[EXTRA] = extra
    sizes = {name: write_rows(folder / name, rows) for name, rows in splits.items()}
    sizes["train"] += sizes.pop(SPARE, 0)
    pool.path.unlink()
    summary = {**training.summary(), "sequences": sizes}
    summary["digest"] = splits_digest(folder, training.digest_width)
    # A sequence that was taken from this data is not a duplicate of itself.
    if (dropped := copies.total() - len(set_aside) - len(heldout) * (held_out is None)) > 0:
        summary["heldout_copies"] = dropped
    if not legacy and (pool_size or not training.exhausted):  # Legacy: the pool's size was fixed.
        summary["pool"] = pool.size
    if not training.digest_width:
        summary["longest"] = max(int(row_lengths(folder / n).max(initial=2)) for n in splits)
    readers = filter(None, (training, held_out))
    if guessed := dict.fromkeys(name for r in readers for name in r.stats.guessed_encodings):
        summary["guessed_encodings"] = list(guessed)
    if held_out:
        summary["heldout"] = held_out.summary()
    return {**summary, "heldout_source": held_out.name if held_out else None}


def splits_digest(folder: Path, width: int | None, shorter: Mapping[str, Any] | None = None) -> str:
    """Hash the splits. Given a `shorter` run's summary, hash only as many sequences as it read."""
    counts = {n: len(row_lengths(folder / n)) for n in SPLITS if (folder / n).exists()}
    if shorter:
        grown = SPARE if "pool" in shorter else "train"  # Legacy: `train` grew before version 3.
        counts[grown] -= len(StoredSplit(folder / "train")) - shorter["sequences"]["train"]
    digest = hashlib.sha256()
    for name, count in counts.items():
        digest.update(name.encode())
        for row in itertools.islice(read_rows(folder / name), max(0, count)):
            digest.update(pad_for_digest(row, width))
    return digest.hexdigest()


def _read_enough(
    reader: SequenceReader, wanted: DataAmount | None, num_set_aside: int
) -> Iterator[bytes]:
    for row in reader:
        yield row
        sequences, tokens = reader.num_sequences - num_set_aside, reader.num_tokens
        has_minimum = sequences >= MIN_READ.sequences or tokens >= MIN_READ.tokens
        if has_minimum and wanted and sequences >= wanted.sequences and tokens >= wanted.tokens:
            return


class _Pool:
    """The first `limit` rows, on disk, to draw splits from. Only their hashes stay in memory."""

    def __init__(self, path: Path, rows: Iterator[bytes], limit: int | None) -> None:
        hashes = bytearray()

        def add_hash(row: bytes) -> bytes:
            hashes.extend(hashlib.blake2b(row, digest_size=8).digest())
            return row

        self.path, self.size = path, write_rows(path, map(add_hash, itertools.islice(rows, limit)))
        firsts = np.unique(np.frombuffer(hashes, np.int64), return_index=True)[1]
        self.order = array.array("q", np.sort(firsts).astype(np.int64).tobytes())
        random.Random(0).shuffle(self.order)

    def distinct_rows(self) -> Iterator[bytes]:
        """Return the distinct rows in a random order that is the same in every run."""
        stored = StoredSplit(self.path)
        return (stored.row(index).tobytes() for index in self.order)
