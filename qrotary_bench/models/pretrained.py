"""Loading and saving a rotary model a block at a time, so that the dense model never exists."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from qrotary_bench.backends.registry import as_backend_map
from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.machine.devices import local_device
from qrotary_bench.models.export import write_model
from qrotary_bench.models.hub import model_folder
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.rotary.driver import RotationDriver
from qrotary_bench.rotary.layers.module import exact_values
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.rotation import Rotation
from qrotary_bench.rotary.settings import RotationSettings


def load_rotary(
    name_or_path: str | os.PathLike[str],
    backend: Any = "bnb-blockwise",
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
    revision: str | None = None,
    calibration: Iterable[Any] | None = None,
    **options: Any,
) -> tuple[Any, Rotation]:
    """Load a causal language model from the Hub or a folder, packing as it goes.

    Returns the model, in training mode, and its rotation. `options` are those of `rotate`, and
    `device` is CUDA if there is one, and under torchrun this rank's GPU.
    `revision` pins a Hub model. With disk masters, blocks that
    have not trained are read from the checkpoint, so leave it in place.
    """
    for option in options:
        check_choice(
            "option", option, [field.name for field in dataclasses.fields(RotationSettings)]
        )
    settings, backends = RotationSettings(**options), as_backend_map(backend)
    folder = model_folder(os.fspath(name_or_path), True, trust_remote_code, revision)
    weights = PretrainedWeights(folder, dtype, trust_remote_code)
    model = weights.skeleton(device or local_device())
    driver = RotationDriver(RotaryModel(model, backends, settings), calibration, weights)
    return model.train(), Rotation(driver)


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
