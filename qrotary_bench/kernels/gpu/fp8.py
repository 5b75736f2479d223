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
    abs_bits,
    as_float,
    block_and_warps,
    cdiv,
    float_codes,
    fp8_scale,
    has_fp8_cast,
    indices,
    load,
    load_block,
    next_power_of_2,
    power_reciprocal,
    reciprocal,
    row_amax,
    tile_rows,
)

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def update_amax(out: Tensor, x: Tensor, dtype: torch.dtype) -> None:
    """Fill the fp32 zeros in `out` with the amax of `x.to(dtype)`: by column, or as one scalar."""
    (rows, columns), steps = x.shape, 1 if launch.LARGE_TILES else 8
    block = min(next_power_of_2(columns), 256)
    height = tile_rows(rows, block)
    _amax(
        (cdiv(rows, height * steps), cdiv(columns, block)),
        x,
        out.view(torch.int32),
        rows,
        COLUMNS=columns,
        BY_COLUMN=out.dim() > 0,
        DTYPE=DTYPES[dtype],
        ROWS=height,
        STEPS=steps,
        BLOCK=block,
        warps=8,
    )


@Kernel
def _amax(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BY_COLUMN: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    column = indices(tl.program_id(1), BLOCK, False)
    amax = tl.zeros((ROWS, BLOCK), tl.int32)
    for step in range(STEPS):
        row = indices(tl.program_id(0) * STEPS + step, ROWS, INDEX64)[:, None]
        inside = (row < rows) & (column < COLUMNS)[None, :]
        values = load(x + row * COLUMNS + column[None, :], inside, DTYPE)
        amax = tl.maximum(amax, abs_bits(values))
    if BY_COLUMN:
        tl.atomic_max(out + column, tl.max(amax, 0), column < COLUMNS, sem="relaxed")
    else:
        tl.atomic_max(out, tl.max(tl.max(amax, 1), 0), sem="relaxed")


class DelayedScaling(NamedTuple):
    """The state of delayed scaling. A cast records its amax in `history[0]`, if there is one."""

    history: Tensor | None
    scale: Tensor
    steps: Tensor
    warm_up: int  # For this many steps, the scale comes from the tensor's current amax.


def _empty_fp8(x: Tensor, by_row: bool) -> tuple[Tensor, Tensor]:
    """Allocate the codes, with columns padded to a multiple of 16, and the scales."""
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
    window: DelayedScaling | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize `x.to(dtype) * factors` to FP8, and return the codes and the scales.

    `by_row` takes one launch, and gives each row's inverse scale. Otherwise the scales are (inverse
    scale, amax), and it takes two launches, as the amax must be known before any value is cast.
    """
    (rows, columns), (codes, scales) = x.shape, _empty_fp8(x, by_row)
    tensor_amax = None if by_row else scales[1]
    if tensor_amax is not None:
        update_amax(tensor_amax, x, dtype)
    block, warps = block_and_warps(codes.shape[1], WIDEST_BLOCK)
    height = tile_rows(rows, block)
    state: Sequence[Tensor | None] = window[:3] if window else (None, None, None)
    _cast(
        (cdiv(rows, height),),
        x,
        factors,
        codes,
        scales,
        tensor_amax,
        *state,
        rows,
        WARM_UP=window.warm_up if window else 0,
        RULE=rule,
        MAX_VALUE=torch.finfo(fp8).max,
        MANTISSA=_MANTISSA_BITS[fp8],
        # In a narrower row some lanes hold only padding, and ptxas crashes on converting that.
        HARDWARE=has_fp8_cast(x.device) and columns >= 16,
        DTYPE=DTYPES[dtype],
        COLUMNS=columns,
        WIDTH=codes.shape[1],
        ROWS=height,
        BLOCK=block,
        warps=warps,
    )
    return codes, scales


def cast_transposed(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantize `x.t()` as `cast_fp8` does by row, to E4M3 with scales that are powers of two.

    One compiled kernel serves any number of rows of `x`.
    """
    (rows, columns), (codes, scales) = x.shape, _empty_fp8(x.t(), True)
    column_amax, side = torch.zeros_like(scales), 256 if launch.LARGE_TILES else 64
    update_amax(column_amax, x, dtype)
    constants = {"HARDWARE": has_fp8_cast(x.device), "DTYPE": DTYPES[dtype], "SIDE": side}
    grid = cdiv(rows, side), cdiv(columns, side)
    _cast_transposed(grid, x, column_amax, codes, scales, rows, COLUMNS=columns, **constants)
    return codes, scales


