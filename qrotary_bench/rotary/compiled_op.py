"""The frozen op as `torch.compile` sees it.

The compiler looks inside an `autograd.Function`, and then saves the unpacked weight for backward.
A custom op is opaque. Its arguments must be plain, so a backend travels as a key.
"""

from typing import Any

import torch
from torch import Tensor

from qrotary_bench import compat
from qrotary_bench.backends.base import Backend
from qrotary_bench.rotary import frozen_op

_BACKENDS: dict[str, Backend] = {}


def key_for(backend: Backend) -> str:
    """Equal backends share a key, so that all blocks share one compiled graph."""
    key = repr(backend)
    known = _BACKENDS.setdefault(key, backend)
    if known is not backend and known != backend:
        key = f"{key}@{id(backend)}"
        _BACKENDS[key] = backend
    return key


def frozen_linear(
    x: Tensor, bias: Tensor | None, packed: list[Tensor], key: str, rows: int, columns: int
) -> Tensor:
    out = frozen_op.forward(_BACKENDS[key], x, tuple(packed), (rows, columns), bias, None)
    return out.contiguous()


def frozen_input_grad(
    grad: Tensor, packed: list[Tensor], key: str, rows: int, columns: int
) -> Tensor:
    out = frozen_op.backward(_BACKENDS[key], grad, tuple(packed), (rows, columns), None)
    return out.contiguous()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, bias, packed, *ctx.layout = inputs
    ctx.trains_bias = bias is not None and bias.requires_grad
    ctx.save_for_backward(*packed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    packed = list(ctx.saved_tensors)
    x_grad = torch.ops.qrotary_bench.frozen_input_grad(grad, packed, *ctx.layout)
    return x_grad, grad.sum(0) if ctx.trains_bias else None, [None] * len(packed), None, None, None


if compat.HAS_CUSTOM_OP:
    _linear, _input_grad = (
        torch.library.custom_op(f"qrotary_bench::{op.__name__}", op, mutates_args=())
        for op in (frozen_linear, frozen_input_grad)
    )
    _linear.register_fake(lambda x, *rest: x.new_empty(x.shape[0], rest[-2]))
    _input_grad.register_fake(lambda grad, *rest: grad.new_empty(grad.shape[0], rest[-1]))
    _linear.register_autograd(_backward, setup_context=_save)
