"""The stock model with given weights, of which one block at a time is in memory."""

import copy
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qrotary_bench.rotary.plan.discovery import find_blocks


def streamed_model(
    skeleton: Any,
    read: Callable[[str], Tensor],
    device: torch.device,
    trained: Collection[str] = (),
) -> Any:
    """None of our layers is in it, so its loss is that of an exported model.

    The `trained` Parameters stay loaded and take gradients. Backward reads each block again.
    """
    model = skeleton.requires_grad_(False)
    names = {parameter: name for name, parameter in model.named_parameters()}
    kept = dict(names)

    def run(block: nn.Module, streamed: dict[str, str], *args: Any, **kwargs: Any) -> Any:
        def call(*inputs: Any) -> Any:
            values = {own: read(name).to(device) for own, name in streamed.items()}
            return torch.func.functional_call(block, values, inputs, kwargs)

        if torch.is_grad_enabled():
            return checkpoint(call, *args, use_reentrant=False)
        return call(*args)

    for block in find_blocks(model).values():
        streamed = {own: p for own, p in block.named_parameters() if names[p] not in trained}
        for parameter in streamed.values():
            kept.pop(parameter, None)
        sources = {own: names[parameter] for own, parameter in streamed.items()}
        # The copy shares the block's layers, and keeps its stock forward.
        block.forward = functools.partial(run, copy.copy(block), sources)
    for parameter, name in kept.items():
        parameter.data = read(name).to(device)
        parameter.requires_grad_(name in trained)
    return model
