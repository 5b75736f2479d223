"""The parts of a multimodal model that text never reaches, and so cannot train."""

from typing import Any

from torch import nn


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
