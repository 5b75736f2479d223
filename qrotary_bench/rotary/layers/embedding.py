"""A token embedding that can be frozen, tied to its head or not."""

from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.backends.bands import BAND_ROWS
from qrotary_bench.rotary.layers.module import RotaryModule
from qrotary_bench.rotary.weights.layout import Layout
from qrotary_bench.rotary.weights.weight import RotaryWeight

VOCABULARY_LAYOUT = Layout(rows=BAND_ROWS)


class RotaryEmbedding(RotaryModule):
    def forward(self, input: Tensor) -> Tensor:
        weight = self._weights["weight"]
        if not weight.frozen:
            return self._original.forward(input)
        rows = self._look_up(input.flatten()).view(*input.shape, weight.shape[1])
        if type(self._original).forward is nn.Embedding.forward:
            return rows
        scale: Any = self.embed_scale
        return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)

    def _look_up(self, ids: Tensor) -> Tensor:
        weight = self._weights["weight"]
        # Asking a GPU would make the host wait for it. Its gather checks the ids itself.
        if not ids.is_cuda and len(ids) and not 0 <= ids.min() <= ids.max() < weight.shape[0]:
            raise IndexError(f"A token id is outside the vocabulary of {weight.shape[0]}.")
        if weight.backend.opaque:
            return _from_whole_bands(weight, ids)
        dtype = weight.parameter.dtype
        return weight.backend.rows(weight.joined, weight.shapes[0], ids.long(), dtype)


def _from_whole_bands(weight: RotaryWeight, ids: Tensor) -> Tensor:
    """A plug-in can unpack no less than it packed."""
    rows, first = weight.parameter.new_zeros(len(ids), weight.shape[1]), 0
    for packed, shape in zip(weight.packed, weight.shapes, strict=True):
        inside = ((ids >= first) & (ids < first + shape[0])).unsqueeze(1)
        if ids.is_cuda or inside.any():
            band = weight.backend.unpack(packed, shape, rows.dtype)
            rows = torch.where(inside, band[(ids - first).clamp_(0, shape[0] - 1)], rows)
        first += shape[0]
    return rows


def is_plain_embedding(module: nn.Module) -> bool:
    """A look-up and nothing else, or that times a constant as in Gemma."""
    if not isinstance(module, nn.Embedding) or module.max_norm or "forward" in vars(module):
        return False
    scaled = type(module).__name__.endswith("ScaledWordEmbedding") and hasattr(
        module, "embed_scale"
    )
    return scaled or type(module).forward is nn.Embedding.forward
