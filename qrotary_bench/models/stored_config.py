"""A model's JSON configs as its original has them, changed only where the model has changed.

transformers writes a config in its own release's spelling. Older releases and other programs then
miss keys such as `rope_theta`, and take their defaults without a word.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qrotary_bench.models.configs import for_transformers_4
from qrotary_bench.text_files import read_text

Fields = dict[str, Any]

_DTYPES = ("dtype", "torch_dtype")
# Fields that say how a model was saved or run, and not what it is.
INCIDENTAL = (*_DTYPES, "architectures", "use_cache", "transformers_version", "_name_or_path")
_PATH_KEY = re.compile(r"\w*_(path|file|dir)")
_LOCAL_PATH = re.compile(r"[/\\~]|\.\.?[/\\]|[A-Za-z]:[/\\]")


@dataclasses.dataclass(frozen=True)
class StoredConfig:
    content: bytes  # Of the file.
    loaded: Fields  # What transformers made of it.

    @classmethod
    def read(cls, file: Path, loaded: Fields) -> "StoredConfig":
        return cls(without_paths(read_text(file).encode()), loaded)

    @classmethod
    def behind(cls, model: Any) -> "StoredConfig | None":
        """For a model that `from_pretrained` loaded, while its folder or the Hub's cache has it."""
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

    def holding(self, fields: Fields) -> bytes:
        """The file's own bytes, if they say that."""
        same = json.dumps(fields) == json.dumps(self.fields)
        return self.content if same else _as_json(fields)


def fields_of(config: Any) -> Fields:
    return json.loads(config.to_json_string(use_diff=False))


def config_json(
    config: Any, stored: StoredConfig | None, dtype: torch.dtype, architecture: str | None
) -> bytes:
    """`architecture` is the class that the weights are for, if that may not be the original's."""
    if stored is None or stored.loaded["model_type"] != config.model_type:
        own = json.loads(config.to_json_string())
        stored = StoredConfig(_as_json(for_transformers_4(own)), fields_of(config))
    fields = _updated(stored.fields, stored.loaded, config)
    if architecture:
        fields["architectures"] = [architecture]
    if not fields.keys() & _DTYPES:  # Every release reads this spelling.
        fields["torch_dtype"] = None
    _set_dtype(fields, config, str(dtype).removeprefix("torch."))
    return without_paths(stored.holding(fields))


def generation_json(settings: Any, stored: StoredConfig | None) -> bytes:
    if stored is None:
        return settings.to_json_string().encode()
    fields, now = stored.fields, fields_of(settings)
    for key in _changed(stored.loaded, now):
        fields[key] = now.get(key)
    return stored.holding(fields)


def without_paths(content: bytes) -> bytes:
    """A JSON config, without the local paths that a library noted when it saved the file."""

    def cleared(node: Fields) -> Fields:
        for key, value in node.items():
            if _PATH_KEY.fullmatch(key) and isinstance(value, str) and _is_local(value):
                node[key] = "" if key.endswith("name_or_path") else None
                found.append(key)
        return node

    found: list[str] = []
    with contextlib.suppress(ValueError, RecursionError):
        fields = json.loads(content, object_hook=cleared)
        return _as_json(fields) if found else content
    return content


def _is_local(value: str) -> bool:
    """A relative path with one slash cannot be told from a Hub name, unless it is there."""
    if _LOCAL_PATH.match(value) or value.count("/") > 1:
        return "://" not in value
    with contextlib.suppress(OSError, ValueError):
        return "/" in value and Path(value).exists()
    return False


def _updated(fields: Fields, loaded: Fields, config: Any) -> Fields:
    now, aliases = fields_of(config), config.attribute_map
    for key in _changed(loaded, now):
        part = getattr(config, key, None) if key in config.sub_configs else None
        if part is not None and isinstance(fields.get(key), dict) and loaded.get(key):
            fields[key] = _updated(fields[key], loaded[key], part)
        elif part is None or _changed(loaded.get(key) or {}, now[key]):
            spellings = [name for name in fields if aliases.get(name) == key]
            fields.update(dict.fromkeys([key, *spellings], now.get(key)))
            if key == "rope_parameters":  # The older keys would override it.
                fields.update({"rope_scaling": None} if "rope_scaling" in fields else {})
                fields = for_transformers_4(fields)
    return fields


def _changed(loaded: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    keys = dict.fromkeys([*now, *loaded])
    return [key for key in keys if key not in INCIDENTAL and loaded.get(key) != now.get(key)]


def _set_dtype(fields: Fields, config: Any, name: str) -> None:
    fields.update({key: name for key in _DTYPES if key in fields})
    for key, part in vars(config).items():
        if hasattr(part, "sub_configs") and isinstance(fields.get(key), dict):
            _set_dtype(fields[key], part, name)


def _as_json(fields: Fields) -> bytes:
    return f"{json.dumps(fields, indent=2)}\n".encode()