@Kernel
def _cast_transposed(
    x: tl.tensor,
    column_amax: tl.tensor,
    codes: tl.tensor,
    inv_scales: tl.tensor,
    rows: tl.tensor,
    HARDWARE: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIDE: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    row = indices(tl.program_id(0), SIDE, INDEX64)[:, None]
    column = indices(tl.program_id(1), SIDE, INDEX64)[None, :]
    valid, length = column < COLUMNS, (rows + 15) // 16 * 16
    amax = load(column_amax + column, valid)
    scale = fp8_scale(amax, 1.0, 448.0, "power")
    if tl.program_id(0) == 0:
        tl.store(inv_scales + column, power_reciprocal(scale) + (amax - amax), valid)
    values = load(x + row * COLUMNS + column, (row < rows) & valid, DTYPE) * scale
    _write(codes + column * length + row, values, (row < length) & valid, 448.0, 3, HARDWARE)


@Kernel
def _cast(
    x: tl.tensor,
    factors: tl.tensor,
    codes: tl.tensor,
    inv_scales: tl.tensor,
    tensor_amax: tl.tensor,
    history: tl.tensor,
    delayed: tl.tensor,
    steps: tl.tensor,
    rows: tl.tensor,
    WARM_UP: tl.constexpr,
    RULE: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    MANTISSA: tl.constexpr,
    HARDWARE: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    row = indices(tl.program_id(0), ROWS, INDEX64)[:, None]
    row_ptrs, valid = x + row * COLUMNS, row < rows
    block0 = load_block(row_ptrs, valid, factors, 0, COLUMNS, BLOCK, DTYPE)
    if tensor_amax is None:
        amax, mask = row_amax(block0, row_ptrs, valid, factors, COLUMNS, BLOCK, DTYPE), valid
    else:
        amax, mask = tl.zeros((ROWS, 1), tl.float32) + tl.load(tensor_amax), row == 0
    if delayed is None:
        scale = fp8_scale(amax, 1.0, MAX_VALUE, RULE)
    else:
        old = tl.load(delayed)
        scale = tl.where(tl.load(steps) < WARM_UP, fp8_scale(amax, old, MAX_VALUE, RULE), old)
    if history is not None and tl.program_id(0) == 0:
        seen = tl.maximum(abs_bits(tl.load(history)), abs_bits(tl.load(tensor_amax)))
        tl.store(history, as_float(seen))
    inverse = power_reciprocal(scale) if RULE != "exact" and delayed is None else reciprocal(scale)
    # NaN where the values were not finite. Saturating would hide that from a GradScaler.
    tl.store(inv_scales + row, inverse + (amax - amax), mask)

    column = tl.arange(0, BLOCK)[None, :]
    out = codes + row * WIDTH + column
    _write(out, block0 * scale, valid & (column < WIDTH), MAX_VALUE, MANTISSA, HARDWARE)
    for first in range(BLOCK, WIDTH, BLOCK):
        values = load_block(row_ptrs, valid, factors, first, COLUMNS, BLOCK, DTYPE) * scale
        _write(out + first, values, valid & (first + column < WIDTH), MAX_VALUE, MANTISSA, HARDWARE)


@triton.jit
def _write(
    pointers: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    MAX_VALUE: tl.constexpr,
    MANTISSA: tl.constexpr,
    HARDWARE: tl.constexpr,
) -> None:
    tl.store(pointers, float_codes(values, MAX_VALUE, MANTISSA, 8, HARDWARE).to(tl.uint8), mask)
