"""Triton kernels that find a tensor's amax and scale, and cast it to FP8."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels.gpu import launch
from qrotary_bench.kernels.gpu.launch import (
    DTYPES,
    WIDEST_BLOCK,
    Kernel,
    as_float,
    converts_fp8,
    float_codes,
    fp8_scale,
    load,
    magnitude,
    power_of_two,
    power_reciprocal,
    programs,
    read_block,
    reciprocal,
    row_amax,
    row_block,
    span,
    tile_rows,
)

# The largest magnitudes that no single row shows: a tensor's, and each channel's.


def raise_to_amax(largest: Tensor, x: Tensor, dtype: torch.dtype) -> None:
    """Turn fp32 zeros into the amax of `x.to(dtype)`: by column, unless `largest` is a scalar."""
    (rows, columns), steps = x.shape, 1 if launch.LARGE_TILES else 8
    block = min(power_of_two(columns), 256)
    each = tile_rows(rows, block)
    _amax(
        (programs(rows, each * steps), programs(columns, block)),
        x,
        largest.view(torch.int32),
        rows,
        COLUMNS=columns,
        BY_COLUMN=largest.dim() > 0,
        DTYPE=DTYPES[dtype],
        ROWS=each,
        STEPS=steps,
        BLOCK=block,
        warps=8,
    )


def choose_outliers(largest: Tensor, before: Tensor, wide: Tensor, factors: Tensor) -> None:
    """Fill `wide` with the channels where `largest * before` is highest, the earlier on a tie.

    `factors` becomes `before`, with zeros at those channels.
    """
    columns = len(largest)
    block = min(power_of_two(columns), 256)
    each = tile_rows(columns, block)
    constants = {"COLUMNS": columns, "COUNT": len(wide), "ROWS": each, "BLOCK": block}
    _rank((programs(columns, each),), largest, before, wide, factors, **constants)


@Kernel
def _amax(
    x: tl.tensor,
    largest: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BY_COLUMN: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    column = span(tl.program_id(1), BLOCK, False)
    highest = tl.zeros((ROWS, BLOCK), tl.int32)
    for step in range(STEPS):
        row = span(tl.program_id(0) * STEPS + step, ROWS, WIDE)[:, None]
        inside = (row < rows) & (column < COLUMNS)[None, :]
        values = load(x + row * COLUMNS + column[None, :], inside, DTYPE)
        highest = tl.maximum(highest, magnitude(values))
    if BY_COLUMN:
        tl.atomic_max(largest + column, tl.max(highest, 0), column < COLUMNS, sem="relaxed")
    else:
        tl.atomic_max(largest, tl.max(tl.max(highest, 1), 0), sem="relaxed")


@Kernel
def _rank(
    largest: tl.tensor,
    before: tl.tensor,
    wide: tl.tensor,
    factors: tl.tensor,
    COLUMNS: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Each channel counts those that beat it. That is more work than a sort, but all parallel."""
    own = span(tl.program_id(0), ROWS, False)
    factor = load(before + own, own < COLUMNS)
    size = magnitude(load(largest + own, own < COLUMNS) * factor)[:, None]
    ahead = tl.zeros((ROWS, BLOCK), tl.int32)
    for first in range(0, COLUMNS, BLOCK):
        other = first + tl.arange(0, BLOCK)[None, :]
        rival = load(largest + other, other < COLUMNS) * load(before + other, other < COLUMNS)
        ahead += (magnitude(rival) > size - (other < own[:, None]).to(tl.int32)).to(tl.int32)
    rank = tl.sum(ahead, 1)
    tl.store(wide + rank, own, (own < COLUMNS) & (rank < COUNT))
    tl.store(factors + own, tl.where(rank < COUNT, 0.0, factor), own < COLUMNS)


# Finding the scale and casting to FP8.

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


class Window(NamedTuple):
    """Delayed scaling. The cast raises the first value of `history`, unless that is None."""

    history: Tensor | None
    scale: Tensor
    steps: Tensor
    warm_up: int  # Until this many steps, the scale is taken just in time.


