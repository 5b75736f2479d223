"""Writing a model's adapters as the files of a PEFT LoRA adapter.

PEFT finds a layer by its path. A multimodal checkpoint has two classes, in which the paths differ:
the one that it names, and the text model that `AutoModelForCausalLM` takes out of it. PEFT renames
no key between them, and where one is missing it only warns. So the file has the keys of both.
"""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.errors import one_line
from qrotary_bench.models.files.tensor_tree import save_tensors
from qrotary_bench.rotary.adapters import adapted_layers
from qrotary_bench.rotary.layers.adapter import peft_factors
from qrotary_bench.rotary.layers.experts import RotaryExperts
from qrotary_bench.rotary.layers.low_rank_op import SCALE

# In these PEFT refuses to adapt a layer called `out_proj`, which Mamba's kernels read directly.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def write_adapter(
    model: Any,
    folder: Path,
    base: str | None,
    revision: str | None = None,
    stored_config: Any = None,
    head_rows: Mapping[int, Tensor] | None = None,
) -> list[str]:
    """`base` names the weights that the adapters are to be added to, and `stored_config` is theirs.

    `head_rows` replace those tokens' rows of the head, as PEFT's trainable tokens do.

    Returns notes on whatever keeps PEFT from simply loading the folder.
    """
    layers, notes = adapted_layers(model), []
    try:
        named = _named_model(model, stored_config)
        paths = {path: _path_in(named, model, path) for path in layers}
    except Exception as error:  # Whatever that class raises, the trained adapters must be saved.
        named, paths = model, {path: path for path in layers}
        notes.append(
            f"Load the adapter on {type(model).__name__}, which AutoModelForCausalLM gives. Its "
            f"layers were not found in the class that the checkpoint names ({one_line(error)})."
        )
    differ = any(own != whole for own, whole in paths.items())
    config = _config(model, layers, whole_paths=not differ)
    config.update(base_model_name_or_path=base, revision=revision)
    if differ:
        ends = tuple(f".{target}" for target in config["target_modules"])
        alike = {name for name, _ in named.named_modules() if name.endswith(ends)}
        config["exclude_modules"] = sorted(alike - {*paths.values()}) or None  # A vision tower's.
        notes.append(
            f"The adapter has each tensor under two names, for {type(named).__name__} and for "
            f"{type(model).__name__}. PEFT loads it on either, and warns of the other's keys."
        )
    if model.config.model_type in _MAMBAS and any(path.endswith(".out_proj") for path in layers):
        notes.append(
            f"PEFT refuses to load this adapter, because it allows none on the out_proj layers of "
            f"a {model.config.model_type} model. Use the merged model, or train with --skip "
            "'*.out_proj', which leaves those layers as they are."
        )
    tensors, lost = dict[str, Tensor](), []
    for owner, owned in {model: list(layers), named: list(paths.values())}.items():
        spelled = _spellings(owner, owned)
        lost += [path for path in owned if path not in spelled]
        for path, layer in zip(owned, layers.values(), strict=True):
            tensors.update(_tensors(spelled.get(path, path), layer))
    if head_rows:
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        for path in {_vocabulary_path(owner, tied) for owner in (model, named)}:
            config["trainable_token_indices"] = {path.rpartition(".")[2]: list(head_rows)}
            key = f"base_model.model.{path}.token_adapter.trainable_tokens_delta"
            tensors[key] = torch.stack([*head_rows.values()])
    if lost:
        notes.append(
            f"PEFT cannot load this adapter whole: it renames the keys of {len(lost)} layers such "
            f"as {lost[0]}, and then passes over them. Use the merged model, or train with --skip "
            f"'*.{lost[0].rpartition('.')[2]}', which leaves those layers as they are."
        )
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    return notes


def _vocabulary_path(model: Any, tied: bool) -> str:
    """PEFT changes a tied head through its embedding."""
    layer = model.get_input_embeddings() if tied else model.get_output_embeddings()
    return next(name for name, module in model.named_modules() if module is layer)


def _tensors(path: str, layer: Any) -> list[tuple[str, Tensor]]:
    """PEFT wraps a module of experts once for each tensor, the first of them innermost."""
    found = []
    for depth, adapter in enumerate(reversed(layer.adapters().values())):
        wrapper = path + ".base_layer" * depth
        factors = peft_factors(layer, adapter.layout, adapter.down.detach(), adapter.up.detach())
        for side, factor in zip("AB", factors, strict=True):
            key = f"base_model.model.{wrapper}.lora_{side}.weight"
            found.append((key, factor.to("cpu", copy=True).contiguous()))
    return found


def _spellings(model: Any, paths: list[str]) -> dict[str, str]:
    """For each path, what PEFT turns into it, if anything. It renames an adapter's keys by the
    tables for a checkpoint's, some of which also match the model's own names."""
    try:
        from transformers import conversion_mapping, core_model_loading
    except ImportError:  # transformers 4 has no such tables.
        return {path: path for path in paths}
    table = []
    if conversion_mapping.get_checkpoint_conversion_mapping(model.config.model_type):
        table = conversion_mapping.get_model_conversion_mapping(model)
    table = [entry for entry in table if isinstance(entry, core_model_loading.WeightRenaming)]
    backwards, ending, found = [e.reverse_transform() for e in table[::-1]], ".lora_A.weight", {}

    def renamed(path: str, renamings: list[Any]) -> str:
        key = core_model_loading.rename_source_key(path + ending, renamings, [])[0]
        return key.removesuffix(ending)

    for path in paths:
        if f"base_model.model.{path}".endswith(renamed(path, table)):  # It undoes a new prefix.
            found[path] = path
        elif renamed(stored := renamed(path, backwards), table) == path:
            found[path] = stored
    return found


def _config(model: Any, layers: Mapping[str, Any], whole_paths: bool) -> dict[str, Any]:
    """A target is the end of a path. One must serve both classes, because PEFT takes a target that
    matches nothing for an expert's old name."""
    modules, parameters = [], []
    for path, layer in layers.items():
        target = path if whole_paths else path.partition(".")[2]
        if isinstance(layer, RotaryExperts):
            parameters += [f"{target}.{name}" for name in layer.adapters()]
        else:
            modules.append(target)
    first = next(iter(layers.values()))
    adapter = next(iter(first.adapters().values()))
    causal = model.can_generate() and not model.config.is_encoder_decoder
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if causal else None,
        "r": adapter.rank,
        "lora_alpha": SCALE * adapter.rank,
        "target_modules": modules,
        **({"target_parameters": parameters} if parameters else {}),
        "fan_in_fan_out": adapter.layout.transposed and not parameters,
        "inference_mode": True,
    }


def _named_model(model: Any, stored_config: Any) -> nn.Module:
    """Without weights, the multimodal model that `model` was taken out of. Else `model` itself."""
    import transformers

    if stored_config is None or type(stored_config) is type(model.config):
        return model
    if not stored_config.architectures or stored_config.architectures[0] == type(model).__name__:
        return model
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return getattr(transformers, stored_config.architectures[0])(copy.deepcopy(stored_config))


def _path_in(whole: nn.Module, model: nn.Module, path: str) -> str:
    """The two have one class of decoder, under different names."""
    if whole is model:
        return path
    owner, _, rest = path.partition(".")
    kind = type(model.get_submodule(owner))
    for name, module in whole.named_modules():
        if type(module) is kind:
            module.get_submodule(rest)
            return f"{name}.{rest}"
    raise LookupError(f"it has no {kind.__name__}")
