"""The matmuls of a LoRA adapter, which read the E4M3 codes of a row-wise FP8 cast directly.

The frozen matmul needs those codes anyway, so no 16-bit copy of an input or a gradient is written.
Operands are rounded to bf16 as they are read, and sums are in fp32. Below, `values` is `codes`
times each row's `inv_scales`, `factor` is one of the adapter's two matrices, and `thin` is a (rows,
rank) matrix, which may be a slice of a wider one.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels.gpu import launch
from qrotary_bench.kernels.gpu.launch import (
    Kernel,
    as_float,
    bf16_dot,
    cdiv,
    indices,
    load,
    next_power_of_2,
    store,
)


def project(
    codes: Tensor, inv_scales: Tensor, factor: Tensor, alpha: float, dtype: torch.dtype
) -> Tensor:
    """Return `alpha * values @ factor.T`."""
    rows, constants = len(codes), _constants(factor, ALPHA=alpha, SIDE=_tile_side())
    out = codes.new_empty(rows, len(factor), dtype=dtype)
    grid = cdiv(rows, _tile_side()), cdiv(len(factor), constants["RANK_BLOCK"])
    _project(
        grid,
        *_kernel_inputs(codes, inv_scales),
        factor,
        out,
        rows,
        HARDWARE=_has_fp8_upcast(codes),
        **constants,
    )
    return out


def expand(base: Tensor | None, thin: Tensor, factor: Tensor, alpha: float) -> Tensor:
    """Return `base + alpha * thin @ factor`, in the dtype of `thin`."""
    rows, columns, thin = len(thin), factor.shape[1], _row_major(thin)
    out, base = thin.new_empty(rows, columns), None if base is None else base.contiguous()
    constants = _constants(factor, ALPHA=alpha, SIDE=_tile_side(), THIN_STRIDE=thin.stride(0))
    grid = (cdiv(rows, _tile_side()) * cdiv(columns, _tile_side()),)
    _expand(grid, out, base, thin, factor, rows, **constants)
    return out


def down_gradient(codes: Tensor, inv_scales: Tensor, thin: Tensor, alpha: float) -> Tensor:
    """Return `alpha * thin.T @ values`, in fp32."""
    partials = inv_scales.new_empty(cdiv(len(codes), 1024), thin.shape[1], codes.shape[1])
    _sum_tiles(codes, inv_scales, thin, partials, None, None, None, (1024, 128), alpha)
    return partials.sum(0)


def up_gradients(
    codes: Tensor, inv_scales: Tensor, divisors: Tensor, thin: Tensor, up: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `grad.T @ thin`, and a stack of matrices whose sum is `grad @ up`.

    Here `grad = values / divisors`. Both results come from one pass over the codes.
    """
    (rows, columns), rank = codes.shape, thin.shape[1]
    partials = inv_scales.new_empty(cdiv(rows, 512), columns, rank)
    terms = thin.new_empty(column_tiles(columns, rank), rows, rank)
    tile = 512, _tile_columns(rank)
    _sum_tiles(codes, inv_scales, thin, partials.mT, divisors, up.contiguous(), terms, tile, 1)
    return partials.sum(0), terms


def column_tiles(columns: int, rank: int) -> int:
    return cdiv(columns, _tile_columns(rank))


