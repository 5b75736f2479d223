"""Writing an ordinary Hugging Face model folder, one shard at a time."""

import collections
import contextlib
import copy
import functools
import json
import math
import re
import tempfile
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.errors import InputError
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.models.choice import ModelChoice, has_tokenizer, load_tokenizer, tokenizer_state
from qrotary_bench.models.configs import (
    INCIDENTAL,
    StoredConfig,
    commit_of,
    config_json,
    fields_of,
    generation_json,
    without_paths,
)
from qrotary_bench.models.empty import build_empty_model, tensor_dtype
from qrotary_bench.models.files import save_tensors
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.models.rounding import round_stochastically
from qrotary_bench.rotary.lora import base_parameters

SHARD_BYTES = 512 * 2**20
# Files are copied by name, because a model's folder may also hold its owner's data and logs.
_PROCESSOR = re.compile(
    r"\w*processor_config\.json|chat_template\.json|audio_tokenizer_config.json"
)
_TOKENIZER = re.compile(
    r"tokenizer(_config|\.[\d.]+)?\.json|[\w.-]+\.(model(\.v\d+)?|tiktoken|spm|codes)|tekken\.json"
    r"|\w*vocab\.(json|txt)|(merges|dict)\.txt|special_tokens_map\.json|added_tokens\.json"
    r"|[\w.-]+\.jinja|additional_chat_templates/.*\.jinja"
)
_LICENCE = re.compile(r"(?i)([\w-]*licen[cs]e[\w.-]*|(notice|copying|use_policy)(\.md|\.txt)?)")
_CODE = re.compile(r"(configuration|modeling|tokenization|\w*processing)_\w+\.py")
_ATTRIBUTE = "_qrotary_origin"


class Origin:
    """What an export copies from the folder that its model was loaded from.

    The small files are read at once, as the folder may be gone by the export. `model` must be as it
    was loaded. Random weights lie in a scratch folder, so `choice` locates their config and
    tokenizer.
    """

    def __init__(
        self, weights: PretrainedWeights, model: Any, choice: ModelChoice | None = None
    ) -> None:
        self.weights, file = weights, weights.folder / "config.json"
        loaded = fields_of(self.config(model))
        for part in (loaded, loaded.get("text_config") or {}) if weights.untied else ():
            part["tie_word_embeddings"] = True  # As the file has it.
        if choice and choice.folder and not choice.pretrained:
            self._files = _read_small_files(
                choice.folder, [_TOKENIZER] * (not choice.uses_byte_tokenizer)
            )
            if choice.config.model_type == loaded["model_type"]:
                file = Path(choice.name).expanduser()
        else:
            patterns = [_TOKENIZER, _PROCESSOR, _LICENCE, _CODE]
            self._files = _read_small_files(weights.folder, patterns)
        self.stored_config = StoredConfig.read(file, loaded)
        self.stored_generation = self._read_generation(getattr(model, "generation_config", None))
        self._tokenizer_state: Any = None
        self.check_unused()

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, so that a pickled model has no origin."""
        return type(None), ()

    @staticmethod
    def of(model: Any) -> "Origin | None":
        return getattr(model, _ATTRIBUTE, None)

    def attach(self, model: Any) -> None:
        setattr(model, _ATTRIBUTE, self)

    def check_unused(self) -> None:
        """Raise if a checkpoint tensor that the model lacks has changed since the first call."""
        for key in self.weights.unused_keys:
            self.weights.files.read(key)
        self.weights.close()

    def config(self, model: Any) -> Any:
        """Return the config to export. A text model's goes back into its multimodal config."""
        current, original = copy.deepcopy(model.config), copy.deepcopy(self.weights.config)
        if type(current) is type(original) or not hasattr(original, "text_config"):
            return current
        original.text_config = current
        if not getattr(current, "tie_word_embeddings", True):
            original.tie_word_embeddings = False
        return original

    def copy_files(self, folder: Path, with_tokenizer: bool = True) -> None:
        """Write the original's small files, without replacing a file or mixing two tokenizers."""
        left_out = (
            [_TOKENIZER] * has_tokenizer(folder) if with_tokenizer else [_TOKENIZER, _PROCESSOR]
        )
        for name, content in self._files.items():
            if not (folder / name).exists() and not _matches(name, left_out):
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)

    def restore_tokenizer(self, tokenizer: Any, folder: Path) -> None:
        """Replace a saved tokenizer's files with the original's, if the two are equivalent."""
        if self._tokenizer_state is None:
            with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(InputError):
                self.copy_files(Path(scratch))
                Path(scratch, "config.json").write_bytes(self.stored_config.content)
                if has_tokenizer(Path(scratch)):
                    original = load_tokenizer(Path(scratch), self.weights.trust_remote_code)
                    self._tokenizer_state = tokenizer_state(original)
        if tokenizer_state(tokenizer) == self._tokenizer_state:
            for name in ("tokenizer.json", "chat_template.jinja", *self._files):
                if _TOKENIZER.fullmatch(name):
                    (folder / name).unlink(missing_ok=True)
            (folder / "tokenizer_config.json").unlink(missing_ok=True)
            self.copy_files(folder)

    def _read_generation(self, settings: Any) -> StoredConfig | None:
        """Read generation_config.json, or without it the settings that config.json implies."""
        if settings is None:
            return None
        with contextlib.suppress(OSError, ValueError):
            file = self.weights.folder / "generation_config.json"
            stored = StoredConfig.read(file, fields_of(settings))
            if isinstance(stored.fields, dict):
                return stored
        with contextlib.suppress(ValueError):
            implied = type(settings).from_model_config(self.stored_config.fields)
            fields = json.loads(settings.to_json_string()) | json.loads(implied.to_json_string())
            return StoredConfig(json.dumps(fields, indent=2).encode(), fields_of(settings))
        return None


