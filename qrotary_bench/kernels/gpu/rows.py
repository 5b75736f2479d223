"""The two passes of a cast over whole rows. A row's first block stays in registers between them."""

import triton
import triton.language as tl

from qrotary_bench.kernels.gpu.values import as_float, load, magnitude

WIDEST_BLOCK = 2**14


@triton.jit
def read_block(
    starts: tl.tensor,
    real: tl.tensor,
    factors: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """From the `real` ones of the rows at `starts`, times each column's factor if there are any."""
    column = first + tl.arange(0, BLOCK)[None, :]
    values = load(starts + column, real & (column < COLUMNS), DTYPE)
    if factors is not None:
        values *= load(factors + column, column < COLUMNS)
    return values


@triton.jit
def row_amax(
    head: tl.tensor,
    starts: tl.tensor,
    real: tl.tensor,
    factors: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    largest = tl.max(magnitude(head), 1, keep_dims=True)
    for first in range(BLOCK, COLUMNS, BLOCK):
        values = read_block(starts, real, factors, first, COLUMNS, BLOCK, DTYPE)
        largest = tl.maximum(largest, tl.max(magnitude(values), 1, keep_dims=True))
    return as_float(largest)
