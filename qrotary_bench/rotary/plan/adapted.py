"""Which of the packed matrices get an adapter."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from qrotary_bench.errors import InputError
from qrotary_bench.rotary.layers.adapter import AdaptedLinear
from qrotary_bench.rotary.layers.embedding import VOCABULARY_LAYOUT
from qrotary_bench.rotary.layers.linear import RotaryLinear
from qrotary_bench.rotary.layers.module import RotaryModule
from qrotary_bench.rotary.weights.layout import Layout


class Mount(NamedTuple):
    """A module to replace. A module that is mounted twice has two."""

    path: str
    module: nn.Module
    wrapper: type[RotaryModule]
    layout: Layout


def with_adapters(
    mounts: Sequence[Mount], packed: Mapping[nn.Parameter, str], rotates: bool
) -> tuple[list[Mount], dict[str, str]]:
    """The mounts, and by name why each other packed matrix has no adapter."""
    reasons = {}
    for mount in mounts:
        for parameter in filter(packed.__contains__, mount.module.parameters(recurse=False)):
            if mount.layout == VOCABULARY_LAYOUT:
                reasons[parameter] = "the embedding or the head"
            elif not parameter.requires_grad:
                reasons[parameter] = "not to be trained"
            elif hasattr(mount.module, "adapter" if parameter.dim() == 2 else "adapted"):
                reasons[parameter] = "a layer with an adapter of its own"
    if len(reasons) == len(packed):
        problem = "No packed linear layer can take an adapter"
        if not rotates:
            raise InputError(f"{problem}, so nothing would train. Drop skip, or active_blocks=0.")
        warnings.warn(f"{problem}, so the blocks rotate without any.", stacklevel=5)
    mounts = [
        mount._replace(wrapper=AdaptedLinear)
        if mount.wrapper is RotaryLinear and mount.module.weight not in reasons
        else mount
        for mount in mounts
    ]
    return mounts, {packed[parameter]: reason for parameter, reason in reasons.items()}
