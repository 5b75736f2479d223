"""Finding or downloading a model's folder, checking its config, and writing that back.

transformers writes a config in its own release's spelling. Older releases and other programs then
miss keys such as `rope_theta`, and silently use defaults. So we write the original JSON file back,
changed only where the model has changed.
"""

import contextlib
import dataclasses
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.models.quantized.files import SCHEME_KEYS, find_scheme
from qrotary_bench.models.quantized.scheme import Scheme
from qrotary_bench.text_files import read_text

TINY = "tiny"

# Far above any published model. Past them, building the model would hang or exhaust the memory.
_MAX_COUNT, _MAX_WIDTH = 4096, 2**24
_COUNT_FIELDS = re.compile(r"(n|num)_\w*(layers?|experts)")
_WIDTH_FIELDS = re.compile(r"\w*(hidden|intermediate|vocab)_size|\w*_dim|n_embd|n_inner|d_model")

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_LICENCES = ["*LICEN[CS]E*", "*[Ll]icen[cs]e*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*"]
_OFFLINE_HINT = "To try the command without a download, use --model tiny."

Fields = dict[str, Any]

_DTYPE_KEYS = ("dtype", "torch_dtype")
# Fields that say how a model was saved or run, and not what it is.
INCIDENTAL = (*_DTYPE_KEYS, "architectures", "use_cache", "transformers_version", "_name_or_path")
_PATH_KEY = re.compile(r"\w*_(path|file|dir)")
_LOCAL_PATH = re.compile(r"[/\\~]|\.\.?[/\\]|[A-Za-z]:[/\\]")


def tiny_config() -> Any:
    from transformers import LlamaConfig

    return LlamaConfig(
        vocab_size=257,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=2048,
        bos_token_id=256,
        eos_token_id=256,
    )


def read_config(path: Path, trust_remote_code: bool = False) -> Any:
    """Load and check a causal language model's config, from its file or its folder."""
    from transformers import CONFIG_MAPPING

    file = path / "config.json" if path.is_dir() else path
    if not file.is_file() and (path / "adapter_config.json").exists():
        raise InputError(
            f"{path} holds only a PEFT adapter. Merge it into its base model with PEFT's "
            "merge_and_unload, and give that."
        )
    if not file.is_file():
        raise InputError(f"{path} has no config.json. Give a Hugging Face model's folder, or tiny.")
    fields = _read_fields(file)
    model_type = fields.get("model_type") if isinstance(fields, dict) else None
    known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    if not known and not (model_type and "auto_map" in fields):
        raise InputError(
            f"{file} has model_type {model_type!r}, which transformers does not know. Give a "
            "model's own config.json, or upgrade transformers."
        )
    if not known and not trust_remote_code:
        raise InputError(
            f"The model type {model_type!r} needs code from the model's own folder. If you trust "
            "its authors, pass --trust-remote-code."
        )
    _check_sizes(file, fields)
    find_scheme(file, fields)  # Refuses one that we cannot read.
    try:
        config = _build_config(file, fields, trust_remote_code)
    except Exception as error:  # Each config class validates in its own way.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{file} is not a usable config ({cause}). Correct that field.") from error
    # Remote code and TRL's tokenizer are looked for there, and the file's own value may be stale.
    config.name_or_path = str(file.parent)
    for part in (config, config.get_text_config()):  # The model is built and saved unquantized.
        for key in SCHEME_KEYS:
            vars(part).pop(key, None)
    masked = any("MaskedLM" in name for name in config.architectures or ())
    if masked or getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"{path} is not a causal language model. Load it yourself and call rotate() on it."
        )
    return config


def read_scheme(file: Path) -> Scheme | None:
    """Return how a checkpoint is quantized, if the config.json that `read_config` took says so."""
    return find_scheme(file, _read_fields(file))


def _read_fields(file: Path) -> Any:
    try:
        return json.loads(read_text(file), object_hook=_decode_float)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(
            f"{file} is not valid JSON ({error}). Repair or download it again."
        ) from error


