"""Numba kernels that decode some rows of a `Coded` matrix."""

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.cpu.jit import kernel
from qrotary_bench.kernels.cpu.look_up import look_up_bytes, look_up_nibbles
from qrotary_bench.kernels.cpu.vectors import address


def decode_rows(matrix: Coded, first: int, out: Tensor) -> None:
    """Fill the contiguous fp32 tensor `out` with the rows of `matrix` from `first` on."""
    columns, run = matrix.shape[1], matrix.run
    stride = columns if matrix.wraps else -(-columns // run) * run
    meanings = matrix.byte_scales()
    _decode(
        matrix.codes.view(torch.uint8).reshape(-1).contiguous(),
        matrix.table.float().contiguous(),
        (matrix.scales.float() if meanings is None else matrix.scales).reshape(-1),
        meanings,
        np.float32(matrix.factor),
        (run, matrix.band, stride, first),
        out,
    )


@kernel
def _decode(
    codes: NDArray,
    table: NDArray,
    scales: NDArray,
    meanings: NDArray | None,  # Numba compiles apart for None, with no test left in the loop.
    factor: float,
    layout: tuple,
    out: NDArray,
) -> None:
    run, band, stride, first = layout
    rows, columns = out.shape
    nibbles = len(table) == 16
    for index in prange(rows):
        row = first + np.int64(index)
        origin = row // band * stride  # Where this row starts, on the axis that scales divide.
        block = origin // run
        column = 0
        while column < columns:
            end = min(columns, (block + 1) * run - origin)
            scale = scales[block] if meanings is None else meanings[scales[block]]
            position = row * columns + column
            eights = 0 if nibbles and position % 2 else (end - column) // 8
            source = address(codes) + (position // 2 if nibbles else position)
            places = source, address(table), address(out) + 4 * (np.int64(index) * columns + column)
            if nibbles:
                look_up_nibbles(places, eights, scale, factor)
            else:
                look_up_bytes(places, eights, scale, factor)
            for j in range(8 * eights, end - column):
                code = np.int64(codes[(position + j) // 2 if nibbles else position + j])
                if nibbles:
                    code = code & 15 if (position + j) % 2 else code >> 4
                out[index, column + j] = table[code] * scale * factor
            column = end
            block += 1
