"""LoRA adapters in files: merging stored ones into a model's weights, and writing PEFT's."""

import copy
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.models.files import WeightFiles, save_tensors
from qrotary_bench.rotary.layers import RotaryExperts, matrix_layout
from qrotary_bench.rotary.lora import adapted_layers, adapter_path, merge_adapter, peft_factors
from qrotary_bench.rotary.schedule import ADAPTER_SCALE

_KEY = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.(lora_[AB])(?:\.default)?\.weight)?")
# The path of the text decoder in a multimodal checkpoint's class.
_DECODER = re.compile(r"^model\.(language|text)_model\.")
# With any of these, an adapter is more than a scaled matmul.
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # Others change the base too.
# In these models PEFT refuses to adapt `out_proj`, which Mamba's kernels read directly.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


class PeftAdapter:
    """A PEFT adapter that lies beside a model's weights, which `from_pretrained` would apply.

    It must be plain LoRA, and is merged into each weight as that is read. `name_of_key` maps a
    file's key to its name in the model, or None.
    """

    def __init__(
        self, folder: Path, model: nn.Module, name_of_key: Callable[[str], str | None]
    ) -> None:
        self._model, self._name_of_key = model, name_of_key
        self._folder, file = folder, folder / "adapter_config.json"
        self._keys: dict[str, dict[str | None, str]] = {}
        self.files: WeightFiles | None = None
        if not file.exists():
            return
        try:
            self._config: dict[str, Any] = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise self._error(f"{file.name} is damaged ({one_line(error)})") from error
        paths = sorted(folder.glob("adapter_model.*"))[-1:]
        if not paths:
            raise self._error("its weights are missing")
        plain = self._config.get("init_lora_weights", True) in _PLAIN_INITS
        plain = plain and not any(map(self._config.get, _VARIANTS))
        if self._config.get("peft_type") != "LORA" or not plain:
            raise self._error("it is not plain LoRA")
        self.files = WeightFiles(folder, paths)
        for key in self.files.shapes:
            path, factor = _KEY.fullmatch(key).groups()  # type: ignore[union-attr]
            if factor:
                name = self._target(path) or self._target(_DECODER.sub("model.", path))
            else:
                name = name_of_key(path.replace(".base_layer", ""))
            if name is None:
                raise self._error(f"{key} is not for a linear layer or the experts of this model")
            self._keys.setdefault(name, {})[factor] = key

    def changes(self, name: str) -> bool:
        return name in self._keys

    def merge_into(self, name: str, values: Tensor) -> Tensor:
        keys = self._keys.get(name)
        if not keys or self.files is None:
            return values
        if None in keys:  # The adapter replaces the whole tensor.
            values = self.files.read(keys[None], values.dtype)
        if len(keys) == 1 and None in keys:
            return values
        try:
            down, up = (self.files.read(keys[f"lora_{side}"]).float() for side in "AB")
            return (values.float() + self._delta(name, values, down, up)).to(values.dtype)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise self._error(f"it does not fit {name} ({one_line(error)})") from error

    def _target(self, path: str) -> str | None:
        """Return the name of the Parameter that the LoRA factors at `path` adapt."""
        # PEFT wraps a module once for each of its `target_parameters`, the first innermost.
        depth, path = path.count(".base_layer"), path.replace(".base_layer", "")
        targeted = set()
        for target in map(str, self._config.get("target_parameters") or ()):
            key = f"{path}.{target.rpartition('.')[2]}"
            if f".{key}".endswith(f".{target}") and (name := self._name_of_key(key)):
                targeted.add(name)
        if not targeted:
            return None if depth else self._name_of_key(f"{path}.weight")
        owner = min(targeted).rpartition(".")[0]
        parameters = self._model.get_submodule(owner).named_parameters(owner, recurse=False)
        outermost_first = [name for name, _ in parameters if name in targeted][::-1]
        return outermost_first[depth] if depth < len(outermost_first) else None

    def _delta(self, name: str, values: Tensor, down: Tensor, up: Tensor) -> Tensor:
        layer = self._model.get_submodule(name.rpartition(".")[0])
        if values.dim() == 3:  # PEFT holds the experts' factors side by side.
            down = down.unflatten(0, (len(values), -1))
            up = up.unflatten(1, (-1, len(values))).permute(2, 0, 1)
            transposed = getattr(layer, "is_transposed", False)
        else:
            transposed = matrix_layout(layer).transposed
        rank = math.sqrt(up.shape[-1]) if self._config.get("use_rslora") else up.shape[-1]
        delta = (down.mT @ up.mT if transposed else up @ down).mul_(self._alpha(name) / rank)
        if delta.shape != values.shape:
            raise ValueError(f"it has shape {tuple(delta.shape)}")
        return delta

    def _alpha(self, name: str) -> float:
        """Return a weight's LoRA alpha. A pattern names a module or one of `target_parameters`."""
        for pattern, alpha in (self._config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})(\.weight)?", name):
                return alpha
        return self._config["lora_alpha"]

    def _error(self, cause: str) -> InputError:
        return InputError(
            f"{self._folder} holds a PEFT adapter that cannot be applied: {cause}. Merge it with "
            "PEFT's merge_and_unload, or move the adapter's files away."
        )


