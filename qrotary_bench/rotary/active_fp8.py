"""An active linear in FP8, as MS-AMP's `FP8Linear` trains.

The weight and the input are E4M3, the output gradient E5M2 and the weight gradient E4M3. Backward
keeps one byte per input value. The Parameter stays in its own dtype, as the master of the update.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qrotary_bench import compat
from qrotary_bench.backends.fp8 import cast, gemm
from qrotary_bench.backends.fp8.cast import E4M3, E5M2, msamp_scale
from qrotary_bench.backends.fp8.window import Scaling, current_scale
from qrotary_bench.backends.requirements import gpu_problem
from qrotary_bench.kernels.coded import byte_table


class Scaled(NamedTuple):
    """A narrow tensor and the factor that restores its values."""

    codes: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, x: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> "Scaled":
        scale = current_scale(x, msamp_scale, dtype) if scale is None else scale
        return cls(cast.encode(x, scale, dtype), scale.reciprocal())

    def values(self) -> Tensor:
        if self.codes.element_size() > 1 or self.codes.is_cuda:
            return self.codes.float().mul_(self.inverse)
        # On a CPU a look-up is several times faster than torch's own cast from FP8.
        table = byte_table(self.codes.dtype, self.codes.device) * self.inverse
        return table[self.codes.view(torch.uint8).int()]

    def t(self) -> "Scaled":
        return Scaled(self.codes.t(), self.inverse)


class PackedGrad:
    """A weight gradient held in E4M3, for an optimizer that sets one as `parameter.packed_grad`.

    Every other optimizer, and clipping, read `.grad`, which must have the Parameter's dtype.
    """

    def __init__(self) -> None:
        self.total: Scaled | None = None

    def add(self, grad: Tensor) -> None:
        self.total = Scaled.of(grad if self.total is None else self.total.values() + grad, E4M3)

    def take(self, dense: Tensor | None) -> Tensor | None:
        """The gradient so far, plus any that reached `.grad` by another path. It is then spent."""
        total, self.total = self.total, None
        if total is None:
            return dense
        return total.values() if dense is None else total.values().add_(dense)


def has_fp8_gemm(device: torch.device) -> bool:
    return compat.HAS_SCALED_MM and gpu_problem(device, (8, 9)) is None


class ActiveFp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, scaling: Scaling
    ) -> Tensor:
        ctx.transposed, ctx.scaling = transposed, scaling
        ctx.packed_grad = getattr(weight, "packed_grad", None)
        inputs = Scaled.of(x, E4M3, scaling.input.scale_for(x))
        ctx.save_for_backward(*inputs, weight)
        out = _matmul(inputs, Scaled.of(weight.t() if transposed else weight, E4M3), x.dtype)
        return (out if bias is None else out.add_(bias)).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, inverse, weight = ctx.saved_tensors
        inputs, grads = (
            Scaled(codes, inverse),
            Scaled.of(grad, E5M2, ctx.scaling.grad.scale_for(grad)),
        )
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
        return x_grad, weight_grad, grad.sum(0) if needs_bias else None, None, None


def _matmul(a: Scaled, b: Scaled, dtype: torch.dtype) -> Tensor:
    """`a @ b.T`."""
    if has_fp8_gemm(a.codes.device):
        return gemm.matmul(*a, *b, dtype)
    with compat.without_autocast():
        return a.values().to(dtype) @ b.values().to(dtype).t()
