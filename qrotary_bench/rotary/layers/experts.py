"""The 3-D expert tensors of a transformers mixture-of-experts layer, packed expert by expert."""

from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.rotary.layers.module import RotaryModule
from qrotary_bench.rotary.weights.dispatch import frozen_linear
from qrotary_bench.rotary.weights.layout import Layout

EXPERT_TENSORS = ("gate_up_proj", "down_proj")


class RotaryExperts(RotaryModule):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not self.frozen:
            return self._original.forward(hidden_states, top_k_index, top_k_weights)
        gate_up, down = (self._weights[name] for name in EXPERT_TENSORS)
        gate: Any = self._original._apply_gate
        choices, shares = top_k_index.flatten(), top_k_weights.flatten()
        counts = choices.bincount().tolist()  # The layer's one host sync.
        out = torch.zeros_like(hidden_states)
        # An index past the last expert marks a dropped token.
        for expert, slots in enumerate(choices.argsort(stable=True).split(counts)[: down.shape[0]]):
            if len(slots):
                tokens = slots // top_k_index.shape[-1]
                inner = gate(frozen_linear(hidden_states[tokens], gate_up, expert))
                share = frozen_linear(inner, down, expert) * shares[slots, None]
                out.index_add_(0, tokens, share.to(out.dtype))
        return out


def experts_layout(module: nn.Module) -> Layout | None:
    """For gated experts without biases, behind transformers' common experts interface."""
    parameters = dict(module.named_parameters())
    if set(parameters) != set(EXPERT_TENSORS) or not hasattr(module, "_apply_gate"):
        return None
    if any(p.dim() != 3 for p in parameters.values()) or "forward" in vars(module):
        return None
    if getattr(module, "has_post_expert_norm", False):
        return None
    return Layout(transposed=bool(getattr(module, "is_transposed", False)))