def empty_fp8(x: Tensor, by_row: bool) -> tuple[Tensor, Tensor]:
    """Room for the codes, in sixteens of columns, and for what the scales need."""
    rows, columns = x.shape
    codes = x.new_empty(rows, (columns + 15) // 16 * 16, dtype=torch.uint8)
    if by_row:
        return codes, x.new_empty(rows, dtype=torch.float32)
    return codes, x.new_zeros(2, dtype=torch.float32)


def cast_fp8(
    x: Tensor,
    dtype: torch.dtype,
    fp8: torch.dtype,
    rule: str,
    by_row: bool,
    factors: Tensor | None = None,
    window: Window | None = None,
) -> tuple[Tensor, Tensor]:
    """The codes of `x.to(dtype) * factors`, and each row's inverse scale or (the tensor's, amax).

    By row it is one launch. A tensor's amax must be whole before any value is cast, so it is two.
    """
    (rows, columns), (codes, scales) = x.shape, empty_fp8(x, by_row)
    largest = None if by_row else scales[1]
    if largest is not None:
        raise_to_amax(largest, x, dtype)
    block, warps = row_block(codes.shape[1], WIDEST_BLOCK)
    each = tile_rows(rows, block)
    state: Sequence[Tensor | None] = window[:3] if window else (None, None, None)
    _cast(
        (programs(rows, each),),
        x,
        factors,
        codes,
        scales,
        largest,
        *state,
        rows,
        WARM_UP=window.warm_up if window else 0,
        RULE=rule,
        LARGEST=torch.finfo(fp8).max,
        MANTISSA=_MANTISSA_BITS[fp8],
        HARDWARE=converts_fp8(x.device),
        DTYPE=DTYPES[dtype],
        COLUMNS=columns,
        WIDTH=codes.shape[1],
        ROWS=each,
        BLOCK=block,
        warps=warps,
    )
    return codes, scales


def cast_transposed(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As `cast_fp8` of `x.t()`, by row and to E4M3 with scales that are powers of two.

    One build of the kernel serves any number of rows of `x`.
    """
    (rows, columns), (codes, scales) = x.shape, empty_fp8(x.t(), True)
    largest, side = torch.zeros_like(scales), 256 if launch.LARGE_TILES else 64
    raise_to_amax(largest, x, dtype)
    constants = {"HARDWARE": converts_fp8(x.device), "DTYPE": DTYPES[dtype], "SIDE": side}
    grid = programs(rows, side), programs(columns, side)
    _cast_transposed(grid, x, largest, codes, scales, rows, COLUMNS=columns, **constants)
    return codes, scales


@Kernel
def _cast_transposed(
    x: tl.tensor,
    largest: tl.tensor,
    codes: tl.tensor,
    inverses: tl.tensor,
    rows: tl.tensor,
    HARDWARE: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIDE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = span(tl.program_id(0), SIDE, WIDE)[:, None]
    column = span(tl.program_id(1), SIDE, WIDE)[None, :]
    real, length = column < COLUMNS, (rows + 15) // 16 * 16
    amax = load(largest + column, real)
    scale = fp8_scale(amax, 1.0, 448.0, "power")
    if tl.program_id(0) == 0:
        tl.store(inverses + column, power_reciprocal(scale) + (amax - amax), real)
    values = load(x + row * COLUMNS + column, (row < rows) & real, DTYPE) * scale
    _write(codes + column * length + row, values, (row < length) & real, 448.0, 3, HARDWARE)


@Kernel
def _cast(
    x: tl.tensor,
    factors: tl.tensor,
    codes: tl.tensor,
    inverses: tl.tensor,
    largest: tl.tensor,
    history: tl.tensor,
    delayed: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    WARM_UP: tl.constexpr,
    RULE: tl.constexpr,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    HARDWARE: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = span(tl.program_id(0), ROWS, WIDE)[:, None]
    starts, real = x + row * COLUMNS, row < rows
    head = read_block(starts, real, factors, 0, COLUMNS, BLOCK, DTYPE)
    if largest is None:
        amax, writes = row_amax(head, starts, real, factors, COLUMNS, BLOCK, DTYPE), real
    else:
        amax, writes = tl.zeros((ROWS, 1), tl.float32) + tl.load(largest), row == 0
    if delayed is None:
        scale = fp8_scale(amax, 1.0, LARGEST, RULE)
    else:
        old = tl.load(delayed)
        scale = tl.where(tl.load(steps) < WARM_UP, fp8_scale(amax, old, LARGEST, RULE), old)
    if history is not None and tl.program_id(0) == 0:
        seen = tl.maximum(magnitude(tl.load(history)), magnitude(tl.load(largest)))
        tl.store(history, as_float(seen))
    inverse = power_reciprocal(scale) if RULE != "exact" and delayed is None else reciprocal(scale)
    # NaN where the values were not finite. Saturating would hide that from a GradScaler.
    tl.store(inverses + row, inverse + (amax - amax), writes)

    column = tl.arange(0, BLOCK)[None, :]
    out = codes + row * WIDTH + column
    _write(out, head * scale, real & (column < WIDTH), LARGEST, MANTISSA, HARDWARE)
    for first in range(BLOCK, WIDTH, BLOCK):
        values = read_block(starts, real, factors, first, COLUMNS, BLOCK, DTYPE) * scale
        _write(out + first, values, real & (first + column < WIDTH), LARGEST, MANTISSA, HARDWARE)


@triton.jit
def _write(
    pointers: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    tl.store(pointers, float_codes(values, LARGEST, MANTISSA, 8, HARDWARE).to(tl.uint8), mask)
