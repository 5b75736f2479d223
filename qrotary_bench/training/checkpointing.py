"""Checkpointing under which a forward updates its buffers once, as it does without."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qrotary_bench.rotary.plan.guards import drop_input_gradients

_Buffers = dict[tuple[nn.Module, str], Tensor | None]


def checkpoint_layers(model: Any, switch: str) -> None:
    """Through the method `switch` of a transformers model, since that also turns caches off."""
    getattr(model, switch)({"use_reentrant": False})
    drop_input_gradients(model)
    for module in model.modules():
        if hasattr(module, "_gradient_checkpointing_func") and _buffers_of(module):
            own = functools.partial(_checkpoint, module, use_reentrant=False)
            module._gradient_checkpointing_func = own


def checkpoint_block(block: nn.Module) -> None:
    # Round the call and not `forward`, which --compile replaces.
    vars(block)["_call_impl"] = functools.partial(_called, block, block._call_impl)


def _called(block: nn.Module, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return call(*args, **kwargs)
    return _checkpoint(block, functools.partial(call, **kwargs), *args, use_reentrant=False)


def _checkpoint(module: nn.Module, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Backward recomputes on copies of the buffers as the forward found them.

    Restoring them afterwards would not do: an output may depend on them, as under spectral norm.
    """
    found, has_run = _copies(_buffers_of(module)), False

    def run(*inputs: Any, **keywords: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*inputs, **keywords)
        current = _buffers_of(module)
        _put(_copies(found))
        try:
            return function(*inputs, **keywords)
        finally:
            _put(current)

    return checkpoint(run, *args, **options)


def _buffers_of(module: nn.Module) -> _Buffers:
    return {(each, n): buffer for each in module.modules() for n, buffer in each._buffers.items()}


def _copies(buffers: _Buffers) -> _Buffers:
    """Ties hold among them."""
    made = {id(b): None if b is None else b.detach().clone() for b in buffers.values()}
    return {place: made[id(buffer)] for place, buffer in buffers.items()}


def _put(buffers: _Buffers) -> None:
    for (module, name), buffer in buffers.items():
        module._buffers[name] = buffer
