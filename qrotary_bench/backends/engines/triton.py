"""The `triton` engine, CUDA's default: our kernels cast and dequantize around torch's GEMMs.

The kernels are imported at first use, as Triton may be missing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import B, Cast, QuantizedWeight, as_dtype, join_notes
from qrotary_bench.backends.engines.self_check import SelfChecked, slow_int8_note
from qrotary_bench.backends.fp8 import (
    E4M3,
    FP8_BLOCK,
    AmaxWindow,
    Fp8Quantizer,
    ScaleRule,
    cached_ones,
    matmul,
    msamp_scale,
    te_block_scale,
    te_scale,
)
from qrotary_bench.backends.packed import crop, pad
from qrotary_bench.backends.quantizers import Int8Quantizer, MicroQuantizer
from qrotary_bench.kernels.coded import Coded, byte_table
from qrotary_bench.kernels.micro import Recast
from qrotary_bench.kernels.trial import triton_unavailable_reason

if TYPE_CHECKING:
    from qrotary_bench.backends.base import Backend
    from qrotary_bench.backends.formats.fp8 import Fp8Backend
    from qrotary_bench.backends.formats.integers import Int8
    from qrotary_bench.backends.formats.micro import MicroBackend

_RULES: dict[ScaleRule, str] = {msamp_scale: "log2", te_scale: "exact", te_block_scale: "power"}
# The rescaling kernel keeps the weights of all outlier channels in shared memory.
_MAX_OUTLIERS = 64
_ROW_SCALES = (
    "Row scales are fused into the GEMM when the width is a multiple of 16: in bf16, and in fp16 "
    "and fp32 if torch supports that on this GPU. Otherwise the time includes extra passes."
)


class TritonEngine(SelfChecked[B]):
    name = "triton"
    capability = (8, 0)
    allocates_like_gpu = False  # On a CPU it would need the interpreter.

    def unmet_requirement(self, backend: B, device: torch.device) -> str | None:
        reason = triton_unavailable_reason(device, self.capability, backend.engine == self.name)
        return reason or self._unsupported_option(backend)

    def _unsupported_option(self, backend: B) -> str | None:
        return None

    def runs_on(self, backend: B, capability: tuple[int, int]) -> bool:
        return not self._unsupported_option(backend) and super().runs_on(backend, capability)

    def is_emulated(self, backend: B, device: torch.device) -> bool:
        return _is_interpreted() or super().is_emulated(backend, device)

    def caveat(self, backend: B, device: torch.device) -> str | None:
        note = "The GPU is emulated by Triton's interpreter, whose times say nothing about one."
        return note if _is_interpreted() else None

    def is_expected(self, backend: B, device: torch.device) -> bool:
        return device.type != "cpu" or not triton_unavailable_reason(
            device, self.capability, named=False
        )

    def unpack(self, weight: QuantizedWeight[B], dtype: torch.dtype) -> Tensor:
        stored = weight.stored()
        return _dequantize(stored, dtype) if isinstance(stored, Coded) else stored.to(dtype)


class TritonWeightOnly(TritonEngine["Backend"]):
    """Dequantizes the matrix in one launch, for that call alone."""

    dequantizes_whole_matrix = True

    def supports(self, backend: Backend) -> bool:
        return backend.coded and backend.quantizer is None


class TritonFloats(TritonEngine["Backend"]):
    """Lets `--engine triton` include the 16-bit formats, which need no kernel."""

    def supports(self, backend: Backend) -> bool:
        return not backend.coded and not backend.lossless

    def is_emulated(self, backend: Backend, device: torch.device) -> bool:
        return False

    def caveat(self, backend: Backend, device: torch.device) -> str | None:
        return "This format runs on torch's own cast and matmul, with no Triton kernel."


class TritonFp8(TritonEngine["Fp8Backend"]):
    """Runs FP8 with a scale per tensor or per row, on `torch._scaled_mm`."""

    capability = (8, 9)
    makes_casts = traces_casts = True

    def supports(self, backend: Backend) -> bool:
        return fp8_granularity(backend) in ("tensor", "row")

    def gemm_dtypes(self, backend: Fp8Backend) -> tuple[str, ...]:
        return ("fp8",) * 2

    def caveat(self, backend: Fp8Backend, device: torch.device) -> str | None:
        by_row = backend.quantizer.granularity == "row"
        return super().caveat(backend, device) or (_ROW_SCALES if by_row else None)

    def cast(
        self, backend: Fp8Backend, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None
    ) -> Cast:
        return _cast_fp8(backend.quantizer, x, dtype, E4M3, window, None)

    def traced_cast(self, backend: Fp8Backend, x: Tensor) -> Cast:
        codes, scales = backend.quantizer.cast(x, E4M3)
        return Cast(codes, scales, x.shape[0], x.dtype)

    def traced_grad(self, grad: Tensor, weight: QuantizedWeight[Fp8Backend]) -> Cast:
        inverse, quantizer = weight.packed[1], weight.backend.quantizer
        values = grad * inverse if inverse.dim() else grad
        codes, scales = quantizer.cast(values, quantizer.grad_dtype)
        return Cast(codes, scales, grad.shape[0], grad.dtype)

    def linear(
        self, x: Tensor | Cast, weight: QuantizedWeight[Fp8Backend], bias: Tensor | None
    ) -> Tensor:
        if isinstance(x, Tensor):
            x = self.cast(weight.backend, x, x.dtype, weight.input_window)
        codes, inverse = weight.packed
        x_inverse = x.scales if inverse.dim() else x.scales[0]
        left, right = x.codes.view(E4M3), codes.view(E4M3)
        return matmul(left, x_inverse, right, inverse, x.dtype, bias, fast_accum=True)

    def input_grad(self, grad: Tensor | Cast, weight: QuantizedWeight[Fp8Backend]) -> Tensor:
        from qrotary_bench.kernels.gpu.decode import transposed

        (codes, inverse), quantizer = weight.packed, weight.backend.quantizer
        fp8, factors = quantizer.grad_dtype, inverse if inverse.dim() else None
        if isinstance(grad, Tensor):
            grad = _cast_fp8(quantizer, grad, grad.dtype, fp8, weight.grad_window, factors)
        columns = transposed(codes).view(E4M3)
        if factors is None:
            grad_inverse = grad.scales[0]
        else:
            grad_inverse, inverse = grad.scales, cached_ones((columns.shape[0],), codes.device)
        out = matmul(grad.codes.view(fp8), grad_inverse, columns, inverse, grad.dtype)
        return crop(out, grad.tokens, weight.shape[1])


class TritonFp8Blocks(TritonEngine["Fp8Backend"]):
    """Emulates FP8 with block scaling: both operands are quantized, and dequantized again."""

    def supports(self, backend: Backend) -> bool:
        return fp8_granularity(backend) == "block"

    def is_emulated(self, backend: Fp8Backend, device: torch.device) -> bool:
        return True

    def caveat(self, backend: Fp8Backend, device: torch.device) -> str | None:
        note = "FP8 arithmetic is emulated in the compute dtype. The quantization is real."
        return super().caveat(backend, device) or note

    def linear(self, x: Tensor, weight: QuantizedWeight[Fp8Backend], bias: Tensor | None) -> Tensor:
        return super().linear(self._fake_quantize(x, weight.backend.quantizer), weight, bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight[Fp8Backend]) -> Tensor:
        return super().input_grad(self._fake_quantize(grad, weight.backend.quantizer), weight)

    def _fake_quantize(self, x: Tensor, quantizer: Fp8Quantizer) -> Tensor:
        padded = pad(x, 1, FP8_BLOCK)
        cast = _cast_fp8(quantizer, padded.view(-1, FP8_BLOCK), x.dtype, E4M3, None, None)
        shape, table = (padded.shape[0], padded.shape[1]), byte_table(E4M3, x.device)
        values = _dequantize(Coded(cast.codes, table, cast.scales, shape, FP8_BLOCK), x.dtype)
        return values[:, : x.shape[1]]


class TritonInt8(TritonEngine["Int8"]):
    """Runs int8 on `torch._int_mm`."""

    makes_casts = True

    def supports(self, backend: Backend) -> bool:
        return isinstance(backend.quantizer, Int8Quantizer)

    def gemm_dtypes(self, backend: Int8) -> tuple[str, ...]:
        return ("int8",) * 2

    def caveat(self, backend: Int8, device: torch.device) -> str | None:
        return join_notes(super().caveat(backend, device), slow_int8_note(device))

    def _unsupported_option(self, backend: Int8) -> str | None:
        if backend.quantizer.outliers > _MAX_OUTLIERS:
            return f"it takes at most {_MAX_OUTLIERS} outliers. Give fewer, or use engine int-mm."
        return None

    def cast(self, backend: Int8, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None) -> Cast:
        return self._cast(backend.quantizer, x, dtype, cached_ones((x.shape[1],), x.device))

    def empty_cast(self, backend: Int8, x: Tensor) -> tuple[Tensor, Tensor]:
        from qrotary_bench.kernels.gpu.int8 import empty_int8

        return empty_int8(x, backend.quantizer.num_outliers(x.shape[1]))

    def linear(
        self, x: Tensor | Cast, weight: QuantizedWeight[Int8], bias: Tensor | None
    ) -> Tensor:
        if isinstance(x, Tensor):
            x = self.cast(weight.backend, x, x.dtype, None)
        (codes, scales), (outputs, inputs) = weight.packed, weight.shape
        count = weight.backend.quantizer.num_outliers(inputs)
        return self._matmul(x, count, pad(codes, 16, 16), outputs, scales, bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight[Int8]) -> Tensor:
        from qrotary_bench.kernels.gpu.decode import transposed

        (codes, scales), (outputs, inputs) = weight.packed, weight.shape
        quantizer = weight.backend.quantizer
        cast = self._cast(quantizer, grad, grad.dtype, scales)
        return self._matmul(
            cast, quantizer.num_outliers(outputs), transposed(codes), inputs, None, None
        )

    def _cast(
        self, quantizer: Int8Quantizer, x: Tensor, dtype: torch.dtype, before: Tensor
    ) -> Cast:
        from qrotary_bench.kernels.gpu.int8 import cast_int8

        count = quantizer.num_outliers(x.shape[1])
        parts = cast_int8(kernel_input(x), kernel_dtype(dtype), before, count)
        return Cast(*parts, x.shape[0], dtype)

    def _matmul(
        self,
        x: Cast,
        count: int,
        codes: Tensor,
        outputs: int,
        after: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        from qrotary_bench.kernels.gpu.int8 import Extras, rescale

        sums, extras = (
            torch._int_mm(x.codes, codes.t()),
            Extras.from_buffers(x.scales, x.codes, count),
        )
        bias, shape = None if bias is None else kernel_input(bias), (x.tokens, outputs)
        out = rescale(sums, extras, codes, after, bias, shape, kernel_dtype(x.dtype))
        return as_dtype(out, x.dtype)


class TritonMicro(TritonEngine["MicroBackend"]):
    """Emulates microscaling on a GPU with no GEMM for it: both operands are quantized and
    dequantized again, and cuBLAS multiplies them."""

    def supports(self, backend: Backend) -> bool:
        return isinstance(backend.quantizer, MicroQuantizer)

    def linear(
        self, x: Tensor, weight: QuantizedWeight[MicroBackend], bias: Tensor | None
    ) -> Tensor:
        return super().linear(self._fake_quantize(x, weight), weight, bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight[MicroBackend]) -> Tensor:
        from qrotary_bench.kernels.gpu.micro import recast

        matrix = Recast(weight.stored(), weight.backend.micro)
        values = as_dtype(recast(matrix, kernel_dtype(grad.dtype)), grad.dtype)
        return self._fake_quantize(grad, weight) @ values

    def _fake_quantize(self, x: Tensor, weight: QuantizedWeight[MicroBackend]) -> Tensor:
        from qrotary_bench.kernels.gpu.micro import fake_quantize

        return as_dtype(fake_quantize(weight.backend.micro, kernel_input(x)), x.dtype)


def _is_interpreted() -> bool:
    from qrotary_bench.kernels.gpu.launch import INTERPRETED

    return bool(INTERPRETED)


def fp8_granularity(backend: Backend) -> str | None:
    quantizer = backend.quantizer
    return quantizer.granularity if isinstance(quantizer, Fp8Quantizer) else None


def _dequantize(matrix: Coded, dtype: torch.dtype) -> Tensor:
    from qrotary_bench.kernels.gpu.decode import decode

    return as_dtype(decode(matrix, kernel_dtype(dtype)), dtype)


def _cast_fp8(
    quantizer: Fp8Quantizer,
    x: Tensor,
    dtype: torch.dtype,
    fp8: torch.dtype,
    window: AmaxWindow | None,
    factors: Tensor | None,
) -> Cast:
    from qrotary_bench.kernels.gpu.fp8 import DelayedScaling, cast_fp8

    state = None
    if window is not None:
        window.move_to(x.device)
        history, warm_up = window.history, len(window.history) * window.warm_up
        state = DelayedScaling(
            history if window.recording else None, window.scale, window.steps, warm_up
        )
    rule, by_row = _RULES[quantizer.rule], quantizer.granularity != "tensor"
    parts = cast_fp8(kernel_input(x), kernel_dtype(dtype), fp8, rule, by_row, factors, state)
    return Cast(*parts, x.shape[0], dtype)


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for a kernel to work in. Ours and bitsandbytes' have no float64."""
    return torch.float32 if dtype == torch.float64 else dtype


def kernel_input(x: Tensor) -> Tensor:
    return (x.float() if x.dtype == torch.float64 else x).contiguous()
