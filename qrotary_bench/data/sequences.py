"""Token sequences on disk, and the batches drawn from them.

A sequence is one int32 row: a token that the loss falls on is stored as its id, any other as the
id's complement, and padding as `PAD`. So padding is known by position, never by a token's id.
"""

import functools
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


class Sequences:
    def __init__(self, path: Path, seq_len: int) -> None:
        self._path, self._spare, self.seq_len = path, path.with_name(SPARE), seq_len
        self._count = self._own = path.stat().st_size // (4 * seq_len)
        if path.name == "train" and self._spare.exists():
            self._count += self._spare.stat().st_size // (4 * seq_len)

    def __len__(self) -> int:
        return self._count

    def rows(self, indices: list[int]) -> NDArray[np.int32]:
        # Read and not mapped, so that memory does not grow as the run goes through the data.
        size = self.seq_len
        places = (
            (self._path, i) if i < self._own else (self._spare, i - self._own) for i in indices
        )
        return np.stack([np.fromfile(file, "<i4", size, offset=4 * size * i) for file, i in places])

    def has_short_rows(self) -> bool:
        return any(self.rows([index])[0, -1] == PAD for index in range(len(self)))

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
