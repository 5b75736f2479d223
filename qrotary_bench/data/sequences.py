"""Token sequences on disk, and the batches drawn from them.

A sequence is one int32 row: a token that the loss falls on is stored as its id, any other as the
id's complement, and padding as `PAD`. So padding is known by position, never by a token's id.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PAD = np.iinfo(np.int32).min
# A file of further training sequences. They come last in the first epoch, so that until then
# `train` draws the batches of `compare`, which sets them apart for validation.
SPARE = "spare"


class Batch(NamedTuple):
    ids: Tensor  # (sequences, length). Padding is on the right, where causal attention hides it.
    places: Tensor  # Flat indices of the positions whose next token the loss falls on.
    targets: Tensor
    tokens: int  # Without padding.
    inputs: dict[str, Any] | None = None  # More arguments for the model, such as a mask.

    @classmethod
    def of(cls, rows: NDArray[np.int32]) -> "Batch":
        real = rows != PAD
        length = int(real.sum(axis=1).max())
        rows = rows[:, :length].astype(np.int64)
        ids = np.where(real[:, :length], np.where(rows < 0, ~rows, rows), 0)
        sequence, position = np.nonzero(rows[:, 1:] >= 0)
        places, targets = sequence * length + position, ids[sequence, position + 1]
        tensors = [torch.from_numpy(array) for array in (ids, places, targets)]
        return cls(tensors[0], tensors[1], tensors[2], int(real.sum()))

    @property
    def terms(self) -> int:
        return len(self.targets)

    def to(self, device: torch.device) -> "Batch":
        ids, places, targets = (t.to(device) for t in (self.ids, self.places, self.targets))
        inputs = self.inputs and {
            name: value.to(device) if isinstance(value, Tensor) else value
            for name, value in self.inputs.items()
        }
        return Batch(ids, places, targets, self.tokens, inputs)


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
