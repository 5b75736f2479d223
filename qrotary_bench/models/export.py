"""Writing an ordinary Hugging Face folder, a shard at a time."""

import copy
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.models.skeleton import build_skeleton
from qrotary_bench.models.tensor_tree import save_tensors

SHARD_BYTES = 512 * 2**20


def write_model(
    model: Any, read: Callable[[str], Tensor], folder: Path, dtype: torch.dtype
) -> None:
    """Save `model`'s config, and its Parameters as `read` gives them, all in `dtype`."""
    from transformers.core_model_loading import revert_weight_conversion

    folder.mkdir(parents=True, exist_ok=True)
    buffers, homes, total = saved_buffers(model), {}, 0
    shards = list(shard_names({**dict(model.named_parameters()), **buffers}, dtype, SHARD_BYTES))
    for number, names in enumerate(shards, 1):
        tensors = {}
        for name in names:
            values = buffers[name] if name in buffers else read(name)
            tensors[name] = values.detach().to("cpu", dtype if values.is_floating_point() else None)
        # Under the names that the family's published checkpoints use, which every tool reads.
        tensors = revert_weight_conversion(model, tensors)
        suffix = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        file = folder / f"model{suffix}.safetensors"
        save_tensors(tensors, file, {"format": "pt"})
        homes.update(dict.fromkeys(tensors, file.name))
        total += sum(values.nbytes for values in tensors.values())
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    config.save_pretrained(folder)


def write_random_model(config: Any, folder: Path, trust_remote_code: bool = False) -> None:
    """Freshly initialized weights in the config's dtype, the same every time."""
    dtype = config.dtype or torch.float32
    model = build_skeleton(copy.deepcopy(config), trust_remote_code=trust_remote_code)

    def initialized(name: str) -> Tensor:
        path, _, attribute = name.rpartition(".")
        module = copy.copy(model.get_submodule(path))
        module._parameters = {
            key: None if unfilled is None else torch.nn.Parameter(torch.empty(unfilled.shape))
            for key, unfilled in module._parameters.items()
        }
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(zlib.crc32(name.encode()))
            values = module._parameters[attribute]
            values.fill_(torch.nan)
            model._init_weights(module)
            # A few models initialize a tensor from its parent module, or only when they build it.
            return values.normal_(std=0.02) if values.flatten()[0].isnan() else values

    write_model(model, initialized, folder, dtype)


def saved_buffers(model: Any) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def shard_names(
    tensors: Mapping[str, Tensor], dtype: torch.dtype, limit: int
) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, values in tensors.items():
        nbytes = values.numel() * dtype.itemsize
        if names and size + nbytes > limit:
            yield names
            names, size = [], 0
        names.append(name)
        size += nbytes
    yield names
