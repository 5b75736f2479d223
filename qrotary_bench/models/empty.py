"""Building a model without weights, and running one with a single block in memory at a time."""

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
from qrotary_bench.machine import compat
from qrotary_bench.rotary.discovery import find_blocks


def non_text_parameters(model: Any) -> set[nn.Parameter]:
    """Return the Parameters of a multimodal model that text never reaches, so cannot train."""
    text = model.config.get_text_config()
    sub_configs = getattr(model.config, "sub_configs", {})
    media = [getattr(model.config, name, None) for name in sub_configs if _is_media(name)]
    unreached = set[nn.Parameter]()
    for name, module in model.named_modules():
        config = getattr(module, "config", None)
        # Phi-4's towers lie within its decoder, and Llama 3.2 has blocks that only images enter.
        if (config is not None and any(config is other for other in media)) or (
            "CrossAttentionDecoderLayer" in type(module).__name__
            or (media and name.endswith("embed_tokens_extend"))
        ):
            unreached.update(module.parameters())
    if media and text is not model.config:
        parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
        reached = {parameter for part in filter(None, parts) for parameter in part.parameters()}
        unreached.update(set(model.parameters()) - reached)
    return unreached


def _is_media(name: str) -> bool:
    return any(kind in name for kind in ("vis", "image", "video", "audio", "speech", "vq"))


def build_empty_model(
    config: Any,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
) -> Any:
    """Build a model with real buffers, and Parameters that store one value each.

    The Parameters have their shapes and ties. Those that text does not reach get no gradient.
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
    placeholders: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            new = nn.Parameter(placeholder_like(parameter, device), parameter.requires_grad)
            module._parameters[name] = placeholders.setdefault(parameter, new)
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = buffer.to(device)
        if hasattr(module, "_rescale_layers"):
            # To evaluate in fp16, RWKV divides its weights in place. Frozen ones cannot change.
            module._rescale_layers = _leave_unscaled
    if config.model_type == "reformer":  # Its blocks get gradients only if their input does.
        model.enable_input_require_grads()
    for parameter in non_text_parameters(model):
        parameter.requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and tensor_dtype(model, name, dtype) != dtype:
            zero = torch.zeros((), dtype=torch.float32, device=device)
            parameter.data = zero.expand(parameter.shape)
    return model.eval()


def tensor_dtype(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    """Return a tensor's dtype in a model of `dtype`. transformers keeps some in fp32."""
    globs = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        globs += getattr(model, "_keep_in_fp32_modules", None) or ()
    fp32 = dtype.itemsize == 2 and any(re.search(glob.replace("*", ".*"), name) for glob in globs)
    return torch.float32 if fp32 else dtype


def placeholder_like(like: Tensor, device: torch.device | str) -> Tensor:
    return torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)


def _leave_unscaled() -> None:
    pass


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    # Only Parameters: on the meta device, buffers such as RoPE frequencies would be lost.
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def streamed_model(
    model: Any,
    read: Callable[[str], Tensor],
    device: torch.device,
    trained: Collection[str] = (),
    by_layer: Collection[str] = (),
    checkpoint: Callable[..., Any] = checkpoint,
) -> Any:
    """Make an empty model `read` each block's weights when it runs, and again in backward.

    None of our layers is in it, so its loss is that of an exported model. The `trained` Parameters
    stay loaded and take gradients. Those in `by_layer` are read only while their own module runs,
    which takes less memory, and allows no backward.
    """
    model.requires_grad_(False)
    names = {parameter: name for name, parameter in model.named_parameters()}
    resident = {parameter: name for parameter, name in names.items() if name not in by_layer}

    loaded: list[nn.Parameter] = []

    def run(block: nn.Module, streamed: list[nn.Parameter], *args: Any, **kwargs: Any) -> Any:
        def call(*inputs: Any) -> Any:
            unload(loaded)
            load(streamed)
            # In backward the weights stay until the next block's turn, as its tiles run again.
            loaded[:] = streamed if compat.in_backward() else []
            try:
                return block(*inputs, **kwargs)
            finally:
                unload([] if loaded else streamed)

        if torch.is_grad_enabled():
            return checkpoint(call, *args, use_reentrant=False)
        return call(*args)

    def load(own: list[nn.Parameter], *call: Any) -> None:
        for parameter in own:
            parameter.data = read(names[parameter]).to(device)

    def unload(own: list[nn.Parameter], *call: Any) -> None:
        for parameter in own:
            # NaN, so that code which reads the weight without calling its layer cannot pass.
            parameter.data = parameter.new_full((), torch.nan).expand(parameter.shape)

    for module in model.modules() if by_layer else ():
        if own := [p for p in module.parameters(recurse=False) if names[p] in by_layer]:
            unload(own)
            module.register_forward_pre_hook(functools.partial(load, own))
            module.register_forward_hook(functools.partial(unload, own))
    apart = {*trained, *by_layer}
    for block in find_blocks(model).values():
        streamed = [parameter for parameter in block.parameters() if names[parameter] not in apart]
        for parameter in streamed:
            resident.pop(parameter, None)
        # The copy shares the block's layers, and keeps its original forward.
        block.forward = functools.partial(run, copy.copy(block), streamed)
    for parameter, name in resident.items():
        parameter.data = read(name).to(device)
        parameter.requires_grad_(name in trained)
    return model
