"""A rotation's `state_dict()`: what an exact resume needs beyond the model's own."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.fp8 import AmaxWindow
from qrotary_bench.backends.packed import Packed
from qrotary_bench.backends.registry import default_options, plain_options, with_saved_options
from qrotary_bench.errors import InputError
from qrotary_bench.machine.distributed import local
from qrotary_bench.migrations import (
    ABSENT_SETTINGS,
    ROTATION_STATE_VERSION,
    has_version,
    upgrade_rotation_state,
)
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.schedule import Position, RotationSettings
from qrotary_bench.rotary.sharding.codes import unflatten
from qrotary_bench.rotary.weights.weight import RotaryWeight

# Under sharding, it takes several ranks' states to make these whole.
_SHARED_KEYS = ("packed", "share", "layout", "survival", "values")


def save_state(rotary: RotaryModel, position: Position, steps: int) -> dict[str, Any]:
    """Build the state. `packing` is the first backend's; a matrix under another has its own."""
    first, weights = _quantization_settings(next(iter(rotary.backends)), rotary.settings), {}
    for weight in rotary.weights.values():
        weights[weight.name] = _save_weight(weight)
        if (quantization := _quantization_settings(weight.backend, rotary.settings)) != first:
            weights[weight.name]["packing"] = quantization
    schedule = rotary.schedule_settings()
    # Version 2 adds these keys, and 3 even shards. Without them, earlier releases can read a state.
    is_newer = rotary.adapters.experts or schedule.keys() & {"adapter_alpha", "adapter_targets"}
    return {
        "format_version": ROTATION_STATE_VERSION if rotary.shard else 2 if is_newer else 1,
        **({"expert_adapters": True} if rotary.adapters.experts else {}),
        "schedule": schedule,
        "packing": first,
        "active": list(position.active),
        "waiting": [list(group) for group in position.waiting],
        "laps": position.laps,
        "visits": position.visits,
        "steps": steps,
        "weights": {name: state for name, state in weights.items() if state},
        **({"shard": rotary.shard, "shard_size": rotary.shard_size} if rotary.shard else {}),
    }


def load_state(rotary: RotaryModel, state: dict[str, Any]) -> tuple[Position, int]:
    """Move the model to the saved position, and return that with the steps taken there."""
    if not has_version(state, ROTATION_STATE_VERSION, "This state"):
        raise InputError(
            "This is not a rotation's state: it has no format_version. Give what "
            "Rotation.state_dict() returned."
        )
    state = _drop_untrained_blocks(_for_this_rank(upgrade_rotation_state(state), rotary), rotary)
    for key, current in {**ABSENT_SETTINGS, **rotary.schedule_settings()}.items():
        if (stored := state["schedule"].get(key)) != current:
            raise InputError(
                f"The state was saved with {key}={stored!r}, but this rotation "
                f"has {key}={current!r}. Rotate with the saved settings."
            )
    if not state["expert_adapters"]:  # Legacy: only the live model can drop its adapters.
        rotary.remove_expert_adapters()
    elif not rotary.adapters.experts:
        raise InputError(
            "The state was saved with LoRA adapters on the experts, but this rotation has none "
            "there. Rotate a fresh model with the saved settings."
        )
    waiting = tuple(map(tuple, state["waiting"]))
    position = Position(tuple(state["active"]), waiting, state["laps"], state["visits"])
    # Under another format the master weights hold everything, and only scale histories restart.
    saved = {weight: state["weights"].get(weight.name, {}) for weight in rotary.weights.values()}
    backends: dict[Backend, Backend] = {}  # Layers share an input's cast if they share a backend.
    compatible = {}
    for weight, entry in saved.items():
        quantization = entry.get("packing", state["packing"])
        # Legacy: only the live backend knows which options the user left to a changed default.
        backend = with_saved_options(weight.backend, quantization)
        if backend is not weight.backend:
            weight.switch_to(backends.setdefault(backend, backend))
        if _quantizes_alike(quantization, weight.backend, rotary.settings):
            compatible[weight] = entry
    with warnings.catch_warnings():
        if len(compatible) == len(saved):  # The saved tensors replace whatever this quantizes.
            warnings.filterwarnings("ignore", ".*no calibration data")
        rotary.set_active(position.active)
    for weight, entry in compatible.items():
        _load_weight(weight, {**entry, **_whole_entry(rotary, state, entry)})
    rotary.sync_after_load()
    return position, state["steps"]


def reshard_state(
    states: Sequence[Mapping[str, Any]], rotary: RotaryModel, rank: int, world_size: int
) -> dict[str, Any]:
    """Build this rank's state from those of any number of ranks. Either side may be sharded.

    A matrix's `parts` are joined as it is loaded. A new rank takes an old one's scale histories.
    """
    base = upgrade_rotation_state(dict(states[rank % len(states)]))
    is_same = len(states) == world_size and base.get("shard") == rotary.shard
    weights = {}
    for name in (weight.name for weight in rotary.weights.values()):
        saved = [state["weights"].get(name, {}) for state in states]
        own = saved[rank % len(states)]
        entry = {**own, "parts": saved[: base["shard_size"]] if base.get("shard") else [own]}
        if not is_same:  # Sharded ranks sum their Hessians when they quantize, so one takes all.
            hessians = [each["hessian"] for each in saved if "hessian" in each]
            entry["hessian"] = sum(hessians) if hessians and not (rotary.shard and rank) else None
        weights[name] = entry
    return {
        **base,
        "weights": weights,
        "shard": rotary.shard,
        "format_version": ROTATION_STATE_VERSION,
    }


