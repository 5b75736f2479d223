"""Reading as much data as a run needs, and setting held-out and validation sequences apart."""

import array
import collections
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qrotary_bench.data.corpus import Reader, digested
from qrotary_bench.data.sequences import SPARE, Sequences, row_lengths, stored_rows, write_rows
from qrotary_bench.errors import InputError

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