def _check_sizes(file: Path, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        for pattern, limit in ((_COUNT_FIELDS, _MAX_COUNT), (_WIDTH_FIELDS, _MAX_WIDTH)):
            if pattern.fullmatch(name) and isinstance(value, int) and value > limit:
                raise InputError(
                    f"{file} has {name} {value:,}, over the limit of {limit:,}. Correct that field."
                )
        if name == "text_config" and isinstance(value, dict):
            _check_sizes(file, value)


def _build_config(file: Path, fields: dict[str, Any], trust_remote_code: bool) -> Any:
    """Go through AutoConfig, which knows cases such as a Mistral that is really a Ministral."""
    from transformers import AutoConfig, __version__

    if trust_remote_code and "AutoConfig" in fields.get("auto_map", ()):
        return AutoConfig.from_pretrained(file, trust_remote_code=True)
    if __version__.startswith("4."):
        fields = for_transformers_4(fields)
    with tempfile.TemporaryDirectory() as folder:  # The user's file may be in any encoding.
        Path(folder, "config.json").write_text(json.dumps(fields))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def for_transformers_4(fields: dict[str, Any]) -> dict[str, Any]:
    """Add the RoPE fields in the spelling of transformers 4, which MS-AMP runs with."""
    rope = dict(fields.get("rope_parameters") or {})
    older = {
        name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope
    }
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = rope
    return {**fields, **older}


def _decode_float(node: dict[str, Any]) -> Any:
    """Decode a float such as infinity, which transformers 5 writes as a JSON object."""
    return float(node["__float__"]) if list(node) == ["__float__"] else node


def model_folder(
    name: str, weights: bool = True, trust_remote_code: bool = False, revision: str | None = None
) -> Path:
    """Return a local folder as it is, or download the files that we read of a Hub model."""
    path = Path(name).expanduser()
    if path.is_dir():
        refuse_revision(name, revision)
        return path
    if path.exists():
        raise InputError(f"{name} is a file. Give the model's folder, or its config.json.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.endswith(".json"):
        raise InputError(f"There is no model at {name}. Check the path. {_OFFLINE_HINT}")
    patterns = _SMALL_FILES + (["*.py"] if trust_remote_code else [])
    folder = _download(name, patterns, revision)
    if not weights:
        return folder
    read_config(folder, trust_remote_code)  # A model that is refused costs no download.
    pinned = commit_of(folder) or revision
    folder = _download(name, [*patterns, "model*.safetensors", "adapter_model.*"], pinned)
    if not any(folder.glob("model*.safetensors")):
        folder = _download(name, [*patterns, "pytorch_model*.bin"], pinned)
    with contextlib.suppress(InputError):  # For the export. Offline, the cache may lack them.
        _download(name, [*patterns, *_LICENCES], pinned)
    return folder


def refuse_revision(name: str, revision: str | None) -> None:
    if revision:
        raise InputError(f"A revision pins a Hub model, and {name} is not one. Leave it out.")


def commit_of(snapshot: Path) -> str | None:
    """Return the commit of a snapshot in the Hub's cache, which names the folder after it."""
    return snapshot.name if snapshot.parent.name == "snapshots" else None


def _download(name: str, patterns: list[str], revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        files: Any = {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
        return Path(snapshot_download(name, revision=revision, **files))
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"The model {name} has no revision {revision}. Give a branch, a tag or a commit."
        ) from error
    except errors.GatedRepoError as error:
        cause = "is gated. Accept its terms on huggingface.co and run `hf auth login`."
        raise InputError(f"The model {name} {cause} {_OFFLINE_HINT}") from error
    except errors.RepositoryNotFoundError as error:
        cause = "is neither a folder nor a Hub model that you can read. Check the name."
        raise InputError(f"The model {name} {cause} {_OFFLINE_HINT}") from error
    except Exception as error:  # The client raises many kinds for a network that is down.
        cause = f"is not a folder, and could not be downloaded ({one_line(error)[:120]})."
        name += f" at revision {revision}" if revision else ""
        raise InputError(
            f"The model {name} {cause} Check the name and the network. {_OFFLINE_HINT}"
        ) from error


@dataclasses.dataclass(frozen=True)
class StoredConfig:
    content: bytes  # The original JSON file.
    loaded: Fields  # The fields as transformers loaded them, to tell what has changed since.

    @classmethod
    def read(cls, file: Path, loaded: Fields) -> "StoredConfig":
        return cls(without_paths(read_text(file).encode()), loaded)

    @classmethod
    def from_model(cls, model: Any) -> "StoredConfig | None":
        """Find the file that `from_pretrained` read, if its folder or the Hub's cache has it."""
        from huggingface_hub import try_to_load_from_cache

        name = model.config.name_or_path
        with contextlib.suppress(Exception):  # Each config class validates in its own way.
            file = Path(name, "config.json")
            if not name or not file.is_file():
                file = Path(str(try_to_load_from_cache(name, "config.json")))
            if json.loads(read_text(file))["model_type"] == model.config.model_type:
                return cls.read(file, fields_of(type(model.config).from_json_file(file)))
        return None

    @property
    def fields(self) -> Fields:
        return json.loads(self.content)

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that the file declares for the weights."""
        parts = (self.fields, self.fields.get("text_config") or {})
        names = (part.get(key) for part in parts for key in _DTYPE_KEYS)
        return getattr(torch, str(next(filter(None, names), None)), None)

    def serialize(self, fields: Fields) -> bytes:
        """Serialize `fields`, keeping the original bytes if nothing has changed."""
        same = json.dumps(fields) == json.dumps(self.fields)
        return self.content if same else _as_json(fields)


def fields_of(config: Any) -> Fields:
    return json.loads(config.to_json_string(use_diff=False))


def config_json(
    config: Any, stored: StoredConfig | None, dtype: torch.dtype, architecture: str | None
) -> bytes:
    """Return a config.json. Give `architecture` if the class may differ from the original's."""
    if stored is None or stored.loaded["model_type"] != config.model_type:
        current = json.loads(config.to_json_string())
        stored = StoredConfig(_as_json(for_transformers_4(current)), fields_of(config))
    fields = _apply_changes(stored.fields, stored.loaded, config)
    for key in (key for key in SCHEME_KEYS if not hasattr(config, key)):
        for part in (fields, fields.get("text_config") or {}):
            part.pop(key, None)
    if architecture:
        fields["architectures"] = [architecture]
    if not fields.keys() & _DTYPE_KEYS:  # Every release reads this spelling.
        fields["torch_dtype"] = None
    _set_dtype(fields, config, str(dtype).removeprefix("torch."))
    return without_paths(stored.serialize(fields))


def generation_json(settings: Any, stored: StoredConfig | None) -> bytes:
    if stored is None:
        return settings.to_json_string().encode()
    fields, current = stored.fields, fields_of(settings)
    for key in _changed_keys(stored.loaded, current):
        fields[key] = current.get(key)
    return stored.serialize(fields)


def without_paths(content: bytes) -> bytes:
    """Remove the local paths that a library recorded when it saved a JSON config."""

    def clear(node: Fields) -> Fields:
        for key, value in node.items():
            if _PATH_KEY.fullmatch(key) and isinstance(value, str) and _is_local_path(value):
                node[key] = "" if key.endswith("name_or_path") else None
                cleared_keys.append(key)
        return node

    cleared_keys: list[str] = []
    with contextlib.suppress(ValueError, RecursionError):
        fields = json.loads(content, object_hook=clear)
        return _as_json(fields) if cleared_keys else content
    return content


def _is_local_path(value: str) -> bool:
    """Tell a path from a Hub name. A relative path with one slash counts only if it exists."""
    if _LOCAL_PATH.match(value) or value.count("/") > 1:
        return "://" not in value
    with contextlib.suppress(OSError, ValueError):
        return "/" in value and Path(value).exists()
    return False


def _apply_changes(fields: Fields, loaded: Fields, config: Any) -> Fields:
    current, aliases = fields_of(config), config.attribute_map
    for key in _changed_keys(loaded, current):
        part = getattr(config, key, None) if key in config.sub_configs else None
        if part is not None and isinstance(fields.get(key), dict) and loaded.get(key):
            fields[key] = _apply_changes(fields[key], loaded[key], part)
        elif part is None or _changed_keys(loaded.get(key) or {}, current[key]):
            spellings = [name for name in fields if aliases.get(name) == key]
            fields.update(dict.fromkeys([key, *spellings], current.get(key)))
            if key == "rope_parameters":  # The older keys would override it.
                fields.update({"rope_scaling": None} if "rope_scaling" in fields else {})
                fields = for_transformers_4(fields)
    return fields


def _changed_keys(loaded: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    keys = dict.fromkeys([*current, *loaded])
    return [key for key in keys if key not in INCIDENTAL and loaded.get(key) != current.get(key)]


def _set_dtype(fields: Fields, config: Any, name: str) -> None:
    fields.update({key: name for key in _DTYPE_KEYS if key in fields})
    for key, part in vars(config).items():
        if hasattr(part, "sub_configs") and isinstance(fields.get(key), dict):
            _set_dtype(fields[key], part, name)


def _as_json(fields: Fields) -> bytes:
    return f"{json.dumps(fields, indent=2)}\n".encode()
