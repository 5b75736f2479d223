"""The `scaled-mm` and `int-mm` engines, which multiply with torch's own low-precision GEMMs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.backends.engines.base import (
    FP8_EMULATED,
    Cast,
    EmulatedInt8,
    QuantizedWeight,
    as_dtype,
    join_notes,
)
from qrotary_bench.backends.engines.self_check import SelfChecked, slow_int8_note
from qrotary_bench.backends.engines.triton import TritonEngine, kernel_dtype, kernel_input
from qrotary_bench.backends.fp8 import E4M3, AmaxWindow, Fp8Quantizer, matmul, saturating_cast
from qrotary_bench.backends.packed import crop, pad
from qrotary_bench.backends.quantizers import MicroQuantizer
from qrotary_bench.kernels.micro import (
    GemmOperand,
    MicroFormat,
    Recast,
    empty_operand,
    weight_operand,
)
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import gpu_unavailable_reason

if TYPE_CHECKING:
    from qrotary_bench.backends.base import Backend
    from qrotary_bench.backends.formats.fp8 import Fp8Backend
    from qrotary_bench.backends.formats.integers import Int8
    from qrotary_bench.backends.formats.micro import MicroBackend

_UNFUSED = "The GEMM is real, but its casts are plain torch: a fused kernel would be faster."
_NEVER_RUN = (
    "This is torch's block-scaled GEMM, which the project has never run on a GPU. It passed its "
    "self-check on this one."
)


class ScaledMm(SelfChecked["Fp8Backend"]):
    """Runs torch's FP8 GEMM between casts in plain torch."""

    name = "scaled-mm"
    capability = (8, 9)

    def supports(self, backend: Backend) -> bool:
        return isinstance(backend.quantizer, Fp8Quantizer)

    def unmet_requirement(self, backend: Fp8Backend, device: torch.device) -> str | None:
        if backend.quantizer.granularity == "block":
            return "it has no block scaling. Use scaling=current, or engine auto."
        if not compat.HAS_SCALED_MM:
            return "it needs torch 2.5 or newer. Upgrade torch, or use engine auto."
        # A CPU runs torch's reference GEMM, which is for checking: only when asked for by name.
        if device.type == "cpu" and backend.engine == self.name:
            return None
        return gpu_unavailable_reason(device, self.capability)

    def runs_on(self, backend: Fp8Backend, capability: tuple[int, int]) -> bool:
        return backend.quantizer.granularity != "block" and super().runs_on(backend, capability)

    def gemm_dtypes(self, backend: Fp8Backend) -> tuple[str, ...]:
        return ("fp8",) * 2

    def is_emulated(self, backend: Fp8Backend, device: torch.device) -> bool:
        return device.type != "cuda"

    def caveat(self, backend: Fp8Backend, device: torch.device) -> str | None:
        return FP8_EMULATED if self.is_emulated(backend, device) else _UNFUSED

    def linear(self, x: Tensor, weight: QuantizedWeight[Fp8Backend], bias: Tensor | None) -> Tensor:
        codes, inverse = weight.packed
        scale = weight.backend.quantizer.scale(x, E4M3, weight.input_window)
        cast = saturating_cast(x, scale, E4M3)
        return matmul(cast, scale.reciprocal(), codes.view(E4M3), inverse, x.dtype, bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight[Fp8Backend]) -> Tensor:
        (codes, inverse), quantizer = weight.packed, weight.backend.quantizer
        values, dtype = grad, quantizer.grad_dtype
        if quantizer.granularity == "row":
            values, inverse = grad * inverse, inverse.new_ones(weight.shape[1])
        scale = quantizer.scale(values, dtype, weight.grad_window)
        # The transposed copy lives for this call alone; keeping it would double the weight's bytes.
        cast, columns = saturating_cast(values, scale, dtype), codes.t().view(E4M3)
        return matmul(cast, scale.reciprocal(), columns, inverse, grad.dtype)


class IntMm(SelfChecked["Int8"], EmulatedInt8):
    """Runs torch's integer GEMM between casts in plain torch."""

    name = "int-mm"
    capability = (8, 0)

    def unmet_requirement(self, backend: Int8, device: torch.device) -> str | None:
        # On a CPU it is for checking: only when asked for by name.
        checking = device.type == "cpu" and backend.engine == self.name and compat.HAS_CPU_INT_MM
        return None if checking else gpu_unavailable_reason(device, self.capability)

    def gemm_dtypes(self, backend: Int8) -> tuple[str, ...]:
        return ("int8",) * 2

    def caveat(self, backend: Int8, device: torch.device) -> str | None:
        return join_notes(_UNFUSED, slow_int8_note(device))

    def integer_matmul(self, x_codes: Tensor, codes: Tensor) -> Tensor:
        # CUDA wants more than 16 rows, multiples of 8 otherwise, and `codes` column-major.
        sums = torch._int_mm(pad(x_codes.to(torch.int8), 32, 8), pad(codes.t(), 8, 8).t())
        return sums[: len(x_codes), : codes.shape[1]]


