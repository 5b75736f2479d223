"""An FP8 weight that multiplies FP8 inputs and FP8 output gradients."""

from typing import ClassVar, Protocol

import torch
from torch import Tensor

from qrotary_bench import compat
from qrotary_bench.backends.base import UNFUSED, Backend, Packed, Shape, checked
from qrotary_bench.backends.fp8 import cast, scaled_mm
from qrotary_bench.backends.fp8.cast import E4M3, E5M2, ScaleRule
from qrotary_bench.backends.fp8.window import AmaxWindow, Scaling, current_scale
from qrotary_bench.backends.requirements import gpu_problem
from qrotary_bench.kernels.coded import Coded, byte_table


class Vendor(Protocol):
    """A library's own kernels. A `scale` of None asks it to take the scale just in time."""

    def pack(self, weight: Tensor) -> Packed: ...
    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor: ...
    def linear(self, x: Tensor, packed: Packed, scale: Tensor | None) -> Tensor: ...
    def input_grad(self, grad: Tensor, packed: Packed, scale: Tensor | None) -> Tensor: ...


class Fp8Backend(Backend):
    """Packs as (E4M3 bytes, fp32 inverse scale). Inputs are cast to E4M3, gradients to E5M2."""

    engines = ("vendor", "fused", "scaled-mm", "emulated")
    rule: ClassVar[ScaleRule]

    def pack(self, weight: Tensor) -> Packed:
        weight = checked(weight).contiguous()
        if self.engine_on(weight.device) == "vendor":
            return self._vendor().pack(weight)
        return self._encode(weight)

    def linear(
        self,
        x: Tensor,
        packed: Packed,
        shape: Shape,
        bias: Tensor | None,
        scaling: Scaling | None = None,
    ) -> Tensor:
        window = scaling.input if scaling else None
        engine = self.engine_on(x.device)
        if engine == "vendor":
            out = self._vendor().linear(x, packed, window.scale_for(x) if window else None)
        elif engine == "scaled-mm":
            out = scaled_mm.linear(x, self._scale(x, E4M3, window), *packed)
        else:
            return super().linear(self._rounded(x, E4M3, window), packed, shape, bias)
        return out if bias is None else out.add_(bias)

    def input_grad(
        self, grad: Tensor, packed: Packed, shape: Shape, scaling: Scaling | None = None
    ) -> Tensor:
        window = scaling.grad if scaling else None
        engine = self.engine_on(grad.device)
        if engine == "vendor":
            scale = window.scale_for(grad) if window else None
            return self._vendor().input_grad(grad, packed, scale)
        if engine == "scaled-mm":
            return scaled_mm.input_grad(grad, self._scale(grad, E5M2, window), *packed)
        return super().input_grad(self._rounded(grad, E5M2, window), packed, shape)

    def problem(self, engine: str, device: torch.device) -> str | None:
        if engine != "scaled-mm":
            return super().problem(engine, device)
        if not compat.HAS_SCALED_MM:
            return "it needs torch 2.5 or newer. Upgrade torch, or use engine auto."
        # A CPU runs torch's reference GEMM, which is for checking: only when asked for by name.
        if device.type == "cpu" and self.engine == engine:
            return None
        return gpu_problem(device, (8, 9))

    def caveat(self, device: torch.device) -> str | None:
        if device.type == "cuda" and self.engine_on(device) != "emulated":
            return UNFUSED if self.engine_on(device) == "scaled-mm" else None
        note = "FP8 arithmetic is emulated: the rounding is real, the time is not an FP8 GPU's."
        fused = self.engine_on(device) == "fused"
        return f"{note} {super().caveat(device) or ''}".strip() if fused else note

    def _encode(self, weight: Tensor) -> Packed:
        scale = self._scale(weight, E4M3, None)
        return cast.encode(weight, scale, E4M3).view(torch.uint8), scale.reciprocal()

    def _scale(self, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None) -> Tensor:
        return window.scale_for(x) if window else current_scale(x, type(self).rule, dtype)

    def _rounded(self, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None) -> Tensor:
        scale = self._scale(x, dtype, window)
        if self.engine_on(x.device) == "fused":
            from qrotary_bench.kernels.fp8_round import round_to_fp8

            return round_to_fp8(x, scale, dtype).to(x.dtype)
        return cast.rounded(x, scale, dtype).to(x.dtype)

    def _stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, inverse = packed
        return Coded(codes, byte_table(E4M3, codes.device), inverse, shape, shape[1], shape[0])

    def _vendor(self) -> Vendor:
        raise NotImplementedError

    def _vendor_unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        return self._vendor().unpack(packed, dtype)
