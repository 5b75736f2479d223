"""The other layers that can be frozen: token embeddings, and the experts of a mixture."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qrotary_bench.backends.engines.base import QuantizedWeight
from qrotary_bench.backends.packed import CHUNK_ROWS
from qrotary_bench.machine import compat
from qrotary_bench.rotary.linear import RotaryModule, frozen_linear, linear_layout, quantized_part
from qrotary_bench.rotary.weights import ops
from qrotary_bench.rotary.weights.weight import Layout, RotaryWeight

VOCABULARY_LAYOUT = Layout(chunk_rows=CHUNK_ROWS)


class RotaryEmbedding(RotaryModule):
    """A token embedding that can be frozen, tied to its head or not."""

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
        # Checking on a GPU would synchronize, and its gather checks the ids itself.
        if not ids.is_cuda and len(ids) and not 0 <= ids.min() <= ids.max() < weight.shape[0]:
            raise IndexError(f"A token id is outside the vocabulary of {weight.shape[0]}.")
        if weight.backend.opaque:
            return _look_up_in_chunks(weight, ids)
        dtype = weight.parameter.dtype
        return weight.backend.gather_rows(weight.all_chunks, weight.shapes[0], ids.long(), dtype)


def _look_up_in_chunks(weight: RotaryWeight, ids: Tensor) -> Tensor:
    """Look up rows under a plug-in, which can only dequantize a whole chunk."""
    rows, first = ids.new_zeros(len(ids), weight.shape[1], dtype=weight.parameter.dtype), 0
    for packed, shape in zip(weight.packed, weight.shapes, strict=True):
        inside = ((ids >= first) & (ids < first + shape[0])).unsqueeze(1)
        if ids.is_cuda or inside.any():
            chunk = weight.backend.unpack(packed, shape, rows.dtype)
            rows = torch.where(inside, chunk[(ids - first).clamp_(0, shape[0] - 1)], rows)
        first += shape[0]
    return rows


def is_plain_embedding(module: nn.Module) -> bool:
    """Return whether it is a look-up and nothing else, or that times a constant as in Gemma."""
    if not isinstance(module, nn.Embedding) or module.max_norm or "forward" in vars(module):
        return False
    if type(module).__name__.endswith("ScaledWordEmbedding") and hasattr(module, "embed_scale"):
        return True
    return type(module).forward is nn.Embedding.forward


class _Routing(NamedTuple):
    expert_rows: dict[int, slice]  # Only for the experts that got any.
    layout: Layout
    scale: float  # LoRA's alpha over the rank.
    dtype: torch.dtype


def _adapted_linear(
    x: Tensor,
    counts: Sequence[int],
    weight: RotaryWeight,
    values: Tensor,
    biases: Tensor | None,
    adapter: Any,
) -> Tensor:
    """Compute `F.linear` of each expert's rows, with its matrix plus its part of the adapter.

    `x` is sorted by expert, and `counts` says how many rows each has. `values` is the layer's
    Parameter, which is read only while `weight` is active.
    """
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    rows = {expert: slice(*pair) for expert, pair in enumerate(bounds) if counts[expert]}
    frozen = {expert: quantized_part(weight, expert) for expert in rows if weight.frozen}
    routing = _Routing(rows, weight.layout, adapter.scale, ops.compute_dtype(x))
    active = None if weight.frozen else values
    return _AdaptedExperts.apply(x, active, biases, adapter.down, adapter.up, frozen, routing)


class _AdaptedExperts(torch.autograd.Function):
    """The matmuls of one tensor of experts and of their LoRA adapters, as one autograd node.

    Each gradient is written into one tensor, with zeros for an expert that no token reached. So
    neither the memory nor the set of gradients depends on the routing. No dense copy of a matrix is
    saved, frozen or active, whereas PEFT saves the whole tensor with the adapters merged in.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, active, biases, down, up, frozen, ctx.routing = inputs
        expert_rows, layout, scale, dtype = ctx.routing
        x, matrices = x.detach().to(dtype), () if active is None else layout.split(active)
        out, inner = x.new_empty(len(x), up.shape[1]), x.new_empty(len(x), down.shape[1])
        with compat.without_autocast():
            downs, ups = down.to(dtype), up.to(dtype)
            for expert, rows in expert_rows.items():
                bias = None if biases is None else biases[expert].to(dtype)
                if active is None:
                    out[rows] = ops.linear_no_grad(x[rows], frozen[expert], bias, dtype)
                else:
                    out[rows] = F.linear(x[rows], matrices[expert].to(dtype), bias)
                torch.mm(x[rows], downs[expert].t(), out=inner[rows])
                out[rows].addmm_(inner[rows], ups[expert].t(), alpha=scale)
        # Quantized tensors are held only as saved ones, which checkpointing and sharding can drop.
        ctx.frozen = {e: (m.backend, len(m.packed), m.shape, m.scaling) for e, m in frozen.items()}
        packed = (tensor for matrix in frozen.values() for tensor in matrix.packed)
        ctx.save_for_backward(x, inner, active, biases, down, up, *packed)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, inner, active, biases, down, up, *packed = ctx.saved_tensors
        ops.clear_cast_cache()
        expert_rows, layout, scale, dtype = ctx.routing
        remaining, grad = iter(packed), grad.contiguous()
        wanted = zip((x, active, biases, down, up), ctx.needs_input_grad, strict=False)
        grads: list[Any] = [torch.zeros_like(like) if needed else None for like, needed in wanted]
        x_grad, active_grad, bias_grad, down_grad, up_grad = grads
        matrices, matrix_grads = (
            () if t is None else layout.split(t) for t in (active, active_grad)
        )
        with compat.without_autocast():
            downs, ups = down.to(dtype), up.to(dtype)
            for expert, rows in expert_rows.items():
                out_grad = grad[rows]
                inner_grad = (out_grad @ ups[expert]).mul_(scale)
                if up_grad is not None:
                    up_grad[expert] = (out_grad.t() @ inner[rows]).mul_(scale)
                if down_grad is not None:
                    down_grad[expert] = inner_grad.t() @ x[rows]
                if bias_grad is not None:
                    bias_grad[expert] = out_grad.sum(0)
                if active_grad is not None:
                    matrix_grads[expert].copy_(out_grad.t() @ x[rows])
                if x_grad is None:
                    continue
                if active is None:
                    backend, count, shape, scaling = ctx.frozen[expert]
                    stored = tuple(itertools.islice(remaining, count))
                    matrix = QuantizedWeight(backend, stored, shape, scaling)
                    x_grad[rows] = ops.input_grad(out_grad, matrix)
                else:
                    x_grad[rows] = out_grad @ matrices[expert].to(dtype)
                x_grad[rows].addmm_(inner_grad, downs[expert])
        return *grads, None, None


