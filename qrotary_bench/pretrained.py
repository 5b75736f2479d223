"""Loading and saving a rotary model a block at a time, so that the dense model never exists."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.backends.registry import as_backend, default_device
from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.rotary.assembly import Assembly
from qrotary_bench.rotary.module import RotaryModule
from qrotary_bench.rotary.rotation import Rotation
from qrotary_bench.rotary.settings import RotationSettings
from qrotary_bench.rotary.weight import RotaryWeight
from qrotary_bench.workload.checkpoint import Checkpoint
from qrotary_bench.workload.export import write_model
from qrotary_bench.workload.hub import model_folder


def load_rotary(
    name_or_path: str | os.PathLike[str],
    backend: Any = "bnb-blockwise",
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
    calibration: Iterable[Any] | None = None,
    **options: Any,
) -> tuple[Any, Rotation]:
    """Load a causal language model from the Hub or a folder, packing as it goes.

    Returns the model, in training mode, and its rotation. `options` are those of `rotate`, and
    `device` is CUDA if there is one. With disk masters, blocks that have not trained are read from
    the checkpoint, so leave it in place.
    """
    for option in options:
        check_choice("option", option, RotationSettings.__annotations__)
    settings, backend = RotationSettings(**options), as_backend(backend)
    folder = model_folder(os.fspath(name_or_path), trust_remote_code=trust_remote_code)
    checkpoint = Checkpoint(folder, dtype, trust_remote_code)
    model = checkpoint.skeleton(device or default_device())
    rotation = Rotation(Assembly(model, backend, settings), calibration, checkpoint)
    return model.train(), rotation


def save_rotary(
    model: Any, folder: str | os.PathLike[str], *, dtype: torch.dtype = torch.float32
) -> None:
    """Write a Hugging Face model's masters as an ordinary model folder, a shard at a time."""
    folder = Path(folder)
    if any(folder.glob("model*.safetensors*")):
        raise InputError(f"{folder} holds a model already. Save to another folder.")
    write_model(model, lambda name: exact_values(model, name), folder, dtype)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")


def exact_values(model: nn.Module, name: str) -> Tensor:
    """One entry of `model.state_dict()`, without loading the others."""
    weight = _weight(model, name)
    return weight.exact() if weight else model.get_parameter(name).detach()


def set_values(model: nn.Module, name: str, values: Tensor) -> None:
    """One entry of `model.load_state_dict()`."""
    if weight := _weight(model, name):
        weight.assign(values)
    else:
        model.get_parameter(name).detach().copy_(values)


def _weight(model: nn.Module, name: str) -> RotaryWeight | None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    return module._weights.get(attribute) if isinstance(module, RotaryModule) else None
