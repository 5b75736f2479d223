"""The casts in plain torch, which give torchao's values. They are the kernels' reference."""

import torch
from torch import Tensor

from qrotary_bench.kernels.micro.layout import (
    EXPONENT,
    LARGEST_E4M3,
    LEAST_E4M3,
    LEAST_TENSOR_SCALE,
    LOG2_E,
    Micro,
    tables,
)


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
