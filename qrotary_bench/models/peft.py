"""LoRA adapters in files: reading those beside a model's weights, and writing PEFT's."""

import copy
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.models.files import WeightFiles, save_tensors
from qrotary_bench.rotary.layers import RotaryExperts, stock_layout
from qrotary_bench.rotary.lora import adapted_layers, adapter_path, merged, peft_factors
from qrotary_bench.rotary.weights.lora_ops import SCALE

# A PEFT adapter that lies beside a model's weights, which `from_pretrained` would apply.

_KEY = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.(lora_[AB])(?:\.default)?\.weight)?")
# Where the class of a multimodal checkpoint has the decoder of the text model that we load.
_DECODER = re.compile(r"^model\.(language|text)_model\.")
# With any of these, an adapter is more than a scaled product.
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base too.


class StoredAdapter:
    """Plain LoRA, merged into each weight as that is read. `named` gives a key's name in the
    model, or None."""

    def __init__(self, folder: Path, model: nn.Module, named: Callable[[str], str | None]) -> None:
        self._model, self._named = model, named
        self._folder, file = folder, folder / "adapter_config.json"
        self._keys: dict[str, dict[str | None, str]] = {}
        self.files: WeightFiles | None = None
        if not file.exists():
            return
        try:
            self._config: dict[str, Any] = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise self._refusal(f"{file.name} is damaged ({one_line(error)})") from error
        paths = sorted(folder.glob("adapter_model.*"))[-1:]
        if not paths:
            raise self._refusal("its weights are missing")
        plain = self._config.get("init_lora_weights", True) in _PLAIN_STARTS
        plain = plain and not any(map(self._config.get, _VARIANTS))
        if self._config.get("peft_type") != "LORA" or not plain:
            raise self._refusal("it is not plain LoRA")
        self.files = WeightFiles(folder, paths)
        for key in self.files.shapes:
            path, factor = _KEY.fullmatch(key).groups()  # type: ignore[union-attr]
            if factor:
                name = self._target(path) or self._target(_DECODER.sub("model.", path))
            else:
                name = named(path.replace(".base_layer", ""))
            if name is None:
                raise self._refusal(f"{key} is not for a linear layer or the experts of this model")
            self._keys.setdefault(name, {})[factor] = key

    def changes(self, name: str) -> bool:
        return name in self._keys

    def applied(self, name: str, values: Tensor) -> Tensor:
        keys = self._keys.get(name)
        if not keys or self.files is None:
            return values
        if None in keys:  # It holds the whole tensor.
            values = self.files.read(keys[None], values.dtype)
        if len(keys) == 1 and None in keys:
            return values
        try:
            down, up = (self.files.read(keys[f"lora_{side}"]).float() for side in "AB")
            return (values.float() + self._update(name, values, down, up)).to(values.dtype)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise self._refusal(f"it does not fit {name} ({one_line(error)})") from error

    def _target(self, path: str) -> str | None:
        """The Parameter that the factors at `path` are for. PEFT wraps a module once for each of
        its `target_parameters`, the first innermost."""
        depth, path = path.count(".base_layer"), path.replace(".base_layer", "")
        targeted = set()
        for target in map(str, self._config.get("target_parameters") or ()):
            key = f"{path}.{target.rpartition('.')[2]}"
            if f".{key}".endswith(f".{target}") and (name := self._named(key)):
                targeted.add(name)
        if not targeted:
            return None if depth else self._named(f"{path}.weight")
        owner = min(targeted).rpartition(".")[0]
        own = self._model.get_submodule(owner).named_parameters(owner, recurse=False)
        inwards = [name for name, _ in own if name in targeted][::-1]
        return inwards[depth] if depth < len(inwards) else None

    def _update(self, name: str, values: Tensor, down: Tensor, up: Tensor) -> Tensor:
        layer = self._model.get_submodule(name.rpartition(".")[0])
        if values.dim() == 3:  # PEFT holds the experts' factors side by side.
            down = down.unflatten(0, (len(values), -1))
            up = up.unflatten(1, (-1, len(values))).permute(2, 0, 1)
            transposed = getattr(layer, "is_transposed", False)
        else:
            transposed = stock_layout(layer).transposed
        rank = math.sqrt(up.shape[-1]) if self._config.get("use_rslora") else up.shape[-1]
        update = (down.mT @ up.mT if transposed else up @ down).mul_(self._alpha(name) / rank)
        if update.shape != values.shape:
            raise ValueError(f"it has shape {tuple(update.shape)}")
        return update

    def _alpha(self, name: str) -> float:
        """A pattern names a module, or one of `target_parameters`."""
        for pattern, alpha in (self._config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})(\.weight)?", name):
                return alpha
        return self._config["lora_alpha"]

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._folder} holds an adapter that cannot be applied: {cause}. Merge it with "
            "PEFT's merge_and_unload, or move the adapter's files away."
        )


# Our own adapters among a model's weights, as a checkpoint of `Trainer` has them.


class UnmergedAdapters:
    """Merged into each weight as that is read."""

    def __init__(self, files: WeightFiles, model: nn.Module) -> None:
        self._files, self._model = files, model
        pairs = {
            name: _keys(adapter_path(name, parameter.dim()))
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if name.endswith(".weight") or parameter.dim() == 3
        }
        self._pairs = {n: keys for n, keys in pairs.items() if all(k in files.shapes for k in keys)}
        self.keys = {key for keys in self._pairs.values() for key in keys}

    def applied(self, name: str, values: Tensor) -> Tensor:
        if name not in self._pairs:
            return values
        layout = stock_layout(self._model.get_submodule(name.rpartition(".")[0]))
        return merged(values, layout, *map(self._files.read, self._pairs[name]))


def _keys(path: str) -> tuple[str, str]:
    return f"{path}.down", f"{path}.up"


# Writing a model's adapters as the files of a PEFT LoRA adapter.
#
# PEFT finds a layer by its path. A multimodal checkpoint has two classes, in which the paths
# differ: the one that it names, and the text model that `AutoModelForCausalLM` takes out of it.
# PEFT renames no key between them, and where one is missing it only warns. So the file has the keys
# of both.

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
