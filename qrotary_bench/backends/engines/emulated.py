"""The `emulated` engine: plain torch on any device. The others are tested against it."""

from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import FP8_EMULATED, Engine, Matrix
from qrotary_bench.backends.fp8.cast import E4M3
from qrotary_bench.backends.fp8.window import AmaxWindow
from qrotary_bench.backends.micro_rounding import MicroRounding
from qrotary_bench.backends.rounding import Fp8Rounding, Int8Rounding, LlmInt8Rounding
from qrotary_bench.kernels.micro.recast import Recast

PLAIN_TORCH = "Emulated in plain torch: its time is not that of a tuned kernel."


class Emulated(Engine):
    """Rounds the operands and widens them again, then multiplies in floating point."""

    name = "emulated"

    def serves(self, backend: Any) -> bool:
        return not backend.lossless and not isinstance(backend.rounding, Int8Rounding)

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        return FP8_EMULATED if isinstance(backend.rounding, Fp8Rounding) else PLAIN_TORCH

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return super().linear(self.rounded_input(x, weight), weight, bias)

    def input_grad(self, grad: Tensor, weight: Matrix) -> Tensor:
        grad, recast = self.rounded_grad(grad, weight), recast_of(weight)
        return grad @ recast.decode().to(grad.dtype) if recast else super().input_grad(grad, weight)

    def rounded_input(self, x: Tensor, weight: Matrix) -> Tensor:
        rounding = weight.backend.rounding
        if isinstance(rounding, MicroRounding):
            return self.rounded_micro(rounding, x).to(x.dtype)
        if isinstance(rounding, Fp8Rounding):
            return self.rounded_fp8(rounding, x, E4M3, weight.input_window).to(x.dtype)
        return rounding.rounded(x) if isinstance(rounding, LlmInt8Rounding) else x

    def rounded_grad(self, grad: Tensor, weight: Matrix) -> Tensor:
        rounding = weight.backend.rounding
        if isinstance(rounding, MicroRounding):
            return self.rounded_micro(rounding, grad).to(grad.dtype)
        if not isinstance(rounding, Fp8Rounding):
            return grad
        dtype = rounding.grad_dtype
        if rounding.span != "row":
            return self.rounded_fp8(rounding, grad, dtype, weight.grad_window).to(grad.dtype)
        scales = weight.packed[1]  # Powers of two, so taking them out again is exact.
        return self.rounded_fp8(rounding, grad * scales, dtype, None).div_(scales).to(grad.dtype)

    def rounded_fp8(
        self, rounding: Fp8Rounding, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None
    ) -> Tensor:
        return rounding.rounded(x, dtype, window)

    def rounded_micro(self, rounding: MicroRounding, x: Tensor) -> Tensor:
        return rounding.rounded(x)


class EmulatedInt8(Engine):
    """Multiplies the levels themselves, and scales afterwards."""

    name = "emulated"

    def serves(self, backend: Any) -> bool:
        return isinstance(backend.rounding, Int8Rounding)

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        return "Integer arithmetic is emulated in floating point, so it is slower than dense."

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        (codes, scales), rounding = weight.packed, weight.backend.rounding
        out = self.product(rounding, x, scales.new_ones(weight.shape[1]), codes.t(), scales)
        return (out if bias is None else out.add_(bias)).to(x.dtype)

    def input_grad(self, grad: Tensor, weight: Matrix) -> Tensor:
        (codes, scales), rounding = weight.packed, weight.backend.rounding
        ones = scales.new_ones(weight.shape[1])
        return self.product(rounding, grad, scales, codes, ones).to(grad.dtype)

    def product(
        self, rounding: Int8Rounding, x: Tensor, before: Tensor, codes: Tensor, after: Tensor
    ) -> Tensor:
        """`((x * before) @ codes) * after`, in fp32."""
        levels, steps, wide, outliers = rounding.split(x.float().contiguous(), before)
        out = (self.multiply(levels, codes) * steps).mul_(after)
        return out.addmm_(outliers, codes[wide] * after)

    def multiply(self, levels: Tensor, codes: Tensor) -> Tensor:
        return levels @ codes.float()


def recast_of(weight: Matrix) -> Recast | None:
    """What backward multiplies by, if that is not the stored matrix."""
    rounding = weight.backend.rounding
    return Recast(weight.stored(), rounding.micro) if isinstance(rounding, MicroRounding) else None
