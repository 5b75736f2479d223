"""An active linear layer in FP8, by torchao's `rowwise` recipe.

All three matmuls take E4M3 operands, each scaled along the axis that is not summed over. No scale
depends on an earlier step, so the compiler traces the casts by row and fuses them with their
neighbours. A cast by column must see every row first, and is a kernel of ours. Backward keeps one
byte per input value, or the input itself if a LoRA adapter keeps that anyway. The Parameter stays
in its own dtype.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from qrotary_bench.backends import fp8
from qrotary_bench.backends.engines.triton import kernel_dtype, kernel_input
from qrotary_bench.backends.formats.fp8 import Fp8Rowwise
from qrotary_bench.backends.fp8 import E4M3, Fp8Quantizer, te_block_scale
from qrotary_bench.kernels.trial import self_check_failure
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import gpu_unavailable_reason
from qrotary_bench.rotary.weights.gradients import ScaledTensor
from qrotary_bench.rotary.weights.ops import OPS, define_op

_QUANTIZER = Fp8Quantizer(te_block_scale, "row", grad_dtype=E4M3)
_Operand = Sequence[Tensor]  # The codes, and each row's inverse scale.


def has_fp8_gemm(device: torch.device) -> bool:
    return compat.HAS_SCALED_MM and gpu_unavailable_reason(device, (8, 9)) is None


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    engine: str,
    save_input: bool,
    traced: bool,
) -> Tensor:
    """Compute `F.linear` in `dtype` for a 2-D `x`. With `save_input`, backward saves `x` itself.

    Under the `triton` engine, a CPU runs a GPU's kernels in the interpreter.
    """
    kernels = _kernels_work("triton" if engine == "triton" else "auto", x.device)
    recipe = _Recipe(dtype, kernels or has_fp8_gemm(x.device), kernels, traced)
    if traced:  # The compiler fuses this into whatever computes `x`, which halves what is read.
        x = x.to(dtype)
    if torch.is_grad_enabled():
        return _ActiveLinear.apply(x, weight, bias, recipe, save_input)
    return recipe.matmul(recipe.by_row(x), recipe.by_row(weight), bias, True)


class _Recipe(NamedTuple):
    dtype: torch.dtype
    fp8_gemm: bool  # Otherwise the matmul is emulated.
    kernels: bool  # Otherwise the casts are plain torch.
    traced: bool  # Whether it runs under `torch.compile`.

    def by_row(self, x: Tensor) -> _Operand:
        """Quantize `x` with a scale per row. The codes may be padded with columns of zeros."""
        if self.kernels and x.stride(1) != 1:
            cast = OPS.transposed_cast if self.traced else _transposed_cast
            return cast(x.t(), self.dtype)
        if self.traced or not self.kernels:
            codes, scales = _QUANTIZER.cast(x.to(self.dtype), E4M3)
            return codes.contiguous(), scales
        from qrotary_bench.kernels.gpu.fp8 import cast_fp8

        codes, scales = cast_fp8(kernel_input(x), kernel_dtype(self.dtype), E4M3, "power", True)
        return codes.view(E4M3), scales

    def matmul(
        self, a: _Operand, b: _Operand, bias: Tensor | None = None, forward: bool = False
    ) -> Tensor:
        """Compute `a @ b.T + bias`. A `forward` uses the fast accumulator."""
        bias = None if bias is None else bias.detach().to(self.dtype)
        multiply = OPS.fp8_product if self.traced else _matmul
        return multiply(*a, *b, bias, self.dtype, self.fp8_gemm, forward)


class _ActiveLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, recipe: _Recipe, save_input: bool
    ) -> Tensor:
        ctx.recipe = recipe
        saved = [x] if save_input else recipe.by_row(x.t()) if ctx.needs_input_grad[1] else []
        ctx.save_for_backward(weight, *saved)
        return recipe.matmul(recipe.by_row(x), recipe.by_row(weight), bias, True).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *saved), recipe, grad = ctx.saved_tensors, ctx.recipe, grad.contiguous()
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x_grad = weight_grad = None
        if needs_x:  # Casting the weight again is cheaper than keeping a copy of it.
            x_grad = recipe.matmul(recipe.by_row(grad), recipe.by_row(weight.t()))
        if needs_weight:
            inputs = saved if len(saved) == 2 else recipe.by_row(saved[0].t())
            weight_grad = recipe.matmul(recipe.by_row(grad.t()), inputs)
        return x_grad, weight_grad, grad.sum(0) if needs_bias else None, None, None


def _transposed_cast(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    from qrotary_bench.kernels.gpu.fp8 import cast_transposed

    codes, scales = cast_transposed(kernel_input(x), kernel_dtype(dtype))
    return codes.view(E4M3), scales


def _fake_transposed_cast(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, columns = x.shape
    codes = x.new_empty(columns, (rows + 15) // 16 * 16, dtype=E4M3)
    return codes, x.new_empty(columns, dtype=torch.float32)


def _matmul(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, *rest: Any) -> Tensor:
    bias, dtype, fp8_gemm, forward = rest
    with compat.without_autocast():
        if fp8_gemm:
            return fp8.matmul(a, a_scales, b, b_scales, dtype, bias, fast_accum=forward)
        one = fp8.cached_ones((), a.device)
        left, right = (
            ScaledTensor(codes, one).dequantize().mul_(scales[:, None]).to(dtype)
            for codes, scales in ((a, a_scales), (b, b_scales))
        )
        return F.linear(left, right, bias)


def _fake_matmul(a: Tensor, a_scales: Any, b: Tensor, *rest: Any) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=rest[2])


@functools.cache
def _kernels_work(engine: str, device: torch.device) -> bool:
    """Check the Triton kernels of a frozen `fp8-rowwise` layer, and the transposing cast."""
    if Fp8Rowwise(engine=engine).unavailable_reason("triton", device):
        return False
    return self_check_failure(functools.partial(_compare_casts, device), "plain torch") is None


def _compare_casts(device: torch.device) -> list[tuple[float, float]]:
    x = torch.randn(37, 272, generator=torch.Generator().manual_seed(0)).to(device).t()
    casts = (_Recipe(torch.bfloat16, True, kernels, False).by_row(x) for kernels in (True, False))
    ours, exact = (codes.float()[:, :37] * scales[:, None] for codes, scales in casts)
    return [(((ours - exact).norm() / exact.norm()).item(), 1e-6)]


if compat.HAS_CUSTOM_OP:
    _OPERANDS = "Tensor a, Tensor a_scales, Tensor b, Tensor b_scales, Tensor? bias"
    _OPTIONS = "ScalarType dtype, bool fp8_gemm, bool forward"
    define_op(f"fp8_product({_OPERANDS}, {_OPTIONS}) -> Tensor", _matmul, _fake_matmul)
    _SCHEMA = "transposed_cast(Tensor x, ScalarType dtype) -> (Tensor, Tensor)"
    define_op(_SCHEMA, _transposed_cast, _fake_transposed_cast)
    torch.compiler.allow_in_graph(fp8_linear)
