"""Gradient checkpointing of a model's blocks, with tiled MLPs and optionally offloaded inputs."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qrotary_bench.errors import InputError
from qrotary_bench.rotary.discovery import drop_input_gradients, find_blocks
from qrotary_bench.training.offloading import Offloader
from qrotary_bench.training.tiling import tile_blocks

_FUNCTION = "_gradient_checkpointing_func"
_Buffers = dict[tuple[nn.Module, str], Tensor | None]


def checkpoint_blocks(
    model: nn.Module,
    *,
    offload_activations: bool = False,
    master_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Turn on gradient checkpointing for a Hugging Face model, in place, as the commands do.

    Beyond what transformers does, a batch with many tokens runs each MLP and norm in tiles. Call
    this last, once the model is on its device, is rotated, and has any PEFT adapters.

    Args:
        model: A model that supports transformers' gradient checkpointing.
        offload_activations: Keep the blocks' inputs in pinned host memory until backward needs
            them, or on a CPU on disk.
        master_dir: The folder for those files, by default the system's temporary one.
    """
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise InputError(
            f"{type(model).__name__} does not have transformers' gradient checkpointing. Give a "
            "Hugging Face model that does, or wrap your blocks with torch.utils.checkpoint."
        )
    if master_dir and not offload_activations:
        raise InputError("master_dir is for offloaded activations. Add offload_activations=True.")
    if master_dir:
        Path(master_dir).expanduser().mkdir(parents=True, exist_ok=True)
    offloader = Offloader(master_dir) if offload_activations else None
    checkpoint_layers(model, offloader)
    functions = {m: vars(m)[_FUNCTION] for m in model.modules() if _FUNCTION in vars(m)}
    model.register_forward_pre_hook(functools.partial(_restore_functions, functions))
    tile_blocks(model, next(model.parameters()).device.type, small=offload_activations)


def _restore_functions(functions: dict[nn.Module, Any], *hook_arguments: Any) -> None:
    """Put our functions back: a `Trainer` turns checkpointing on again, with transformers' own."""
    for module, function in functions.items():
        setattr(module, _FUNCTION, function)


def checkpoint_layers(model: Any, offloader: Offloader | None = None) -> None:
    """Checkpoint a transformers model through its own method, which also turns KV caches off."""
    renamed = hasattr(model, "activation_checkpointing_enable")  # In transformers 5.
    enable = (
        model.activation_checkpointing_enable if renamed else model.gradient_checkpointing_enable
    )
    enable({"use_reentrant": False})
    drop_input_gradients(model)
    for module in model.modules():
        if hasattr(module, _FUNCTION) and (offloader or _buffers_of(module)):
            wrapper = functools.partial(_checkpoint, module, offloader, use_reentrant=False)
            setattr(module, _FUNCTION, wrapper)
    if offloader:
        offloader.num_blocks += len(find_blocks(model))


def checkpoint_block(block: nn.Module, offloader: Offloader | None = None) -> None:
    """Checkpoint any module. This wraps the call and not `forward`, which --compile replaces."""
    vars(block)["_call_impl"] = functools.partial(_call_block, block, offloader, block._call_impl)
    if offloader:
        offloader.num_blocks += 1


def offloading_checkpoint(
    offloader: Offloader | None, function: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    """Call `checkpoint`, and offload the first float argument. The blocks share the others."""
    x = next((a for a in args if isinstance(a, Tensor) and a.is_floating_point()), None)
    if offloader is None or x is None or not x.numel():
        return checkpoint(function, *args, **options)
    with offloader.saving(x):
        return checkpoint(function, *args, **options)


def _call_block(
    block: nn.Module, offloader: Offloader | None, call: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return call(*args, **kwargs)
    function = functools.partial(call, **kwargs)
    return _checkpoint(block, offloader, function, *args, use_reentrant=False)


def _checkpoint(
    module: nn.Module, offloader: Offloader | None, function: Any, /, *args: Any, **options: Any
) -> Any:
    """Checkpoint so that buffers update once: backward recomputes on copies of the old values.

    Restoring them afterwards would not do: an output may depend on them, as under spectral norm.
    """
    before, has_run = _clone(_buffers_of(module)), False

    def run(*inputs: Any, **keywords: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*inputs, **keywords)
        current = _buffers_of(module)
        _set_buffers(_clone(before))
        try:
            return function(*inputs, **keywords)
        finally:
            _set_buffers(current)

    # Backward stops above the lowest block that trains, so nothing below it need be kept.
    tensors = (*args, *module.parameters()) if offloader else ()
    is_reached = any(isinstance(each, Tensor) and each.requires_grad for each in tensors)
    return offloading_checkpoint(offloader if is_reached else None, run, *args, **options)


def _buffers_of(module: nn.Module) -> _Buffers:
    return {(each, n): buffer for each in module.modules() for n, buffer in each._buffers.items()}


def _clone(buffers: _Buffers) -> _Buffers:
    """Clone the buffers, keeping tied ones tied."""
    clones = {id(b): None if b is None else b.detach().clone() for b in buffers.values()}
    return {key: clones[id(buffer)] for key, buffer in buffers.items()}


def _set_buffers(buffers: _Buffers) -> None:
    for (module, name), buffer in buffers.items():
        module._buffers[name] = buffer
