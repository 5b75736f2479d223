"""Rounding to an FP8 grid and back in one pass. torch's two casts take many times as long."""

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from qrotary_bench.kernels.cpu.jit import kernel

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def round_to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`(x * scale).clamp(range).to(dtype).float() * (1 / scale)` for a 2-D `x`, bit for bit.

    There is one scale, or one per row.
    """
    info = torch.finfo(dtype)
    values = x.float().contiguous()
    out = torch.empty_like(values)
    constants = (info.max, info.tiny, 2.0 ** (23 - _MANTISSA_BITS[dtype]))
    _round(values, scale.reshape(-1), tuple(np.float32(constant) for constant in constants), out)
    return out


@kernel
def _round(x: NDArray, scales: NDArray, constants: tuple, out: NDArray) -> None:
    largest, smallest_normal, shift = constants
    for row in prange(x.shape[0]):
        scale = scales[np.int64(row) % len(scales)]
        inverse = np.float32(1) / scale
        for column in range(x.shape[1]):
            value = x[row, column] * scale
            size = abs(value)
            size = largest if size > largest else size
            power = np.int32(np.float32(size).view(np.int32) & 0x7F800000).view(np.float32)
            # Adding a number this large pushes the unwanted bits out, rounding ties to even.
            magic = max(power, smallest_normal) * shift
            out[row, column] = np.copysign((size + magic) - magic, value) * inverse
