"""Triton kernels on either side of an int8 GEMM: quantizing its input, and rescaling its sums."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels.gpu import launch
from qrotary_bench.kernels.gpu.fp8 import choose_outliers, raise_to_amax
from qrotary_bench.kernels.gpu.launch import (
    DTYPES,
    WIDEST_BLOCK,
    Kernel,
    int8_codes,
    load,
    power_of_two,
    programs,
    read_block,
    reciprocal,
    row_amax,
    row_block,
    span,
    store,
    tile_rows,
)

# Finding each token's step and casting to int8, with the outlier channels set apart.


class Extras(NamedTuple):
    """What goes with the codes. The parts share one tensor, to be allocated and cleared once."""

    steps: Tensor
    largest: Tensor
    factors: Tensor
    outliers: Tensor  # (tokens, count), flat
    wide: Tensor

    @classmethod
    def of(cls, extras: Tensor, codes: Tensor, count: int) -> "Extras":
        steps, largest, factors, outliers, wide = extras.split_with_sizes(_sizes(codes, count))
        return cls(steps, largest, factors, outliers, wide.view(torch.int32))


def empty_int8(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Room for the codes, in the sizes that CUDA's integer GEMM takes, and for their `Extras`."""
    rows, columns = x.shape
    codes = x.new_empty((rows + 31) // 32 * 32, (columns + 15) // 16 * 16, dtype=torch.int8)
    return codes, x.new_zeros(sum(_sizes(codes, count)), dtype=torch.float32)


def cast_int8(x: Tensor, dtype: torch.dtype, before: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The codes and the `Extras` of `x.to(dtype) * before`, less its `count` largest channels."""
    (rows, columns), (codes, extras) = x.shape, empty_int8(x, count)
    parts = Extras.of(extras, codes, count)
    if count:
        raise_to_amax(parts.largest, x, dtype)
        choose_outliers(parts.largest[:columns], before, parts.wide, parts.factors)
    block, warps = row_block(codes.shape[1], WIDEST_BLOCK)
    each = tile_rows(len(codes), max(block, power_of_two(count)))
    _cast(
        (programs(len(codes), each),),
        x,
        before,
        parts.factors if count else before,
        parts.wide if count else None,
        codes,
        parts.steps,
        parts.outliers if count else None,
        rows,
        COUNT=count,
        SLOTS=power_of_two(count),
        DTYPE=DTYPES[dtype],
        COLUMNS=columns,
        WIDTH=codes.shape[1],
        ROWS=each,
        BLOCK=block,
        warps=warps,
    )
    return codes, extras


def _sizes(codes: Tensor, count: int) -> list[int]:
    rows, width = codes.shape
    return [rows, width, width, rows * count, count]


@Kernel
def _cast(
    x: tl.tensor,
    before: tl.tensor,
    factors: tl.tensor,
    wide: tl.tensor,
    codes: tl.tensor,
    steps: tl.tensor,
    outliers: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    SLOTS: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = span(tl.program_id(0), ROWS, WIDE)[:, None]
    starts, real, writes = x + row * COLUMNS, row < rows, row < (rows + 31) // 32 * 32
    head = read_block(starts, real, factors, 0, COLUMNS, BLOCK, DTYPE)
    amax = row_amax(head, starts, real, factors, COLUMNS, BLOCK, DTYPE)
    step = tl.div_rn(amax, tl.full(amax.shape, 127.0, tl.float32))
    tl.store(steps + row, step, real)

    scale, column = reciprocal(tl.maximum(step, 1e-37)), tl.arange(0, BLOCK)[None, :]
    tl.store(codes + row * WIDTH + column, int8_codes(head * scale), writes & (column < WIDTH))
    for first in range(BLOCK, WIDTH, BLOCK):
        values = read_block(starts, real, factors, first, COLUMNS, BLOCK, DTYPE) * scale
        inside = writes & (first + column < WIDTH)
        tl.store(codes + row * WIDTH + first + column, int8_codes(values), inside)

    if COUNT > 0:
        slot = tl.arange(0, SLOTS)[None, :]
        channel, used = tl.load(wide + slot, slot < COUNT, other=0), real & (slot < COUNT)
        exact = load(starts + channel, used, DTYPE) * tl.load(before + channel)
        tl.store(outliers + row * COUNT + slot, exact, used)


# From an integer GEMM's sums to the result, in one pass: scales, outlier channels and bias.


def rescaled(
    sums: Tensor,
    extras: Extras,
    codes: Tensor,
    after: Tensor | None,
    bias: Tensor | None,
    shape: tuple[int, int],
    dtype: torch.dtype,
) -> Tensor:
    """`(sums * steps + outliers @ codes[:, wide].T) * after + bias`, cropped to `shape`."""
    out, count = sums.new_empty(shape, dtype=dtype), len(extras.wide)
    # Those weights lie a cache line apart, so a program gathers them once for several tiles.
    each, steps, block = (64, 8, 64) if dtype == torch.bfloat16 else (32, 16, 64)
    if launch.LARGE_TILES:
        each, steps, block = 256, 1, 256
    _rescale(
        (programs(shape[0], each * steps), programs(shape[1], block)),
        sums,
        extras.steps,
        extras.outliers if count else None,
        extras.wide if count else None,
        codes,
        after,
        bias,
        out,
        shape[0],
        COLUMNS=shape[1],
        WIDTH=sums.shape[1],
        DEPTH=codes.shape[1],
        COUNT=count,
        SLOTS=max(16, power_of_two(count)),
        # tf32 holds the codes exactly, and the outliers to more bits than bf16 keeps.
        PRECISION="tf32" if dtype == torch.bfloat16 else "tf32x3",
        ROWS=each,
        STEPS=steps,
        BLOCK=block,
    )
    return out


@Kernel
def _rescale(
    sums: tl.tensor,
    steps: tl.tensor,
    outliers: tl.tensor,
    wide: tl.tensor,
    codes: tl.tensor,
    after: tl.tensor,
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
    WIDE: tl.constexpr,
) -> None:
    column, slot = span(tl.program_id(1), BLOCK, WIDE)[None, :], tl.arange(0, SLOTS)
    if COUNT > 0:
        channel = tl.load(wide + slot, slot < COUNT, other=0)[:, None]
        weights = tl.load(codes + column * DEPTH + channel, column < COLUMNS, other=0)
        weights = weights.to(tl.float32)
    for step in tl.range(STEPS, num_stages=1):
        row = span(tl.program_id(0) * STEPS + step, ROWS, WIDE)[:, None]
        inside = (row < rows) & (column < COLUMNS)
        values = tl.load(sums + row * WIDTH + column, inside, other=0).to(tl.float32)
        values *= load(steps + row, row < rows)
        if COUNT > 0:
            used = (row < rows) & (slot < COUNT)[None, :]
            exact = load(outliers + row * COUNT + slot[None, :], used)
            values += tl.dot(exact, weights, input_precision=PRECISION)
        if after is not None:
            values *= load(after + column, column < COLUMNS)
        if bias is not None:
            values += load(bias + column, column < COLUMNS)
        store(out + row * COLUMNS + column, values, inside)
