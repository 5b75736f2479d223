"""Matmuls against a packed matrix, decoded a tile of rows at a time into one reused buffer."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.cpu.decode import decode_rows
from qrotary_bench.kernels.cpu.micro_round import recast_rows
from qrotary_bench.kernels.micro.recast import Recast
from qrotary_bench.machine import compat

# A 16-bit matrix needs no table: torch's own widening copy is already vectorized.
Stored = Coded | Recast | Tensor

# Below this many multiply-adds in a tile, setting up oneDNN costs more than it saves.
_ONEDNN_WORK = 2**23
# Smaller tiles would stay in a nearer cache, but lose more than that in launches.
_TILE_ROWS = 640


def linear(x: Tensor, matrix: Stored, bias: Tensor | None) -> Tensor:
    """`x @ matrix.T + bias` for a 2-D `x`."""
    if _is_one_tile(matrix):
        return _linear(x, decode(matrix).to(x.dtype), bias)
    out = x.new_empty(len(x), matrix.shape[0])
    for rows, tile in _tiles(matrix, x):
        if _suits_onednn(x, tile):
            out[:, rows] = _onednn_linear(x, tile, None if bias is None else bias[rows])
        elif bias is None:
            torch.mm(x, tile.t(), out=out[:, rows])
        else:
            torch.addmm(bias[rows], x, tile.t(), out=out[:, rows])
    return out


def input_grad(grad: Tensor, matrix: Stored) -> Tensor:
    """`grad @ matrix` for a 2-D `grad`."""
    if _is_one_tile(matrix):
        return _linear(grad, decode(matrix).to(grad.dtype).t(), None)
    # Summing the tiles' shares in a 16-bit dtype would lose more than one whole matmul does.
    dtype = torch.promote_types(grad.dtype, torch.float32)
    out = grad.new_empty(0)
    for rows, tile in _tiles(matrix, grad):
        part, onednn = grad[:, rows], _suits_onednn(grad, tile)
        if rows.start and grad.dtype == dtype and not onednn:
            out.addmm_(part, tile)
            continue
        share = _onednn_linear(part, tile.t(), None) if onednn else part @ tile
        out = out.add_(share) if rows.start else share.to(dtype)
        del share
    return out.to(grad.dtype)


def decode(matrix: Stored) -> Tensor:
    """The whole matrix in fp32."""
    out = torch.empty(matrix.shape, dtype=torch.float32, device="cpu")
    _fill(matrix, 0, out)
    return out


def _linear(x: Tensor, tile: Tensor, bias: Tensor | None) -> Tensor:
    return _onednn_linear(x, tile, bias) if _suits_onednn(x, tile) else F.linear(x, tile, bias)


def _suits_onednn(operand: Tensor, tile: Tensor) -> bool:
    if not compat.onednn_beats_mkl() or tile.dtype != torch.float32:
        return False
    return len(operand) * tile.numel() >= _ONEDNN_WORK and min(tile.shape) > 1


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _is_one_tile(matrix: Stored) -> bool:
    """On such a matrix, slicing and looping would cost as much as decoding."""
    return matrix.shape[0] <= _TILE_ROWS


def _tiles(matrix: Stored, operand: Tensor) -> Iterator[tuple[slice, Tensor]]:
    rows, columns = matrix.shape
    count = -(-rows // _TILE_ROWS)
    step = matrix.micro.block if isinstance(matrix, Recast) else 16  # No block may be cut.
    height = min(rows, -(-rows // (count * step)) * step)  # Even tiles: a thin last one is slow.
    buffer = operand.new_empty(height, columns, dtype=torch.float32)
    for first in range(0, rows, height):
        tile = buffer[: rows - first]
        _fill(matrix, first, tile)
        yield slice(first, first + len(tile)), tile.to(operand.dtype)


def _fill(matrix: Stored, first: int, out: Tensor) -> None:
    if isinstance(matrix, Coded):
        decode_rows(matrix, first, out)
    elif isinstance(matrix, Recast):
        recast_rows(matrix, first, out)
    else:
        out.copy_(matrix[first : first + len(out)])