def _sum_tiles(
    codes: Tensor,
    inv_scales: Tensor,
    thin: Tensor,
    partials: Tensor,
    divisors: Tensor | None,
    up: Tensor | None,
    terms: Tensor | None,
    tile: tuple[int, int],
    alpha: float,
) -> None:
    """Write each tile's sums to `partials`. Atomics would make the result vary between runs."""
    (rows, columns), thin = codes.shape, _row_major(thin)
    height = tile[0] if launch.LARGE_TILES else 32 if thin.shape[1] <= 32 else 16
    constants = _constants(
        partials[0], ALPHA=alpha, THIN_STRIDE=thin.stride(0), HARDWARE=_has_fp8_upcast(codes)
    )
    constants |= {"ROWS": height, "STEPS": tile[0] // height, "BLOCK": tile[1]}
    grid = len(partials), cdiv(columns, tile[1]), cdiv(thin.shape[1], constants["RANK_BLOCK"])
    arguments = *_kernel_inputs(codes, inv_scales), thin, partials, divisors, up, terms, rows
    _gradients(grid, *arguments, warps=8, **constants)


def _kernel_inputs(codes: Tensor, inv_scales: Tensor) -> tuple[Tensor, Tensor]:
    return codes.view(torch.uint8).contiguous(), inv_scales.contiguous()


def _row_major(thin: Tensor) -> Tensor:
    return thin if thin.stride(1) == 1 else thin.contiguous()


def _tile_side() -> int:
    return 256 if launch.LARGE_TILES else 64


def _rank_block(rank: int) -> int:
    """Return the ranks per program: `tl.dot` needs at least 16, and shared memory fits 64."""
    return min(max(16, next_power_of_2(rank)), 64)


def _tile_columns(rank: int) -> int:
    """Return a tile's width. Wider tiles would write fewer partial sums, but spill registers."""
    return 2**12 // min(_rank_block(rank), 32)


def _constants(factor: Tensor, **extra: Any) -> dict[str, Any]:
    (rank, columns), (rank_stride, column_stride) = factor.shape, factor.stride()
    sizes = {"COLUMNS": columns, "RANK": rank, "RANK_BLOCK": _rank_block(rank)}
    return {**sizes, "RANK_STRIDE": rank_stride, "COLUMN_STRIDE": column_stride, **extra}


def _has_fp8_upcast(codes: Tensor) -> bool:
    return launch.capability(codes.device) >= (8, 9)


@Kernel
def _project(
    codes: tl.tensor,
    inv_scales: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    HARDWARE: tl.constexpr,
    ALPHA: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    SIDE: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    row = indices(tl.program_id(0), SIDE, INDEX64)[:, None]
    rank = indices(tl.program_id(1), RANK_BLOCK, False)[None, :]
    total = tl.zeros((SIDE, RANK_BLOCK), tl.float32)
    for first in range(0, COLUMNS, SIDE):
        column = first + tl.arange(0, SIDE)
        as_row, as_column = column[None, :], column[:, None]
        values = _load_e4m3(
            codes + row * COLUMNS + as_row, (row < rows) & (as_row < COLUMNS), HARDWARE
        )
        part = load(
            factor + rank * RANK_STRIDE + as_column * COLUMN_STRIDE,
            (rank < RANK) & (as_column < COLUMNS),
        )
        total = bf16_dot(values, part, total)
    total *= load(inv_scales + row, row < rows) * ALPHA
    store(out + row * RANK + rank, total, (row < rows) & (rank < RANK))


@Kernel
def _expand(
    out: tl.tensor,
    base: tl.tensor,
    thin: tl.tensor,
    factor: tl.tensor,
    rows: tl.tensor,
    THIN_STRIDE: tl.constexpr,
    ALPHA: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    SIDE: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (COLUMNS + SIDE - 1) // SIDE
    row = indices(tl.program_id(0) // tiles, SIDE, INDEX64)[:, None]
    column = indices(tl.program_id(0) % tiles, SIDE, False)[None, :]
    total, inside = tl.zeros((SIDE, SIDE), tl.float32), (row < rows) & (column < COLUMNS)
    for first in range(0, RANK, RANK_BLOCK):
        rank = first + tl.arange(0, RANK_BLOCK)
        as_row, as_column = rank[None, :], rank[:, None]
        left = load(thin + row * THIN_STRIDE + as_row, (row < rows) & (as_row < RANK))
        right = load(
            factor + as_column * RANK_STRIDE + column * COLUMN_STRIDE,
            (as_column < RANK) & (column < COLUMNS),
        )
        total = bf16_dot(left, right, total)
    total *= ALPHA
    if base is not None:
        total += load(base + row * COLUMNS + column, inside)
    store(out + row * COLUMNS + column, total, inside)


@Kernel
def _gradients(
    codes: tl.tensor,
    inv_scales: tl.tensor,
    thin: tl.tensor,
    partials: tl.tensor,
    divisors: tl.tensor,
    up: tl.tensor,
    terms: tl.tensor,
    rows: tl.tensor,
    HARDWARE: tl.constexpr,
    THIN_STRIDE: tl.constexpr,
    ALPHA: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    column = indices(tl.program_id(1), BLOCK, False)
    as_row, as_column = column[None, :], column[:, None]
    rank = indices(tl.program_id(2), RANK_BLOCK, False)[None, :]
    total, inside = tl.zeros((BLOCK, RANK_BLOCK), tl.float32), (as_column < COLUMNS) & (rank < RANK)
    if up is not None:
        divisor = tl.load(divisors + as_column, as_column < COLUMNS, other=1.0)
        factor = load(up + as_column * RANK + rank, inside) / divisor
    for step in range(STEPS):
        row = indices(tl.program_id(0) * STEPS + step, ROWS, INDEX64)[:, None]
        values = _load_e4m3(
            codes + row * COLUMNS + as_row, (row < rows) & (as_row < COLUMNS), HARDWARE
        )
        inverse, valid = load(inv_scales + row, row < rows), (row < rows) & (rank < RANK)
        total = bf16_dot(
            tl.trans(values), load(thin + row * THIN_STRIDE + rank, valid) * inverse, total
        )
        if up is not None:
            term = bf16_dot(values, factor, tl.zeros((ROWS, RANK_BLOCK), tl.float32)) * inverse
            store(terms + (tl.program_id(1).to(tl.int64) * rows + row) * RANK + rank, term, valid)
    total = total * ALPHA if up is None else total / divisor
    start = partials + tl.program_id(0).to(tl.int64) * (RANK * COLUMNS)
    tl.store(start + rank * RANK_STRIDE + as_column * COLUMN_STRIDE, total, inside)


@triton.jit
def _load_e4m3(pointers: tl.tensor, mask: tl.tensor, HARDWARE: tl.constexpr) -> tl.tensor:
    """Load E4M3 codes as fp32. Without `HARDWARE` a NaN reads as a number, but its scale is NaN."""
    codes = tl.load(pointers, mask, other=0)
    if HARDWARE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = codes.to(tl.int32)
        values = as_float(((bits & 0x80) << 24) | ((bits & 0x7F) << 20)) * 2.0**120
    return values
