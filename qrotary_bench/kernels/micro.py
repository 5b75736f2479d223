"""Microscaling formats (MXFP8, MXFP4, NVFP4) in plain torch, and their layout for NVIDIA's GEMMs.

These casts give torchao's values, and are the reference for the Numba and Triton kernels.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.kernels.coded import Coded, byte_table

EXPONENT_MASK = 0x7F800000  # In fp32.
LOG2_E = 1.4426950408889634
MIN_E4M3, MAX_E4M3 = 2.0**-6, 448.0  # The range of its normal numbers.
# Below this, the reciprocal of a block's combined scale could overflow.
MIN_TENSOR_SCALE = 2.0**-120
_TAIL = 16  # Bytes after the block scales: the global scale first, and the tensor's amax last.


class MicroFormat(NamedTuple):
    """A microscaling format: blocks of E4M3 (8-bit) or E2M1 (4-bit) elements that share a scale.

    Under the rules `floor` and `rceil` a block's scale is a power of two (E8M0). Under `nearest` it
    is an E4M3 number, which is multiplied by one global scale for the whole tensor.
    """

    bits: int
    rule: str

    @property
    def has_tensor_scale(self) -> bool:
        return self.rule == "nearest"

    @property
    def block_size(self) -> int:
        return 16 if self.has_tensor_scale else 32

    @property
    def mantissa(self) -> int:
        return 3 if self.bits == 8 else 1

    @property
    def max_value(self) -> float:
        return MAX_E4M3 if self.bits == 8 else 6.0

    @property
    def min_normal(self) -> float:
        return MIN_E4M3 if self.bits == 8 else 1.0

    @property
    def max_exponent(self) -> int:
        """The binary exponent of the largest element."""
        return 8 if self.bits == 8 else 2


@functools.cache
def code_tables(micro: MicroFormat, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the values of the element codes and scale codes. Older torch has no E2M1 or E8M0."""
    e4m3, magnitudes = byte_table(torch.float8_e4m3fn, device), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    with torch.inference_mode(False):
        e2m1, e8m0 = (
            torch.tensor(values, dtype=torch.float32, device=device)
            for values in (
                [sign * value for sign in (1.0, -1.0) for value in magnitudes],
                [*(2.0**power for power in range(-127, 128)), torch.nan],
            )
        )
    return e4m3 if micro.bits == 8 else e2m1, e4m3 if micro.has_tensor_scale else e8m0


def tensor_scale(micro: MicroFormat, amax: Tensor) -> Tensor:
    """Return the global scale that maps the largest block scale to E4M3's maximum."""
    scale = _divide(amax, MAX_E4M3 * micro.max_value).clamp_(min=MIN_TENSOR_SCALE)
    return scale.add_(amax - amax)  # NaN unless `amax` is finite.


