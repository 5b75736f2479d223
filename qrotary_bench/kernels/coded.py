"""The layout that all 8-bit and 4-bit formats share, and the amax that their scales come from."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from qrotary_bench.machine import compat


class Coded(NamedTuple):
    """A quantized matrix whose value at each position is `table[code] * scale * factor`, in fp32.

    One scale covers `group_size` adjacent columns of `group_rows` adjacent rows. With `wraps`,
    groups follow the flattened matrix instead, across the ends of rows. With a `scale_table`,
    `scales` holds bytes, and a scale is `scale_table[byte]`, times any `tensor_scale`.
    """

    codes: Tensor  # One byte each; with a 16-entry table, two to a byte, high nibble first.
    table: Tensor
    scales: Tensor
    shape: tuple[int, int]
    group_size: int
    group_rows: int = 1
    wraps: bool = False
    factor: float = 1.0
    scale_table: Tensor | None = None
    tensor_scale: Tensor | None = None

    @property
    def nibbles(self) -> bool:
        return len(self.table) == 16

    def byte_scales(self) -> Tensor | None:
        """Return the scale that each byte stands for, or None if `scales` holds floats."""
        if self.scale_table is None or self.tensor_scale is None:
            return self.scale_table
        return self.scale_table * self.tensor_scale

    def decode(self) -> Tensor:
        """Dequantize the whole matrix in plain torch, which is the reference for the kernels."""
        rows, columns = self.shape
        codes = self.codes.view(torch.uint8).flatten()
        if self.nibbles:
            codes = torch.stack((codes >> 4, codes & 15), dim=1).flatten()[: rows * columns]
        values = self.table.index_select(0, codes.int())
        by_byte = self.byte_scales()
        scales = self.scales if by_byte is None else by_byte[self.scales.long()]
        if self.wraps:
            scales = scales.flatten().repeat_interleave(self.group_size)[: rows * columns]
            values = values.mul_(scales).view(rows, columns)
        else:
            height, width = self.group_rows, self.group_size
            grid = scales.view(-(-rows // height), -(-columns // width))
            values = values.view(rows, columns).mul_(expand_grid(grid, self.shape, height, width))
        return values if self.factor == 1.0 else values.mul_(self.factor)


def expand_grid(grid: Tensor, shape: tuple[int, int], group_rows: int, group_size: int) -> Tensor:
    """Repeat a grid of one value per group so that it broadcasts over a matrix of `shape`."""
    if grid.shape[0] > 1:
        grid = grid.repeat_interleave(group_rows, dim=0)[: shape[0]]
    if grid.shape[1] > 1:
        grid = grid.repeat_interleave(group_size, dim=1)[:, : shape[1]]
    return grid


def amax(x: Tensor) -> Tensor:
    """Return the largest magnitude as an fp32 scalar, with no full-size temporary."""
    low, high = compat.aminmax(x.detach())
    return torch.maximum(-low.float(), high.float())


def group_amax(matrix: Tensor, group_rows: int, group_size: int) -> Tensor:
    """Return the largest magnitude of each group, in fp32. Groups at the edges may be partial."""
    rows, columns = matrix.shape
    sizes = torch.nn.functional.pad(matrix, (0, -columns % group_size, 0, -rows % group_rows))
    shape = sizes.shape[0] // group_rows, group_rows, sizes.shape[1] // group_size, group_size
    return sizes.abs_().reshape(shape).amax(dim=(1, 3)).float()


@functools.cache
def byte_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the fp32 value of each of the 256 bytes when it is read as a one-byte `dtype`."""
    with torch.inference_mode(False):
        return torch.arange(256, dtype=torch.uint8).view(dtype).float().to(device)
