"""The `triton` engine, CUDA's default: our kernels cast and dequantize, and the vendors
multiply."""

from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import Cast, QuantizedWeight, as_dtype
from qrotary_bench.backends.engines.self_check import SelfChecked, slow_int8_note
from qrotary_bench.backends.fp8 import (
    E4M3,
    ROW_SCALES,
    AmaxWindow,
    matmul,
    msamp_scale,
    ones,
    te_block_scale,
    te_scale,
)
from qrotary_bench.backends.packed import cropped, padded
from qrotary_bench.backends.rounding import FP8_BLOCK, Fp8Rounding, Int8Rounding, MicroRounding
from qrotary_bench.kernels.coded import Coded, byte_table
from qrotary_bench.kernels.micro import Recast
from qrotary_bench.kernels.trial import triton_problem

# The `triton` engine, CUDA's default: our kernels cast and decode, and the vendors multiply.
#
# The kernels are imported at first use, as Triton may be missing.

_RULES: dict[Any, str] = {msamp_scale: "log2", te_scale: "exact", te_block_scale: "power"}
# A program of `int8_rescale` keeps the weights of all outlier channels in shared memory.
MOST_OUTLIERS = 64


class TritonEngine(SelfChecked):
    name = "triton"
    capability = (8, 0)
    stands_in_for_gpu = False  # On a CPU it would take the interpreter.

    def obstacle(self, backend: Any, device: torch.device) -> str | None:
        problem = triton_problem(device, self.capability, backend.engine == self.name)
        return problem or self.limit(backend)

    def limit(self, backend: Any) -> str | None:
        return None

    def runs_on(self, backend: Any, capability: tuple[int, int]) -> bool:
        return not self.limit(backend) and super().runs_on(backend, capability)

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        from qrotary_bench.kernels.gpu.launch import INTERPRETED

        if INTERPRETED:
            return "These times are those of Triton's interpreter, and say nothing about a GPU."
        return None

    def is_expected(self, backend: Any, device: torch.device) -> bool:
        return device.type != "cpu" or not triton_problem(device, self.capability, named=False)

    def unpack(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        stored = weight.stored()
        return _decoded(stored, dtype) if isinstance(stored, Coded) else stored.to(dtype)


class TritonDecoder(TritonEngine):
    """Weight-only formats: one launch decodes the matrix, for that call alone."""

    decodes_whole = True

    def supports(self, backend: Any) -> bool:
        return backend.coded and backend.rounding is None


class TritonFloats(TritonEngine):
    """16-bit formats need no kernel. They are served so that `--engine triton` can hold them."""

    def supports(self, backend: Any) -> bool:
        return not backend.coded and not backend.lossless

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        return "This format runs on torch's own cast and matmul, with no Triton kernel."


class TritonFp8(TritonEngine):
    """FP8 with a scale per tensor or per row, on `torch._scaled_mm`."""

    capability = (8, 9)
    makes_casts = traces_casts = True

    def supports(self, backend: Any) -> bool:
        return _span(backend) in ("tensor", "row")

    def units(self, backend: Any) -> tuple[str, ...]:
        return ("fp8",) * 2

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        return super().caveat(backend, device) or (ROW_SCALES if _span(backend) == "row" else None)

    def cast(self, backend: Any, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None) -> Cast:
        return _cast_fp8(backend.rounding, x, dtype, E4M3, window, None)

    def traced_cast(self, backend: Any, x: Tensor) -> Cast:
        codes, scales = backend.rounding.cast(x, E4M3)
        return Cast(codes, scales, x.shape[0], x.dtype)

    def traced_grad(self, grad: Tensor, weight: QuantizedWeight) -> Cast:
        inverse, rounding = weight.packed[1], weight.backend.rounding
        values = grad * inverse if inverse.dim() else grad
        codes, scales = rounding.cast(values, rounding.grad_dtype)
        return Cast(codes, scales, grad.shape[0], grad.dtype)

    def linear(self, x: Tensor | Cast, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        if isinstance(x, Tensor):
            x = self.cast(weight.backend, x, x.dtype, weight.input_window)
        codes, inverse = weight.packed
        own = x.scales if inverse.dim() else x.scales[0]
        left, right = x.codes.view(E4M3), codes.view(E4M3)
        return matmul(left, own, right, inverse, x.dtype, bias, fast_sums=True)

    def input_grad(self, grad: Tensor | Cast, weight: QuantizedWeight) -> Tensor:
        from qrotary_bench.kernels.gpu.decode import transposed

        (codes, inverse), rounding = weight.packed, weight.backend.rounding
        fp8, factors = rounding.grad_dtype, inverse if inverse.dim() else None
        if isinstance(grad, Tensor):
            grad = _cast_fp8(rounding, grad, grad.dtype, fp8, weight.grad_window, factors)
        columns = transposed(codes).view(E4M3)
        if factors is None:
            own = grad.scales[0]
        else:
            own, inverse = grad.scales, ones((columns.shape[0],), codes.device)
        out = matmul(grad.codes.view(fp8), own, columns, inverse, grad.dtype)
        return cropped(out, grad.tokens, weight.shape[1])


class TritonFp8Blocks(TritonEngine):
    """FP8 with scales by block. Both operands are rounded, and then decoded again."""

    def supports(self, backend: Any) -> bool:
        return _span(backend) == "block"

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        note = "It multiplies in the compute dtype: the rounding is FP8's, the time is not."
        return super().caveat(backend, device) or note

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        return super().linear(self._rounded(x, weight.backend.rounding), weight, bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        return super().input_grad(self._rounded(grad, weight.backend.rounding), weight)

    def _rounded(self, x: Tensor, rounding: Fp8Rounding) -> Tensor:
        whole = padded(x, 1, FP8_BLOCK)
        cast = _cast_fp8(rounding, whole.view(-1, FP8_BLOCK), x.dtype, E4M3, None, None)
        shape, table = (whole.shape[0], whole.shape[1]), byte_table(E4M3, x.device)
        values = _decoded(Coded(cast.codes, table, cast.scales, shape, FP8_BLOCK), x.dtype)
        return values[:, : x.shape[1]]


class TritonInt8(TritonEngine):
    """int8 on `torch._int_mm`."""

    makes_casts = True

    def supports(self, backend: Any) -> bool:
        return isinstance(backend.rounding, Int8Rounding)

    def units(self, backend: Any) -> tuple[str, ...]:
        return ("int8",) * 2

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        notes = super().caveat(backend, device), slow_int8_note(device)
        return " ".join(filter(None, notes)) or None

    def limit(self, backend: Any) -> str | None:
        if backend.rounding.outliers > MOST_OUTLIERS:
            return f"it takes at most {MOST_OUTLIERS} outliers. Give fewer, or use engine int-mm."
        return None

    def cast(self, backend: Any, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None) -> Cast:
        return self._cast(backend.rounding, x, dtype, ones((x.shape[1],), x.device))

    def empty_cast(self, backend: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        from qrotary_bench.kernels.gpu.int8 import empty_int8

        return empty_int8(x, backend.rounding.count(x.shape[1]))

    def linear(self, x: Tensor | Cast, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        if isinstance(x, Tensor):
            x = self.cast(weight.backend, x, x.dtype, None)
        (codes, scales), (outputs, inputs) = weight.packed, weight.shape
        count = weight.backend.rounding.count(inputs)
        return self._product(x, count, padded(codes, 16, 16), outputs, scales, bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        from qrotary_bench.kernels.gpu.decode import transposed

        (codes, scales), (outputs, inputs) = weight.packed, weight.shape
        rounding = weight.backend.rounding
        cast = self._cast(rounding, grad, grad.dtype, scales)
        return self._product(cast, rounding.count(outputs), transposed(codes), inputs, None, None)

    def _cast(self, rounding: Int8Rounding, x: Tensor, dtype: torch.dtype, before: Tensor) -> Cast:
        from qrotary_bench.kernels.gpu.int8 import cast_int8

        count = rounding.count(x.shape[1])
        return Cast(*cast_int8(readable(x), kernel_dtype(dtype), before, count), x.shape[0], dtype)

    def _product(
        self,
        x: Cast,
        count: int,
        codes: Tensor,
        outputs: int,
        after: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        from qrotary_bench.kernels.gpu.int8 import Extras, rescaled

        sums, extras = torch._int_mm(x.codes, codes.t()), Extras.of(x.scales, x.codes, count)
        bias, shape = None if bias is None else readable(bias), (x.tokens, outputs)
        return as_dtype(
            rescaled(sums, extras, codes, after, bias, shape, kernel_dtype(x.dtype)), x.dtype
        )


def _span(backend: Any) -> str | None:
    return backend.rounding.span if isinstance(backend.rounding, Fp8Rounding) else None


def _decoded(matrix: Coded, dtype: torch.dtype) -> Tensor:
    from qrotary_bench.kernels.gpu.decode import decode

    return as_dtype(decode(matrix, kernel_dtype(dtype)), dtype)


def _cast_fp8(
    rounding: Fp8Rounding,
    x: Tensor,
    dtype: torch.dtype,
    fp8: torch.dtype,
    window: AmaxWindow | None,
    factors: Tensor | None,
) -> Cast:
    from qrotary_bench.kernels.gpu.fp8 import Window, cast_fp8

    state = None
    if window is not None:
        window.move_to(x.device)
        history, warm_up = window.history, len(window.history) * window.warm_up
        state = Window(history if window.recording else None, window.scale, window.steps, warm_up)
    rule, by_row = _RULES[rounding.rule], rounding.span != "tensor"
    parts = cast_fp8(readable(x), kernel_dtype(dtype), fp8, rule, by_row, factors, state)
    return Cast(*parts, x.shape[0], dtype)


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    """The kernels have no float64."""
    return torch.float32 if dtype == torch.float64 else dtype


def readable(x: Tensor) -> Tensor:
    return (x.float() if x.dtype == torch.float64 else x).contiguous()


# The `triton` engine for microscaled operands, on a GPU that has no product for them.


class TritonMicro(TritonEngine):
    """Kernels round both operands and widen them again, and cuBLAS multiplies them."""

    def supports(self, backend: Any) -> bool:
        return isinstance(backend.rounding, MicroRounding)

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        return super().linear(self._rounded(x, weight), weight, bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        from qrotary_bench.kernels.gpu.micro import recast

        matrix = Recast(weight.stored(), weight.backend.rounding.micro)
        values = as_dtype(recast(matrix, kernel_dtype(grad.dtype)), grad.dtype)
        return self._rounded(grad, weight) @ values

    def _rounded(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        from qrotary_bench.kernels.gpu.micro import rounded

        return as_dtype(rounded(weight.backend.rounding.micro, readable(x)), x.dtype)
