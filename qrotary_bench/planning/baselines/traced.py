"""The baselines for a trace. LoRA's layers allocate as PEFT's do, so it need not be installed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed
from qrotary_bench.machine import compat
from qrotary_bench.rotary.layers.experts import expert_tensors
from qrotary_bench.rotary.layers.linear import plain_layout
from qrotary_bench.rotary.plan.discovery import find_blocks
from qrotary_bench.training.methods.base import Method


class TracedFull(Method):
    def __init__(self, model: Any) -> None:
        self.model = model
        for parameter in model.parameters():
            parameter.data = torch.zeros(parameter.shape)


class TracedLora(Method):
    """With a `backend`, QLoRA. `on_gpu` is where the run will be."""

    def __init__(
        self, model: Any, rank: int, dtype: torch.dtype, backend: Backend | None, on_gpu: bool
    ) -> None:
        self.model, self._layers = model.requires_grad_(False), []
        # PEFT's 4-bit layer asks only CUDA whether autocast is on.
        widens = backend is None or not on_gpu or dtype == torch.float32
        for prefix, block in find_blocks(model).items():
            for path, module in list(block.named_modules(prefix=prefix)):
                if plain_layout(module):
                    self._layers.append(_LoraLayer(module, rank, dtype, backend, widens))
                    model.set_submodule(path, self._layers[-1])
                elif expert_tensors(module):
                    model.set_submodule(path, _LoraExperts(module, rank))
        for parameter in model.parameters():
            if parameter.untyped_storage().nbytes() < parameter.nbytes:  # It has no values yet.
                parameter.data = torch.zeros(parameter.shape)

    def frozen_tensors(self) -> tuple[list[Tensor], int]:
        tensors = [tensor for layer in self._layers for tensor in layer.packed]
        return tensors, sum(layer.shape[0] * layer.shape[1] for layer in self._layers)


class _LoraLayer(nn.Module):
    def __init__(
        self, linear: Any, rank: int, dtype: torch.dtype, backend: Backend | None, widens: bool
    ) -> None:
        super().__init__()
        self._dtype, self._backend, self._widens, self.bias = dtype, backend, widens, linear.bias
        rows, columns = linear.weight.shape[:: 1 if isinstance(linear, nn.Linear) else -1]
        self.shape, self.weight = (rows, columns), linear.weight.detach()  # Some models look at it.
        matrix = torch.zeros(()).expand(self.shape)
        self.packed = backend.pack(matrix) if backend else (torch.zeros(self.shape, dtype=dtype),)
        self.down = nn.Parameter(torch.zeros(rank, columns))
        self.up = nn.Parameter(torch.zeros(rows, rank))

    def forward(self, x: Tensor) -> Tensor:
        if self._backend is None:
            result = F.linear(x, self.packed[0], self.bias)
        else:
            product = _Product.apply(x.to(self._dtype), self._backend, self.packed, self.shape)
            result = product.to(x.dtype).clone()
            del product
        x = x.float() if self._widens else x
        update = F.linear(F.linear(x, self.down), self.up) * 2
        return result + (update.to(result.dtype) if self._widens else update)


class _LoraExperts(nn.Module):
    """PEFT merges the adapters into a copy of each tensor, which the stock module then saves."""

    def __init__(self, experts: nn.Module, rank: int) -> None:
        super().__init__()
        self.experts, self._names = experts, expert_tensors(experts)
        shapes = [experts.get_parameter(name).shape for name in self._names]
        self.lefts = nn.ParameterList(torch.zeros(count, rows, rank) for count, rows, _ in shapes)
        self.rights = nn.ParameterList(torch.zeros(count, rank, last) for count, _, last in shapes)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        with compat.without_autocast():
            merged = {
                name: torch.baddbmm(self.experts.get_parameter(name), left, right)
                for name, left, right in zip(self._names, self.lefts, self.rights, strict=True)
            }
        return torch.func.functional_call(self.experts, merged, args, kwargs)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, backend: Backend, packed: Packed, shape: Any) -> Tensor:
        ctx.operands = backend, packed, shape
        return backend.linear(x.flatten(0, -2), packed, shape, None).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, packed, shape = ctx.operands
        result = backend.input_grad(grad.flatten(0, -2), packed, shape)
        return result.view(*grad.shape[:-1], -1), None, None, None
