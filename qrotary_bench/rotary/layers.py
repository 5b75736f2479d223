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
from qrotary_bench.backends.packed import BAND_ROWS
from qrotary_bench.machine import compat
from qrotary_bench.rotary.linear import RotaryModule, frozen_linear, frozen_matrix, linear_layout
from qrotary_bench.rotary.weights import ops
from qrotary_bench.rotary.weights.lora_ops import SCALE
from qrotary_bench.rotary.weights.weight import Layout, RotaryWeight

# A token embedding that can be frozen, tied to its head or not.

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


# The products of one tensor of experts and of their adapters, as one autograd node.
#
# Each gradient is written into one tensor, in which an expert that no token reached has zeros. So
# neither the memory nor the set of gradients depends on the routing. No dense copy of a matrix is
# saved, frozen or active: PEFT saves the whole tensor with the adapters merged in.


class _Routing(NamedTuple):
    rows: dict[int, slice]  # Of each expert that has any.
    layout: Layout
    dtype: torch.dtype


def multiply_experts(
    x: Tensor,
    counts: Sequence[int],
    weight: RotaryWeight,
    values: Tensor,
    biases: Tensor | None,
    down: Tensor,
    up: Tensor,
) -> Tensor:
    """`F.linear` of each expert's rows, with its matrix plus `SCALE * up[e] @ down[e]`.

    `x` is sorted by expert, and `counts` says how many rows each has. `values` is the layer's
    Parameter, which is read only while `weight` is active.
    """
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    rows = {expert: slice(*pair) for expert, pair in enumerate(bounds) if counts[expert]}
    frozen = {expert: frozen_matrix(weight, expert) for expert in rows if weight.frozen}
    routing = _Routing(rows, weight.layout, ops.compute_dtype(x))
    active = None if weight.frozen else values
    return _AdaptedExperts.apply(x, active, biases, down, up, frozen, routing)


class _AdaptedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, active, biases, down, up, frozen, ctx.routing = inputs
        rows_of, layout, dtype = ctx.routing
        x, matrices = x.detach().to(dtype), () if active is None else layout.split(active)
        out, inner = x.new_empty(len(x), up.shape[1]), x.new_empty(len(x), down.shape[1])
        with compat.without_autocast():
            downs, ups = down.to(dtype), up.to(dtype)
            for expert, rows in rows_of.items():
                bias = None if biases is None else biases[expert].to(dtype)
                if active is None:
                    out[rows] = ops.product(x[rows], frozen[expert], bias, dtype)
                else:
                    out[rows] = F.linear(x[rows], matrices[expert].to(dtype), bias)
                torch.mm(x[rows], downs[expert].t(), out=inner[rows])
                out[rows].addmm_(inner[rows], ups[expert].t(), alpha=SCALE)
        # Packed tensors are held only as saved ones, which checkpointing and sharding can drop.
        ctx.frozen = {e: (m.backend, len(m.packed), m.shape, m.scaling) for e, m in frozen.items()}
        packed = (tensor for matrix in frozen.values() for tensor in matrix.packed)
        ctx.save_for_backward(x, inner, active, biases, down, up, *packed)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, inner, active, biases, down, up, *packed = ctx.saved_tensors
        ops.forget()
        (rows_of, layout, dtype), remaining, grad = ctx.routing, iter(packed), grad.contiguous()
        wanted = zip((x, active, biases, down, up), ctx.needs_input_grad, strict=False)
        grads: list[Any] = [torch.zeros_like(like) if needed else None for like, needed in wanted]
        x_grad, active_grad, bias_grad, down_grad, up_grad = grads
        matrices, matrix_grads = (
            () if t is None else layout.split(t) for t in (active, active_grad)
        )
        with compat.without_autocast():
            downs, ups = down.to(dtype), up.to(dtype)
            for expert, rows in rows_of.items():
                own = grad[rows]
                inner_grad = (own @ ups[expert]).mul_(SCALE)
                if up_grad is not None:
                    up_grad[expert] = (own.t() @ inner[rows]).mul_(SCALE)
                if down_grad is not None:
                    down_grad[expert] = inner_grad.t() @ x[rows]
                if bias_grad is not None:
                    bias_grad[expert] = own.sum(0)
                if active_grad is not None:
                    matrix_grads[expert].copy_(own.t() @ x[rows])
                if x_grad is None:
                    continue
                if active is None:
                    backend, count, shape, scaling = ctx.frozen[expert]
                    stored = tuple(itertools.islice(remaining, count))
                    matrix = QuantizedWeight(backend, stored, shape, scaling)
                    x_grad[rows] = ops.input_grad(own, matrix)
                else:
                    x_grad[rows] = own @ matrices[expert].to(dtype)
                x_grad[rows].addmm_(inner_grad, downs[expert])
        return *grads, None, None


# The 3-D expert tensors of a transformers mixture-of-experts layer, packed expert by expert.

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