def joined_codes(parts: Sequence[Mapping[str, Any]]) -> list[Packed] | None:
    """Return a matrix's quantized tensors from its entries on the ranks, if they were saved."""
    if shares := [part["share"] for part in parts if "share" in part]:
        return unflatten(torch.cat(shares), parts[0]["layout"])
    return next((part["packed"] for part in parts if "packed" in part), None)


def _whole_entry(rotary: Any, state: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    parts = entry.get("parts", [entry])
    if rotary.shard and "parts" not in entry:
        own = {key: entry[key] for key in _SHARED_KEYS if key in entry}
        own = tree_map_only(torch.Tensor, torch.Tensor.cpu, own)
        parts = rotary.ranks.all_gather_object(own)[: state["shard_size"]]
    rows = [part["values"] for part in parts if "values" in part]
    survival = next((part["survival"] for part in parts if "survival" in part), (0.0, 0.0))
    values = torch.cat(rows) if rows else None
    return {"packed": joined_codes(parts), "survival": survival, "values": values}


def _for_this_rank(state: dict[str, Any], rotary: RotaryModel) -> dict[str, Any]:
    saved = state.get("shard")
    if saved and list(saved) != rotary.shard:
        raise InputError(
            f"This is the state of rank {saved[0]} of {saved[1]} of a sharded rotation, and only "
            "that rank can load it. To resume on other ranks, load what qr.save_rotary wrote."
        )
    if saved and state["format_version"] < 3:
        vars(rotary)["with_whole_moments"] = set(rotary.trainable_parameters().values())
    return reshard_state([state], rotary, *rotary.shard) if rotary.shard and not saved else state


def _drop_untrained_blocks(state: dict[str, Any], rotary: RotaryModel) -> dict[str, Any]:
    """Take out of a saved schedule the blocks that we never train, such as a vision tower's."""
    # Legacy: only the live model shows which blocks those are.
    saved, live = state["schedule"]["blocks"], [block.name for block in rotary.blocks]
    untrained = {block.name for block in rotary.plan.blocks if not block.parameters}
    if saved == live or [name for name in saved if name not in untrained] != live:
        return state
    groups = [state["active"], *state["waiting"]]
    groups = [[live.index(saved[i]) for i in g if saved[i] not in untrained] for g in groups]
    active, *waiting = [group for group in groups if group] or [rotary.schedule.first().active]
    return {
        **state,
        "schedule": {**state["schedule"], "blocks": live},
        "active": active,
        "waiting": waiting,
        "visits": state["visits"] * len(live) // len(saved),
        "steps": state["steps"] if groups[0] else 0,
    }


def _quantization_settings(backend: Backend, settings: RotationSettings) -> dict[str, Any]:
    return {
        "backend": backend.name,
        "masterless": settings.master == "none",
        "precision": settings.active_precision,
        **plain_options(backend),
    }


def _quantizes_alike(saved: dict[str, Any], backend: Backend, settings: RotationSettings) -> bool:
    # Legacy: an option that a state predates had its default, which only the live backend knows.
    return {**default_options(backend), **saved} == _quantization_settings(backend, settings)


def _save_weight(weight: RotaryWeight) -> dict[str, Any]:
    state: dict[str, Any] = {}
    if windows := _windows(weight):
        state["windows"] = [[tensor.clone() for tensor in window.tensors()] for window in windows]
    if not weight.can_requantize:
        state.update(weight.saved_codes(), survival=list(weight.survival))
    if weight.input_moments and weight.input_moments.hessian is not None:
        state["hessian"] = weight.input_moments.hessian.clone()
    if not weight.frozen and not weight.can_requantize and weight.master is None:
        # Loaded into a layer that is frozen at the time, these values would survive only quantized.
        state["values"] = local(weight.parameter).detach().clone()
    return state


def _load_weight(weight: RotaryWeight, state: dict[str, Any]) -> None:
    device = weight.parameter.device
    # Legacy: an older state has more windows than the live weight, for an active FP8 layer.
    for window, tensors in zip(_windows(weight), state.get("windows", ()), strict=False):
        window.load(tensors)
    if state["packed"] is not None:
        weight.set_packed(
            [tuple(t.to(device, copy=True) for t in part) for part in state["packed"]]
        )
        weight.survival = (state["survival"][0], state["survival"][1])
    if weight.input_moments:
        weight.input_moments.hessian = tree_map_only(
            torch.Tensor, torch.clone, state.get("hessian")
        )
    if state["values"] is not None:
        weight.assign(state["values"])


def _windows(weight: RotaryWeight) -> list[AmaxWindow]:
    return [window for scaling in weight.scaling if scaling for window in scaling]
