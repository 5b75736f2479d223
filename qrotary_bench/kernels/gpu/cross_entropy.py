"""Cross-entropy and its gradient in one launch, written over the logits."""

import torch
import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels.gpu.launch import (
    Kernel,
    load,
    programs,
    row_block,
    span,
    store,
    tile_rows,
)


def cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss, NaN for a target outside the row. `logits` become softmax minus targets."""
    (rows, columns), losses = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    block, warps = row_block(columns, 2**13)
    if columns % 16 and columns > block:  # Each value is loaded alone, which takes registers.
        warps *= 2
    each = tile_rows(rows, block)
    constants = {"COLUMNS": columns, "ROWS": each, "BLOCK": block, "warps": warps}
    _cross_entropy((programs(rows, each),), logits, targets, logits, losses, rows, **constants)
    return losses


@Kernel
def _cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    grads: tl.tensor,
    losses: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = span(tl.program_id(0), ROWS, WIDE)[:, None]
    target = tl.load(targets + row, row < rows, other=0)
    valid = (target >= 0) & (target < COLUMNS)
    target = target.to(tl.int32)
    highest = tl.full((ROWS, 1), -3e38, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    chosen = tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, COLUMNS, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        values = load(logits + row * COLUMNS + column, (row < rows) & (column < COLUMNS))
        chosen += tl.sum(tl.where(column == target, values, 0.0), 1, keep_dims=True)
        values = tl.where(column < COLUMNS, values, -float("inf"))
        raised = tl.maximum(highest, tl.max(values, 1, keep_dims=True))
        total *= tl.exp(highest - raised)
        total += tl.sum(tl.exp(values - raised), 1, keep_dims=True)
        highest = raised
    loss = tl.where(valid, tl.log(total) - (chosen - highest), float("nan"))
    tl.store(losses + row, loss, row < rows)
    share = 1.0 / total
    for first in range(0, COLUMNS, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        places, inside = row * COLUMNS + column, (row < rows) & (column < COLUMNS)
        softmax = tl.exp(load(logits + places, inside) - highest) * share
        store(grads + places, tl.where(column == target, softmax - 1.0, softmax), inside)
