"""Several weights laid out in one flat buffer of bytes, which their owners fill for every rank.

Bytes are the one dtype that both gloo and NCCL carry, whatever a format stores. Each owner
broadcasts its own slice, so the shards need not be equal, and nothing is padded to make them so.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.packed import Packed
from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.rotary.weights.weight import RotaryWeight

_ALIGNMENT = 256  # cuBLASLt chooses its kernels by alignment, up to this.


class TensorSpec(NamedTuple):
    """A tensor without its values."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        dense = torch.empty_like(tensor, device="meta")
        return cls(dense.dtype, tuple(dense.shape), dense.stride())

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


class Entry(NamedTuple):
    weight: RotaryWeight
    owner: int
    frozen: bool
    parts: list[list[TensorSpec]]  # An active weight is one part of one tensor.


class Bundle:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = sorted(entries, key=lambda entry: entry.owner)
        self.active = [entry.weight for entry in self.entries if not entry.frozen]
        self.nbytes, self._starts, self._stretches = 0, list[int](), dict[int, tuple[int, int]]()
        for entry in self.entries:
            first, _ = self._stretches.get(entry.owner, (self.nbytes, 0))
            for spec in (spec for part in entry.parts for spec in part):
                self._starts.append(self.nbytes)
                self.nbytes += -(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT
            self._stretches[entry.owner] = first, self.nbytes

    def views(self, buffer: Tensor) -> list[list[Packed]]:
        """Return each entry's tensors, as views of `buffer`."""
        starts = iter(self._starts)

        def view(spec: TensorSpec) -> Tensor:
            values = buffer.narrow(0, next(starts), spec.nbytes).view(spec.dtype)
            return values.as_strided(spec.shape, spec.stride)

        return [[tuple(map(view, part)) for part in entry.parts] for entry in self.entries]

    def start_filling(self, buffer: Tensor, ranks: Ranks) -> Callable[[], None]:
        """Copy this rank's tensors in, start the broadcasts, and return their wait function."""
        for entry, parts in zip(self.entries, self.views(buffer), strict=True):
            if entry.owner == ranks.rank:
                own = entry.weight.packed if entry.frozen else [(entry.weight.parameter,)]
                for views, tensors in zip(parts, own, strict=True):
                    for view, tensor in zip(views, tensors, strict=True):
                        view.copy_(tensor.detach())
        stretches = self._stretches.items()
        return ranks.start_broadcasts({rank: buffer[first:end] for rank, (first, end) in stretches})
