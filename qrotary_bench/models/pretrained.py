"""`load_rotary` and `save_rotary`, which go block by block and never hold the dense model."""

import contextlib
import copy
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from qrotary_bench.backends.registry import as_backend_map
from qrotary_bench.backends.spec import DEFAULT_BACKEND
from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.machine.devices import check_gpu_supported, local_device
from qrotary_bench.machine.distributed import Ranks, init_distributed
from qrotary_bench.machine.host import scratch_folder
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.models.configs import commit_of, fields_of, generation_json, model_folder
from qrotary_bench.models.empty import build_empty_model, non_text_parameters
from qrotary_bench.models.export import (
    Origin,
    export_model,
    exported_config,
    is_one_of,
    standalone_config,
    stored_config_of,
)
from qrotary_bench.models.files import SourceChangedError, staged_folder
from qrotary_bench.models.peft import write_adapter
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.models.quantized.default import own_backend
from qrotary_bench.models.served.folder import ServedFolder
from qrotary_bench.models.served.plan import ServingPlan, live_matrices
from qrotary_bench.models.served.weights import (
    ROUNDED_TWICE,
    CodeFolder,
    ServedWeights,
    keep_codes,
    keep_own_codes,
)
from qrotary_bench.rotary.linear import exported_values, rotary_weights
from qrotary_bench.rotary.lora import adapted_layers, base_parameters
from qrotary_bench.rotary.model import (
    ADAPTER_FILES,
    check_ranks_start_equal,
    hook_save_pretrained,
    rotary_model,
)
from qrotary_bench.rotary.plan import select_parameters
from qrotary_bench.rotary.rotation import Rotation, RotationDriver
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.sharding import at_first_rank
from qrotary_bench.rotary.weights.calibration import as_batches


def load_rotary(
    name_or_path: str | os.PathLike[str],
    backend: Any = None,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
    revision: str | None = None,
    calibration: Iterable[Any] | None = None,
    shard: bool = False,
    shard_size: int | None = None,
    **options: Any,
) -> tuple[Any, Rotation]:
    """Load a causal language model from the Hub or a folder, quantizing it block by block.

    Returns the model, in training mode, and its rotation. `options` are those of `rotate`, and
    `device` is CUDA if there is one, and under torchrun this rank's GPU. `revision` pins a Hub
    model. With master weights on disk, blocks that have not trained are read from the checkpoint,
    so leave it in place.

    `backend` defaults to `bnb-blockwise`. For a checkpoint that is quantized already, it defaults
    to that checkpoint's format, whose codes are then kept as they are.

    With `shard`, each rank of torch.distributed's default group keeps a share of the model under
    FSDP2, and all must call it together. Under torchrun the group is started if need be.
    `shard_size` ranks share each copy: by default those of a machine, if the weights take at most
    half of its memory, and otherwise all.
    """
    for option in options:
        check_choice("option", option, [f.name for f in dataclasses.fields(RotationSettings)])
    settings = RotationSettings(**options)
    backends = None if backend is None else as_backend_map(backend)
    if shard_size is not None and not shard:
        raise InputError("shard_size is for a sharded model. Add shard=True, or drop it.")
    if shard and str(device) == "cuda" and torch.cuda.is_available():
        device = None  # Or every rank would take the first GPU.
    check_gpu_supported(device := torch.device(device or local_device()))
    folder = model_folder(os.fspath(name_or_path), True, trust_remote_code, revision)
    weights = PretrainedWeights(folder, dtype, trust_remote_code)
    choice = ModelChoice(os.fspath(name_or_path), weights.config, folder, True, trust_remote_code)
    if backends is None:
        own = own_backend(choice, settings, weights)
        backends = as_backend_map(str(own or DEFAULT_BACKEND))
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
    rotary = rotary_model(model, backends, settings, ranks, shard_size)
    driver = RotationDriver(rotary, calibration, weights)
    for note in filter(None, (*choice.notes(), rotary.quantized_twice)):
        warnings.warn(note, stacklevel=2)
    if rotary.shard:
        check_ranks_start_equal(rotary, ranks)
    hook_save_pretrained(
        rotary, functools.partial(restore_original_configs, scratch=settings.master_dir)
    )
    return model.train(), Rotation(driver)


def save_rotary(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    quantized: bool = False,
    calibration: Iterable[Any] | None = None,
    adapter: bool = False,
) -> None:
    """Write a Hugging Face model's master weights as an ordinary folder, one shard at a time.

    LoRA adapters are merged in. After `load_rotary`, the source's other tensors, tokenizer and
    processor are copied too. If the model is sharded, call this on every rank: rank 0 writes.
    `dtype` is float32 by default, and 16 bits are rounded stochastically.

    With `quantized`, the matrices are written in the model's own formats for an inference server,
    and `dtype` is that of the other tensors: by default 16 bits. A GPTQ matrix keeps its
    calibration. Given `calibration`, as for `rotate`, it is calibrated again where that is better.

    With `adapter`, only the LoRA adapters are written, for `PeftModel.from_pretrained`. That is the
    whole fine-tune only under `active_blocks=0`.
    """
    if adapter:
        if quantized or dtype or calibration is not None:
            raise InputError(
                "An adapter is saved in float32. Drop dtype, quantized and calibration."
            )
        return at_first_rank(model, functools.partial(_save_adapter, model, Path(folder)))
    if calibration is not None and not quantized:
        raise InputError("calibration is for a quantized folder. Add quantized=True, or drop it.")
    write = functools.partial(_write_quantized, calibration) if quantized else _write_exact
    at_first_rank(model, functools.partial(_save, model, Path(folder), dtype, write))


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


