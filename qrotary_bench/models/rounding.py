"""Rounding trained weights to 16 bits without losing their updates."""

import zlib

import torch
from torch import Tensor

from qrotary_bench.errors import NonFiniteError

_PIECE = 2**20  # Values that are rounded at a time. The random draws depend on it.


def round_stochastically(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to `dtype` on the CPU. For 16 bits, take either neighbour by how near it is.

    A pretrained weight lies on the 16-bit grid, and a small update would round straight back to it.
    This keeps the update on average. A value that `dtype` holds keeps its bits, and the draws
    depend on the Parameter's `name` alone, so every export of the same weights is the same.
    """
    values = values.detach().cpu()
    if dtype.itemsize != 2 or values.dtype == dtype:
        return values.to(dtype)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rounded = values.to(dtype, memory_format=torch.contiguous_format)
    pieces = zip(values.reshape(-1).split(_PIECE), rounded.view(-1).split(_PIECE), strict=True)
    for exact, nearest in pieces:
        size = nearest.float().abs()
        if (size.isinf() & exact.isfinite()).any():
            raise NonFiniteError(f"{name} has a value beyond the range of {dtype}. Use bfloat16.")
        error = exact.float().abs().sub_(size).nan_to_num_(0.0)
        if error.any():
            # The bits of a magnitude count its steps, so the other neighbour is one away.
            bits, step = nearest.view(torch.int16), error.sign().to(torch.int16)
            gap = (bits + step).view(dtype).float().abs_().sub_(size)
            bits += step * (torch.rand(len(bits), generator=generator) < error.div_(gap))
    return rounded
