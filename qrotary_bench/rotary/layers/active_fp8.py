"""An active linear in FP8, as MS-AMP's `FP8Linear` trains.

The weight and the input are E4M3, the output gradient E5M2 and the weight gradient E4M3. Backward
keeps one byte per input value, or the input itself if an adapter keeps that anyway. The Parameter
stays in its own dtype, as the master of the update.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qrotary_bench.backends.fp8 import gemm
from qrotary_bench.backends.fp8.cast import E4M3, E5M2
from qrotary_bench.backends.fp8.window import Scaling
from qrotary_bench.machine import compat
from qrotary_bench.machine.requirements import gpu_problem
from qrotary_bench.rotary.weights.scaled import Scaled


def has_fp8_gemm(device: torch.device) -> bool:
    return compat.HAS_SCALED_MM and gpu_problem(device, (8, 9)) is None


class ActiveFp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transposed: bool,
        scaling: Scaling,
        keep_input: bool,
    ) -> Tensor:
        ctx.transposed, ctx.scaling = transposed, scaling
        ctx.packed_grad = getattr(weight, "packed_grad", None)
        scale = scaling.input.scale_for(x)
        inputs = Scaled.of(x, E4M3, scale)
        ctx.save_for_backward(*((x, scale.clone()) if keep_input else inputs), weight)
        out = _matmul(inputs, Scaled.of(weight.t() if transposed else weight, E4M3), x.dtype)
        return (out if bias is None else out.add_(bias)).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, factor, weight = ctx.saved_tensors
        inputs = Scaled(x, factor) if x.dtype == E4M3 else Scaled.of(x, E4M3, factor)
        grads = Scaled.of(grad, E5M2, ctx.scaling.grad.scale_for(grad))
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x_grad = weight_grad = None
        if needs_x:  # Casting the weight again is cheaper than keeping a copy of it.
            columns = Scaled.of(weight if ctx.transposed else weight.t(), E4M3)
            x_grad = _matmul(grads, columns, grad.dtype)
        if needs_weight:
            left, right = (inputs, grads) if ctx.transposed else (grads, inputs)
            exact = _matmul(left.t(), right.t(), grad.dtype)
            if ctx.packed_grad is None:
                weight_grad = Scaled.of(exact, E4M3).values().to(weight.dtype)
            else:
                ctx.packed_grad.add(exact)
        return x_grad, weight_grad, grad.sum(0) if needs_bias else None, None, None, None


def _matmul(a: Scaled, b: Scaled, dtype: torch.dtype) -> Tensor:
    """`a @ b.T`."""
    if has_fp8_gemm(a.codes.device):
        return gemm.matmul(*a, *b, dtype)
    with compat.without_autocast():
        return a.values().to(dtype) @ b.values().to(dtype).t()
