"""The frozen op with an adapter. As one node, it adds the adapter's share in place, to the output
and to the input's gradient. q, k and v narrow their input once, and save that one between them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qrotary_bench.backends.engines.base import Matrix, as_dtype
from qrotary_bench.machine import compat
from qrotary_bench.rotary.weights import frozen_op, shared_cast
from qrotary_bench.rotary.weights.shared_cast import as_matrix

SCALE = 2  # LoRA's alpha over the rank.


def multiply_adapted(
    x: Tensor, weight: Matrix, bias: Tensor | None, down: Tensor, up: Tensor, dtype: torch.dtype
) -> Tensor:
    """`F.linear` in `dtype`, with `weight + SCALE * up @ down`."""
    if torch.is_grad_enabled():
        return _AdaptedLinear.apply(x, bias, down, up, weight, dtype)
    return _forward(x, bias, down, up, weight, dtype)[0]


def _forward(
    x: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, weight: Matrix, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the input in `dtype`, and the adapter's narrow middle."""
    x = shared_cast.narrowed(x, dtype, down)
    out = frozen_op.product(x, weight, bias, dtype).contiguous()
    with compat.without_autocast():
        inner = as_matrix(x) @ as_dtype(down, dtype).t()
        as_matrix(out).addmm_(inner, as_dtype(up, dtype).t(), alpha=SCALE)
    return out, x, inner


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _, _, down, up, weight, _ = inputs
        ctx.backend, packed, ctx.shape, ctx.scaling = weight
        out, x, inner = _forward(*inputs)
        ctx.save_for_backward(x, inner, down, up, *packed)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_guarded_backward if torch.is_grad_enabled() else _backward)(ctx, grad)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, inner, down, up, *packed = ctx.saved_tensors
    shared_cast.forget()
    needs_x, needs_bias, needs_down, needs_up = ctx.needs_input_grad[:4]
    rows, dtype, x_grad = as_matrix(grad), grad.dtype, None
    with compat.without_autocast():
        inner_grad = (rows @ as_dtype(up, dtype)).mul_(SCALE)
        up_grad = (rows.t() @ inner).mul_(SCALE) if needs_up else None
        down_grad = inner_grad.t() @ as_matrix(x) if needs_down else None
        if needs_x:
            weight = Matrix(ctx.backend, tuple(packed), ctx.shape, ctx.scaling)
            x_grad = frozen_op.input_grad(rows, weight).addmm_(inner_grad, as_dtype(down, dtype))
            x_grad = x_grad.view(x.shape)
    return x_grad, rows.sum(0) if needs_bias else None, down_grad, up_grad, None, None


_guarded_backward = once_differentiable(_backward)
