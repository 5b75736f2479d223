"""Numba kernels on either side of an integer GEMM. Each saves several passes over memory."""

import numpy as np
import torch
from numba import prange, uint64
from numpy.typing import NDArray
from torch import Tensor

from qrotary_bench.kernels.cpu.jit import kernel

_MAGNITUDE = np.int32(0x7FFFFFFF)


def column_amax(x: Tensor) -> Tensor:
    """`x.abs().amax(0)` of a contiguous fp32 matrix."""
    partial = x.new_zeros(min(len(x), torch.get_num_threads()), x.shape[1], dtype=torch.int32)
    _column_amax(x.view(torch.int32), partial)
    return partial.amax(0).view(torch.float32)


def quantize_rows(x: Tensor, factors: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """`x * factors` as int8 codes, and each row's step."""
    codes, steps = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x))
    _quantize(x, factors, np.float32(levels), codes, steps)
    return codes, steps


def scaled_columns(x: Tensor, columns: Tensor, factors: Tensor) -> Tensor:
    """`(x * factors)[:, columns]`."""
    out = x.new_empty(len(x), len(columns))
    _gather(x, columns, factors, out)
    return out


def rescaled(products: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`products * rows[:, None] * columns` in fp32, written over the products."""
    out = products.view(torch.float32)
    if products.dtype == torch.float32:
        return out.mul_(rows.unsqueeze(1)).mul_(columns)
    _rescale(products, rows, columns)
    return out


def transposed(matrix: Tensor) -> Tensor:
    """`matrix.t().contiguous()`, on all threads and a cache-sized square at a time."""
    out = matrix.new_empty(matrix.shape[::-1])
    _transpose(matrix.contiguous(), out)
    return out


@kernel
def _transpose(matrix: NDArray, out: NDArray) -> None:
    rows, columns = matrix.shape
    for band in prange((columns + 63) // 64):
        left = np.int64(band) * 64
        for top in range(0, rows, 8):
            for column in range(uint64(left), uint64(min(left + 64, columns))):
                for row in range(uint64(top), uint64(min(top + 8, rows))):
                    out[column, row] = matrix[row, column]


@kernel
def _gather(x: NDArray, columns: NDArray, factors: NDArray, out: NDArray) -> None:
    for row in prange(len(x)):
        for place in range(len(columns)):
            column = uint64(columns[place])
            out[row, place] = x[row, column] * factors[column]


# Magnitudes are compared as integers, which order alike, vectorize, and keep a NaN on top.


@kernel
def _column_amax(bits: NDArray, partial: NDArray) -> None:
    for part in prange(len(partial)):
        largest = partial[part]
        for row in range(np.int64(part), len(bits), len(partial)):
            for column in range(bits.shape[1]):
                largest[column] = max(largest[column], np.int32(bits[row, column] & _MAGNITUDE))


@kernel
def _quantize(x: NDArray, factors: NDArray, levels: float, codes: NDArray, steps: NDArray) -> None:
    for row in prange(len(x)):
        largest = np.int32(0)
        for column in range(x.shape[1]):
            bits = np.float32(x[row, column] * factors[column]).view(np.int32)
            largest = max(largest, np.int32(bits & _MAGNITUDE))
        step = np.int32(largest).view(np.float32) / levels
        steps[row] = step
        inverse = np.float32(1) / max(step, np.float32(1e-37))
        for column in range(x.shape[1]):
            codes[row, column] = np.int8(np.rint(x[row, column] * factors[column] * inverse))


@kernel
def _rescale(products: NDArray, rows: NDArray, columns: NDArray) -> None:
    for row in prange(len(products)):
        step = rows[row]
        for column in range(products.shape[1]):
            value = np.float32(products[row, column]) * step * columns[column]
            products[row, column] = np.float32(value).view(np.int32)