# Legacy: a Trainer checkpoint of release bbff008 has unmerged weights in model.safetensors, with
# our factors beside them as `*.adapter.down` and `*.adapter.up`.
class UnmergedAdapters:
    """Our LoRA adapters among a checkpoint's weights, merged into each weight as it is read."""

    def __init__(self, files: WeightFiles, model: nn.Module) -> None:
        self._files, self._model = files, model
        pairs = {
            name: [f"{adapter_path(name, parameter.dim())}.{side}" for side in ("down", "up")]
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if name.endswith(".weight") or parameter.dim() == 3
        }
        self._pairs = {n: keys for n, keys in pairs.items() if all(k in files.shapes for k in keys)}
        self.keys = {key for keys in self._pairs.values() for key in keys}

    def merge_into(self, name: str, values: Tensor) -> Tensor:
        if name not in self._pairs:
            return values
        layout = matrix_layout(self._model.get_submodule(name.rpartition(".")[0]))
        down, up = map(self._files.read, self._pairs[name])
        return merge_adapter(values, layout, down, up, ADAPTER_SCALE)


def write_adapter(
    model: Any,
    folder: Path,
    base: str | None,
    revision: str | None = None,
    stored_config: Any = None,
    head_rows: Mapping[int, Tensor] | None = None,
    whole: Sequence[str] = (),
) -> list[str]:
    """Write the model's LoRA adapters as a PEFT folder. Return notes on any trouble loading it.

    `base` names the base model, and `stored_config` is its config. `head_rows` replace those
    tokens' rows of the head, as PEFT's trainable tokens do. The modules at the paths in `whole`,
    such as a classifier, are stored whole.

    A multimodal checkpoint has two classes whose layer paths differ: the one that it names, and the
    text model that `AutoModelForCausalLM` extracts. PEFT renames no key between them, and only
    warns of a missing one. So the file has the keys of both.
    """
    layers, notes = adapted_layers(model), []
    try:
        full_model = _checkpoint_model(model, stored_config)
        paths = {path: _path_in(full_model, model, path) for path in layers}
    except Exception as error:  # Whatever that class raises, the trained adapters must be saved.
        full_model, paths = model, {path: path for path in layers}
        notes.append(
            f"Load the adapter on {type(model).__name__}, which AutoModelForCausalLM gives. Its "
            f"layers were not found in the class that the checkpoint names ({one_line(error)})."
        )
    differ = any(text_path != full_path for text_path, full_path in paths.items())
    config = _lora_config(model, layers, full_paths=not differ)
    config.update(base_model_name_or_path=base, revision=revision)
    if differ:
        suffixes = tuple(f".{target}" for target in config["target_modules"])
        matching = {name for name, _ in full_model.named_modules() if name.endswith(suffixes)}
        # A vision tower's layers may match the targets too.
        config["exclude_modules"] = sorted(matching - {*paths.values()}) or None
        notes.append(
            f"The adapter has each tensor under two names, for {type(full_model).__name__} and "
            f"for {type(model).__name__}. PEFT loads it on either, and warns of the other's keys."
        )
    if model.config.model_type in _MAMBAS and any(path.endswith(".out_proj") for path in layers):
        notes.append(
            f"PEFT refuses to load this adapter, because it allows none on the out_proj layers of "
            f"a {model.config.model_type} model. Use the merged model, or train with --skip "
            "'*.out_proj', which leaves those layers as they are."
        )
    tensors, skipped = dict[str, Tensor](), []
    for owner, owner_paths in {model: list(layers), full_model: list(paths.values())}.items():
        stored_paths = _paths_to_store(owner, owner_paths)
        skipped += [path for path in owner_paths if path not in stored_paths]
        for path, layer in zip(owner_paths, layers.values(), strict=True):
            tensors.update(_peft_tensors(stored_paths.get(path, path), layer))
    if head_rows:
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        for path in {_vocabulary_path(owner, tied) for owner in (model, full_model)}:
            config["trainable_token_indices"] = {path.rpartition(".")[2]: list(head_rows)}
            key = f"base_model.model.{path}.token_adapter.trainable_tokens_delta"
            tensors[key] = torch.stack([*head_rows.values()])
    if whole:
        config["modules_to_save"] = list(whole)
        for path in whole:
            tensors.update(model.get_submodule(path).state_dict(prefix=f"base_model.model.{path}."))
    if skipped:
        notes.append(
            f"PEFT cannot load all of this adapter: it renames the keys of {len(skipped)} layers "
            f"such as {skipped[0]}, and then skips them. Use the merged model, or train with "
            f"--skip '*.{skipped[0].rpartition('.')[2]}', which leaves those layers as they are."
        )
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    return notes


