"""Quantizers of activations and gradients, in plain torch: the reference for every engine.

FP8's quantizer is in `fp8.py`, beside its scale rules.
"""

import dataclasses

import torch
from torch import Tensor

from qrotary_bench.backends.fp8 import Fp8Quantizer
from qrotary_bench.kernels.coded import amax
from qrotary_bench.kernels.micro import MicroFormat, fake_quantize, scale_blocks, tensor_scale


@dataclasses.dataclass(frozen=True)
class MicroQuantizer:
    """Rounds activations and gradients to nearest, in blocks along each row (the summed axis).

    The weight's blocks lie along `in` and backward sums over `out`, so backward quantizes the
    stored weight again, as a `Recast`.
    """

    micro: MicroFormat

    @property
    def is_per_token(self) -> bool:
        return not self.micro.has_tensor_scale

    def fake_quantize(self, x: Tensor) -> Tensor:
        """Quantize `x` and dequantize it to fp32. A block that is not finite becomes NaN."""
        return fake_quantize(self.micro, x.detach(), global_scale(self.micro, x))

    def scaled_magnitudes(self, x: Tensor) -> Tensor:
        """Return each magnitude over its scale, before it is rounded or clamped."""
        values = scale_blocks(self.micro, x.detach(), global_scale(self.micro, x))[0]
        return values.flatten(1)[:, : x.shape[1]].abs_()


def global_scale(micro: MicroFormat, x: Tensor) -> Tensor | None:
    """Return the scale of the whole tensor, in a format that has one."""
    return tensor_scale(micro, amax(x)) if micro.has_tensor_scale else None


@dataclasses.dataclass(frozen=True)
class Int8Quantizer:
    """Quantizes activations and gradients to int8 per token, except the `outliers` channels.

    The weight's scales lie along the axis that backward sums over, so they are multiplied into
    the gradient before it is quantized.
    """

    outliers: int

    @property
    def is_per_token(self) -> bool:
        return not self.outliers  # They are the largest channels over all tokens.

    def num_outliers(self, channels: int) -> int:
        """Return how many of so many channels stay in floating point."""
        return min(self.outliers, channels // 8)

    def quantize(self, x: Tensor, factors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Quantize `x * factors` to (codes, token scales, outlier channels, their values).

        The codes are fp32. Channels often tie in 16 bits, and the earlier one is then the outlier.
        """
        order = (x.abs().amax(0) * factors).argsort(descending=True, stable=True)
        channels = order[: self.num_outliers(x.shape[1])]
        rest = x * factors.index_fill(0, channels, 0.0)
        scales = rest.abs().amax(1, keepdim=True) / 127
        codes = rest.mul_(scales.clamp(min=1e-37).reciprocal()).round_()
        return codes, scales, channels, x.index_select(1, channels).mul_(factors[channels])


@dataclasses.dataclass(frozen=True)
class LlmInt8Quantizer:
    """Quantizes activations to int8 as bitsandbytes does, except columns that reach `threshold`."""

    threshold: float

    @property
    def is_per_token(self) -> bool:
        return not self.threshold  # One token that reaches it takes a column out for all.

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Quantize `x` to (codes, each token's absmax, the outlier columns)."""
        from bitsandbytes.functional import int8_vectorwise_quant

        half = x.to(torch.float16, memory_format=torch.contiguous_format, copy=True)
        return int8_vectorwise_quant(half, self.threshold)

    def fake_quantize(self, x: Tensor) -> Tensor:
        codes, absmax, outliers = self.quantize(x)
        values = (codes * (absmax / 127).unsqueeze(1)).to(x.dtype)
        if outliers is not None:
            values[:, outliers] = x[:, outliers]
        return values


ActivationQuantizer = Fp8Quantizer | Int8Quantizer | LlmInt8Quantizer | MicroQuantizer
