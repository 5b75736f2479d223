"""Microscaling formats in plain torch. These casts give torchao's values, and are the kernels'
reference."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.kernels.coded import Coded, byte_table

# The numbers that describe a microscaling format.

EXPONENT = 0x7F800000  # Of an fp32.
LOG2_E = 1.4426950408889634
LEAST_E4M3, LARGEST_E4M3 = 2.0**-6, 448.0
# Below this, the reciprocal of a block's whole scale could overflow.
LEAST_TENSOR_SCALE = 2.0**-120


class Micro(NamedTuple):
    """E4M3 or E2M1 elements. The rules `floor` and `rceil` give each block a power of two (E8M0).
    The rule `nearest` gives it an E4M3 number, which is multiplied by one scale for the tensor."""

    bits: int
    rule: str

    @property
    def has_tensor_scale(self) -> bool:
        return self.rule == "nearest"

    @property
    def block(self) -> int:
        return 16 if self.has_tensor_scale else 32

    @property
    def mantissa(self) -> int:
        return 3 if self.bits == 8 else 1

    @property
    def largest(self) -> float:
        return LARGEST_E4M3 if self.bits == 8 else 6.0

    @property
    def least_normal(self) -> float:
        return LEAST_E4M3 if self.bits == 8 else 1.0

    @property
    def top_exponent(self) -> int:
        """That of `largest`."""
        return 8 if self.bits == 8 else 2


@functools.cache
def tables(micro: Micro, device: torch.device) -> tuple[Tensor, Tensor]:
    """What each element's code means, and each scale's. Older torch has no E2M1 or E8M0."""
    e4m3, sizes = byte_table(torch.float8_e4m3fn, device), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    with torch.inference_mode(False):
        e2m1, e8m0 = (
            torch.tensor(values, dtype=torch.float32, device=device)
            for values in (
                [sign * size for sign in (1.0, -1.0) for size in sizes],
                [*(2.0**power for power in range(-127, 128)), torch.nan],
            )
        )
    return e4m3 if micro.bits == 8 else e2m1, e4m3 if micro.has_tensor_scale else e8m0


# The casts in plain torch, which give torchao's values. They are the kernels' reference.


def tensor_scale(micro: Micro, amax: Tensor) -> Tensor:
    """What brings the largest block's scale to the top of E4M3. NaN unless `amax` is finite."""
    scale = _divided(amax, LARGEST_E4M3 * micro.largest).clamp_(min=LEAST_TENSOR_SCALE)
    return scale.add_(amax - amax)


def scaled(micro: Micro, x: Tensor, overall: Tensor | None) -> tuple[Tensor, Tensor]:
    """`x` over its scales, as fp32 (rows, blocks, block) padded with zeros, and the scales' bytes.

    `overall` is the tensor's scale, or None for 1. A block that is not finite gets the scale NaN.
    """
    blocks = x.new_zeros(len(x), -(-x.shape[1] // micro.block), micro.block, dtype=torch.float32)
    blocks.flatten(1)[:, : x.shape[1]] = x
    amax = blocks.abs().amax(2, keepdim=True)
    if micro.has_tensor_scale:
        overall = amax.new_ones(()) if overall is None else overall
        wanted = (_divided(amax, micro.largest) / overall).clamp_(LEAST_E4M3, LARGEST_E4M3)
        scales = wanted.to(torch.float8_e4m3fn)
        codes, inverse = scales.view(torch.uint8), overall.reciprocal() / scales.float()
    else:
        codes = _exponents(micro, amax)
        # At the least scale torchao divides by the next one under `floor`, and by 1 under `rceil`.
        powers = codes.clamp(min=1) if micro.rule == "floor" else codes.masked_fill(codes == 0, 127)
        inverse = ((254 - powers) << 23).view(torch.float32)
    codes = codes.to(torch.uint8).masked_fill_(~amax.isfinite(), 255)
    return blocks.mul_(inverse), codes.squeeze(2)


def element_codes(micro: Micro, values: Tensor) -> Tensor:
    """A byte each, to nearest with ties to even, saturating. It overwrites `values`."""
    signs, shift = values.signbit().to(torch.uint8), 23 - micro.mantissa
    magic = _magic(micro, values.abs_().clamp_(max=micro.largest))
    steps = values.add_(magic).view(torch.int32).sub_(magic.view(torch.int32))
    least = 2 - 2 ** (micro.bits - 2 - micro.mantissa) + 127 + shift  # The least magic's exponent.
    binades = magic.view(torch.int32).bitwise_right_shift_(shift).sub_(least << micro.mantissa)
    return steps.add_(binades).to(torch.uint8).add_(signs, alpha=2 ** (micro.bits - 1))


def rounded(micro: Micro, x: Tensor, overall: Tensor | None) -> Tensor:
    """`x` as it reads after the cast, in fp32."""
    values, codes = scaled(micro, x, overall)
    sizes = values.abs().clamp_(max=micro.largest)
    magic = _magic(micro, sizes)
    scales = tables(micro, x.device)[1][codes.long()].unsqueeze(2)
    sizes.add_(magic).sub_(magic).copysign_(values)
    return sizes.mul_(scales if overall is None else scales * overall).flatten(1)[:, : x.shape[1]]


def _exponents(micro: Micro, amax: Tensor) -> Tensor:
    """E8M0 codes, as int32."""
    if micro.rule == "floor":
        return ((amax.view(torch.int32) >> 23) - micro.top_exponent).clamp_(min=0)
    # torchao takes the ceiling of an fp32 log2, which rounds the last few bits away. Devices'
    # logarithms differ, so that sum is made here. The 4 lifts the least scales out of subnormals.
    bits = (_divided(amax, micro.largest) * 4).view(torch.int32)
    whole = ((bits >> 23) - 129).float()
    above = whole + (bits & 0x7FFFFF).float() * (LOG2_E / 2**23) > whole
    return ((bits >> 23) - 2 + above).clamp_(min=0)


def _magic(micro: Micro, sizes: Tensor) -> Tensor:
    """Adding a number this large pushes the unwanted bits out, rounding ties to even."""
    powers = (sizes.view(torch.int32) & EXPONENT).view(torch.float32)
    return powers.clamp_(min=micro.least_normal).mul_(2.0 ** (23 - micro.mantissa))


def _divided(x: Tensor, divisor: float) -> Tensor:
    """Given a plain number, CUDA would multiply by its reciprocal, which rounds otherwise."""
    return x / x.new_full((), divisor)


# The weight as backward multiplies by it.


class Recast(NamedTuple):
    """A stored matrix that is rounded once more, in blocks down its columns, as backward needs.

    The tensor's scale stays out of that rounding, so its input has at most six significant bits,
    and is exact in bf16 unless it is below 1e-38.
    """

    stored: Coded
    micro: Micro

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape

    @property
    def unscaled(self) -> Coded:
        return self.stored._replace(tensor_scale=None)

    def decode(self) -> Tensor:
        values = rounded(self.micro, self.unscaled.decode().t(), None).t()
        return values if self.stored.tensor_scale is None else values.mul_(self.stored.tensor_scale)


# A microscaled matrix as NVIDIA's block-scaled products read it.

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
