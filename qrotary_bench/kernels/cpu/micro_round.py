"""Rounding to a microscaling format and back in one pass, bit for bit as `micro/cast.py` does."""

import functools
from typing import Any

import numpy as np
import torch
from numba import njit, prange
from numpy.typing import NDArray
from torch import Tensor

from qrotary_bench.kernels.cpu.decode import decode_rows
from qrotary_bench.kernels.cpu.jit import kernel
from qrotary_bench.kernels.micro.layout import EXPONENT, LARGEST_E4M3, LEAST_E4M3, LOG2_E, Micro
from qrotary_bench.kernels.micro.recast import Recast

_FLOOR, _RCEIL, _NEAREST = range(3)
_E4M3 = tuple(np.float32(value) for value in (LARGEST_E4M3, LEAST_E4M3, 2**20))
_inline = njit(inline="always")


def round_rows(micro: Micro, x: Tensor, overall: Tensor | None) -> Tensor:
    """`cast.rounded(micro, x, overall)`."""
    values = x.float().contiguous()
    out = torch.empty_like(values)
    _along_rows(values, _number(overall), *_constants(micro), out)
    return out


def recast_rows(matrix: Recast, first: int, out: Tensor) -> None:
    """Fill `out` with the rows of `matrix.decode()` from `first` on, where a block must start."""
    decode_rows(matrix.unscaled, first, out)
    _down_columns(out, _number(matrix.stored.tensor_scale), *_constants(matrix.micro))


def _number(scale: Tensor | None) -> Any:
    return np.float32(1 if scale is None else scale.item())


@functools.cache
def _constants(micro: Micro) -> tuple[Any, ...]:
    grid = micro.largest, micro.least_normal, 2 ** (23 - micro.mantissa)
    rule = ("floor", "rceil", "nearest").index(micro.rule)
    return micro.block, rule, micro.top_exponent, tuple(map(np.float32, grid))


@kernel
def _along_rows(
    x: NDArray, overall: float, block: int, rule: int, top: int, grid: tuple, out: NDArray
) -> None:
    columns = x.shape[1]
    for row in prange(x.shape[0]):
        for first in range(0, columns, block):
            # Unsigned indices spare the test for negative ones, which keeps loops from vectorizing.
            start, end = np.uint64(first), np.uint64(min(first + block, columns))
            amax = np.int32(0)
            for column in range(start, end):
                amax = max(amax, _magnitude(x[row, column]))
            inverse, scale = _scale(amax, overall, rule, top, grid[0])
            for column in range(start, end):
                out[row, column] = _nearest(x[row, column] * inverse, grid) * scale


@kernel
def _down_columns(x: NDArray, after: float, block: int, rule: int, top: int, grid: tuple) -> None:
    rows, columns = x.shape
    for index in prange(-(-rows // block)):
        band = x[index * block : (index + 1) * block]
        amax = np.zeros(columns, np.int32)
        inverses, scales = np.empty(columns, np.float32), np.empty(columns, np.float32)
        for row in range(len(band)):
            for column in range(columns):
                amax[column] = max(amax[column], _magnitude(band[row, column]))
        for column in range(columns):
            inverse, scale = _scale(amax[column], np.float32(1), rule, top, grid[0])
            inverses[column], scales[column] = inverse, scale
        for row in range(len(band)):
            for column in range(columns):
                value = _nearest(band[row, column] * inverses[column], grid)
                band[row, column] = value * scales[column] * after


@njit(error_model="numpy")
def _scale(amax: Any, overall: Any, rule: int, top: int, largest: Any) -> tuple[Any, Any]:
    """From the bits of a block's largest magnitude: its factor before rounding, and after."""
    one = np.float32(1)
    if amax >= EXPONENT:
        return one, np.float32(np.nan)
    if rule == _NEAREST:
        scale = _nearest(max(_float(amax) / largest / overall, _E4M3[1]), _E4M3)
        return one / overall / scale, scale * overall
    if rule == _FLOOR:
        code = (amax >> 23) - top
    else:
        bits = _magnitude(_float(amax) / largest * np.float32(4))
        whole = np.float32((bits >> 23) - 129)
        above = whole + np.float32(bits & 0x7FFFFF) * np.float32(LOG2_E / 2**23) > whole
        code = (bits >> 23) - 2 + above
    if code <= 0:
        return np.float32(2.0**126) if rule == _FLOOR else one, np.float32(2.0**-127)
    return _float((254 - code) << 23), _float(code << 23)


@_inline
def _nearest(value: Any, grid: tuple) -> Any:
    largest, least_normal, shift = grid
    size = abs(value)
    size = largest if size > largest else size
    magic = max(_float(_magnitude(size) & EXPONENT), least_normal) * shift
    return np.copysign((size + magic) - magic, value)


@_inline
def _magnitude(value: Any) -> Any:
    """As an integer, which orders alike and keeps a NaN on top."""
    return np.int32(np.float32(value).view(np.int32) & 0x7FFFFFFF)


@_inline
def _float(bits: Any) -> Any:
    return np.int32(bits).view(np.float32)
