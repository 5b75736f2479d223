"""The one frozen op. It saves the packed tensors for backward, and neither the input nor a dense
weight, which autograd would keep if we unpacked and called `F.linear`."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qrotary_bench import compat
from qrotary_bench.backends.base import Backend, Packed, Shape
from qrotary_bench.backends.fp8.window import Scaling


def as_operands(x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`x` as a matrix, and both in the dtype that `F.linear` would compute in under autocast."""
    dtype = compat.autocast_dtype(x.device)
    dtype = x.dtype if dtype is None or x.dtype == torch.float64 else dtype
    return x.reshape(-1, x.shape[-1]).to(dtype), None if bias is None else bias.to(dtype)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if compat.autocast_dtype(device) is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def forward(
    backend: Backend,
    x: Tensor,
    packed: Packed,
    shape: Shape,
    bias: Tensor | None,
    scaling: Scaling | None,
) -> Tensor:
    if x.shape[1] != shape[1]:  # The kernels do not check bounds.
        raise RuntimeError(f"The layer takes {shape[1]} features, but its input has {x.shape[1]}.")
    if not len(x) or x.is_meta:
        return x.new_empty(len(x), shape[0])
    with without_autocast(x.device):
        # Autograd forbids in-place changes to an output that is a view.
        return backend.linear(x.detach(), packed, shape, bias, scaling).detach()


def backward(
    backend: Backend, grad: Tensor, packed: Packed, shape: Shape, scaling: Scaling | None
) -> Tensor:
    if not len(grad) or grad.is_meta:
        return grad.new_empty(len(grad), shape[1])
    with without_autocast(grad.device):
        return backend.input_grad(grad.detach(), packed, shape, scaling)


class FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        backend: Backend,
        shape: Shape,
        scaling: Scaling | None,
        *packed: Tensor,
    ) -> Tensor:
        ctx.backend, ctx.shape, ctx.scaling = backend, shape, scaling
        ctx.save_for_backward(*packed)
        return forward(backend, x, packed, shape, bias, scaling)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        packed = ctx.saved_tensors  # Checkpointing allows one read.
        needs_x, needs_bias = ctx.needs_input_grad[:2]
        return (
            backward(ctx.backend, grad, packed, ctx.shape, ctx.scaling) if needs_x else None,
            grad.sum(0) if needs_bias else None,
            *[None] * (3 + len(packed)),
        )
