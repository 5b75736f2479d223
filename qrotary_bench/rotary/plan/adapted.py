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

_EXPERTS = "experts in one tensor"


class Mount(NamedTuple):
    """A module to replace. A module that is mounted twice has two."""

    path: str
    module: nn.Module
    wrapper: type[RotaryModule]
    layout: Layout


def with_adapters(
    mounts: Sequence[Mount], packed: Mapping[nn.Parameter, str]
) -> tuple[list[Mount], dict[str, str]]:
    """The mounts, and by name why each other packed matrix has no adapter."""
    reasons = {}
    for mount in mounts:
        for parameter in filter(packed.__contains__, mount.module.parameters(recurse=False)):
            if mount.layout == VOCABULARY_LAYOUT:
                reasons[parameter] = "the embedding or the head"
            elif mount.wrapper is not RotaryLinear:
                reasons[parameter] = _EXPERTS
            elif not parameter.requires_grad:
                reasons[parameter] = "not to be trained"
            elif hasattr(mount.module, "adapter"):
                reasons[parameter] = "a layer with an adapter of its own"
    if len(reasons) == len(packed):
        raise InputError("No packed linear layer can take an adapter. Drop adapter_rank, or skip.")
    if experts := [packed[parameter] for parameter, why in reasons.items() if why == _EXPERTS]:
        warnings.warn(
            f"Experts get no adapters, so {len(experts)} tensors such as {experts[0]} train only "
            "while their block is active.",
            stacklevel=5,
        )
    mounts = [
        mount._replace(wrapper=AdaptedLinear)
        if mount.wrapper is RotaryLinear and mount.module.weight not in reasons
        else mount
        for mount in mounts
    ]
    return mounts, {packed[parameter]: reason for parameter, reason in reasons.items()}
