"""A low-rank adapter, and the linear layer that has one."""

import math
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.machine import compat
from qrotary_bench.rotary.layers.compiled_adapters import (
    multiply_on_codes,
    reads_codes,
    shared_inner,
)
from qrotary_bench.rotary.layers.linear import RotaryLinear
from qrotary_bench.rotary.layers.low_rank_op import SCALE, multiply_adapted
from qrotary_bench.rotary.weights.dispatch import frozen_matrix
from qrotary_bench.rotary.weights.frozen_op import compute_dtype
from qrotary_bench.rotary.weights.layout import Layout
from qrotary_bench.rotary.weights.weight import RotaryWeight


class Adapter(nn.Module):
    """Adds `SCALE * up @ down` to an (out, in) matrix. It starts as PEFT's LoRA does.

    For a tensor of experts, each factor has a first axis with a matrix for each. The start depends
    on the seed and the weight's name alone, so every rank draws the same.
    """

    def __init__(self, weight: RotaryWeight, rank: int, seed: int) -> None:
        super().__init__()
        like, experts, (outputs, inputs) = weight.parameter, weight.shape[:-2], weight.shapes[0]
        dtype = torch.promote_types(like.dtype, torch.float32)  # 16 bits would lose the updates.
        start = starting_down(weight.name, math.prod(experts) * rank, inputs, seed)
        self.down = nn.Parameter(start.view(*experts, rank, inputs).to(like.device, dtype))
        self.up = nn.Parameter(self.down.new_zeros(*experts, outputs, rank))
        self.layout = weight.layout

    @property
    def rank(self) -> int:
        return self.up.shape[-1]

    def added_to(self, values: Tensor) -> Tensor:
        return merged(values, self.layout, self.down, self.up)

    def extra_repr(self) -> str:
        return f"rank={self.rank}"


def starting_down(name: str, rank: int, inputs: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}:{name}".encode()))
    values = torch.empty(rank, inputs, dtype=torch.float32, device="cpu")
    return values.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)


class AdaptedLinear(RotaryLinear):
    """Computes as a plain `RotaryLinear` until its adapter is mounted."""

    adapter: Adapter
    # The adapters of the layers that are expected to read the same input, and its own among them.
    siblings: tuple[tuple[Adapter, ...], int]

    def forward(self, input: Tensor) -> Tensor:
        adapter: Any = self._modules.get("adapter")
        if adapter is None:
            return super().forward(input)
        weight, dtype = self._weights["weight"], compute_dtype(input)
        bias, compiling = self._parameters.get("bias"), compat.is_compiling()
        if weight.frozen and not compiling:
            matrix = frozen_matrix(weight, 0)
            return multiply_adapted(input, matrix, bias, adapter.down, adapter.up, dtype)
        adapters, place = self.siblings
        downs: list[Tensor] = [each.down for each in adapters]
        if weight.frozen and input.numel() and reads_codes(weight.key, input.device):
            stored = weight.key, weight.packed[0], weight.shapes[0]
            return multiply_on_codes(input, *stored, bias, downs, place, adapter.up, dtype)
        # One cast for both products, or autocast would have each save a copy of its own.
        x = input.reshape(-1, input.shape[-1]).to(dtype)
        if compiling:
            inner = shared_inner(input, downs, place, dtype)
        else:
            inner = (x @ adapter.down.to(dtype).t()) * SCALE
        out = super().forward(x).addmm_(inner, adapter.up.to(dtype).t())
        return out.view(*input.shape[:-1], self.out_features)

    def adapters(self) -> dict[str, Any]:
        return {"weight": self.adapter} if "adapter" in self._modules else {}

    def _saves_input(self) -> bool:
        return "adapter" in self._modules


def expected_siblings(parent: nn.Module) -> list[list[AdaptedLinear]]:
    """Its adapted layers, in groups that most likely read one input. A wrong guess only costs time.

    They have one width and one format. The last layer is the output's projection, and stands alone.
    """
    layers = [child for child in parent.children() if isinstance(child, AdaptedLinear)]
    groups: dict[Any, list[AdaptedLinear]] = {}
    for layer in layers:
        kind = layer.in_features, layer._weights["weight"].key, layer is layers[-1]
        groups.setdefault(kind, []).append(layer)
    return list(groups.values())


def merged(values: Tensor, layout: Layout, down: Tensor, up: Tensor) -> Tensor:
    """A new tensor, laid out as `values` is."""
    factors = (down.mT, up.mT) if layout.transposed else (up, down)
    left, right = (factor.detach().to(values.device) for factor in factors)
    add = torch.baddbmm if values.dim() == 3 else torch.addmm
    with compat.without_autocast():
        return add(values.to(left.dtype), left, right, alpha=SCALE).to(values.dtype)


def peft_factors(layer: Any, layout: Layout, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """As PEFT's `lora_A` and `lora_B`, which for experts hold all of them side by side."""
    if down.dim() == 2:
        return down, up
    if layout.transposed != getattr(layer, "is_transposed", False):  # PEFT goes by that alone.
        down, up = up.mT, down.mT
    return down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)


def adapter_path(name: str, dims: int) -> str:
    """Where the adapter of the Parameter with that name, and so many axes, is mounted."""
    path, _, attribute = name.rpartition(".")
    return f"{path}.adapted.{attribute}.adapter" if dims == 3 else f"{path}.adapter"