def _vocabulary_path(model: Any, tied: bool) -> str:
    """Return the head's path, or if it is tied the embedding's, through which PEFT changes it."""
    layer = model.get_input_embeddings() if tied else model.get_output_embeddings()
    return next(name for name, module in model.named_modules() if module is layer)


def _peft_tensors(path: str, layer: Any) -> dict[str, Tensor]:
    """Return a layer's LoRA factors by PEFT's keys. Each tensor of experts adds a wrapper."""
    tensors = {}
    for depth, adapter in enumerate(reversed(layer.adapters().values())):
        wrapper = path + ".base_layer" * depth
        factors = peft_factors(layer, adapter.layout, adapter.down.detach(), adapter.up.detach())
        for side, factor in zip("AB", factors, strict=True):
            key = f"base_model.model.{wrapper}.lora_{side}.weight"
            tensors[key] = factor.to("cpu", copy=True).contiguous()
    return tensors


def _paths_to_store(model: Any, paths: list[str]) -> dict[str, str]:
    """Map each path to a stored path that PEFT renames to it, if there is one.

    PEFT renames an adapter's keys by a checkpoint's tables, which can match the model's names too.
    """
    try:
        from transformers import conversion_mapping, core_model_loading
    except ImportError:  # transformers 4 has no such tables.
        return {path: path for path in paths}
    table = []
    if conversion_mapping.get_checkpoint_conversion_mapping(model.config.model_type):
        table = conversion_mapping.get_model_conversion_mapping(model)
    table = [entry for entry in table if isinstance(entry, core_model_loading.WeightRenaming)]
    reverse, suffix, to_store = [e.reverse_transform() for e in table[::-1]], ".lora_A.weight", {}

    def rename(path: str, renamings: list[Any]) -> str:
        key = core_model_loading.rename_source_key(path + suffix, renamings, [])[0]
        return key.removesuffix(suffix)

    for path in paths:
        if f"base_model.model.{path}".endswith(rename(path, table)):  # It undoes a new prefix.
            to_store[path] = path
        elif rename(stored := rename(path, reverse), table) == path:
            to_store[path] = stored
    return to_store


def _lora_config(model: Any, layers: Mapping[str, Any], full_paths: bool) -> dict[str, Any]:
    # A target is the end of a path. The same one must match in both classes of a multimodal model,
    # because PEFT takes a target that matches nothing for an expert's old name.
    modules, parameters = [], []
    for path, layer in layers.items():
        target = path if full_paths else path.partition(".")[2]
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
        "lora_alpha": int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
        "lora_dropout": 0.0 if parameters else adapter.dropout.p,  # PEFT refuses it with experts.
        "target_modules": modules,
        **({"target_parameters": parameters} if parameters else {}),
        "fan_in_fan_out": adapter.layout.transposed and not parameters,
        "inference_mode": True,
    }


def _checkpoint_model(model: Any, stored_config: Any) -> nn.Module:
    """Return the multimodal model that `model` came from, without weights, or else `model`."""
    import transformers

    if stored_config is None or type(stored_config) is type(model.config):
        return model
    if not stored_config.architectures or stored_config.architectures[0] == type(model).__name__:
        return model
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return getattr(transformers, stored_config.architectures[0])(copy.deepcopy(stored_config))


def _path_in(full_model: nn.Module, model: nn.Module, path: str) -> str:
    """Translate a path in `model` to `full_model`, which has that decoder under another name."""
    if full_model is model:
        return path
    owner, _, rest = path.partition(".")
    kind = type(model.get_submodule(owner))
    for name, module in full_model.named_modules():
        if type(module) is kind:
            module.get_submodule(rest)
            return f"{name}.{rest}"
    raise LookupError(f"it has no {kind.__name__}")
