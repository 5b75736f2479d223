"""A model's config, and the model built from it without weights."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from qrotary_bench.errors import InputError, one_line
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
    from transformers import CONFIG_MAPPING, AutoConfig

    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"{path} has no config.json. Give a Hugging Face model's folder, or tiny.")
    try:
        fields = json.loads(read_text(file))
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
        if known:
            config = CONFIG_MAPPING[kind].from_dict(fields)
        else:
            config = AutoConfig.from_pretrained(file.parent, trust_remote_code=True)
    except Exception as error:  # Each config class validates in its own way.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{file} is not a usable config ({cause}). Correct that field.") from error
    if getattr(config, "quantization_config", None):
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


def build_skeleton(
    config: Any,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
) -> Any:
    """Real buffers, and Parameters that have their shapes and ties but one value each."""
    from transformers import AutoModelForCausalLM, __version__

    keyword = "torch_dtype" if __version__.startswith("4.") else "dtype"
    hook = register_module_parameter_registration_hook(_on_meta)
    try:
        with torch.random.fork_rng(devices=[]):
            model = AutoModelForCausalLM.from_config(
                config, trust_remote_code=trust_remote_code, **{keyword: dtype}
            )
    except Exception as error:
        raise InputError(
            f"Cannot build a causal language model from this {config.model_type} config "
            f"({one_line(error)}). Check the config, or load the model yourself and call rotate()."
        ) from error
    finally:
        hook.remove()
    unfilled: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            values = unfilled_values(parameter, device)
            new = nn.Parameter(values, parameter.requires_grad)
            module._parameters[name] = unfilled.setdefault(parameter, new)
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = buffer.to(device)
    return model.eval()


def unfilled_values(like: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    # Only Parameters: on the meta device, buffers such as rotary frequencies would be lost.
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
