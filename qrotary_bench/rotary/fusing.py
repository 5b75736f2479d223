"""Which matrices an inference server fuses into one, so that they must be quantized alike.

vLLM and SGLang multiply by q, k and v at once, and by gate and up. The fused matrix has one format
and one tensor scale. Given several, they take the first format or the largest scale.
"""

import collections
import math
from collections.abc import Iterable, Sequence

from torch import nn

from qrotary_bench.kernels.coded import amax
from qrotary_bench.rotary.linear import rotary_weights
from qrotary_bench.rotary.weights.masters import WeightSource
from qrotary_bench.rotary.weights.weight import RotaryWeight

Groups = Sequence[Sequence[RotaryWeight]]

# The layers of one parent module that become one, from the servers' `packed_modules_mapping`.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "merged_qkv": ("wq", "wk", "wv"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_INTO = {layer: fused for fused, layers in _FUSED.items() for layer in layers}


def fused_module(path: str) -> str | None:
    """Return the path of the server's layer that the module at `path` becomes a part of, if any."""
    parent, _, layer = path.rpartition(".")
    return f"{parent}.{_FUSED_INTO[layer]}" if layer in _FUSED_INTO else None


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    """Return the groups of two or more that these Parameters' names form."""
    groups = collections.defaultdict(list)
    for name in names:
        if name.endswith(".weight") and (fused := fused_module(name.removesuffix(".weight"))):
            groups[fused].append(name)
    return [group for group in groups.values() if len(group) > 1]


def scale_groups(weights: Iterable[RotaryWeight]) -> Groups:
    """Return the fused groups among the weights whose format has a tensor scale to share."""
    sharing = {w.name: w for w in weights if w.backend.shares_scale and not w.keeps_codes}
    return [[sharing[name] for name in group] for group in fused_groups(sharing)]


def share_scales(groups: Groups, source: WeightSource | None = None) -> None:
    """Give each group the largest amax of its members, as they are or as `source` has them."""
    for group in groups:  # A matrix that is not finite is refused when it is quantized.
        values = (source.read(w.name).to(w.parameter.dtype) if source else w.exact() for w in group)
        largest = max(filter(math.isfinite, (amax(each).item() for each in values)), default=0.0)
        for weight in group:
            weight.share_scale(largest)


def after_loading(model: nn.Module, incompatible: object) -> None:
    """Share the scales anew after `load_state_dict`, which assigns one matrix at a time."""
    share_scales(scale_groups(rotary_weights(model)))
