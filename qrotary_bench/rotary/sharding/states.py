"""A rotation's state for this rank, from the states of another number of ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

from qrotary_bench.rotary.model import RotaryModel

_OF_THE_OWNER = ("packed", "survival", "values")


def regrouped(
    states: Sequence[Mapping[str, Any]], rotary: RotaryModel, rank: int, count: int
) -> dict[str, Any]:
    """Either side may be sharded or not. It refers to no tensor that this rank does not need.

    Scale histories are each rank's own, so a new rank takes those of an old one.
    """
    own = states[rank % len(states)]
    if len(states) == count and own.get("shard") == rotary.shard:
        return dict(own)
    weights = {}
    for weight in rotary.weights.values():
        saved = [state["weights"].get(weight.name, {}) for state in states]
        mine = saved[rank % len(states)]
        merged = {k: v for k, v in mine.items() if k not in (*_OF_THE_OWNER, "hessian")}
        if weight.is_here:
            whole = next((each for each in (mine, *saved) if "packed" in each), mine)
            merged.update({key: whole[key] for key in _OF_THE_OWNER if key in whole})
            if hessians := [each["hessian"] for each in saved if "hessian" in each]:
                merged["hessian"] = sum(hessians)
        weights[weight.name] = merged
    return {**own, "weights": weights, "shard": rotary.shard}
