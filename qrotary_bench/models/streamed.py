"""The stock model with given weights, of which one block at a time is in memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.models.skeleton import unfilled_values
from qrotary_bench.rotary.plan.discovery import find_blocks


def streamed_model(skeleton: Any, read: Callable[[str], Tensor], device: torch.device) -> Any:
    """For evaluation. None of our layers is in it, so its loss is that of an exported model."""
    model = skeleton.requires_grad_(False)
    names = {parameter: name for name, parameter in model.named_parameters()}
    outside = dict(names)

    def load(block: nn.Module, args: Any) -> None:
        for parameter in block.parameters():
            parameter.data = read(names[parameter]).to(device)

    def drop(block: nn.Module, args: Any, output: Any) -> None:
        for parameter in block.parameters():
            parameter.data = unfilled_values(parameter, device)

    for block in find_blocks(model).values():
        block.register_forward_pre_hook(load)
        block.register_forward_hook(drop)
        for parameter in block.parameters():
            outside.pop(parameter, None)
    for parameter, name in outside.items():
        parameter.data = read(name).to(device)
    return model
