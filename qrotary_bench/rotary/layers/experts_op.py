"""The products of one tensor of experts and of their adapters, as one autograd node.

Each gradient is written into one tensor, in which an expert that no token reached has zeros. So
neither the memory nor the set of gradients depends on the routing. No dense copy of a matrix is
saved, frozen or active: PEFT saves the whole tensor with the adapters merged in.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from qrotary_bench.backends.engines.base import Matrix
from qrotary_bench.machine import compat
from qrotary_bench.rotary.layers.low_rank_op import SCALE
from qrotary_bench.rotary.weights import frozen_op, shared_cast
from qrotary_bench.rotary.weights.dispatch import frozen_matrix
from qrotary_bench.rotary.weights.layout import Layout
from qrotary_bench.rotary.weights.weight import RotaryWeight


class _Routing(NamedTuple):
    rows: dict[int, slice]  # Of each expert that has any.
    layout: Layout
    dtype: torch.dtype


def multiply_experts(
    x: Tensor,
    counts: Sequence[int],
    weight: RotaryWeight,
    values: Tensor,
    biases: Tensor | None,
    down: Tensor,
    up: Tensor,
) -> Tensor:
    """`F.linear` of each expert's rows, with its matrix plus `SCALE * up[e] @ down[e]`.

    `x` is sorted by expert, and `counts` says how many rows each has. `values` is the layer's
    Parameter, which is read only while `weight` is active.
    """
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    rows = {expert: slice(*pair) for expert, pair in enumerate(bounds) if counts[expert]}
    frozen = {expert: frozen_matrix(weight, expert) for expert in rows if weight.frozen}
    routing = _Routing(rows, weight.layout, frozen_op.compute_dtype(x))
    active = None if weight.frozen else values
    return _AdaptedExperts.apply(x, active, biases, down, up, frozen, routing)


class _AdaptedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, active, biases, down, up, frozen, ctx.routing = inputs
        rows_of, layout, dtype = ctx.routing
        x, matrices = x.detach().to(dtype), () if active is None else layout.split(active)
        out, inner = x.new_empty(len(x), up.shape[1]), x.new_empty(len(x), down.shape[1])
        with compat.without_autocast():
            downs, ups = down.to(dtype), up.to(dtype)
            for expert, rows in rows_of.items():
                bias = None if biases is None else biases[expert].to(dtype)
                if active is None:
                    out[rows] = frozen_op.product(x[rows], frozen[expert], bias, dtype)
                else:
                    out[rows] = F.linear(x[rows], matrices[expert].to(dtype), bias)
                torch.mm(x[rows], downs[expert].t(), out=inner[rows])
                out[rows].addmm_(inner[rows], ups[expert].t(), alpha=SCALE)
        # Packed tensors are held only as saved ones, which checkpointing and sharding can drop.
        ctx.frozen = {e: (m.backend, len(m.packed), m.shape, m.scaling) for e, m in frozen.items()}
        packed = (tensor for matrix in frozen.values() for tensor in matrix.packed)
        ctx.save_for_backward(x, inner, active, biases, down, up, *packed)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, inner, active, biases, down, up, *packed = ctx.saved_tensors
        shared_cast.forget()
        (rows_of, layout, dtype), remaining, grad = ctx.routing, iter(packed), grad.contiguous()
        wanted = zip((x, active, biases, down, up), ctx.needs_input_grad, strict=False)
        grads: list[Any] = [torch.zeros_like(like) if needed else None for like, needed in wanted]
        x_grad, active_grad, bias_grad, down_grad, up_grad = grads
        matrices, matrix_grads = (
            () if t is None else layout.split(t) for t in (active, active_grad)
        )
        with compat.without_autocast():
            downs, ups = down.to(dtype), up.to(dtype)
            for expert, rows in rows_of.items():
                own = grad[rows]
                inner_grad = (own @ ups[expert]).mul_(SCALE)
                if up_grad is not None:
                    up_grad[expert] = (own.t() @ inner[rows]).mul_(SCALE)
                if down_grad is not None:
                    down_grad[expert] = inner_grad.t() @ x[rows]
                if bias_grad is not None:
                    bias_grad[expert] = own.sum(0)
                if active_grad is not None:
                    matrix_grads[expert].copy_(own.t() @ x[rows])
                if x_grad is None:
                    continue
                if active is None:
                    backend, count, shape, scaling = ctx.frozen[expert]
                    stored = tuple(itertools.islice(remaining, count))
                    matrix = Matrix(backend, stored, shape, scaling)
                    x_grad[rows] = frozen_op.input_grad(own, matrix)
                else:
                    x_grad[rows] = own @ matrices[expert].to(dtype)
                x_grad[rows].addmm_(inner_grad, downs[expert])
        return *grads, None, None
