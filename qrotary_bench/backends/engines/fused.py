"""The `fused` engine: Numba kernels, the default on a CPU. Numba is imported at first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import (
    FP8_EMULATED,
    Emulated,
    EmulatedInt8,
    QuantizedWeight,
    backward_recast,
)
from qrotary_bench.backends.fp8 import AmaxWindow, Fp8Quantizer
from qrotary_bench.backends.quantizers import (
    Int8Quantizer,
    LlmInt8Quantizer,
    MicroQuantizer,
    global_scale,
)
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import import_unavailable_reason

if TYPE_CHECKING:
    from qrotary_bench.backends.base import Backend
    from qrotary_bench.backends.formats.integers import Int8

_EMULATION_NOTES: dict[type, str] = {
    Fp8Quantizer: FP8_EMULATED,
    LlmInt8Quantizer: "Integer arithmetic is emulated. Engine vendor times bitsandbytes' matmul.",
}


class IntegerGemm(NamedTuple):
    multiply: Callable[[Tensor, Tensor], Tensor]  # int8 (M, K) @ int8 (K, N) -> int32 or fp32
    max_code: int  # The largest activation that it multiplies exactly.


@functools.cache
def integer_gemm() -> IntegerGemm | None:
    """Return whichever of torch's two routes to oneDNN's integer GEMM is fast and exact here.

    Without VNNI, x86 adds pairs of products in 16 bits, which saturates at 8-bit activations and
    not at 7-bit ones. So each route must first get the worst case right.
    """
    routes = [IntegerGemm(_qlinear, 63)] if compat.onednn_op("qlinear_pointwise") else []
    if compat.has_fast_cpu_int_mm():
        routes.insert(0, IntegerGemm(torch._int_mm, 127))
    return next(filter(_is_exact, routes), None)


def _qlinear(a: Tensor, b: Tensor) -> Tensor:
    from qrotary_bench.kernels.cpu.int8_matmul import transposed

    # Copied on each call: keeping oneDNN's tensor for both directions costs 2 bytes a weight.
    # The operator takes this plain layout, so `qlinear_prepack` would only add passes.
    weight = (b if b.is_contiguous() else transposed(b.t())).to_mkldnn()
    ones = a.new_ones(b.shape[1], dtype=torch.float32)
    zeros = a.new_zeros(b.shape[1], dtype=torch.long)
    unsigned = (a + 64).view(torch.uint8)
    return torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, 64, weight, ones, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _is_exact(gemm: IntegerGemm) -> bool:
    a = torch.full((32, 64), gemm.max_code, dtype=torch.int8, device="cpu")
    b = torch.full((64, 32), 127, dtype=torch.int8, device="cpu")
    b[:, 1], b[2, 3] = -127, 5  # Also shows a layout that is misread.
    try:
        expected = a.long() @ b.long()
        layouts = (b, b.t().contiguous().t())
        return all(torch.equal(gemm.multiply(a, layout).long(), expected) for layout in layouts)
    except (RuntimeError, NotImplementedError):
        return False


class Fused(Emulated):
    """Dequantizes a tile of rows at a time, and multiplies in floating point."""

    name = "fused"
    allocates_like_gpu = False

    def unavailable_reason(self, backend: Backend, device: torch.device) -> str | None:
        return _unavailable_reason(device)

    def runs_on(self, backend: Backend, capability: tuple[int, int]) -> bool:
        return False

    def is_emulated(self, backend: Backend, device: torch.device) -> bool:
        return type(backend.quantizer) in _EMULATION_NOTES or super().is_emulated(backend, device)

    def caveat(self, backend: Backend, device: torch.device) -> str | None:
        return _EMULATION_NOTES.get(type(backend.quantizer))

    def unpack(self, weight: QuantizedWeight[Backend], dtype: torch.dtype) -> Tensor:
        return _dequantize(weight, dtype)

    def linear(self, x: Tensor, weight: QuantizedWeight[Backend], bias: Tensor | None) -> Tensor:
        from qrotary_bench.kernels.cpu import float_matmul

        return float_matmul.linear(self.quantize_input(x, weight), weight.stored(), bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight[Backend]) -> Tensor:
        from qrotary_bench.kernels.cpu import float_matmul

        matrix = backward_recast(weight) or weight.stored()
        return float_matmul.input_grad(self.quantize_grad(grad, weight), matrix)

    def _fake_fp8(
        self, quantizer: Fp8Quantizer, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None
    ) -> Tensor:
        from qrotary_bench.kernels.cpu.float_matmul import fake_quantize_fp8

        if quantizer.granularity == "block":
            return quantizer.fake_quantize(x, dtype)
        return fake_quantize_fp8(x, quantizer.scale(x, dtype, window), dtype)

    def _fake_micro(self, quantizer: MicroQuantizer, x: Tensor) -> Tensor:
        from qrotary_bench.kernels.cpu.float_matmul import fake_quantize_micro

        return fake_quantize_micro(quantizer.micro, x, global_scale(quantizer.micro, x))


class FusedInt8(EmulatedInt8):
    """Runs oneDNN's integer GEMM between our kernels, or without VNNI a GEMM of our own."""

    name = "fused"
    allocates_like_gpu = False

    def unavailable_reason(self, backend: Int8, device: torch.device) -> str | None:
        reason = _unavailable_reason(device)
        if reason is None and integer_gemm() is None:
            return "this CPU or this build of torch has no fast integer GEMM. Use engine auto."
        return reason

    def runs_on(self, backend: Int8, capability: tuple[int, int]) -> bool:
        return False

    def caveat(self, backend: Int8, device: torch.device) -> str | None:
        if (gemm := integer_gemm()) and gemm.max_code < 127:
            return "This CPU saturates at 8-bit activations, so they are quantized to 7 bits."
        return None

    def unpack(self, weight: QuantizedWeight[Int8], dtype: torch.dtype) -> Tensor:
        return _dequantize(weight, dtype)

    def matmul(
        self, quantizer: Int8Quantizer, x: Tensor, before: Tensor, codes: Tensor, after: Tensor
    ) -> Tensor:
        from qrotary_bench.kernels.cpu import int8_matmul

        gemm = integer_gemm()
        # oneDNN misreads the strides of a matrix with one row or one column.
        if gemm is None or min(codes.shape) == 1:
            return super().matmul(quantizer, x, before, codes, after)
        x = x.float().contiguous()
        largest = int8_matmul.column_amax(x) * before
        channels = largest.topk(quantizer.num_outliers(len(codes)), sorted=False).indices
        x_codes, x_scales = int8_matmul.quantize_rows(
            x, before.index_fill(0, channels, 0.0), gemm.max_code
        )
        outliers = int8_matmul.scaled_columns(x, channels, before)
        if gemm.max_code == int8_matmul.MAX_CODE and int8_matmul.supports(len(x), codes):
            return int8_matmul.matmul(x_codes, x_scales, outliers, channels, codes, after)
        out = int8_matmul.rescale_(gemm.multiply(x_codes, codes), x_scales, after)
        return out.addmm_(outliers, codes[channels] * after)


def _unavailable_reason(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "the fused kernels run only on a CPU. Use engine auto."
    return import_unavailable_reason("numba")


def _dequantize(weight: QuantizedWeight[Backend], dtype: torch.dtype) -> Tensor:
    from qrotary_bench.kernels.cpu import float_matmul

    return float_matmul.decode(weight.stored()).to(dtype)
