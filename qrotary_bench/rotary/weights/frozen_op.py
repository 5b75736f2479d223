"""The one frozen op. It saves the packed tensors for backward, and neither the input nor a dense
weight, which autograd would keep if we unpacked and called `F.linear`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qrotary_bench.backends.engines.base import Matrix
from qrotary_bench.machine import compat
from qrotary_bench.rotary.weights import shared_cast
from qrotary_bench.rotary.weights.shared_cast import as_matrix


def compute_dtype(x: Tensor) -> torch.dtype:
    """What `F.linear` would compute in, under autocast or not."""
    dtype = compat.autocast_dtype(x.device)
    return x.dtype if dtype is None or x.dtype == torch.float64 else dtype


def multiply(x: Tensor, weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`F.linear` in `dtype`. Reshaping and casting happen inside, so autograd gets one node."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _FrozenLinear.apply(x, bias, weight, dtype)
    return product(x, weight, bias, dtype)


def product(x: Tensor, weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The same, outside autograd."""
    backend, packed, shape, scaling = weight
    *leading, features = x.shape
    if features != shape[1]:  # The kernels do not check bounds.
        raise RuntimeError(f"The layer takes {shape[1]} features, but its input has {features}.")
    if 0 in leading or x.is_meta:
        return x.new_empty(*leading, shape[0], dtype=dtype)
    with compat.without_autocast():
        cast = shared_cast.cast_input(x, dtype, backend, scaling, packed[0])
        bias = None if bias is None else bias.detach().to(dtype)
        out = backend.linear(cast, packed, shape, bias, scaling)
    # Autograd forbids in-place changes to an output that is a view.
    return (out if len(leading) == 1 else out.view(*leading, shape[0])).detach()


def input_grad(grad: Tensor, weight: Matrix) -> Tensor:
    """For a 2-D `grad`."""
    backend, packed, shape, scaling = weight
    if grad.shape[0] == 0 or grad.is_meta:  # `len` would fix the size in a compiled graph.
        return grad.new_empty(grad.shape[0], shape[1])
    with compat.without_autocast():
        return backend.input_grad(grad, packed, shape, scaling)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, weight: Matrix, dtype: torch.dtype
    ) -> Tensor:
        ctx.backend, packed, ctx.shape, ctx.scaling = weight
        ctx.save_for_backward(*packed)
        return product(x, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # The decorator matters only under `create_graph`, and costs as much as a launch.
        return (_guarded_backward if torch.is_grad_enabled() else _backward)(ctx, grad)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd itself brings each gradient to the dtype of its input."""
    packed, inputs = ctx.saved_tensors, ctx.shape[1]  # Checkpointing allows one read.
    shared_cast.forget()
    leading, rows, x_grad = grad.shape[:-1], as_matrix(grad), None
    needs_x, needs_bias = ctx.needs_input_grad[:2]
    if needs_x:
        x_grad = input_grad(rows, Matrix(ctx.backend, packed, ctx.shape, ctx.scaling))
        x_grad = x_grad if len(leading) == 1 else x_grad.view(*leading, inputs)
    return x_grad, rows.sum(0) if needs_bias else None, None, None


_guarded_backward = once_differentiable(_backward)