def _read_small_files(folder: Path, patterns: list[re.Pattern[str]]) -> dict[str, bytes]:
    """Read the files that match `patterns`, and the code that they name."""
    paths = (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
    names = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    pending = [name for name in names if name == "config.json" or _matches(name, patterns)]
    files: dict[str, bytes] = {}
    while pending:
        name = pending.pop()
        content = files[name] = (folder / name).read_bytes()
        if name.endswith("config.json") and not commit_of(folder):  # The Hub's paths are public.
            files[name] = without_paths(content)
        if name.endswith(("config.json", ".py")):  # An `auto_map`, or a relative import.
            named = re.findall(rb'"(\w+)\.\w+"|from\s+\.(\w+)|from\s+\.\s+import\s+(\w+)', content)
            code = {f"{b''.join(groups).decode()}.py" for groups in named}
            pending += code.intersection(names).difference(files)
    files.pop("config.json", None)
    return files


def _matches(name: str, patterns: list[re.Pattern[str]]) -> bool:
    return any(pattern.fullmatch(name) for pattern in patterns)


class QuantizedTensors(NamedTuple):
    """The Parameters that a folder holds in another form."""

    names: Collection[str]
    encode: Callable[
        [str], dict[str, Tensor]
    ]  # Gives one's tensors, under their keys in the files.
    config: dict[str, Any]  # The `quantization_config`.


def export_model(
    model: Any,
    read: Callable[[str], Tensor],
    folder: Path,
    dtype: torch.dtype,
    origin: Origin | None,
    quantized: QuantizedTensors | None = None,
) -> None:
    """Write what `write_model` does, and generation_config.json."""
    try:
        write_model(model, read, folder, dtype, origin, quantized)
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
    elif not is_one_of(file, [fields_of(settings), json.loads(content)]):
        warnings.warn(f"{file} is kept, though the model's own settings differ.", stacklevel=6)


def is_one_of(file: Path, configs: list[dict[str, Any]]) -> bool:
    """Return whether a JSON file says nothing that one of `configs` does not."""
    ignored = (*INCIDENTAL, "_from_model_config")

    def is_subset(stored: Any, ours: Any) -> bool:
        if not isinstance(stored, dict) or not isinstance(ours, dict):
            return stored == ours
        return all(is_subset(v, ours.get(k)) for k, v in stored.items() if k not in ignored)

    with contextlib.suppress(OSError, ValueError, RecursionError):
        stored = json.loads(file.read_bytes())
        return bool(stored) and any(is_subset(stored, fields) for fields in configs)
    return False


def write_model(
    model: Any,
    read: Callable[[str], Tensor],
    folder: Path,
    dtype: torch.dtype,
    origin: Origin | None = None,
    quantized: QuantizedTensors | None = None,
) -> None:
    """Save `model`'s Parameters as `read` gives them, in `dtype`, and then its config.

    With `origin`, the files have that folder's keys, and also its tensors that the model lacks.
    """
    config = exported_config(model, dtype, origin)
    if quantized:
        fields = {**json.loads(config), "quantization_config": quantized.config}
        config = f"{json.dumps(fields, indent=2)}\n".encode()
    folder.mkdir(parents=True, exist_ok=True)
    shards, weight_map, total = _shard_builders(model, read, dtype, origin, quantized), {}, 0
    for number, build_shard in enumerate(shards, 1):
        suffix = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        file, tensors = folder / f"model{suffix}.safetensors", build_shard()
        save_tensors(tensors, file, {"format": "pt"})
        weight_map.update(dict.fromkeys(tensors, file.name))
        total += sum(values.nbytes for values in tensors.values())
        del tensors
        release_freed_memory()
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_bytes(config)


def exported_config(model: Any, dtype: torch.dtype, origin: Origin | None) -> bytes:
    """Return the config.json that `write_model` writes."""
    if origin:
        return config_json(origin.config(model), origin.stored_config, dtype, None)
    return standalone_config(model, dtype, stored_config_of(model))


def standalone_config(model: Any, dtype: torch.dtype, stored: StoredConfig | None) -> bytes:
    """Return the config.json for a folder that holds only the model's own tensors."""
    return config_json(model.config, stored, dtype, type(model).__name__)


def stored_config_of(model: Any) -> StoredConfig | None:
    origin = Origin.of(model)
    return origin.stored_config if origin else StoredConfig.from_model(model)


def _shard_builders(
    model: Any,
    read: Callable[[str], Tensor],
    dtype: torch.dtype,
    origin: Origin | None,
    quantized: QuantizedTensors | None,
) -> list[Callable[[], dict[str, Tensor]]]:
    """Return a function for each weight file, which builds its tensors."""
    from transformers.core_model_loading import revert_weight_conversion

    buffers, source = persistent_buffers(model), origin.weights if origin else None
    codes = quantized.names if quantized else ()  # They take at most about a byte a weight.

    def cast(name: str, values: Tensor) -> Tensor:
        target = tensor_dtype(model, name, dtype) if values.is_floating_point() else values.dtype
        if name in buffers or target == values.dtype:
            return values.detach().to("cpu", target)
        return round_stochastically(name, values, target)

    def build(names: list[str], unused_keys: list[str]) -> dict[str, Tensor]:
        tensors, coded = {}, {}
        for name in names:
            if quantized and name in quantized.names:
                coded.update(quantized.encode(name))
            else:
                tensors[name] = cast(name, buffers[name] if name in buffers else read(name))
        if source is None:  # Under the names that the family's published checkpoints use.
            return {**revert_weight_conversion(model, tensors), **coded}
        return {
            **{key: source.files.read(key) for key in unused_keys},
            **source.to_checkpoint_layout(model, tensors),
            **coded,
        }

    tensors = {**base_parameters(model), **buffers}
    sizes = {name: attrgetter(name)(model).numel() * dtype.itemsize for name in tensors}
    sizes.update({name: sizes[name] // dtype.itemsize for name in codes})
    if source is None:
        return [
            functools.partial(build, names, []) for names in split_into_shards(sizes, SHARD_BYTES)
        ]
    # Tensors that are fused in the file must be written together. Unused keys follow them.
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for name in tensors:
        groups[source.fused_group(name)].append(name)
    sizes = {group: sum(sizes[name] for name in names) for group, names in groups.items()}
    sizes.update({key: 4 * math.prod(source.files.shapes[key]) for key in source.unused_keys})
    return [
        functools.partial(
            build,
            [n for key in keys for n in groups.get(key, ())],
            [k for k in keys if k not in groups],
        )
        for keys in split_into_shards(sizes, SHARD_BYTES)
    ]


def write_random_model(config: Any, folder: Path, trust_remote_code: bool = False) -> None:
    """Write freshly initialized weights in the config's dtype, the same every time."""
    dtype = config.dtype or torch.float32
    model = build_empty_model(copy.deepcopy(config), trust_remote_code=trust_remote_code)

    def initialize(name: str) -> Tensor:
        path, _, attribute = name.rpartition(".")
        module = copy.copy(model.get_submodule(path))
        module._parameters = {
            key: None if empty is None else torch.nn.Parameter(torch.empty(empty.shape))
            for key, empty in module._parameters.items()
        }
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(zlib.crc32(name.encode()))
            values = module._parameters[attribute]
            values.fill_(torch.nan)
            model._init_weights(module)
            # A few models initialize a tensor from its parent module, or only when they build it.
            values = values.normal_(std=0.02) if values.flatten()[0].isnan() else values
            return values.to(tensor_dtype(model, name, dtype))

    write_model(model, initialize, folder, dtype)


def persistent_buffers(model: Any) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def split_into_shards(sizes: Mapping[str, int], limit: int) -> Iterator[list[str]]:
    """Group tensor names into shards of at most `limit` bytes, or of one larger tensor."""
    names: list[str] = []
    size = 0
    for name, nbytes in sizes.items():
        if names and size + nbytes > limit:
            yield names
            names, size = [], 0
        names.append(name)
        size += nbytes
    yield names