class BlockScaledMm(TritonEngine["MicroBackend"]):
    """Runs torch's block-scaled GEMM on microscaled operands, which our Triton kernels cast."""

    name = "scaled-mm"
    capability = (10, 0)
    makes_casts = True
    has_block_scaled_gemm = True

    def supports(self, backend: Backend) -> bool:
        return isinstance(backend.quantizer, MicroQuantizer)

    def unmet_requirement(self, backend: MicroBackend, device: torch.device) -> str | None:
        return self._missing_gemm(backend, device) or super().unmet_requirement(backend, device)

    def runs_on(self, backend: MicroBackend, capability: tuple[int, int]) -> bool:
        lacking = _is_mxfp4(backend.micro) and capability[0] != 10
        return not lacking and super().runs_on(backend, capability)

    def gemm_dtypes(self, backend: MicroBackend) -> tuple[str, ...]:
        return (f"fp{backend.micro.bits}",) * 2

    def is_expected(self, backend: MicroBackend, device: torch.device) -> bool:
        return self._missing_gemm(backend, device) is None

    def caveat(self, backend: MicroBackend, device: torch.device) -> str | None:
        return join_notes(super().caveat(backend, device), _NEVER_RUN)

    def cast(
        self, backend: MicroBackend, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None
    ) -> Cast:
        from qrotary_bench.kernels.gpu.micro import cast_operand

        parts = cast_operand(backend.micro, kernel_input(x), kernel_dtype(dtype))
        return Cast(*parts, x.shape[0], dtype)

    def empty_cast(self, backend: MicroBackend, x: Tensor) -> tuple[Tensor, Tensor]:
        return empty_operand(backend.micro, x, *x.shape)

    def linear(
        self, x: Tensor | Cast, weight: QuantizedWeight[MicroBackend], bias: Tensor | None
    ) -> Tensor:
        if isinstance(x, Tensor):
            x = self.cast(weight.backend, x, x.dtype, None)
        micro = weight.backend.micro
        out = _block_scaled_matmul(micro, x, weight_operand(weight.stored()), weight.shape[0])
        # torch's MXFP4 GEMM ignores a bias, and the others refuse one in fp32.
        return out if bias is None else out.add_(bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight[MicroBackend]) -> Tensor:
        from qrotary_bench.kernels.gpu.micro import recast_operand

        micro = weight.backend.micro
        columns = recast_operand(Recast(weight.stored(), micro))
        cast = self.cast(weight.backend, grad, grad.dtype, None)
        return _block_scaled_matmul(micro, cast, columns, weight.shape[1])

    def _missing_gemm(self, backend: MicroBackend, device: torch.device) -> str | None:
        if reason := gpu_unavailable_reason(device, self.capability):
            return reason
        if not self.runs_on(backend, torch.cuda.get_device_capability(device)):
            return "torch multiplies MXFP4 only at compute capability 10.x. Use engine auto."
        return None


def _block_scaled_matmul(micro: MicroFormat, x: Cast, right: GemmOperand, outputs: int) -> Tensor:
    """Compute `x @ right.T`, and crop the padding."""
    left, kinds, orders = (
        GemmOperand.from_buffers(micro, x.codes, x.scales),
        F.ScalingType,
        F.SwizzleType,
    )
    if micro.has_tensor_scale:
        recipe = [kinds.BlockWise1x16, kinds.TensorWise]
        swizzle = [orders.SWIZZLE_32_4_4, orders.NO_SWIZZLE]
    else:
        recipe, swizzle = [kinds.BlockWise1x32], [orders.SWIZZLE_32_4_4]
    elements = E4M3 if micro.bits == 8 else torch.float4_e2m1fn_x2
    out = F.scaled_mm(
        left.codes.view(elements),
        right.codes.view(elements).t(),
        _scales(left),
        recipe,
        _scales(right),
        recipe,
        swizzle,
        swizzle,
        # The kernel behind MXFP4 writes only bf16.
        output_dtype=torch.bfloat16 if _is_mxfp4(micro) else kernel_dtype(x.dtype),
    )
    return as_dtype(crop(out, x.tokens, outputs), x.dtype)


def _scales(operand: GemmOperand) -> list[Tensor]:
    if operand.tensor_scale is None:
        return [operand.scales.view(torch.float8_e8m0fnu)]
    return [operand.scales.view(E4M3), operand.tensor_scale.view(1)]


def _is_mxfp4(micro: MicroFormat) -> bool:
    return micro.bits == 4 and not micro.has_tensor_scale
