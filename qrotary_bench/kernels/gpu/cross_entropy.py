"""Cross-entropy and its gradient in one launch, which overwrites the logits."""

import torch
import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels.gpu.launch import (
    Kernel,
    block_and_warps,
    cdiv,
    indices,
    load,
    store,
    tile_rows,
)


def cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's loss (NaN for a target out of range), and make `logits` its gradient."""
    (rows, columns), losses = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    block, warps = block_and_warps(columns, 2**13)
    if columns % 16 and columns > block:  # Each value is loaded alone, which takes registers.
        warps *= 2
    height = tile_rows(rows, block)
    constants = {"COLUMNS": columns, "ROWS": height, "BLOCK": block, "warps": warps}
    _cross_entropy((cdiv(rows, height),), logits, targets, logits, losses, rows, **constants)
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
    INDEX64: tl.constexpr,
) -> None:
    row = indices(tl.program_id(0), ROWS, INDEX64)[:, None]
    target = tl.load(targets + row, row < rows, other=0)
    in_range = (target >= 0) & (target < COLUMNS)
    target = target.to(tl.int32)
    row_max = tl.full((ROWS, 1), -3e38, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    target_logit = tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, COLUMNS, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        values = load(logits + row * COLUMNS + column, (row < rows) & (column < COLUMNS))
        target_logit += tl.sum(tl.where(column == target, values, 0.0), 1, keep_dims=True)
        values = tl.where(column < COLUMNS, values, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(values, 1, keep_dims=True))
        total *= tl.exp(row_max - new_max)
        total += tl.sum(tl.exp(values - new_max), 1, keep_dims=True)
        row_max = new_max
    loss = tl.where(in_range, tl.log(total) - (target_logit - row_max), float("nan"))
    tl.store(losses + row, loss, row < rows)
    inverse_total = 1.0 / total
    for first in range(0, COLUMNS, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        offsets, inside = row * COLUMNS + column, (row < rows) & (column < COLUMNS)
        softmax = tl.exp(load(logits + offsets, inside) - row_max) * inverse_total
        store(grads + offsets, tl.where(column == target, softmax - 1.0, softmax), inside)
