"""The layout that every 8-bit and 4-bit format shares: a code table times a scale."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor


class Coded(NamedTuple):
    """A matrix whose value at each position is `table[code] * scale * factor`, in fp32.

    One scale covers `run` adjacent columns of `group_rows` adjacent rows. With `wraps`, runs
    follow the flattened matrix instead, across the ends of rows. With a `scale_table`,
    `scales` holds bytes, and a scale is `scale_table[byte]`, times any `tensor_scale`.
    """

    codes: Tensor  # One byte each; with a 16-entry table, two to a byte, high nibble first.
    table: Tensor
    scales: Tensor
    shape: tuple[int, int]
    run: int
    group_rows: int = 1
    wraps: bool = False
    factor: float = 1.0
    scale_table: Tensor | None = None
    tensor_scale: Tensor | None = None

    @property
    def nibbles(self) -> bool:
        return len(self.table) == 16

    def byte_scales(self) -> Tensor | None:
        """The scale that each byte stands for, if `scales` holds bytes."""
        if self.scale_table is None or self.tensor_scale is None:
            return self.scale_table
        return self.scale_table * self.tensor_scale

    def decode(self) -> Tensor:
        """The whole matrix, in plain torch on any device: the reference for the kernel."""
        rows, columns = self.shape
        codes = self.codes.view(torch.uint8).flatten()
        if self.nibbles:
            codes = torch.stack((codes >> 4, codes & 15), dim=1).flatten()[: rows * columns]
        values = self.table.index_select(0, codes.int())
        meanings = self.byte_scales()
        scales = self.scales if meanings is None else meanings[self.scales.long()]
        if self.wraps:
            scales = scales.flatten().repeat_interleave(self.run)[: rows * columns]
            values = values.mul_(scales).view(rows, columns)
        else:
            grid = scales.view(-(-rows // self.group_rows), -(-columns // self.run))
            values = values.view(rows, columns).mul_(
                spread(grid, self.shape, self.group_rows, self.run)
            )
        return values if self.factor == 1.0 else values.mul_(self.factor)


def spread(grid: Tensor, shape: tuple[int, int], band: int, run: int) -> Tensor:
    """One value per `band` x `run` tile, made to broadcast over a matrix of `shape`."""
    if grid.shape[0] > 1:
        grid = grid.repeat_interleave(band, dim=0)[: shape[0]]
    if grid.shape[1] > 1:
        grid = grid.repeat_interleave(run, dim=1)[:, : shape[1]]
    return grid


def tile_amax(matrix: Tensor, band: int, run: int) -> Tensor:
    """The largest magnitude in each `band` x `run` tile, in fp32. Edge tiles may be partial."""
    rows, columns = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, -columns % run, 0, -rows % band)).abs_()
    tiles = padded.reshape(padded.shape[0] // band, band, padded.shape[1] // run, run)
    return tiles.amax(dim=(1, 3)).float()


@functools.cache
def byte_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """What each byte means when it is read as a one-byte `dtype`."""
    with torch.inference_mode(False):
        return torch.arange(256, dtype=torch.uint8).view(dtype).float().to(device)
