"""Triton kernels that read a quantized matrix: dequantizing it, and transposing its codes."""

import math

import torch
import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.gpu import launch
from qrotary_bench.kernels.gpu.launch import Kernel, programs, span, store, tile_rows

# The one decoder of `Coded` matrices.


def decode(matrix: Coded, dtype: torch.dtype) -> Tensor:
    """`matrix.decode().to(dtype)`, bit for bit."""
    out = matrix.scales.new_empty(matrix.shape, dtype=dtype)
    # A group lies within one row and one run, so its scale is looked up once.
    group = math.gcd(matrix.run, matrix.shape[1], 16)
    groups = out.numel() // group
    each = tile_rows(groups, group)
    _decode(
        (programs(groups, each),),
        matrix.codes.view(torch.uint8),
        matrix.table,
        matrix.scales,
        matrix.scale_table,
        matrix.tensor_scale,
        out,
        groups,
        COLUMNS=matrix.shape[1],
        RUN=matrix.run,
        BAND=matrix.group_rows,
        WRAPS=matrix.wraps,
        FACTOR=matrix.factor,
        NIBBLES=matrix.nibbles,
        ROWS=each,
        GROUP=group,
    )
    return out


@Kernel
def _decode(
    codes: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    scale_table: tl.tensor,
    tensor_scale: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,  # Each is a group.
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    BAND: tl.constexpr,
    WRAPS: tl.constexpr,
    FACTOR: tl.constexpr,
    NIBBLES: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    group = span(tl.program_id(0), ROWS, WIDE)[:, None]
    inside, first = group < rows, group * GROUP
    places = first + tl.arange(0, GROUP)[None, :]
    if not NIBBLES:
        code = tl.load(codes + places, inside, other=0).to(tl.int32)
    elif GROUP > 1:
        pairs = group * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, :]
        pair = tl.load(codes + pairs, inside, other=0).to(tl.int32)
        code = tl.interleave(pair >> 4, pair & 15)
    else:
        pair = tl.load(codes + places // 2, inside, other=0).to(tl.int32)
        code = tl.where(places % 2 == 0, pair >> 4, pair & 15)
    if WRAPS:
        run = first // RUN
    else:
        run = first // COLUMNS // BAND * ((COLUMNS + RUN - 1) // RUN) + first % COLUMNS // RUN
    if scale_table is None:
        scale = tl.load(scales + run, inside, other=0.0)
    else:
        scale = tl.load(scale_table + tl.load(scales + run, inside, other=0).to(tl.int32))
    if tensor_scale is not None:
        scale *= tl.load(tensor_scale)
    values = tl.load(table + code) * scale
    store(out + places, values if FACTOR == 1.0 else values * FACTOR, inside)


# The transposed codes that an 8-bit GEMM needs for backward.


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
