"""What a rotation must save, beyond the model's `state_dict()`, to go on exactly."""

import warnings
from typing import Any

import torch

from qrotary_bench.errors import InputError
from qrotary_bench.rotary.assembly import Assembly
from qrotary_bench.rotary.schedule import Position
from qrotary_bench.rotary.weight import RotaryWeight

FORMAT_VERSION = 1

_SCHEDULE = ("active_blocks", "active_params", "interval", "order", "churn", "seed")


def save_state(assembly: Assembly, position: Position, steps: int) -> dict[str, Any]:
    weights = {weight.name: _save_weight(weight) for weight in assembly.weights.values()}
    return {
        "format_version": FORMAT_VERSION,
        "schedule": schedule_settings(assembly),
        "packing": _packing(assembly),
        "active": list(position.active),
        "waiting": [list(group) for group in position.waiting],
        "laps": position.laps,
        "visits": position.visits,
        "steps": steps,
        "weights": {name: state for name, state in weights.items() if state},
    }


def load_state(assembly: Assembly, state: dict[str, Any]) -> tuple[Position, int]:
    """Move the model to the saved position, and return that with the steps taken there."""
    version = state.get("format_version")
    if version != FORMAT_VERSION:
        raise InputError(
            f"This is not a rotation's state of format {FORMAT_VERSION} (format_version: "
            f"{version}). Give what Rotation.state_dict() returned, or upgrade qrotary-bench."
        )
    for key, now in schedule_settings(assembly).items():
        if state["schedule"][key] != now:
            raise InputError(
                f"The state was saved with {key}={state['schedule'][key]!r}, but this rotation "
                f"has {key}={now!r}. Rotate with the saved settings."
            )
    waiting = tuple(map(tuple, state["waiting"]))
    position = Position(tuple(state["active"]), waiting, state["laps"], state["visits"])
    # Under another format the masters still hold everything; only scale histories start anew.
    same_format = state["packing"] == _packing(assembly)
    with warnings.catch_warnings():
        if same_format:  # What this move packs gives way to the saved packing.
            warnings.filterwarnings("ignore", ".*no calibration data")
        assembly.move(position.active)
    if same_format:
        for weight in assembly.weights.values():
            _load_weight(weight, state["weights"].get(weight.name, {}))
    return position, state["steps"]


def schedule_settings(assembly: Assembly) -> dict[str, Any]:
    settings = {key: getattr(assembly.settings, key) for key in _SCHEDULE}
    if settings["active_params"] is None:
        settings["active_blocks"] = settings["active_blocks"] or 1
    return {**settings, "blocks": [block.name for block in assembly.blocks]}


def _packing(assembly: Assembly) -> dict[str, Any]:
    backend = assembly.backend
    options = vars(getattr(backend, "inner", backend)).items()
    plain = {k: v for k, v in options if k != "engine" and isinstance(v, int | float | str)}
    masterless, precision = assembly.settings.master == "none", assembly.settings.active_precision
    return {"backend": backend.name, "masterless": masterless, "precision": precision, **plain}


def _save_weight(weight: RotaryWeight) -> dict[str, Any]:
    state: dict[str, Any] = {}
    if windows := _windows(weight):
        state["windows"] = [[tensor.clone() for tensor in window.tensors()] for window in windows]
    if not weight.repackable:
        state["packed"] = [list(part) for part in weight.packed]
        state["survival"] = list(weight.survival)
    if weight.observer and weight.observer.hessian is not None:
        state["hessian"] = weight.observer.hessian.clone()
    if not weight.frozen and not weight.repackable and weight.master is None:
        # Loaded into a layer that is frozen at the time, these values would only be packed.
        state["values"] = weight.parameter.detach().clone()
    return state


def _load_weight(weight: RotaryWeight, state: dict[str, Any]) -> None:
    device = weight.parameter.device
    for window, tensors in zip(_windows(weight), state.get("windows", ()), strict=False):
        window.load(tensors)
    if "packed" in state:
        weight.packed = [tuple(tensor.to(device) for tensor in part) for part in state["packed"]]
        weight.survival = (state["survival"][0], state["survival"][1])
    if weight.observer:
        weight.observer.hessian = state["hessian"].clone() if "hessian" in state else None
    if "values" in state:
        with torch.no_grad():
            weight.parameter.copy_(state["values"])


def _windows(weight: RotaryWeight) -> list[Any]:
    scalings = (*weight.scaling, weight.active_scaling)
    return [window for scaling in scalings if scaling for window in scaling]
