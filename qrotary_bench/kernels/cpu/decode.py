"""Numba kernels that decode some rows of a `Coded` matrix."""

import numpy as np
import torch
from numba import prange, uint64
from numpy.typing import NDArray
from torch import Tensor

from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.cpu.jit import kernel


def decode_rows(matrix: Coded, first: int, out: Tensor) -> None:
    """Fill the fp32 tensor `out` with the rows of `matrix` from `first` on."""
    columns, run = matrix.shape[1], matrix.run
    stride = columns if matrix.wraps else -(-columns // run) * run
    _decode(
        matrix.codes.view(torch.uint8).reshape(-1),
        matrix.table,
        matrix.scales.reshape(-1),
        np.float32(matrix.factor),
        (run, matrix.band, stride, first),
        out,
    )


@kernel
def _decode(
    codes: NDArray, table: NDArray, scales: NDArray, factor: float, layout: tuple, out: NDArray
) -> None:
    run, band, stride, first = layout
    rows, columns = out.shape
    nibbles = len(table) == 16
    for index in prange(rows):
        row = first + np.int64(index)
        values = out[index]
        origin = row // band * stride  # Where this row starts, on the axis that scales divide.
        block = origin // run
        column = 0
        while column < columns:
            end = min(columns, (block + 1) * run - origin)
            scale = scales[block]
            position = row * columns + column
            # Unsigned indices spare the check for negative ones, which would stop vectorization.
            source, target = uint64(position), uint64(column)
            if not nibbles:
                for i in range(uint64(end - column)):
                    values[target + i] = table[codes[source + i]] * scale * factor
            elif position % 2 == 0 and (end - column) % 2 == 0:
                source = uint64(position // 2)
                for i in range(uint64((end - column) // 2)):
                    pair = codes[source + i]
                    values[target + i + i] = table[uint64(pair >> 4)] * scale * factor
                    values[target + i + i + uint64(1)] = table[uint64(pair & 15)] * scale * factor
            else:
                for j in range(end - column):
                    both = np.int64(codes[(position + j) // 2])
                    code = both & 15 if (position + j) % 2 else both >> 4
                    values[column + j] = table[code] * scale * factor
            column = end
            block += 1
