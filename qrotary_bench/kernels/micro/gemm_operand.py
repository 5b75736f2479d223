"""A microscaled matrix as NVIDIA's block-scaled products read it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.micro.layout import Micro

_TAIL = 16  # Bytes after the blocks' scales: the tensor's scale first, and its amax last.


class Operand(NamedTuple):
    """Rows of codes, padded with zeros to thirty-twos, and their scales, `swizzled`.

    The hardware reads a byte's low nibble first, and we write the high one first. Both operands
    are swapped alike, within a block, so the sums are the same and no code has to move.
    """

    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None

    @classmethod
    def of(cls, micro: Micro, codes: Tensor, room: Tensor) -> "Operand":
        """From the tensors of an `empty_operand`."""
        overall = room[-_TAIL : 4 - _TAIL].view(torch.float32) if micro.has_tensor_scale else None
        return cls(codes, room[:-_TAIL], overall)


def empty_operand(
    micro: Micro, like: Tensor, rows: int, columns: int, row_multiple: int = 1
) -> tuple[Tensor, Tensor]:
    """Room for the codes, and for all scales. No kernel writes the padding, so it is zeroed."""
    width, height = _whole(columns, 32), _whole(rows, row_multiple)
    allocate = like.new_empty if row_multiple == 1 or height == rows else like.new_zeros
    scales = _whole(rows, 128) * _whole(width // micro.block, 4)
    codes = allocate(height, width * micro.bits // 8, dtype=torch.uint8)
    return codes, like.new_zeros(scales + _TAIL, dtype=torch.uint8)


def stored_operand(matrix: Coded) -> Operand:
    """Its codes are copied only if a size is no multiple of 32."""
    (rows, columns), codes = matrix.shape, matrix.codes
    if rows % 32 or columns % 32:
        if matrix.nibbles:  # At an odd width, rows start in the middle of a byte.
            codes = torch.stack((codes >> 4, codes & 15), dim=1).view(-1)[: rows * columns]
        codes = F.pad(codes.view(rows, columns), (0, -columns % 32, 0, -rows % 32))
        codes = codes[:, ::2] << 4 | codes[:, 1::2] if matrix.nibbles else codes
    return Operand(codes.view(_whole(rows, 32), -1), swizzled(matrix.scales), matrix.tensor_scale)


def swizzled(scales: Tensor) -> Tensor:
    """In tiles of 128 rows by 4 blocks. Within one, rows that are 32 apart lie side by side."""
    rows, blocks = scales.shape
    if rows % 128 or blocks % 4:
        scales = F.pad(scales, (0, -blocks % 4, 0, -rows % 128))
    return scales.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def _whole(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
