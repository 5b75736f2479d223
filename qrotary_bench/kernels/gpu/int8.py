"""Triton kernels on either side of an int8 GEMM: quantizing its input, and rescaling its sums.

Each token has its own scale. The `count` largest channels are outliers, and stay in floating point.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels.gpu import launch
from qrotary_bench.kernels.gpu.fp8 import update_amax
from qrotary_bench.kernels.gpu.launch import (
    DTYPES,
    WIDEST_BLOCK,
    Kernel,
    abs_bits,
    block_and_warps,
    cdiv,
    indices,
    int8_codes,
    load,
    load_block,
    next_power_of_2,
    reciprocal,
    row_amax,
    store,
    tile_rows,
)


class Extras(NamedTuple):
    """The tensors that accompany int8 codes. They share a buffer, allocated and zeroed once."""

    scales: Tensor
    amax: Tensor  # By channel.
    factors: Tensor
    outliers: Tensor  # (tokens, count), flat
    channels: Tensor  # The indices of the outlier channels.

    @classmethod
    def from_buffers(cls, buffer: Tensor, codes: Tensor, count: int) -> "Extras":
        scales, amax, factors, outliers, channels = buffer.split_with_sizes(_sizes(codes, count))
        return cls(scales, amax, factors, outliers, channels.view(torch.int32))


def empty_int8(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Allocate the codes, padded as CUDA's integer GEMM requires, and the buffer of `Extras`."""
    rows, columns = x.shape
    codes = x.new_empty((rows + 31) // 32 * 32, (columns + 15) // 16 * 16, dtype=torch.int8)
    return codes, x.new_zeros(sum(_sizes(codes, count)), dtype=torch.float32)


def cast_int8(
    x: Tensor, dtype: torch.dtype, pre_scale: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Quantize `x.to(dtype) * pre_scale`, and return the codes and the buffer of `Extras`."""
    (rows, columns), (codes, extras) = x.shape, empty_int8(x, count)
    parts = Extras.from_buffers(extras, codes, count)
    if count:
        update_amax(parts.amax, x, dtype)
        _choose_outliers(parts.amax[:columns], pre_scale, parts.channels, parts.factors)
    block, warps = block_and_warps(codes.shape[1], WIDEST_BLOCK)
    height = tile_rows(len(codes), max(block, next_power_of_2(count)))
    _cast(
        (cdiv(len(codes), height),),
        x,
        pre_scale,
        parts.factors if count else pre_scale,
        parts.channels if count else None,
        codes,
        parts.scales,
        parts.outliers if count else None,
        rows,
        COUNT=count,
        SLOTS=next_power_of_2(count),
        DTYPE=DTYPES[dtype],
        COLUMNS=columns,
        WIDTH=codes.shape[1],
        ROWS=height,
        BLOCK=block,
        warps=warps,
    )
    return codes, extras


def _choose_outliers(amax: Tensor, pre_scale: Tensor, channels: Tensor, factors: Tensor) -> None:
    """Fill `channels` with those where `amax * pre_scale` is highest, earliest on a tie.

    `factors` becomes `pre_scale`, with zeros at those channels.
    """
    columns = len(amax)
    block = min(next_power_of_2(columns), 256)
    height = tile_rows(columns, block)
    constants = {"COLUMNS": columns, "COUNT": len(channels), "ROWS": height, "BLOCK": block}
    _rank((cdiv(columns, height),), amax, pre_scale, channels, factors, **constants)


def _sizes(codes: Tensor, count: int) -> list[int]:
    rows, width = codes.shape
    return [rows, width, width, rows * count, count]


@Kernel
def _rank(
    amax: tl.tensor,
    pre_scale: tl.tensor,
    channels: tl.tensor,
    factors: tl.tensor,
    COLUMNS: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    """Rank each channel by counting the larger ones: more work than a sort, but fully parallel."""
    channel = indices(tl.program_id(0), ROWS, False)
    factor = load(pre_scale + channel, channel < COLUMNS)
    bits = abs_bits(load(amax + channel, channel < COLUMNS) * factor)[:, None]
    ahead = tl.zeros((ROWS, BLOCK), tl.int32)
    for first in range(0, COLUMNS, BLOCK):
        other = first + tl.arange(0, BLOCK)[None, :]
        rival = load(amax + other, other < COLUMNS) * load(pre_scale + other, other < COLUMNS)
        ahead += (abs_bits(rival) > bits - (other < channel[:, None]).to(tl.int32)).to(tl.int32)
    rank = tl.sum(ahead, 1)
    tl.store(channels + rank, channel, (channel < COLUMNS) & (rank < COUNT))
    tl.store(factors + channel, tl.where(rank < COUNT, 0.0, factor), channel < COLUMNS)


@Kernel
def _cast(
    x: tl.tensor,
    pre_scale: tl.tensor,
    factors: tl.tensor,
    channels: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    outliers: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    SLOTS: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    row = indices(tl.program_id(0), ROWS, INDEX64)[:, None]
    row_ptrs, valid, mask = x + row * COLUMNS, row < rows, row < (rows + 31) // 32 * 32
    block0 = load_block(row_ptrs, valid, factors, 0, COLUMNS, BLOCK, DTYPE)
    amax = row_amax(block0, row_ptrs, valid, factors, COLUMNS, BLOCK, DTYPE)
    scale = tl.div_rn(amax, tl.full(amax.shape, 127.0, tl.float32))
    tl.store(scales + row, scale, valid)

    inverse, column = reciprocal(tl.maximum(scale, 1e-37)), tl.arange(0, BLOCK)[None, :]
    tl.store(codes + row * WIDTH + column, int8_codes(block0 * inverse), mask & (column < WIDTH))
    for first in range(BLOCK, WIDTH, BLOCK):
        values = load_block(row_ptrs, valid, factors, first, COLUMNS, BLOCK, DTYPE) * inverse
        inside = mask & (first + column < WIDTH)
        tl.store(codes + row * WIDTH + first + column, int8_codes(values), inside)

    if COUNT > 0:
        slot = tl.arange(0, SLOTS)[None, :]
        channel, used = tl.load(channels + slot, slot < COUNT, other=0), valid & (slot < COUNT)
        exact = load(row_ptrs + channel, used, DTYPE) * tl.load(pre_scale + channel)
        tl.store(outliers + row * COUNT + slot, exact, used)


def rescale(
    sums: Tensor,
    extras: Extras,
    codes: Tensor,
    post_scale: Tensor | None,
    bias: Tensor | None,
    shape: tuple[int, int],
    dtype: torch.dtype,
) -> Tensor:
    """Return `(sums * scales + outliers @ codes[:, channels].T) * post_scale + bias`, cropped."""
    out, count = sums.new_empty(shape, dtype=dtype), len(extras.channels)
    # The outliers' weights lie a cache line apart, so a program gathers them once for many tiles.
    height, steps, block = (64, 8, 64) if dtype == torch.bfloat16 else (32, 16, 64)
    if launch.LARGE_TILES:
        height, steps, block = 256, 1, 256
    _rescale(
        (cdiv(shape[0], height * steps), cdiv(shape[1], block)),
        sums,
        extras.scales,
        extras.outliers if count else None,
        extras.channels if count else None,
        codes,
        post_scale,
        bias,
        out,
        shape[0],
        COLUMNS=shape[1],
        WIDTH=sums.shape[1],
        DEPTH=codes.shape[1],
        COUNT=count,
        SLOTS=max(16, next_power_of_2(count)),
        # tf32 holds the codes exactly, and the outliers to more bits than bf16 keeps.
        PRECISION="tf32" if dtype == torch.bfloat16 else "tf32x3",
        ROWS=height,
        STEPS=steps,
        BLOCK=block,
    )
    return out


@Kernel
def _rescale(
    sums: tl.tensor,
    scales: tl.tensor,
    outliers: tl.tensor,
    channels: tl.tensor,
    codes: tl.tensor,
    post_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    COUNT: tl.constexpr,
    SLOTS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    column, slot = indices(tl.program_id(1), BLOCK, INDEX64)[None, :], tl.arange(0, SLOTS)
    if COUNT > 0:
        channel = tl.load(channels + slot, slot < COUNT, other=0)[:, None]
        weights = tl.load(codes + column * DEPTH + channel, column < COLUMNS, other=0)
        weights = weights.to(tl.float32)
    for step in tl.range(STEPS, num_stages=1):
        row = indices(tl.program_id(0) * STEPS + step, ROWS, INDEX64)[:, None]
        inside = (row < rows) & (column < COLUMNS)
        values = tl.load(sums + row * WIDTH + column, inside, other=0).to(tl.float32)
        values *= load(scales + row, row < rows)
        if COUNT > 0:
            used = (row < rows) & (slot < COUNT)[None, :]
            exact = load(outliers + row * COUNT + slot[None, :], used)
            values += tl.dot(exact, weights, input_precision=PRECISION)
        if post_scale is not None:
            values *= load(post_scale + column, column < COLUMNS)
        if bias is not None:
            values += load(bias + column, column < COLUMNS)
        store(out + row * COLUMNS + column, values, inside)
