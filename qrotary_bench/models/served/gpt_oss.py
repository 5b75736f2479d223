"""gpt-oss's own MXFP4, which holds all of a layer's experts in one tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed
from qrotary_bench.models.quantized.scheme import swap_nibbles
from qrotary_bench.models.served.container import Container, Matrix, StoredLayer, width_refusal
from qrotary_bench.rotary.lora import base_parameters

_BLOCK = 32


class GptOss(Container):
    name = "gpt-oss's MXFP4"
    backends = ("mxfp4",)
    servers = ("vllm", "transformers")
    stores_codes = stacks_experts = True

    def takes(self, model: nn.Module, quantized: Mapping[str, Matrix]) -> bool:
        """Return whether it is a gpt-oss whose experts, and nothing else, are in MXFP4."""
        if getattr(getattr(model, "config", None), "model_type", None) != "gpt_oss":
            return False
        experts = {name for name in base_parameters(model) if name.endswith("_proj")}
        backends = (matrix.backend for matrix in quantized.values())
        return experts == {*quantized} and all(self.holds(b) and not b.quantizer for b in backends)

    def refusal(self, matrix: Matrix) -> str | None:
        return width_refusal(matrix, _BLOCK, "bf16")

    def needs_bf16(self, backend: Backend) -> bool:
        return True

    def tensors(
        self,
        matrix: Matrix,
        parts: Sequence[Packed],
        layers: Sequence[StoredLayer],
        dtype: torch.dtype,
    ) -> dict[str, Tensor]:
        codes, scales = map(torch.stack, zip(*parts, strict=True))
        blocks = swap_nibbles(codes).view(*scales.shape, _BLOCK // 2)
        return {f"{matrix.name}_blocks": blocks.cpu(), f"{matrix.name}_scales": scales.cpu()}

    def config(
        self, paths: Mapping[Matrix, Sequence[str]], ignored: Sequence[str], dtype: torch.dtype
    ) -> dict[str, Any]:
        rest = [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ]
        return {"quant_method": "mxfp4", "modules_to_not_convert": rest}
