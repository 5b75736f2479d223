"""The `scaled-mm` and `int-mm` engines, which multiply with torch's own low-precision GEMMs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.backends.engines.base import (
    FP8_EMULATED,
    UNFUSED,
    Cast,
    EmulatedInt8,
    QuantizedWeight,
    as_dtype,
)
from qrotary_bench.backends.engines.self_check import SelfChecked, slow_int8_note
from qrotary_bench.backends.engines.triton import TritonEngine, kernel_dtype, readable
from qrotary_bench.backends.fp8 import E4M3, AmaxWindow, encode, matmul
from qrotary_bench.backends.packed import cropped, padded
from qrotary_bench.backends.rounding import Fp8Rounding, MicroRounding
from qrotary_bench.kernels.micro import Micro, Operand, Recast, empty_operand, stored_operand
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import gpu_problem

# The `scaled-mm` engine: torch's own FP8 GEMM between casts in plain torch.


class ScaledMm(SelfChecked):
    name = "scaled-mm"
    capability = (8, 9)

    def supports(self, backend: Any) -> bool:
        return isinstance(backend.rounding, Fp8Rounding)

    def obstacle(self, backend: Any, device: torch.device) -> str | None:
        if backend.rounding.span == "block":
            return "it takes no scales by block. Use scaling=current, or engine auto."
        if not compat.HAS_SCALED_MM:
            return "it needs torch 2.5 or newer. Upgrade torch, or use engine auto."
        # A CPU runs torch's reference GEMM, which is for checking: only when asked for by name.
        if device.type == "cpu" and backend.engine == self.name:
            return None
        return gpu_problem(device, self.capability)

    def runs_on(self, backend: Any, capability: tuple[int, int]) -> bool:
        return backend.rounding.span != "block" and super().runs_on(backend, capability)

    def units(self, backend: Any) -> tuple[str, ...]:
        return ("fp8",) * 2

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        return UNFUSED if device.type == "cuda" else FP8_EMULATED

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        codes, inverse = weight.packed
        scale = weight.backend.rounding.scale(x, E4M3, weight.input_window)
        cast = encode(x, scale, E4M3)
        return matmul(cast, scale.reciprocal(), codes.view(E4M3), inverse, x.dtype, bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        (codes, inverse), rounding = weight.packed, weight.backend.rounding
        values, dtype = grad, rounding.grad_dtype
        if rounding.span == "row":
            values, inverse = grad * inverse, inverse.new_ones(weight.shape[1])
        scale = rounding.scale(values, dtype, weight.grad_window)
        # The transposed copy lives for this call alone; keeping it would double the weight's bytes.
        cast, columns = encode(values, scale, dtype), codes.t().view(E4M3)
        return matmul(cast, scale.reciprocal(), columns, inverse, grad.dtype)


# The `int-mm` engine: torch's own integer GEMM between casts in plain torch.


class IntMm(SelfChecked, EmulatedInt8):
    name = "int-mm"
    capability = (8, 0)

    def obstacle(self, backend: Any, device: torch.device) -> str | None:
        # On a CPU it is for checking: only when asked for by name.
        checking = device.type == "cpu" and backend.engine == self.name and compat.HAS_CPU_INT_MM
        return None if checking else gpu_problem(device, self.capability)

    def units(self, backend: Any) -> tuple[str, ...]:
        return ("int8",) * 2

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        return " ".join(filter(None, [UNFUSED, slow_int8_note(device)]))

    def multiply(self, levels: Tensor, codes: Tensor) -> Tensor:
        """CUDA wants more than 16 rows, the other sizes in eights, and `codes` column-major."""
        products = torch._int_mm(padded(levels.to(torch.int8), 32, 8), padded(codes.t(), 8, 8).t())
        return products[: len(levels), : codes.shape[1]]


# The `scaled-mm` engine for microscaled operands: our Triton casts, and torch's own product.

NEVER_RUN = (
    "This is torch's block-scaled product, which the project has never run on a GPU. It passed "
    "its self-check on this one."
)


class BlockScaledMm(TritonEngine):
    name = "scaled-mm"
    capability = (10, 0)
    makes_casts = True
    scales_blocks = True

    def supports(self, backend: Any) -> bool:
        return isinstance(backend.rounding, MicroRounding)

    def obstacle(self, backend: Any, device: torch.device) -> str | None:
        return self._missing_product(backend, device) or super().obstacle(backend, device)

    def runs_on(self, backend: Any, capability: tuple[int, int]) -> bool:
        lacking = _is_mxfp4(backend.rounding.micro) and capability[0] != 10
        return not lacking and super().runs_on(backend, capability)

    def units(self, backend: Any) -> tuple[str, ...]:
        return (f"fp{backend.rounding.micro.bits}",) * 2

    def is_expected(self, backend: Any, device: torch.device) -> bool:
        return self._missing_product(backend, device) is None

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        return " ".join(filter(None, [super().caveat(backend, device), NEVER_RUN]))

    def cast(self, backend: Any, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None) -> Cast:
        from qrotary_bench.kernels.gpu.micro import cast_operand

        parts = cast_operand(backend.rounding.micro, readable(x), kernel_dtype(dtype))
        return Cast(*parts, x.shape[0], dtype)

    def empty_cast(self, backend: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return empty_operand(backend.rounding.micro, x, *x.shape)

    def linear(self, x: Tensor | Cast, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        if isinstance(x, Tensor):
            x = self.cast(weight.backend, x, x.dtype, None)
        micro = weight.backend.rounding.micro
        out = _product(micro, x, stored_operand(weight.stored()), weight.shape[0])
        # torch's MXFP4 product ignores a bias, and the others refuse one in fp32.
        return out if bias is None else out.add_(bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        from qrotary_bench.kernels.gpu.micro import recast_operand

        micro = weight.backend.rounding.micro
        columns = recast_operand(Recast(weight.stored(), micro))
        cast = self.cast(weight.backend, grad, grad.dtype, None)
        return _product(micro, cast, columns, weight.shape[1])

    def _missing_product(self, backend: Any, device: torch.device) -> str | None:
        if problem := gpu_problem(device, self.capability):
            return problem
        if not self.runs_on(backend, torch.cuda.get_device_capability(device)):
            return "torch multiplies MXFP4 only at compute capability 10.x. Use engine auto."
        return None


def _product(micro: Micro, x: Cast, right: Operand, outputs: int) -> Tensor:
    """`x @ right.T`, less the padding."""
    left, kinds, orders = Operand.of(micro, x.codes, x.scales), F.ScalingType, F.SwizzleType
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
    return as_dtype(cropped(out, x.tokens, outputs), x.dtype)


def _scales(operand: Operand) -> list[Tensor]:
    if operand.tensor_scale is None:
        return [operand.scales.view(torch.float8_e8m0fnu)]
    return [operand.scales.view(E4M3), operand.tensor_scale.view(1)]


def _is_mxfp4(micro: Micro) -> bool:
    return micro.bits == 4 and not micro.has_tensor_scale