_GATED, _PLAIN = {"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"}


class RotaryExperts(RotaryModule):
    """The 3-D expert tensors of a transformers mixture-of-experts layer, quantized per expert.

    Any LoRA adapters are at `adapted.<name of the Parameter>.adapter`.
    """

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self._runs_original:
            return self._original.forward(hidden_states, top_k_index, top_k_weights)
        if compat.is_compiling():  # The routing decides the shapes, which would recompile.
            return torch.compiler.disable(self.forward)(hidden_states, top_k_index, top_k_weights)
        original: Any = self._original
        first = "gate_up_proj" if "gate_up_proj" in self._weights else "up_proj"
        activation = original.act_fn if first == "up_proj" else original._apply_gate
        choices, gates = top_k_index.flatten(), top_k_weights.flatten()
        counts = choices.bincount().tolist()  # The layer's one host sync.
        order, num_experts = choices.argsort(stable=True), self._weights[first].shape[0]
        # An index past the last expert marks a dropped token.
        counts, top_k = counts[:num_experts], top_k_index.shape[-1]
        order = order[: sum(counts)]
        if "adapted" in self._modules:
            # A row for each choice, summed afterwards: adding at repeated indices has no set order.
            copies = hidden_states[:, None].expand(-1, top_k, -1)
            rows = activation(self._grouped(copies[order // top_k, order % top_k], first, counts))
            rows = self._post_norm(self._grouped(rows, "down_proj", counts), choices, order)
            rows = rows * gates[order, None]
            rows = rows.new_zeros(len(choices), rows.shape[1]).index_put_((order,), rows)
            return rows.view(copies.shape).sum(1).to(hidden_states.dtype)
        out = torch.zeros_like(hidden_states)
        for expert, slots in enumerate(order.split(counts)):
            if len(slots):
                tokens = slots // top_k
                inner = activation(self._linear(hidden_states[tokens], first, expert))
                term = self._post_norm(self._linear(inner, "down_proj", expert), choices, slots)
                term = term * gates[slots, None]
                out.index_add_(0, tokens, term.to(out.dtype))
        return out

    @property
    def layout(self) -> Layout:
        return next(iter(self._weights.values())).layout

    def adapters(self) -> dict[str, Any]:
        adapted: Any = self._modules.get("adapted", {})
        return {name: holder.adapter for name, holder in adapted.items()}

    def forward_with(self, linear: Callable[[Tensor, str, int], Tensor]) -> Callable[..., Tensor]:
        """Return the frozen forward without adapters, calling `linear(x, name, expert)` in place
        of each quantized matmul."""
        clone = copy.copy(self)
        vars(clone).update(_linear=linear, _modules={})
        return clone.forward

    @property
    def _runs_original(self) -> bool:
        return not self.frozen and "adapted" not in self._modules

    def _post_norm(self, rows: Tensor, choices: Tensor, slots: Tensor) -> Tensor:
        """Apply the norm that a few model families have after each expert."""
        original: Any = self._original
        if not getattr(original, "has_post_expert_norm", False):
            return rows
        return original._apply_post_expert_norm(rows, choices[slots])

    def _grouped(self, x: Tensor, name: str, counts: Sequence[int]) -> Tensor:
        """Multiply rows that are sorted by expert, each by its expert's matrix and adapter."""
        adapter = self.adapters().get(name)
        if adapter is None:
            groups = enumerate(x.split(list(counts)))
            return torch.cat([self._linear(rows, name, expert) for expert, rows in groups])
        dense = getattr(self, name), self._parameters.get(f"{name}_bias")
        return _adapted_linear(x, counts, self._weights[name], *dense, adapter)

    def _linear(self, x: Tensor, name: str, expert: int) -> Tensor:
        biases = self._parameters.get(f"{name}_bias")
        bias = None if biases is None else biases[expert]
        return frozen_linear(x, self._weights[name], expert, bias)


class RotaryLlama4Experts(RotaryExperts):
    """Llama 4's experts, each of which gets an equal share of the rows."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        if self._runs_original:
            return self._original.forward(hidden_states)
        original: Any = self._original
        shares = hidden_states.view(original.num_experts, -1, original.hidden_size)
        if "adapted" in self._modules:
            if compat.is_compiling():
                return torch.compiler.disable(self.forward)(hidden_states)
            counts = [shares.shape[1]] * original.num_experts
            gate, up = self._grouped(shares.flatten(0, 1), "gate_up_proj", counts).chunk(2, dim=-1)
            return self._grouped(up * original.act_fn(gate), "down_proj", counts)
        outputs = []
        for expert, x in enumerate(shares):
            gate, up = self._linear(x, "gate_up_proj", expert).chunk(2, dim=-1)
            outputs.append(self._linear(up * original.act_fn(gate), "down_proj", expert))
        return torch.cat(outputs)


class RotaryJetMoeExperts(RotaryExperts):
    """JetMoE's experts: one matmul, on rows that are sorted by expert."""

    def forward(self, inputs: Tensor, expert_size: list[int]) -> Tensor:  # type: ignore[override]
        if self._runs_original:
            return self._original.forward(inputs, expert_size)
        if compat.is_compiling():
            return torch.compiler.disable(self.forward)(inputs, expert_size)
        return self._grouped(inputs, "weight", expert_size)


# The families that do not use transformers' common interface for experts.
_SPECIAL_EXPERTS = {
    "Llama4TextExperts": (RotaryLlama4Experts, Layout(transposed=True)),
    "JetMoeParallelExperts": (RotaryJetMoeExperts, Layout()),
}


def match_experts(module: nn.Module) -> tuple[type[RotaryExperts], Layout] | None:
    """Return the class that replaces a module of experts and their layout, or None if none can."""
    if "forward" in vars(module):
        return None
    if not hasattr(module, "_apply_gate"):
        in_transformers = type(module).__module__.startswith("transformers.")
        return _SPECIAL_EXPERTS.get(type(module).__name__) if in_transformers else None
    named = module.named_parameters(recurse=not getattr(module, "has_post_expert_norm", False))
    matrices = {name: p for name, p in named if not is_bias(name)}
    if set(matrices) != (_GATED if getattr(module, "has_gate", True) else _PLAIN):
        return None
    if any(p.dim() != 3 for p in matrices.values()):
        return None
    return RotaryExperts, Layout(transposed=bool(getattr(module, "is_transposed", False)))


def expert_tensor_names(module: nn.Module) -> list[str]:
    """Return the names of an original module's tensors of experts, if they can be quantized."""
    named = module.named_parameters(recurse=False) if match_experts(module) else ()
    return [name for name, parameter in named if parameter.dim() == 3]


def matrix_layout(module: nn.Module) -> Layout:
    """Return how an original linear layer, or module of experts, stores its matrices."""
    kind = match_experts(module)
    return kind[1] if kind else linear_layout(module) or Layout()


def is_bias(name: str) -> bool:
    """Recognize a bias by its name, since that of experts is 2-D, with a row for each."""
    return name == "bias" or name.endswith("_proj_bias")
