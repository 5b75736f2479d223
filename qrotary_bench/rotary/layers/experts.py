"""The 3-D expert tensors of a transformers mixture-of-experts layer, packed expert by expert."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.machine import compat
from qrotary_bench.rotary.layers.experts_op import multiply_experts
from qrotary_bench.rotary.layers.linear import linear_layout
from qrotary_bench.rotary.layers.module import RotaryModule
from qrotary_bench.rotary.weights.dispatch import frozen_linear
from qrotary_bench.rotary.weights.layout import Layout

_GATED, _PLAIN = {"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"}


class RotaryExperts(RotaryModule):
    """Any adapters are at `adapted.<name of the Parameter>.adapter`."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self._is_stock:
            return self._original.forward(hidden_states, top_k_index, top_k_weights)
        if compat.is_compiling():  # The routing decides the shapes, which would compile anew.
            return torch.compiler.disable(self.forward)(hidden_states, top_k_index, top_k_weights)
        stock: Any = self._original
        first = "gate_up_proj" if "gate_up_proj" in self._weights else "up_proj"
        activation = stock.act_fn if first == "up_proj" else stock._apply_gate
        choices, shares = top_k_index.flatten(), top_k_weights.flatten()
        counts = choices.bincount().tolist()  # The layer's one host sync.
        order, experts = choices.argsort(stable=True), self._weights[first].shape[0]
        # An index past the last expert marks a dropped token.
        counts, top_k = counts[:experts], top_k_index.shape[-1]
        order = order[: sum(counts)]
        if "adapted" in self._modules:
            # A row for each choice, summed afterwards: adding at repeated indices has no set order.
            spread = hidden_states[:, None].expand(-1, top_k, -1)
            rows = activation(self._products(spread[order // top_k, order % top_k], first, counts))
            rows = self._normed(self._products(rows, "down_proj", counts), choices, order)
            rows = rows * shares[order, None]
            rows = rows.new_zeros(len(choices), rows.shape[1]).index_put_((order,), rows)
            return rows.view(spread.shape).sum(1).to(hidden_states.dtype)
        out = torch.zeros_like(hidden_states)
        for expert, slots in enumerate(order.split(counts)):
            if len(slots):
                tokens = slots // top_k
                inner = activation(self._product(hidden_states[tokens], first, expert))
                share = self._normed(self._product(inner, "down_proj", expert), choices, slots)
                share = share * shares[slots, None]
                out.index_add_(0, tokens, share.to(out.dtype))
        return out

    @property
    def layout(self) -> Layout:
        return next(iter(self._weights.values())).layout

    def adapters(self) -> dict[str, Any]:
        adapted: Any = self._modules.get("adapted", {})
        return {name: holder.adapter for name, holder in adapted.items()}

    def forward_with(self, product: Callable[[Tensor, str, int], Tensor]) -> Callable[..., Tensor]:
        """The frozen forward without adapters, with `product(x, name, expert)` in place of each
        packed one."""
        twin = copy.copy(self)
        vars(twin).update(_product=product, _modules={})
        return twin.forward

    @property
    def _is_stock(self) -> bool:
        return not self.frozen and "adapted" not in self._modules

    def _normed(self, rows: Tensor, choices: Tensor, slots: Tensor) -> Tensor:
        """A few families have a norm after each expert."""
        stock: Any = self._original
        if not getattr(stock, "has_post_expert_norm", False):
            return rows
        return stock._apply_post_expert_norm(rows, choices[slots])

    def _products(self, x: Tensor, name: str, counts: Sequence[int]) -> Tensor:
        """Of rows that are sorted by expert."""
        adapter = self.adapters().get(name)
        if adapter is None:
            shares = enumerate(x.split(list(counts)))
            return torch.cat([self._product(rows, name, expert) for expert, rows in shares])
        own = getattr(self, name), self._parameters.get(f"{name}_bias")
        return multiply_experts(x, counts, self._weights[name], *own, adapter.down, adapter.up)

    def _product(self, x: Tensor, name: str, expert: int) -> Tensor:
        biases = self._parameters.get(f"{name}_bias")
        return frozen_linear(
            x, self._weights[name], expert, None if biases is None else biases[expert]
        )


class RotaryLlama4Experts(RotaryExperts):
    """Each expert gets an equal share of the rows."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        if self._is_stock:
            return self._original.forward(hidden_states)
        stock: Any = self._original
        shares = hidden_states.view(stock.num_experts, -1, stock.hidden_size)
        if "adapted" in self._modules:
            if compat.is_compiling():
                return torch.compiler.disable(self.forward)(hidden_states)
            counts = [shares.shape[1]] * stock.num_experts
            gate, up = self._products(shares.flatten(0, 1), "gate_up_proj", counts).chunk(2, dim=-1)
            return self._products(up * stock.act_fn(gate), "down_proj", counts)
        outputs = []
        for expert, x in enumerate(shares):
            gate, up = self._product(x, "gate_up_proj", expert).chunk(2, dim=-1)
            outputs.append(self._product(up * stock.act_fn(gate), "down_proj", expert))
        return torch.cat(outputs)


class RotaryJetMoeExperts(RotaryExperts):
    """One product, on rows that are sorted by expert."""

    def forward(self, inputs: Tensor, expert_size: list[int]) -> Tensor:  # type: ignore[override]
        if self._is_stock:
            return self._original.forward(inputs, expert_size)
        if compat.is_compiling():
            return torch.compiler.disable(self.forward)(inputs, expert_size)
        return self._products(inputs, "weight", expert_size)


_OF_THEIR_OWN = {
    "Llama4TextExperts": (RotaryLlama4Experts, Layout(transposed=True)),
    "JetMoeParallelExperts": (RotaryJetMoeExperts, Layout()),
}


def experts_kind(module: nn.Module) -> tuple[type[RotaryExperts], Layout] | None:
    """The module that stands in for these experts. Most are behind transformers' one interface."""
    if "forward" in vars(module):
        return None
    if not hasattr(module, "_apply_gate"):
        stock = type(module).__module__.startswith("transformers.")
        return _OF_THEIR_OWN.get(type(module).__name__) if stock else None
    own = module.named_parameters(recurse=not getattr(module, "has_post_expert_norm", False))
    matrices = {name: p for name, p in own if not is_bias(name)}
    if set(matrices) != (_GATED if getattr(module, "has_gate", True) else _PLAIN):
        return None
    if any(p.dim() != 3 for p in matrices.values()):
        return None
    return RotaryExperts, Layout(transposed=bool(getattr(module, "is_transposed", False)))


def expert_tensors(module: nn.Module) -> list[str]:
    """The names of a stock module's tensors of experts, if it is of a kind that can be packed."""
    own = module.named_parameters(recurse=False) if experts_kind(module) else ()
    return [name for name, parameter in own if parameter.dim() == 3]


def stock_layout(module: nn.Module) -> Layout:
    """How a stock linear layer, or a stock module of experts, stores its matrices."""
    kind = experts_kind(module)
    return kind[1] if kind else linear_layout(module) or Layout()


def is_bias(name: str) -> bool:
    """That of experts has a row for each."""
    return name == "bias" or name.endswith("_proj_bias")
