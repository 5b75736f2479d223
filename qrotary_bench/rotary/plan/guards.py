"""Set-ups around a model that would silently break a rotation, or silently slow it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.rotary.layers.module import RotaryModule
from qrotary_bench.rotary.weights.placeholder import parallel_error

_WRAPPERS = {
    "DataParallel",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "FSDPModule",
    "DeepSpeedEngine",
}


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"rotate() takes an nn.Module, not {type(model).__name__}. To load a model by name, "
            "use load_rotary()."
        )
    for module in model.modules():
        if isinstance(module, RotaryModule):
            raise InputError("This model already rotates. Call unwrap() on its rotation first.")
        for cls in type(module).__mro__:
            if cls.__name__ in _WRAPPERS:
                raise parallel_error(cls.__name__)
    for name, parameter in model.named_parameters():
        if parameter.is_meta or isinstance(parameter, nn.UninitializedParameter):
            raise InputError(f"{name} has no values yet. Load the weights, or use load_rotary().")


def check_in_place(model: nn.Module, trained: Mapping[str, nn.Parameter]) -> None:
    present = set(model.parameters())
    for name, parameter in trained.items():
        if parameter not in present:
            raise InputError(
                f"{name} was replaced after the rotation began, as resize_token_embeddings does, "
                "so it would never train. Resize or change the model first: load it with "
                "from_pretrained, change it, and then call rotate()."
            )


def before_stack(owner: nn.Module, args: Any) -> None:
    """Forward pre-hook of the model, and of each module that runs a stack of blocks."""
    if compat.is_compiling() or not torch.is_grad_enabled():
        return
    if DistributedDataParallel._get_active_ddp_module() is not None:
        raise parallel_error("DistributedDataParallel")
    holders = owner.modules() if vars(owner).get("_require_grads_hooks") else [owner]
    found = [getattr(module, "_gradient_checkpointing_func", None) for module in holders]
    checkpoints = [
        each
        for each in found
        if isinstance(each, functools.partial)
        and ("use_reentrant" in each.keywords or each.func.__name__.startswith("checkpoint"))
    ]
    for checkpoint in checkpoints:  # It computes the same.
        checkpoint.keywords["use_reentrant"] = False
    if checkpoints:
        drop_input_gradients(owner)


def drop_input_gradients(model: nn.Module) -> None:
    """transformers makes the embedding's output require a gradient, for reentrant checkpointing.

    Backward would then run through every block, and a model that adds to it in place would raise.
    """
    for module in model.modules():
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", "") == "make_inputs_require_grads":
                del module._forward_hooks[key]
