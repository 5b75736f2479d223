"""Reading gpt-oss's MXFP4, which holds all of a layer's experts in one tensor."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed
from qrotary_bench.models.files import WeightFiles
from qrotary_bench.models.quantized.scheme import Layer, Scheme, Tensors, is_skipped, swap_nibbles


class GptOssMxfp4(Scheme):
    """`*_blocks` is (experts, out, blocks, 16 bytes), and the Parameter (experts, in, out)."""

    name = "MXFP4"

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self._skipped = fields.get("modules_to_not_convert")

    def expected_formats(self, path: str, is_experts: bool) -> Sequence[str] | None:
        return ["mxfp4"] if is_experts and not is_skipped(path, self._skipped) else None

    def layers(self, files: WeightFiles) -> Iterator[Layer]:
        for key in (key.removesuffix("_blocks") for key in files.shapes if key.endswith("_blocks")):
            experts, outputs, blocks, width = files.shapes[f"{key}_blocks"]
            keys = {name: f"{key}_{name}" for name in ("blocks", "scales")}
            yield Layer(key, (experts, 2 * blocks * width, outputs), keys, ["mxfp4"])

    def dequantize(self, layer: Layer, tensors: Tensors) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        values = torch.empty(layer.shape, dtype=torch.float32)
        by_expert = (each.split(1) for each in (values, tensors["blocks"], tensors["scales"]))
        for expert, blocks, scales in zip(*by_expert, strict=True):  # It makes several copies.
            expert.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        return values

    def codes(self, layer: Layer, tensors: Tensors, backend: Backend) -> list[Packed]:
        experts = zip(tensors["blocks"], tensors["scales"], strict=True)
        return [(swap_nibbles(blocks).view(-1), scales.clone()) for blocks, scales in experts]
