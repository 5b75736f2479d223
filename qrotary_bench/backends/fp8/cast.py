"""Scaled FP8 casts in plain torch, and each vendor's rule for the scale."""

from collections.abc import Callable

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2

# (amax, the format's largest value, the scale to keep if amax is unusable) -> scale
ScaleRule = Callable[[Tensor, float, Tensor | float], Tensor]


def msamp_scale(amax: Tensor, largest: float, old: Tensor | float = 1.0) -> Tensor:
    """MS-AMP's power of two, through an fp32 `log2` as it does, so boundaries fall alike.

    MS-AMP's scale is infinite for an amax near 1e-38; this one stops at 2^127.
    """
    exponent = torch.log2(largest / amax).floor().clamp(max=127)
    return torch.where(_usable(amax), torch.exp2(exponent), old)


def te_scale(amax: Tensor, largest: float, old: Tensor | float = 1.0) -> Tensor:
    """Transformer Engine's: whatever maps amax onto the largest value."""
    # `float / Tensor` multiplies by a reciprocal, which rounds otherwise than a division.
    exact = torch.full_like(amax, largest) / amax
    return torch.where(_usable(amax), exact.clamp(max=torch.finfo(torch.float32).max), old)


def te_block_scale(amax: Tensor, largest: float, old: Tensor | float = 1.0) -> Tensor:
    """Transformer Engine's block scale: the same with its mantissa cleared."""
    return (te_scale(amax, largest, old).view(torch.int32) & 0x7F800000).view(torch.float32)


def encode(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturating cast of `x * scale`. Without the clamp torch overflows to NaN or infinity."""
    largest = torch.finfo(dtype).max
    return (x.float() * scale).clamp_(-largest, largest).to(dtype)


def rounded(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as it reads after the cast, in fp32."""
    return encode(x, scale, dtype).float().mul_(scale.reciprocal())


def _usable(amax: Tensor) -> Tensor:
    return (amax > 0) & amax.isfinite()
