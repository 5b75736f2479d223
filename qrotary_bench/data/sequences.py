"""Token sequences on disk, and the batches drawn from them.

A sequence is a row of int32: a token that the loss falls on is stored as its id, and any other as
the id's complement. A split's file has its rows end to end, and a second file says where each ends.
In a batch, padding is `PAD`, so it is known by position and never by a token's id.
"""

import array
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PAD = np.iinfo(np.int32).min
# A file of further training sequences. They come last in the first epoch, so that until then
# `train` draws the batches of `compare`, which sets them apart for validation.
SPARE = "spare"


# How rows of unequal length go through the model: padded with a mask, or end to end. `gathered` is
# end to end without the variable-length attention kernel, to plan for a GPU that lacks it.
Layout = Literal["masked", "joined", "gathered"]


class Batch(NamedTuple):
    ids: Tensor  # (sequences, length), with padding on the right.
    places: Tensor  # Flat indices of the positions whose next token the loss falls on.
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
    def terms(self) -> int:
        return len(self.targets)

    @property
    def padding(self) -> int:
        return self.ids.numel() - self.tokens if self.layout == "masked" else 0

    def to(self, device: torch.device) -> "Batch":
        tensors = self.ids, self.places, self.targets
        ids, places, targets = (tensor.to(device, non_blocking=True) for tensor in tensors)
        inputs = self.inputs and {
            name: value.to(device) if isinstance(value, Tensor) else value
            for name, value in self.inputs.items()
        }
        return self._replace(ids=ids, places=places, targets=targets, inputs=inputs)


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
