"""Saving and restoring a rotary model and its rotation."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.registry import Plugin, as_saved, default_options, plain_options
from qrotary_bench.errors import InputError
from qrotary_bench.machine.distributed import Ranks, fingerprint
from qrotary_bench.migrations import ROTATION_STATE_VERSION, has_version, upgrade_rotation_state
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.schedule import Position, RotationSettings
from qrotary_bench.rotary.weights.weight import RotaryWeight

# A rotation's state for this rank, from the states of another number of ranks.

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
        if weight.is_local:
            whole = next((each for each in (mine, *saved) if "packed" in each), mine)
            merged.update({key: whole[key] for key in _OF_THE_OWNER if key in whole})
            if hessians := [each["hessian"] for each in saved if "hessian" in each]:
                merged["hessian"] = sum(hessians)
        weights[weight.name] = merged
    return {**own, "weights": weights, "shard": rotary.shard}


# What a rotation must save, beyond the model's `state_dict()`, to go on exactly.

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
        "format_version": ROTATION_STATE_VERSION if rotary.adapters.experts else 1,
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
    if not has_version(state, ROTATION_STATE_VERSION, "This state"):
        raise InputError(
            "This is not a rotation's state: it has no format_version. Give what "
            "Rotation.state_dict() returned."
        )
    state = _without_idle_blocks(_for_this_rank(upgrade_rotation_state(state), rotary), rotary)
    for key, now in {"adapter_rank": None, **schedule_settings(rotary)}.items():
        if (then := state["schedule"].get(key)) != now:
            raise InputError(
                f"The state was saved with {key}={then!r}, but this rotation "
                f"has {key}={now!r}. Rotate with the saved settings."
            )
    if not state["expert_adapters"]:  # Legacy: a run that had none must lose the live model's.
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
        # Legacy: only the live backend knows which options the user left to a changed default.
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
    # Legacy: only the live model shows which blocks those are.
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
    # Legacy: only the live backend, which may be a plug-in, knows its defaults.
    return {**default_options(backend), **saved} == _packing(backend, settings)


def _save_weight(weight: RotaryWeight) -> dict[str, Any]:
    state: dict[str, Any] = {}
    if windows := _windows(weight):
        state["windows"] = [[tensor.clone() for tensor in window.tensors()] for window in windows]
    if not weight.can_requantize:
        state["packed"] = [list(part) for part in weight.packed]
        state["survival"] = list(weight.survival)
    if weight.input_moments and weight.input_moments.hessian is not None:
        state["hessian"] = weight.input_moments.hessian.clone()
    if not weight.frozen and not weight.can_requantize and weight.master is None:
        # Loaded into a layer that is frozen at the time, these values would only be packed.
        state["values"] = weight.parameter.detach().clone()
    return state


def _load_weight(weight: RotaryWeight, state: dict[str, Any]) -> None:
    device = weight.parameter.device
    # Legacy: an older state has more windows than the live weight, for an active FP8 layer.
    for window, tensors in zip(_windows(weight), state.get("windows", ()), strict=False):
        window.load(tensors)
    if "packed" in state:
        weight.set_packed([tuple(tensor.to(device) for tensor in part) for part in state["packed"]])
        weight.survival = (state["survival"][0], state["survival"][1])
    if weight.input_moments:
        weight.input_moments.hessian = state["hessian"].clone() if "hessian" in state else None
    if "values" in state:
        with torch.no_grad():
            weight.parameter.copy_(state["values"])


def _windows(weight: RotaryWeight) -> list[Any]:
    return [window for scaling in weight.scaling if scaling for window in scaling]


# Checking that the ranks begin alike. Nothing is broadcast, so those that differ would stay so.


def check_equal_start(rotary: RotaryModel, ranks: Ranks) -> None:
    """Of the settings, and of the weights that every rank has."""
    calibrating = rotary.backends.calibrating()
    if calibrating and rotary.settings.master == "none" and not rotary.shard:
        raise InputError(
            f"Each rank packs {calibrating.name} from its own batches, so with no master "
            "their weights would drift apart. Choose another master."
        )
    check_equal_settings(rotary, ranks)
    named = rotary.model.named_parameters()
    shared = {name: p for name, p in named if not rotary.shard or p not in rotary.weights}
    _refuse(ranks.mismatched_keys({n: _fingerprint_of(rotary.exact(p)) for n, p in shared.items()}))


def check_equal_settings(rotary: RotaryModel, ranks: Ranks) -> None:
    facts = {
        "adapter_rank": None,
        **schedule_settings(rotary),
        "the model": [name for name, _ in rotary.model.named_parameters()],
        "what is packed": [
            (w.name, w.shape, str(w.parameter.dtype)) for w in rotary.weights.values()
        ],
        "backend": [_format_of(weight.backend) for weight in rotary.weights.values()],
        "active_precision": rotary.settings.active_precision,
    }
    _refuse(ranks.mismatched_keys(facts))


def _refuse(differing: list[str]) -> None:
    if differing:
        raise InputError(
            f"The ranks differ in {differing[0]}. Give every rank the same settings and weights, "
            "and the same seed for any that are initialized at random."
        )


def _format_of(backend: Backend) -> object:
    """A plug-in's attributes may well differ by rank, as the number of its device does."""
    return backend.name, {} if isinstance(backend, Plugin) else plain_options(backend)


