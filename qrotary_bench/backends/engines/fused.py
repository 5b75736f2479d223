"""The `fused` engine: Numba kernels, the default on a CPU. Numba is imported at first use."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import (
    FP8_EMULATED,
    Emulated,
    EmulatedInt8,
    QuantizedWeight,
    recast_of,
)
from qrotary_bench.backends.fp8 import AmaxWindow
from qrotary_bench.backends.rounding import (
    Fp8Rounding,
    Int8Rounding,
    LlmInt8Rounding,
    MicroRounding,
    overall_scale,
)
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import import_problem

# oneDNN's integer GEMM, by whichever of torch's two routes is fast and exact on this CPU.


class IntegerGemm(NamedTuple):
    multiply: Callable[[Tensor, Tensor], Tensor]  # int8 (M, K) @ int8 (K, N) -> int32 or fp32
    levels: int  # The largest activation that it multiplies exactly.


@functools.cache
def integer_gemm() -> IntegerGemm | None:
    """None if this CPU or this build of torch has no fast route.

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
    ones, zeros = (
        a.new_ones(b.shape[1], dtype=torch.float32),
        a.new_zeros(b.shape[1], dtype=torch.long),
    )
    unsigned = (a + 64).view(torch.uint8)
    return torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, 64, weight, ones, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _is_exact(gemm: IntegerGemm) -> bool:
    a = torch.full((32, 64), gemm.levels, dtype=torch.int8, device="cpu")
    b = torch.full((64, 32), 127, dtype=torch.int8, device="cpu")
    b[:, 1], b[2, 3] = -127, 5  # Also shows a layout that is misread.
    try:
        expected = a.long() @ b.long()
        layouts = (b, b.t().contiguous().t())
        return all(torch.equal(gemm.multiply(a, layout).long(), expected) for layout in layouts)
    except (RuntimeError, NotImplementedError):
        return False


# The `fused` engine: Numba kernels, the default on a CPU. Numba is imported at first use.

_EMULATES = {
    Fp8Rounding: FP8_EMULATED,
    LlmInt8Rounding: (
        "Integer arithmetic is emulated: engine vendor times bitsandbytes' own matmul."
    ),
}
_ONEDNN = (
    "In fp32 the fused engine multiplies with oneDNN, which on this CPU is faster than the MKL "
    "that dense and the baselines use. A lead in speed is that, not the format."
)


class Fused(Emulated):
    """Decodes a tile of rows at a time, and multiplies in floating point."""

    name = "fused"
    stands_in_for_gpu = False

    def unavailable_reason(self, backend: Any, device: torch.device) -> str | None:
        return _problem(device)

    def runs_on(self, backend: Any, capability: tuple[int, int]) -> bool:
        return False

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        notes = _EMULATES.get(type(backend.rounding)), compat.onednn_beats_mkl() and _ONEDNN
        return " ".join(note for note in notes if note) or None

    def unpack(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        return _decoded(weight, dtype)

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        from qrotary_bench.kernels.cpu import float_matmul

        return float_matmul.linear(self.rounded_input(x, weight), weight.stored(), bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        from qrotary_bench.kernels.cpu import float_matmul

        matrix = recast_of(weight) or weight.stored()
        return float_matmul.input_grad(self.rounded_grad(grad, weight), matrix)

    def rounded_fp8(
        self, rounding: Fp8Rounding, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None
    ) -> Tensor:
        from qrotary_bench.kernels.cpu.float_matmul import round_to_fp8

        if rounding.span == "block":
            return rounding.rounded(x, dtype)
        return round_to_fp8(x, rounding.scale(x, dtype, window), dtype)

    def rounded_micro(self, rounding: MicroRounding, x: Tensor) -> Tensor:
        from qrotary_bench.kernels.cpu.float_matmul import round_rows

        return round_rows(rounding.micro, x, overall_scale(rounding.micro, x))


class FusedInt8(EmulatedInt8):
    """oneDNN's integer GEMM with a kernel on either side, or without VNNI a GEMM of our own."""

    name = "fused"
    stands_in_for_gpu = False

    def unavailable_reason(self, backend: Any, device: torch.device) -> str | None:
        problem = _problem(device)
        if problem is None and integer_gemm() is None:
            return "this CPU or this build of torch has no fast integer GEMM. Use engine auto."
        return problem

    def runs_on(self, backend: Any, capability: tuple[int, int]) -> bool:
        return False

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        if (gemm := integer_gemm()) and gemm.levels < 127:
            return "This CPU saturates at 8-bit activations, so they are rounded to 7 bits."
        return None

    def unpack(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        return _decoded(weight, dtype)

    def product(
        self, rounding: Int8Rounding, x: Tensor, before: Tensor, codes: Tensor, after: Tensor
    ) -> Tensor:
        from qrotary_bench.kernels.cpu import int8_matmul

        gemm = integer_gemm()
        # oneDNN misreads the strides of a matrix with one row or one column.
        if gemm is None or min(codes.shape) == 1:
            return super().product(rounding, x, before, codes, after)
        x = x.float().contiguous()
        largest = int8_matmul.column_amax(x) * before
        wide = largest.topk(rounding.count(len(codes)), sorted=False).indices
        levels, steps = int8_matmul.quantize_rows(x, before.index_fill(0, wide, 0.0), gemm.levels)
        outliers = int8_matmul.scaled_columns(x, wide, before)
        if gemm.levels == int8_matmul.LEVELS and int8_matmul.supports(len(x), codes):
            return int8_matmul.product(levels, steps, outliers, wide, codes, after)
        out = int8_matmul.rescaled(gemm.multiply(levels, codes), steps, after)
        return out.addmm_(outliers, codes[wide] * after)


def _problem(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "the fused kernels run only on a CPU. Use engine auto."
    return import_problem("numba")


def _decoded(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    from qrotary_bench.kernels.cpu import float_matmul

    return float_matmul.decode(weight.stored()).to(dtype)
