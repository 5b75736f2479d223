"""Triton kernels that read a quantized matrix: dequantizing it, and transposing its codes."""

import math

import torch
import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.gpu import launch
from qrotary_bench.kernels.gpu.launch import Kernel, cdiv, indices, store, tile_rows


def decode(matrix: Coded, dtype: torch.dtype) -> Tensor:
    """Dequantize a matrix of any 8-bit or 4-bit format, bit for bit as the reference does."""
    out = matrix.scales.new_empty(matrix.shape, dtype=dtype)
    # A segment lies within one row and one scale group, so its scale is looked up once.
    segment = math.gcd(matrix.group_size, matrix.shape[1], 16)
    segments = out.numel() // segment
    height = tile_rows(segments, segment)
    _decode(
        (cdiv(segments, height),),
        matrix.codes.view(torch.uint8),
        matrix.table,
        matrix.scales,
        matrix.scale_table,
        matrix.tensor_scale,
        out,
        segments,
        COLUMNS=matrix.shape[1],
        GROUP_SIZE=matrix.group_size,
        GROUP_ROWS=matrix.group_rows,
        WRAPS=matrix.wraps,
        FACTOR=matrix.factor,
        NIBBLES=matrix.nibbles,
        ROWS=height,
        SEGMENT=segment,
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
    rows: tl.tensor,  # The number of segments.
    COLUMNS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    WRAPS: tl.constexpr,
    FACTOR: tl.constexpr,
    NIBBLES: tl.constexpr,
    ROWS: tl.constexpr,
    SEGMENT: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    segment = indices(tl.program_id(0), ROWS, INDEX64)[:, None]
    inside, first = segment < rows, segment * SEGMENT
    offsets = first + tl.arange(0, SEGMENT)[None, :]
    if not NIBBLES:
        code = tl.load(codes + offsets, inside, other=0).to(tl.int32)
    elif SEGMENT > 1:
        pairs = segment * (SEGMENT // 2) + tl.arange(0, SEGMENT // 2)[None, :]
        pair = tl.load(codes + pairs, inside, other=0).to(tl.int32)
        code = tl.interleave(pair >> 4, pair & 15)
    else:
        pair = tl.load(codes + offsets // 2, inside, other=0).to(tl.int32)
        code = tl.where(offsets % 2 == 0, pair >> 4, pair & 15)
    if WRAPS:
        group = first // GROUP_SIZE
    else:
        group = (
            first // COLUMNS // GROUP_ROWS * ((COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE)
            + first % COLUMNS // GROUP_SIZE
        )
    if scale_table is None:
        scale = tl.load(scales + group, inside, other=0.0)
    else:
        scale = tl.load(scale_table + tl.load(scales + group, inside, other=0).to(tl.int32))
    if tensor_scale is not None:
        scale *= tl.load(tensor_scale)
    values = tl.load(table + code) * scale
    store(out + offsets, values if FACTOR == 1.0 else values * FACTOR, inside)


def transposed(codes: Tensor) -> Tensor:
    """Return one-byte `codes` transposed for backward's GEMM, zero-padded to multiples of 16."""
    (rows, columns), side = codes.shape, 256 if launch.LARGE_TILES else 64
    out = codes.new_empty(columns + -columns % 16, rows + -rows % 16)
    grid = (cdiv(rows, side) * cdiv(columns, side),)
    _transpose(grid, codes, out, HEIGHT=rows, COLUMNS=columns, SIDE=side)
    return out


@Kernel
def _transpose(
    codes: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIDE: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    column_tiles: tl.constexpr = (COLUMNS + SIDE - 1) // SIDE
    row = indices(tl.program_id(0) // column_tiles, SIDE, INDEX64)[:, None]
    column = indices(tl.program_id(0) % column_tiles, SIDE, INDEX64)[None, :]
    tile = tl.load(codes + row * COLUMNS + column, (row < HEIGHT) & (column < COLUMNS), other=0)
    length: tl.constexpr = (HEIGHT + 15) // 16 * 16
    inside = (row < length) & (column < (COLUMNS + 15) // 16 * 16)
    tl.store(out + column * length + row, tile, inside)