def _fingerprint_of(values: Tensor) -> int:
    return fingerprint(values.cpu().contiguous().flatten().view(torch.uint8).numpy().data)


# `save_pretrained` into a folder that held a model before.
#
# transformers leaves the earlier model's adapter, and its weights under any other name. Loaders
# would apply that adapter to the new weights, or take the old weights in their place.

# What is done before and after a module is saved to a folder.
Around = Callable[[Any, Path], contextlib.AbstractContextManager[None]]

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_OLDER_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def guard_saving(rotary: RotaryModel, around: Around | None = None) -> None:
    """Until the rotation is unwrapped. A sharded model refuses `save_pretrained` altogether."""
    for module in () if rotary.shard else rotary.model.modules():
        if hasattr(type(module), "save_pretrained"):
            own = vars(module).get("save_pretrained")
            vars(module)["save_pretrained"] = functools.partial(_save, module, own, around)
            rotary._undo.callback(_put_back, module, own)


@contextlib.contextmanager
def replacing_model(folder: Path) -> Iterator[None]:
    """If weights are written meanwhile, nothing of an earlier model stays where loaders look."""
    before = {name: _stamp(folder / name) for name in (*_WEIGHTS, *_OLDER_WEIGHTS, *ADAPTER_FILES)}
    yield
    same = [name for name, stamp in before.items() if stamp == _stamp(folder / name)]
    if set(_WEIGHTS) <= set(same):
        return
    for name in filter(before.get, same):
        if name in _WEIGHTS:
            (folder / name).unlink()
        else:
            (folder / name).replace(folder / f"old-{name}.bak")
            cause = f"{folder / name} belongs to the model that was there before"
            warnings.warn(f"{cause}, and is now old-{name}.bak.", stacklevel=4)


def _save(
    module: Any,
    own: Callable[..., Any] | None,
    around: Around | None,
    save_directory: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> Any:
    save, folder = (
        own or functools.partial(type(module).save_pretrained, module),
        Path(save_directory),
    )
    with contextlib.ExitStack() as stack:
        if args[0] if args else kwargs.get("is_main_process", True):
            stack.enter_context(around(module, folder) if around else contextlib.nullcontext())
            stack.enter_context(replacing_model(folder))
        return save(save_directory, *args, **kwargs)


def _put_back(module: Any, own: Callable[..., Any] | None) -> None:
    vars(module).pop("save_pretrained", None)
    vars(module).update({"save_pretrained": own} if own else {})


def _stamp(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return path.stat().st_ino, path.stat().st_mtime_ns
    return None
