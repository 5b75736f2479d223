"""What freezing must know of some matrices, read from the device in one go."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.packed import amax


class Readback(NamedTuple):
    largest: float  # NaN or infinity if the matrix holds one.
    first_row: Tensor  # On the host. Trained weights nearly always differ there.


def first_row(values: Tensor) -> Tensor:
    return values[(0,) * (values.dim() - 1)]


def read_back(matrices: Sequence[Tensor]) -> list[Readback]:
    """The host waits here, once. Asking matrix by matrix would leave the GPU idle each time."""
    if not matrices:
        return []
    pieces = [piece for m in matrices for piece in (amax(m).view(1), first_row(m))]
    device = matrices[0].device
    read = torch.cat([piece.to(device) for piece in pieces]).cpu().split(list(map(len, pieces)))
    return [Readback(size.item(), row) for size, row in zip(read[::2], read[1::2], strict=True)]
