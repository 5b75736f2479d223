"""The transposed codes that an 8-bit GEMM needs for backward."""

import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels.gpu import launch
from qrotary_bench.kernels.gpu.launch import Kernel, programs
from qrotary_bench.kernels.gpu.values import span


def transposed(codes: Tensor) -> Tensor:
    """`codes.t()` of one-byte integers, contiguous, and grown with zeros to sizes in sixteens."""
    (rows, columns), side = codes.shape, 256 if launch.LARGE_TILES else 64
    out = codes.new_empty(columns + -columns % 16, rows + -rows % 16)
    grid = (programs(rows, side) * programs(columns, side),)
    _transpose(grid, codes, out, HEIGHT=rows, COLUMNS=columns, SIDE=side)
    return out


@Kernel
def _transpose(
    codes: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIDE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    across: tl.constexpr = (COLUMNS + SIDE - 1) // SIDE
    row = span(tl.program_id(0) // across, SIDE, WIDE)[:, None]
    column = span(tl.program_id(0) % across, SIDE, WIDE)[None, :]
    tile = tl.load(codes + row * COLUMNS + column, (row < HEIGHT) & (column < COLUMNS), other=0)
    length: tl.constexpr = (HEIGHT + 15) // 16 * 16
    inside = (row < length) & (column < (COLUMNS + 15) // 16 * 16)
    tl.store(out + column * length + row, tile, inside)
