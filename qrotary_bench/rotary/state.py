"""What a rotation must save, beyond the model's `state_dict()`, to go on exactly."""

import warnings
from typing import Any

import torch

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.options import as_saved, default_options, plain_options
from qrotary_bench.errors import InputError
from qrotary_bench.format_versions import readable_version
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.schedule import Position
from qrotary_bench.rotary.settings import RotationSettings
from qrotary_bench.rotary.sharding.states import regrouped
from qrotary_bench.rotary.weights.weight import RotaryWeight

FORMAT_VERSION = 2

_SCHEDULE = ("active_blocks", "active_params", "interval", "order", "churn", "seed")


def save_state(rotary: RotaryModel, position: Position, steps: int) -> dict[str, Any]:
    """`packing` is the first backend's. A matrix under another has a `packing` of its own."""
    packing, weights = _packing(next(iter(rotary.backends)), rotary.settings), {}
    for weight in rotary.weights.values():
        weights[weight.name] = _save_weight(weight)
        if (own := _packing(weight.backend, rotary.settings)) != packing:
            weights[weight.name]["packing"] = own
    return {
        # Version 2 adds one key. A state without it stays one that earlier releases can read.
        "format_version": FORMAT_VERSION if rotary.adapters.experts else 1,
        **({"expert_adapters": True} if rotary.adapters.experts else {}),
        "schedule": schedule_settings(rotary),
        "packing": packing,
        "active": list(position.active),
        "waiting": [list(group) for group in position.waiting],
        "laps": position.laps,
        "visits": position.visits,
        "steps": steps,
        "weights": {name: state for name, state in weights.items() if state},
        **({"shard": rotary.shard} if rotary.shard else {}),
    }


def load_state(rotary: RotaryModel, state: dict[str, Any]) -> tuple[Position, int]:
    """Move the model to the saved position, and return that with the steps taken there."""
    if readable_version(state, FORMAT_VERSION, "This state") is None:
        raise InputError(
            "This is not a rotation's state: it has no format_version. Give what "
            "Rotation.state_dict() returned."
        )
    state = _without_idle_blocks(_for_this_rank(state, rotary), rotary)
    for key, now in {"adapter_rank": None, **schedule_settings(rotary)}.items():
        if (then := state["schedule"].get(key)) != now:
            raise InputError(
                f"The state was saved with {key}={then!r}, but this rotation "
                f"has {key}={now!r}. Rotate with the saved settings."
            )
    if not state.get("expert_adapters"):  # A run that had none goes on as it was.
        rotary.remove_expert_adapters()
    elif not rotary.adapters.experts:
        raise InputError(
            "The state was saved with adapters on the experts, but this rotation has none there. "
            "Rotate a fresh model with the saved settings."
        )
    waiting = tuple(map(tuple, state["waiting"]))
    position = Position(tuple(state["active"]), waiting, state["laps"], state["visits"])
    # Under another format the masters still hold everything; only scale histories start anew.
    saved = {weight: state["weights"].get(weight.name, {}) for weight in rotary.weights.values()}
    backends: dict[Backend, Backend] = {}  # Layers share an input's cast if they share a backend.
    for weight, own in saved.items():
        backend = as_saved(weight.backend, own.get("packing", state["packing"]))
        if backend is not weight.backend:
            weight.switch_to(backends.setdefault(backend, backend))
    kept = {
        weight: own
        for weight, own in saved.items()
        if _packs_alike(own.get("packing", state["packing"]), weight.backend, rotary.settings)
    }
    with warnings.catch_warnings():
        if len(kept) == len(saved):  # What this move packs gives way to the saved packing.
            warnings.filterwarnings("ignore", ".*no calibration data")
        rotary.move(position.active)
    for weight, own in kept.items():
        _load_weight(weight, own)
    rotary.loaded()
    return position, state["steps"]


def schedule_settings(rotary: RotaryModel) -> dict[str, Any]:
    settings = {key: getattr(rotary.settings, key) for key in _SCHEDULE}
    if rotary.settings.adapter_rank:
        settings["adapter_rank"] = rotary.settings.adapter_rank
    if settings["active_params"] is None:
        settings["active_blocks"] = rotary.settings.most_blocks
    return {**settings, "blocks": [block.name for block in rotary.blocks]}


def _for_this_rank(state: dict[str, Any], rotary: RotaryModel) -> dict[str, Any]:
    saved = state.get("shard")
    if saved and list(saved) != rotary.shard:
        raise InputError(
            f"This is the state of rank {saved[0]} of {saved[1]} of a sharded rotation, and only "
            "that rank can load it. To go on with other ranks, load what qr.save_rotary wrote."
        )
    return regrouped([state], rotary, *rotary.shard) if rotary.shard and not saved else state


def _without_idle_blocks(state: dict[str, Any], rotary: RotaryModel) -> dict[str, Any]:
    """A state may have rotated blocks that now never train, such as a vision tower's."""
    saved, now = state["schedule"]["blocks"], [block.name for block in rotary.blocks]
    idle = {block.name for block in rotary.plan.blocks if not block.parameters}
    if saved == now or [name for name in saved if name not in idle] != now:
        return state
    groups = [state["active"], *state["waiting"]]
    groups = [[now.index(saved[i]) for i in group if saved[i] not in idle] for group in groups]
    active, *waiting = [group for group in groups if group] or [rotary.schedule.first().active]
    return {
        **state,
        "schedule": {**state["schedule"], "blocks": now},
        "active": active,
        "waiting": waiting,
        "visits": state["visits"] * len(now) // len(saved),
        "steps": state["steps"] if groups[0] else 0,
    }


def _packing(backend: Backend, settings: RotationSettings) -> dict[str, Any]:
    return {
        "backend": backend.name,
        "masterless": settings.master == "none",
        "precision": settings.active_precision,
        **plain_options(backend),
    }


def _packs_alike(saved: dict[str, Any], backend: Backend, settings: RotationSettings) -> bool:
    """A state from before an option existed was packed as that option's default packs."""
    return {**default_options(backend), **saved} == _packing(backend, settings)


def _save_weight(weight: RotaryWeight) -> dict[str, Any]:
    state: dict[str, Any] = {}
    if windows := _windows(weight):
        state["windows"] = [[tensor.clone() for tensor in window.tensors()] for window in windows]
    if not weight.repackable:
        state["packed"] = [list(part) for part in weight.packed]
        state["survival"] = list(weight.survival)
    if weight.input_moments and weight.input_moments.hessian is not None:
        state["hessian"] = weight.input_moments.hessian.clone()
    if not weight.frozen and not weight.repackable and weight.master is None:
        # Loaded into a layer that is frozen at the time, these values would only be packed.
        state["values"] = weight.parameter.detach().clone()
    return state


def _load_weight(weight: RotaryWeight, state: dict[str, Any]) -> None:
    device = weight.parameter.device
    # An older state may go on with the windows of an active FP8 layer, which now needs none.
    for window, tensors in zip(_windows(weight), state.get("windows", ()), strict=False):
        window.load(tensors)
    if "packed" in state:
        weight.packed = [tuple(tensor.to(device) for tensor in part) for part in state["packed"]]
        weight.survival = (state["survival"][0], state["survival"][1])
    if weight.input_moments:
        weight.input_moments.hessian = state["hessian"].clone() if "hessian" in state else None
    if "values" in state:
        with torch.no_grad():
            weight.parameter.copy_(state["values"])


def _windows(weight: RotaryWeight) -> list[Any]:
    return [window for scaling in weight.scaling if scaling for window in scaling]
