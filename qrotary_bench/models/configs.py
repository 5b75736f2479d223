"""A model's config, checked before anything is built or downloaded for it."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from qrotary_bench.errors import InputError
from qrotary_bench.text_files import read_text

TINY = "tiny"

# Far above any published model. Past them, building the model would hang or exhaust the memory.
_MOST_REPEATS, _MOST_WIDTH = 4096, 2**24
_REPEATS = re.compile(r"(n|num)_\w*(layers?|experts)")
_WIDTHS = re.compile(r"\w*(hidden|intermediate|vocab)_size|\w*_dim|n_embd|n_inner|d_model")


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
    """The config of a causal language model, from its file or its folder."""
    from transformers import CONFIG_MAPPING

    file = path / "config.json" if path.is_dir() else path
    if not file.is_file() and (path / "adapter_config.json").exists():
        raise InputError(
            f"{path} holds only an adapter. Merge it into its model with PEFT's merge_and_unload, "
            "and give that."
        )
    if not file.is_file():
        raise InputError(f"{path} has no config.json. Give a Hugging Face model's folder, or tiny.")
    try:
        fields = json.loads(read_text(file), object_hook=_special_float)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(
            f"{file} is not valid JSON ({error}). Repair or download it again."
        ) from error
    kind = fields.get("model_type") if isinstance(fields, dict) else None
    known = isinstance(kind, str) and kind in CONFIG_MAPPING
    if not known and not (kind and "auto_map" in fields):
        raise InputError(
            f"{file} has model_type {kind!r}, which transformers does not know. Give a model's "
            "own config.json, or upgrade transformers."
        )
    if not known and not trust_remote_code:
        raise InputError(
            f"The model type {kind!r} needs code from the model's own folder. If you trust its "
            "authors, pass --trust-remote-code."
        )
    _check_sizes(file, fields)
    try:
        config = _built(file, fields, trust_remote_code)
    except Exception as error:  # Each config class validates in its own way.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{file} is not a usable config ({cause}). Correct that field.") from error
    # Remote code and TRL's tokenizer are looked for there, and the file's own value may be stale.
    config.name_or_path = str(file.parent)
    parts = (config, config.get_text_config())
    if any(getattr(part, "quantization_config", None) for part in parts):
        raise InputError(f"{path} is quantized already. Give the full-precision model.")
    masked = any("MaskedLM" in name for name in config.architectures or ())
    if masked or getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"{path} is not a causal language model. Load it yourself and call rotate() on it."
        )
    return config


def _check_sizes(file: Path, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        for kind, most in ((_REPEATS, _MOST_REPEATS), (_WIDTHS, _MOST_WIDTH)):
            if kind.fullmatch(name) and isinstance(value, int) and value > most:
                raise InputError(
                    f"{file} has {name} {value:,}, over the limit of {most:,}. Correct that field."
                )
        if name == "text_config" and isinstance(value, dict):
            _check_sizes(file, value)


def _built(file: Path, fields: dict[str, Any], trust_remote_code: bool) -> Any:
    """Through AutoConfig, which knows such things as a Mistral that is really a Ministral."""
    from transformers import AutoConfig, __version__

    if trust_remote_code and "AutoConfig" in fields.get("auto_map", ()):
        return AutoConfig.from_pretrained(file, trust_remote_code=True)
    if __version__.startswith("4."):
        fields = for_transformers_4(fields)
    with tempfile.TemporaryDirectory() as folder:  # The user's file may be in any encoding.
        Path(folder, "config.json").write_text(json.dumps(fields))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def for_transformers_4(fields: dict[str, Any]) -> dict[str, Any]:
    """It runs beside MS-AMP, and would pass over these fields of a newer file."""
    rope = dict(fields.get("rope_parameters") or {})
    older = {
        name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope
    }
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = rope
    return {**fields, **older}


def _special_float(node: dict[str, Any]) -> Any:
    """transformers 5 writes infinity as an object."""
    return float(node["__float__"]) if list(node) == ["__float__"] else node
