"""A model built without weights, and filled with them one block at a time."""

import copy
import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.checkpoint import checkpoint

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.rotary.discovery import find_blocks

# The parts of a multimodal model that text never reaches, and so cannot train.


def unreached_by_text(model: Any) -> set[nn.Parameter]:
    text = model.config.get_text_config()
    kinds = getattr(model.config, "sub_configs", {})
    others = [getattr(model.config, name, None) for name in kinds if _is_media(name)]
    unreached = set[nn.Parameter]()
    for name, module in model.named_modules():
        config = getattr(module, "config", None)
        # Phi-4's towers lie within its decoder, and Llama 3.2 has blocks that only images enter.
        if (config is not None and any(config is other for other in others)) or (
            "CrossAttentionDecoderLayer" in type(module).__name__
            or (others and name.endswith("embed_tokens_extend"))
        ):
            unreached.update(module.parameters())
    if others and text is not model.config:
        parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
        reached = {parameter for part in filter(None, parts) for parameter in part.parameters()}
        unreached.update(set(model.parameters()) - reached)
    return unreached


def _is_media(name: str) -> bool:
    return any(kind in name for kind in ("vis", "image", "video", "audio", "speech", "vq"))


# A model built from its config without weights.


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


# The stock model with given weights, of which one block at a time is in memory.


def streamed_model(
    skeleton: Any,
    read: Callable[[str], Tensor],
    device: torch.device,
    trained: Collection[str] = (),
) -> Any:
    """None of our layers is in it, so its loss is that of an exported model.

    The `trained` Parameters stay loaded and take gradients. Backward reads each block again.
    """
    model = skeleton.requires_grad_(False)
    names = {parameter: name for name, parameter in model.named_parameters()}
    kept = dict(names)

    def run(block: nn.Module, streamed: dict[str, str], *args: Any, **kwargs: Any) -> Any:
        def call(*inputs: Any) -> Any:
            values = {own: read(name).to(device) for own, name in streamed.items()}
            return torch.func.functional_call(block, values, inputs, kwargs)

        if torch.is_grad_enabled():
            return checkpoint(call, *args, use_reentrant=False)
        return call(*args)

    for block in find_blocks(model).values():
        streamed = {own: p for own, p in block.named_parameters() if names[p] not in trained}
        for parameter in streamed.values():
            kept.pop(parameter, None)
        sources = {own: names[parameter] for own, parameter in streamed.items()}
        # The copy shares the block's layers, and keeps its stock forward.
        block.forward = functools.partial(run, copy.copy(block), sources)
    for parameter, name in kept.items():
        parameter.data = read(name).to(device)
        parameter.requires_grad_(name in trained)
    return model
