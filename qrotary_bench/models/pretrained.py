"""`load_rotary` and `save_rotary`, which go block by block and never hold the dense model."""

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from qrotary_bench.backends.registry import as_backend_map
from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.machine.devices import check_gpu_supported, local_device
from qrotary_bench.machine.distributed import Ranks, init_distributed
from qrotary_bench.models.configs import INCIDENTAL, fields_of, generation_json, model_folder
from qrotary_bench.models.empty import non_text_parameters
from qrotary_bench.models.export import (
    Origin,
    exported_config,
    standalone_config,
    stored_config_of,
    write_model,
)
from qrotary_bench.models.files import SourceChangedError
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.rotary.linear import exported_values
from qrotary_bench.rotary.model import ADAPTER_FILES, check_ranks_start_equal, hook_save_pretrained
from qrotary_bench.rotary.plan import select_parameters
from qrotary_bench.rotary.rotation import Rotation, RotationDriver
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.sharding.model import rotary_model
from qrotary_bench.rotary.sharding.serving import at_first_rank


def load_rotary(
    name_or_path: str | os.PathLike[str],
    backend: Any = "bnb-blockwise",
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
    revision: str | None = None,
    calibration: Iterable[Any] | None = None,
    shard: bool = False,
    **options: Any,
) -> tuple[Any, Rotation]:
    """Load a causal language model from the Hub or a folder, quantizing it block by block.

    Returns the model, in training mode, and its rotation. `options` are those of `rotate`, and
    `device` is CUDA if there is one, and under torchrun this rank's GPU. `revision` pins a Hub
    model. With master weights on disk, blocks that have not trained are read from the checkpoint,
    so leave it in place.

    With `shard`, each rank of torch.distributed's default group keeps a share of the matrices, and
    all must call the model together. Under torchrun the group is started if need be.
    """
    for option in options:
        check_choice("option", option, [f.name for f in dataclasses.fields(RotationSettings)])
    settings, backends = RotationSettings(**options), as_backend_map(backend)
    if shard and str(device) == "cuda" and torch.cuda.is_available():
        device = None  # Or every rank would take the first GPU.
    check_gpu_supported(device := torch.device(device or local_device()))
    folder = model_folder(os.fspath(name_or_path), True, trust_remote_code, revision)
    weights = PretrainedWeights(folder, dtype, trust_remote_code)
    model = weights.empty_model(device)
    if not Path(name_or_path).expanduser().exists():
        model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    for option in ("blocks", "train"):  # These may ask for a vision tower, to train on images.
        named = select_parameters(model, option, getattr(settings, option))
        for parameter in named & non_text_parameters(model):
            parameter.requires_grad_(True)
    Origin(weights, model).attach(model)
    ranks = init_distributed(model.device) if shard else Ranks(model.device, alone=True)
    if shard and ranks.world_size == 1:
        warnings.warn("shard=True does nothing in one process. Use torchrun.", stacklevel=2)
    rotary = rotary_model(model, backends, settings, ranks)
    driver = RotationDriver(rotary, calibration, weights)
    if rotary.shard:
        check_ranks_start_equal(rotary, ranks)
    hook_save_pretrained(
        rotary, functools.partial(restore_original_configs, scratch=settings.master_dir)
    )
    return model.train(), Rotation(driver)


def save_rotary(
    model: Any, folder: str | os.PathLike[str], *, dtype: torch.dtype = torch.float32
) -> None:
    """Write a Hugging Face model's master weights as an ordinary folder, one shard at a time.

    LoRA adapters are merged in. After `load_rotary`, the source's other tensors, tokenizer and
    processor are copied too. If the model is sharded, call this on every rank: rank 0 writes.
    """
    at_first_rank(model, functools.partial(_save, model, Path(folder), dtype))


@contextlib.contextmanager
def restore_original_configs(
    model: Any, folder: Path, scratch: str | os.PathLike[str] | None = None
) -> Iterator[None]:
    """Wrap `save_pretrained`, and then rewrite its configs in the original's spelling.

    The tokenizer is left to the caller, whose own may differ: the files of two must not mix.
    """
    origin, stored = Origin.of(model), stored_config_of(model)
    if origin and origin.weights.source_folder == folder.resolve():
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            raise InputError(f"The other ranks read weights from {folder}. Save to another folder.")
        origin.weights.relocate(scratch)
    yield
    if (folder / "config.json").exists():
        (folder / "config.json").write_bytes(standalone_config(model, model.dtype, stored))
    if origin and (file := folder / "generation_config.json").exists():
        file.write_bytes(generation_json(model.generation_config, origin.stored_generation))
    if origin:
        origin.copy_files(folder, with_tokenizer=False)


def _save(model: Any, folder: Path, dtype: torch.dtype) -> None:
    origin = Origin.of(model)
    configs = [model.config, *([origin.config(model)] if origin else [])]
    fields = [*map(fields_of, configs), json.loads(exported_config(model, dtype, origin))]
    _check_no_model_in(folder, fields)
    export_model(model, folder, dtype, origin if origin and _can_copy_unused(origin) else None)
    if origin:
        origin.copy_files(folder)


def export_model(model: Any, folder: Path, dtype: torch.dtype, origin: Origin | None) -> None:
    """Write the master weights, config.json and generation_config.json."""
    try:
        write_model(model, lambda name: exported_values(model, name), folder, dtype, origin)
    except BaseException:  # Or the next try would take the shards so far for a model.
        for shard in folder.glob("model*.safetensors*"):
            shard.unlink()
        raise
    file, settings = folder / "generation_config.json", getattr(model, "generation_config", None)
    if settings is None:
        return
    origin = origin or Origin.of(model)
    content = generation_json(settings, origin.stored_generation if origin else None)
    if not file.exists():
        file.write_bytes(content)
    elif not _matches_any(file, [fields_of(settings), json.loads(content)]):
        warnings.warn(f"{file} is kept, though the model's own settings differ.", stacklevel=5)


def _can_copy_unused(origin: Origin) -> bool:
    try:
        origin.check_unused()
    except SourceChangedError as error:
        unused = origin.weights.unused_keys
        lost = f"The saved model lacks {len(unused)} tensors such as {unused[0]}."
        warnings.warn(f"{lost} {error}", stacklevel=5)
        return False
    return True


def _check_no_model_in(folder: Path, configs: list[dict[str, Any]]) -> None:
    """Refuse to overwrite a model. A config.json may be there if it is one of `configs`."""
    if any(folder.glob("model*.safetensors*")) or any(folder.glob("pytorch_model*.bin")):
        raise InputError(f"{folder} holds a model already. Save to another folder.")
    if any((folder / name).exists() for name in ADAPTER_FILES):
        raise InputError(
            f"{folder} holds a PEFT adapter, which loaders would add to this model. Save to "
            "another folder."
        )
    file = folder / "config.json"
    if file.exists() and not _matches_any(file, configs):
        raise InputError(f"{folder} holds an unrelated config.json. Save to another folder.")


def _matches_any(file: Path, configs: list[dict[str, Any]]) -> bool:
    ignored = (*INCIDENTAL, "_from_model_config")

    def is_subset(stored: Any, ours: Any) -> bool:
        if not isinstance(stored, dict) or not isinstance(ours, dict):
            return stored == ours
        return all(is_subset(v, ours.get(k)) for k, v in stored.items() if k not in ignored)

    with contextlib.suppress(OSError, ValueError, RecursionError):
        stored = json.loads(file.read_bytes())
        return bool(stored) and any(is_subset(stored, fields) for fields in configs)
    return False
