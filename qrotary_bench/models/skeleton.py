"""A model built from its config without weights."""

import re
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.models.text_path import unreached_by_text


def build_skeleton(
    config: Any,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
) -> Any:
    """Real buffers, and Parameters that have their shapes and ties but one value each.

    Those that text does not reach are frozen.
    """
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
        if hasattr(module, "_rescale_layers"):
            # To evaluate in fp16, RWKV divides its weights in place. Frozen ones cannot follow.
            module._rescale_layers = _leave_unscaled
    if config.model_type == "reformer":  # Its blocks get gradients only if their input does.
        model.enable_input_require_grads()
    for parameter in unreached_by_text(model):
        parameter.requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and stored_dtype(model, name, dtype) != dtype:
            parameter.data = torch.zeros((), dtype=torch.float32, device=device).expand(
                parameter.shape
            )
    return model.eval()


def stored_dtype(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    """Stock transformers keeps some tensors of a 16-bit model in fp32."""
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    wide = dtype.itemsize == 2 and any(re.search(glob.replace("*", ".*"), name) for glob in kept)
    return torch.float32 if wide else dtype


def unfilled_values(like: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)


def _leave_unscaled() -> None:
    pass


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    # Only Parameters: on the meta device, buffers such as rotary frequencies would be lost.
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
