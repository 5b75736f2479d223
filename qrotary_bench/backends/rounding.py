"""How a format quantizes activations and gradients. This plain torch is every engine's
reference."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor

from qrotary_bench.backends import fp8
from qrotary_bench.backends.fp8 import E5M2, AmaxWindow, ScaleRule, current_scale, tainted
from qrotary_bench.backends.packed import amax
from qrotary_bench.kernels.coded import spread, tile_amax
from qrotary_bench.kernels.micro import Micro, rounded, scaled, tensor_scale

# How the microscaling formats round inputs and gradients.


@dataclasses.dataclass(frozen=True)
class MicroRounding:
    """Inputs and gradients to nearest, in blocks along each row, which is the summed axis.

    The weight's blocks run along `in` and backward sums over `out`, so backward rounds the stored
    weight again, as a `Recast`.
    """

    micro: Micro

    def rounded(self, x: Tensor) -> Tensor:
        """`x` as it reads after the cast, in fp32. A block that is not finite reads as NaN."""
        return rounded(self.micro, x.detach(), overall_scale(self.micro, x))

    def scaled_sizes(self, x: Tensor) -> Tensor:
        """Each magnitude over its scale, before it is rounded or clamped to an element."""
        values = scaled(self.micro, x.detach(), overall_scale(self.micro, x))[0]
        return values.flatten(1)[:, : x.shape[1]].abs_()


def overall_scale(micro: Micro, x: Tensor) -> Tensor | None:
    """The scale of the whole tensor, in a format that has one."""
    return tensor_scale(micro, amax(x)) if micro.has_tensor_scale else None


# How a format rounds inputs and gradients. The plain torch here is every engine's reference.

FP8_BLOCK = 128


@dataclasses.dataclass(frozen=True)
class Fp8Rounding:
    """Inputs to E4M3 and gradients to `grad_dtype`, with one scale per `span`.

    The weight's scales have the same span. By `row`, those lie along the axis that backward sums
    over, so they go into the gradient before it is rounded.
    """

    rule: ScaleRule
    span: Literal["tensor", "row", "block"]
    grad_dtype: torch.dtype = E5M2

    def scale(self, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None = None) -> Tensor:
        """The factors that bring `x` into the range of `dtype`, shaped to broadcast over it."""
        if self.span == "tensor":
            return window.scale_for(x) if window else current_scale(x, self.rule, dtype)
        run = x.shape[1] if self.span == "row" else FP8_BLOCK
        largest = tile_amax(x, 1, run)
        grid = tainted(self.rule(largest, torch.finfo(dtype).max, 1.0), largest)
        return spread(grid, (len(x), x.shape[1]), 1, run)

    def cast(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The codes, and the inverse scale of each row or of the tensor, as a vector.

        The compiler fuses these few operations with whatever makes `x`.
        """
        largest = x.abs().amax(1, keepdim=True).float()
        largest = largest if self.span == "row" else largest.amax(0, keepdim=True)
        scale = tainted(self.rule(largest, torch.finfo(dtype).max, 1.0), largest)
        return fp8.encode(x, scale, dtype), scale.reciprocal().view(-1)

    def rounded(self, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None = None) -> Tensor:
        """`x` as it reads after the cast, in fp32."""
        return fp8.rounded(x, self.scale(x, dtype, window), dtype)


@dataclasses.dataclass(frozen=True)
class Int8Rounding:
    """Inputs and gradients to int8 with a scale per token, except the largest channels.

    The weight's scales lie along the axis that backward sums over, so they go into the gradient
    before it is rounded.
    """

    outliers: int

    def count(self, channels: int) -> int:
        """How many of them stay in floating point."""
        return min(self.outliers, channels // 8)

    def split(self, x: Tensor, factors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of `x * factors` in fp32: levels, each token's step, the outlier channels, their values.

        Equal channels are common in 16 bits, and the earlier one is then the outlier.
        """
        order = (x.abs().amax(0) * factors).argsort(descending=True, stable=True)
        wide = order[: self.count(x.shape[1])]
        rest = x * factors.index_fill(0, wide, 0.0)
        steps = rest.abs().amax(1, keepdim=True) / 127
        levels = rest.mul_(steps.clamp(min=1e-37).reciprocal()).round_()
        return levels, steps, wide, x.index_select(1, wide).mul_(factors[wide])


@dataclasses.dataclass(frozen=True)
class LlmInt8Rounding:
    """Inputs to int8 as bitsandbytes does it, except the columns that reach `threshold`."""

    threshold: float

    def split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Codes, each token's absmax, and the outlier columns."""
        from bitsandbytes.functional import int8_vectorwise_quant

        half = x.to(torch.float16, memory_format=torch.contiguous_format, copy=True)
        return int8_vectorwise_quant(half, self.threshold)

    def rounded(self, x: Tensor) -> Tensor:
        codes, absmax, outliers = self.split(x)
        values = (codes * (absmax / 127).unsqueeze(1)).to(x.dtype)
        if outliers is not None:
            values[:, outliers] = x[:, outliers]
        return values


# None is for a format that rounds only the weight.
Rounding = Fp8Rounding | Int8Rounding | LlmInt8Rounding | MicroRounding | None