def scale_blocks(
    micro: MicroFormat, x: Tensor, global_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `x` divided by its block scales, and the scales' codes.

    The values are fp32 (rows, blocks, block size), padded with zeros. A `global_scale` of None
    means 1. A block that is not finite gets the scale NaN.
    """
    blocks = x.new_zeros(
        len(x), -(-x.shape[1] // micro.block_size), micro.block_size, dtype=torch.float32
    )
    blocks.flatten(1)[:, : x.shape[1]] = x
    amax = blocks.abs().amax(2, keepdim=True)
    if micro.has_tensor_scale:
        global_scale = amax.new_ones(()) if global_scale is None else global_scale
        ideal = (_divide(amax, micro.max_value) / global_scale).clamp_(MIN_E4M3, MAX_E4M3)
        scales = ideal.to(torch.float8_e4m3fn)
        codes, inverse = scales.view(torch.uint8), global_scale.reciprocal() / scales.float()
    else:
        codes = _e8m0_codes(micro, amax)
        # At scale code 0, torchao divides by the next scale under `floor`, and by 1 under `rceil`.
        powers = codes.clamp(min=1) if micro.rule == "floor" else codes.masked_fill(codes == 0, 127)
        inverse = ((254 - powers) << 23).view(torch.float32)
    codes = codes.to(torch.uint8).masked_fill_(~amax.isfinite(), 255)
    return blocks.mul_(inverse), codes.squeeze(2)


def encode_elements(micro: MicroFormat, values: Tensor) -> Tensor:
    """Return a byte per element, rounding to nearest even and saturating. Overwrites `values`."""
    signs, shift = values.signbit().to(torch.uint8), 23 - micro.mantissa
    magic = _rounding_constant(micro, values.abs_().clamp_(max=micro.max_value))
    steps = values.add_(magic).view(torch.int32).sub_(magic.view(torch.int32))
    base = 2 - 2 ** (micro.bits - 2 - micro.mantissa) + 127 + shift  # The least `magic` exponent.
    binades = magic.view(torch.int32).bitwise_right_shift_(shift).sub_(base << micro.mantissa)
    return steps.add_(binades).to(torch.uint8).add_(signs, alpha=2 ** (micro.bits - 1))


def fake_quantize(micro: MicroFormat, x: Tensor, global_scale: Tensor | None) -> Tensor:
    """Quantize `x` and dequantize it again, to fp32."""
    values, codes = scale_blocks(micro, x, global_scale)
    out = values.abs().clamp_(max=micro.max_value)
    magic = _rounding_constant(micro, out)
    scales = code_tables(micro, x.device)[1][codes.long()].unsqueeze(2)
    out.add_(magic).sub_(magic).copysign_(values)
    out.mul_(scales if global_scale is None else scales * global_scale)
    return out.flatten(1)[:, : x.shape[1]]


def _e8m0_codes(micro: MicroFormat, amax: Tensor) -> Tensor:
    """Return each block's E8M0 scale code, as int32."""
    if micro.rule == "floor":
        return ((amax.view(torch.int32) >> 23) - micro.max_exponent).clamp_(min=0)
    # torchao takes the ceiling of an fp32 log2, which rounds the last few bits away. Devices'
    # logarithms differ, so that rounding is done here. The 4 lifts tiny scales out of subnormals.
    bits = (_divide(amax, micro.max_value) * 4).view(torch.int32)
    exponent = ((bits >> 23) - 129).float()
    round_up = exponent + (bits & 0x7FFFFF).float() * (LOG2_E / 2**23) > exponent
    return ((bits >> 23) - 2 + round_up).clamp_(min=0)


def _rounding_constant(micro: MicroFormat, magnitudes: Tensor) -> Tensor:
    """Return numbers whose addition pushes the unwanted bits out, rounding ties to even."""
    powers = (magnitudes.view(torch.int32) & EXPONENT_MASK).view(torch.float32)
    return powers.clamp_(min=micro.min_normal).mul_(2.0 ** (23 - micro.mantissa))


def _divide(x: Tensor, divisor: float) -> Tensor:
    """Divide by a tensor. Given a scalar, CUDA would multiply by its rounded reciprocal."""
    return x / x.new_full((), divisor)


class Recast(NamedTuple):
    """A quantized matrix that is quantized again, in blocks down its columns, as backward needs.

    The global scale is left out of the second quantization, whose input therefore has at most six
    significant bits, and is exact in bf16 unless it is below 1e-38.
    """

    stored: Coded
    micro: MicroFormat

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape

    @property
    def unscaled(self) -> Coded:
        return self.stored._replace(tensor_scale=None)

    def decode(self) -> Tensor:
        values = fake_quantize(self.micro, self.unscaled.decode().t(), None).t()
        return values if self.stored.tensor_scale is None else values.mul_(self.stored.tensor_scale)


class GemmOperand(NamedTuple):
    """A block-scaled GEMM's operand: codes zero-padded to multiples of 32, and swizzled scales.

    The hardware reads a byte's low nibble first, and we write the high one first. Both operands are
    swapped alike, within a block, so the sums are the same and no code has to move.
    """

    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None

    @classmethod
    def from_buffers(cls, micro: MicroFormat, codes: Tensor, buffer: Tensor) -> "GemmOperand":
        """View the two tensors that `empty_operand` returns as an operand."""
        scale = buffer[-_TAIL : 4 - _TAIL].view(torch.float32) if micro.has_tensor_scale else None
        return cls(codes, buffer[:-_TAIL], scale)


def empty_operand(
    micro: MicroFormat, like: Tensor, rows: int, columns: int, row_multiple: int = 1
) -> tuple[Tensor, Tensor]:
    """Allocate the codes and a buffer for all scales. No kernel writes padding, so it is zeroed."""
    width, height = _align(columns, 32), _align(rows, row_multiple)
    allocate = like.new_empty if row_multiple == 1 or height == rows else like.new_zeros
    scales = _align(rows, 128) * _align(width // micro.block_size, 4)
    codes = allocate(height, width * micro.bits // 8, dtype=torch.uint8)
    return codes, like.new_zeros(scales + _TAIL, dtype=torch.uint8)


def weight_operand(matrix: Coded) -> GemmOperand:
    """Lay out a weight for the GEMM. Codes are copied only if a size is not a multiple of 32."""
    (rows, columns), codes = matrix.shape, matrix.codes
    if rows % 32 or columns % 32:
        if matrix.nibbles:  # At an odd width, rows start in the middle of a byte.
            codes = torch.stack((codes >> 4, codes & 15), dim=1).view(-1)[: rows * columns]
        codes = F.pad(codes.view(rows, columns), (0, -columns % 32, 0, -rows % 32))
        codes = codes[:, ::2] << 4 | codes[:, 1::2] if matrix.nibbles else codes
    return GemmOperand(
        codes.view(_align(rows, 32), -1), _swizzle(matrix.scales), matrix.tensor_scale
    )


def _swizzle(scales: Tensor) -> Tensor:
    """Reorder scales into tiles of 128 rows by 4 blocks, in which rows 32 apart are adjacent."""
    rows, blocks = scales.shape
    if rows % 128 or blocks % 4:
        scales = F.pad(scales, (0, -blocks % 4, 0, -rows % 128))
    return scales.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def _align(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