def _save(model: Any, folder: Path, dtype: torch.dtype | None, write: Callable[..., None]) -> None:
    origin = Origin.of(model)
    configs = [model.config, *([origin.config(model)] if origin else [])]
    exported = json.loads(exported_config(model, dtype or torch.float32, origin))
    _check_no_model_in(folder, [*map(fields_of, configs), exported])
    # Among the user's files we write in place. The config comes last, so a part never loads.
    in_use = folder.is_dir() and any(folder.iterdir())
    with contextlib.nullcontext(folder) if in_use else staged_folder(folder) as target:
        write(model, target, dtype, origin if origin and _can_copy_unused(origin) else None)
        if origin:
            origin.copy_files(target)


def _save_adapter(model: Any, folder: Path) -> None:
    if not adapted_layers(model) or any(weight.rotates for weight in rotary_weights(model)):
        raise InputError(
            "A PEFT adapter can hold only a fine-tune of LoRA alone, with adapter_rank and "
            "active_blocks=0. Drop adapter=True to save this model whole."
        )
    if any(folder.glob("model*.safetensors*")) or any(
        map(Path.exists, map(folder.joinpath, ADAPTER_FILES))
    ):
        raise InputError(f"{folder} holds a model or an adapter already. Save to another folder.")
    trained = (
        name.rpartition(".")[0] for name, p in base_parameters(model).items() if p.requires_grad
    )
    whole, origin, name = list(dict.fromkeys(trained)), Origin.of(model), model.name_or_path
    if nested := next((p for p in whole if adapted_layers(model.get_submodule(p))), None):
        raise InputError(
            f"{nested} trains whole and has adapters, unlike in PEFT. Drop adapter=True."
        )
    notes, commit = [], commit_of(origin.weights.folder) if origin else None
    if not name or Path(name).expanduser().exists() or (origin and origin.weights.has_adapter):
        name = commit = None  # A path would be private, and is of no use to others.
    if origin and origin.weights.has_adapter:
        notes.append("The base model has an adapter of its own. Merge that before adding this one.")
    stored_config = origin.weights.config if origin else None
    for note in notes + write_adapter(model, folder, name, commit, stored_config, whole=whole):
        warnings.warn(note, stacklevel=4)


def _write_exact(
    model: Any, folder: Path, dtype: torch.dtype | None, origin: Origin | None
) -> None:
    read = functools.partial(exported_values, model)
    export_model(model, read, folder, dtype or torch.float32, origin)


def _write_quantized(
    calibration: Iterable[Any] | None,
    model: Any,
    folder: Path,
    dtype: torch.dtype | None,
    origin: Origin | None,
) -> None:
    if not (matrices := live_matrices(model)):
        raise InputError(
            "This model does not rotate, so it has no formats of its own. Save it before unwrap(), "
            "or quantize its folder with `qrotary-bench export`."
        )
    plan, stored = ServingPlan(model, matrices), stored_config_of(model)
    dtype, device = plan.dtype(stored.dtype if stored else None, dtype), model.device
    with scratch_folder(folder) as scratch:
        codes, read = CodeFolder(scratch), functools.partial(exported_values, model)
        served = ServedWeights(plan, model, read, dtype, device, [codes])
        files, notes = ServedFolder(model, served, origin), []
        if keep_codes(model, plan, codes, can_calibrate=calibration is not None):
            notes.append(ROUNDED_TWICE)
        if source := Origin.of(model):
            keep_own_codes(source.weights, plan, read, codes, device)
        if calibration is not None and not any(matrix.backend.calibrates for matrix in matrices):
            notes.append("calibration has no effect, because only the gptq formats use it.")
        if calibration is not None and served.uncalibrated():
            trust = bool(origin and origin.weights.trust_remote_code)
            empty = build_empty_model(copy.deepcopy(model.config), device, trust_remote_code=trust)
            served.calibrate(empty, as_batches(calibration), lambda: None)
        if left := served.uncalibrated():
            notes.append(
                f"{len(left)} GPTQ matrices, such as {left[0]}, have no calibration that fits "
                "their trained weights, so they are rounded to nearest. Give calibration=."
            )
        if plan.transformers_fault:
            notes.append(plan.notes[-1])
        for note in notes:
            warnings.warn(note, stacklevel=5)
        files.write(folder)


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
    if file.exists() and not is_one_of(file, configs):
        raise InputError(f"{folder} holds an unrelated config.json. Save to another folder.")
