"""A low-rank adapter, and the linear layer that has one."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.backends.packed import Shape
from qrotary_bench.machine import compat
from qrotary_bench.rotary.layers.compiled_adapters import (
    multiply_on_codes,
    reads_codes,
    shared_inner,
)
from qrotary_bench.rotary.layers.linear import RotaryLinear, linear_layout
from qrotary_bench.rotary.layers.low_rank_op import SCALE, multiply_adapted
from qrotary_bench.rotary.layers.module import stock_module
from qrotary_bench.rotary.weights.dispatch import frozen_matrix
from qrotary_bench.rotary.weights.frozen_op import compute_dtype


class Adapter(nn.Module):
    """Adds `SCALE * up @ down` to an (out, in) matrix. It starts as PEFT's LoRA does.

    The start depends on the seed and the matrix's name alone, so every rank draws the same.
    """

    def __init__(self, name: str, shape: Shape, rank: int, seed: int, like: Tensor) -> None:
        super().__init__()
        dtype = torch.promote_types(like.dtype, torch.float32)  # 16 bits would lose the updates.
        self.down = nn.Parameter(starting_down(name, rank, shape[1], seed).to(like.device, dtype))
        self.up = nn.Parameter(self.down.new_zeros(shape[0], rank))

    def extra_repr(self) -> str:
        return f"rank={len(self.down)}"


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

    def shipped(self, attribute: str) -> Tensor:
        values = super().shipped(attribute)
        if attribute != "weight" or "adapter" not in self._modules:
            return values
        return merged(self, values, self.adapter.down, self.adapter.up)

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


def is_transposed(layer: nn.Module) -> bool:
    layout = linear_layout(stock_module(layer))
    return bool(layout and layout.transposed)


def merged(layer: nn.Module, values: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """A new tensor, laid out as `values` and the layer's weight are."""
    factors = (down.t(), up.t()) if is_transposed(layer) else (up, down)
    left, right = (factor.detach().to(values.device) for factor in factors)
    with compat.without_autocast():
        return torch.addmm(values.to(left.dtype), left, right, alpha=SCALE).to(values.dtype)
