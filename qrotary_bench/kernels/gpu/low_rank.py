"""An adapter's thin products, read straight from the E4M3 codes of a row-wise cast.

The frozen product needs those codes anyway, so no 16-bit copy of an input or of a gradient has to
be written. Operands are rounded to bf16 as they are read, and sums are in fp32. Below, `values` is
`codes` times each row's `inverses`, and a `thin` matrix may be some columns of a wider one.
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
    load,
    power_of_two,
    programs,
    span,
    store,
)


def project(
    codes: Tensor, inverses: Tensor, factor: Tensor, alpha: int, dtype: torch.dtype
) -> Tensor:
    """`alpha * values @ factor.T`."""
    rows, constants = len(codes), _constants(factor, ALPHA=alpha, SIDE=_side())
    out = codes.new_empty(rows, len(factor), dtype=dtype)
    grid = programs(rows, _side()), programs(len(factor), constants["RANKS"])
    _project(
        grid,
        *_readable(codes, inverses),
        factor,
        out,
        rows,
        HARDWARE=_decodes_fp8(codes),
        **constants,
    )
    return out


def expand(base: Tensor | None, thin: Tensor, factor: Tensor, alpha: int) -> Tensor:
    """`base + alpha * thin @ factor`, in the dtype of `thin`."""
    rows, columns, thin = len(thin), factor.shape[1], _by_rows(thin)
    out, base = thin.new_empty(rows, columns), None if base is None else base.contiguous()
    constants = _constants(factor, ALPHA=alpha, SIDE=_side(), THIN_STEP=thin.stride(0))
    grid = (programs(rows, _side()) * programs(columns, _side()),)
    _expand(grid, out, base, thin, factor, rows, **constants)
    return out


def down_gradient(codes: Tensor, inverses: Tensor, thin: Tensor, alpha: int) -> Tensor:
    """`alpha * thin.T @ values`, in fp32."""
    parts = inverses.new_empty(programs(len(codes), 1024), thin.shape[1], codes.shape[1])
    _sum_tiles(codes, inverses, thin, parts, None, None, None, (1024, 128), alpha)
    return parts.sum(0)


def up_gradients(
    codes: Tensor, inverses: Tensor, undo: Tensor, thin: Tensor, up: Tensor
) -> tuple[Tensor, Tensor]:
    """With `grad = values / undo`: `grad.T @ thin`, and a stack of matrices that add up to
    `grad @ up`. Both come from one pass over the codes."""
    (rows, columns), rank = codes.shape, thin.shape[1]
    parts = inverses.new_empty(programs(rows, 512), columns, rank)
    terms = thin.new_empty(column_tiles(columns, rank), rows, rank)
    tile = 512, _tile_columns(rank)
    _sum_tiles(codes, inverses, thin, parts.mT, undo, up.contiguous(), terms, tile, 1)
    return parts.sum(0), terms


def column_tiles(columns: int, rank: int) -> int:
    return programs(columns, _tile_columns(rank))


def _sum_tiles(
    codes: Tensor,
    inverses: Tensor,
    thin: Tensor,
    parts: Tensor,
    undo: Tensor | None,
    up: Tensor | None,
    terms: Tensor | None,
    tile: tuple[int, int],
    alpha: int,
) -> None:
    """Each program writes the sums of one `tile`. Atomics would need no `parts`, but their order
    would change the result from run to run."""
    (rows, columns), thin = codes.shape, _by_rows(thin)
    each = tile[0] if launch.LARGE_TILES else 32 if thin.shape[1] <= 32 else 16
    constants = _constants(
        parts[0], ALPHA=alpha, THIN_STEP=thin.stride(0), HARDWARE=_decodes_fp8(codes)
    )
    constants |= {"ROWS": each, "STEPS": tile[0] // each, "BLOCK": tile[1]}
    grid = len(parts), programs(columns, tile[1]), programs(thin.shape[1], constants["RANKS"])
    arguments = *_readable(codes, inverses), thin, parts, undo, up, terms, rows
    _gradients(grid, *arguments, warps=8, **constants)


def _readable(codes: Tensor, inverses: Tensor) -> tuple[Tensor, Tensor]:
    return codes.view(torch.uint8).contiguous(), inverses.contiguous()


def _by_rows(thin: Tensor) -> Tensor:
    return thin if thin.stride(1) == 1 else thin.contiguous()


def _side() -> int:
    return 256 if launch.LARGE_TILES else 64


def _ranks(rank: int) -> int:
    """How many a program takes: a product needs at least 16, and shared memory holds 64."""
    return min(max(16, power_of_two(rank)), 64)


def _tile_columns(rank: int) -> int:
    """Wider tiles would write fewer partial sums, but spill registers."""
    return 2**12 // min(_ranks(rank), 32)


def _constants(factor: Tensor, **more: Any) -> dict[str, Any]:
    (rank, columns), (rank_step, column_step) = factor.shape, factor.stride()
    sizes = {"COLUMNS": columns, "RANK": rank, "RANKS": _ranks(rank)}
    return {**sizes, "RANK_STEP": rank_step, "COLUMN_STEP": column_step, **more}


def _decodes_fp8(codes: Tensor) -> bool:
    return launch.capability(codes.device) >= (8, 9)


@Kernel
def _project(
    codes: tl.tensor,
    inverses: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    HARDWARE: tl.constexpr,
    ALPHA: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    RANK_STEP: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    SIDE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = span(tl.program_id(0), SIDE, WIDE)[:, None]
    rank = span(tl.program_id(1), RANKS, False)[None, :]
    total = tl.zeros((SIDE, RANKS), tl.float32)
    for first in range(0, COLUMNS, SIDE):
        column = first + tl.arange(0, SIDE)
        across, down = column[None, :], column[:, None]
        values = _decoded(
            codes + row * COLUMNS + across, (row < rows) & (across < COLUMNS), HARDWARE
        )
        part = load(
            factor + rank * RANK_STEP + down * COLUMN_STEP, (rank < RANK) & (down < COLUMNS)
        )
        total = bf16_dot(values, part, total)
    total *= load(inverses + row, row < rows) * ALPHA
    store(out + row * RANK + rank, total, (row < rows) & (rank < RANK))


@Kernel
def _expand(
    out: tl.tensor,
    base: tl.tensor,
    thin: tl.tensor,
    factor: tl.tensor,
    rows: tl.tensor,
    THIN_STEP: tl.constexpr,
    ALPHA: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    RANK_STEP: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    SIDE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (COLUMNS + SIDE - 1) // SIDE
    row = span(tl.program_id(0) // tiles, SIDE, WIDE)[:, None]
    column = span(tl.program_id(0) % tiles, SIDE, False)[None, :]
    total, inside = tl.zeros((SIDE, SIDE), tl.float32), (row < rows) & (column < COLUMNS)
    for first in range(0, RANK, RANKS):
        rank = first + tl.arange(0, RANKS)
        across, down = rank[None, :], rank[:, None]
        left = load(thin + row * THIN_STEP + across, (row < rows) & (across < RANK))
        right = load(
            factor + down * RANK_STEP + column * COLUMN_STEP, (down < RANK) & (column < COLUMNS)
        )
        total = bf16_dot(left, right, total)
    total *= ALPHA
    if base is not None:
        total += load(base + row * COLUMNS + column, inside)
    store(out + row * COLUMNS + column, total, inside)


@Kernel
def _gradients(
    codes: tl.tensor,
    inverses: tl.tensor,
    thin: tl.tensor,
    parts: tl.tensor,
    undo: tl.tensor,
    up: tl.tensor,
    terms: tl.tensor,
    rows: tl.tensor,
    HARDWARE: tl.constexpr,
    THIN_STEP: tl.constexpr,
    ALPHA: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    RANK_STEP: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    column = span(tl.program_id(1), BLOCK, False)
    across, down = column[None, :], column[:, None]
    rank = span(tl.program_id(2), RANKS, False)[None, :]
    total, own = tl.zeros((BLOCK, RANKS), tl.float32), (down < COLUMNS) & (rank < RANK)
    if up is not None:
        divisor = tl.load(undo + down, down < COLUMNS, other=1.0)
        factor = load(up + down * RANK + rank, own) / divisor
    for step in range(STEPS):
        row = span(tl.program_id(0) * STEPS + step, ROWS, WIDE)[:, None]
        values = _decoded(
            codes + row * COLUMNS + across, (row < rows) & (across < COLUMNS), HARDWARE
        )
        inverse, real = load(inverses + row, row < rows), (row < rows) & (rank < RANK)
        total = bf16_dot(
            tl.trans(values), load(thin + row * THIN_STEP + rank, real) * inverse, total
        )
        if up is not None:
            term = bf16_dot(values, factor, tl.zeros((ROWS, RANKS), tl.float32)) * inverse
            store(terms + (tl.program_id(1).to(tl.int64) * rows + row) * RANK + rank, term, real)
    total = total * ALPHA if up is None else total / divisor
    start = parts + tl.program_id(0).to(tl.int64) * (RANK * COLUMNS)
    tl.store(start + rank * RANK_STEP + down * COLUMN_STEP, total, own)


@triton.jit
def _decoded(pointers: tl.tensor, mask: tl.tensor, HARDWARE: tl.constexpr) -> tl.tensor:
    """Without `HARDWARE` a NaN reads as a number, but then its row's scale is NaN."""
    codes = tl.load(pointers, mask, other=0)
    if HARDWARE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = codes.to(tl.int32)
        values = as_float(((bits & 0x80) << 24) | ((bits & 0x7F) << 20)) * 2.0**120
    return values
