"""The largest magnitudes that no single row shows: a tensor's, and each channel's."""

import torch
import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels.gpu import launch
from qrotary_bench.kernels.gpu.launch import Kernel, power_of_two, programs, tile_rows
from qrotary_bench.kernels.gpu.values import DTYPES, load, magnitude, span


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
