"""Writing an ordinary Hugging Face folder, a shard at a time."""

import collections
import copy
import functools
import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.models.files.tensor_tree import save_tensors
from qrotary_bench.models.origin import Origin
from qrotary_bench.models.skeleton import build_skeleton, stored_dtype
from qrotary_bench.models.stored_config import StoredConfig, config_json
from qrotary_bench.rotary.adapters import stock_parameters
from qrotary_bench.rotary.layers.module import exact_shape

SHARD_BYTES = 512 * 2**20


def write_model(
    model: Any,
    read: Callable[[str], Tensor],
    folder: Path,
    dtype: torch.dtype,
    origin: Origin | None = None,
) -> None:
    """Save `model`'s Parameters as `read` gives them, in `dtype`, and then its config.

    With `origin`, the files have that folder's keys, and also its tensors that the model lacks.
    """
    config = exported_config(model, dtype, origin)
    folder.mkdir(parents=True, exist_ok=True)
    shards, homes, total = _shards(model, read, dtype, origin), {}, 0
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        file, tensors = folder / f"model{suffix}.safetensors", shard()
        save_tensors(tensors, file, {"format": "pt"})
        homes.update(dict.fromkeys(tensors, file.name))
        total += sum(values.nbytes for values in tensors.values())
        del tensors
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_bytes(config)


def exported_config(model: Any, dtype: torch.dtype, origin: Origin | None) -> bytes:
    """The config.json that `write_model` writes."""
    if origin:
        return config_json(origin.config(model), origin.stored_config, dtype, None)
    return own_config(model, dtype, stored_config_of(model))


def own_config(model: Any, dtype: torch.dtype, stored: StoredConfig | None) -> bytes:
    """For a folder that has the model's own tensors alone."""
    return config_json(model.config, stored, dtype, type(model).__name__)


def stored_config_of(model: Any) -> StoredConfig | None:
    origin = Origin.of(model)
    return origin.stored_config if origin else StoredConfig.behind(model)


def _shards(
    model: Any, read: Callable[[str], Tensor], dtype: torch.dtype, origin: Origin | None
) -> list[Callable[[], dict[str, Tensor]]]:
    """A function for each file, which makes its tensors."""
    from transformers.core_model_loading import revert_weight_conversion

    buffers, source = saved_buffers(model), origin.weights if origin else None

    def narrowed(name: str, values: Tensor) -> Tensor:
        own = stored_dtype(model, name, dtype) if values.is_floating_point() else None
        return values.detach().to("cpu", own)

    def shard(names: list[str], carried: list[str]) -> dict[str, Tensor]:
        tensors = {n: narrowed(n, buffers[n] if n in buffers else read(n)) for n in names}
        if source is None:  # Under the names that the family's published checkpoints use.
            return revert_weight_conversion(model, tensors)
        return {
            **{key: source.files.read(key) for key in carried},
            **source.as_stored(model, tensors),
        }

    tensors = {**stock_parameters(model), **buffers}
    sizes = {name: exact_shape(model, name).numel() * dtype.itemsize for name in tensors}
    if source is None:
        return [functools.partial(shard, names, []) for names in shard_names(sizes, SHARD_BYTES)]
    # Tensors that are fused in the file must be written together. Unused keys follow them.
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for name in tensors:
        groups[source.group(name)].append(name)
    sizes = {group: sum(sizes[name] for name in names) for group, names in groups.items()}
    sizes.update({key: 4 * math.prod(source.files.shapes[key]) for key in source.unused_keys})
    return [
        functools.partial(
            shard,
            [n for key in keys for n in groups.get(key, ())],
            [k for k in keys if k not in groups],
        )
        for keys in shard_names(sizes, SHARD_BYTES)
    ]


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


def shard_names(sizes: Mapping[str, int], limit: int) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, nbytes in sizes.items():
        if names and size + nbytes > limit:
            yield names
            names, size = [], 0
        names.append(name)
        size += nbytes
    yield names
