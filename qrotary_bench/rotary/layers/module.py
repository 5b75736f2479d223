"""What rotary modules share: each stands in for a stock module and keeps that one's contract."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.rotary.weights.placeholder import park, unpark
from qrotary_bench.rotary.weights.weight import RotaryWeight


class RotaryModule(nn.Module):
    """Shares the original's Parameters, attributes and hooks; the original computes when active.

    So whatever the stock model must not get, such as packed tensors, is held by a `RotaryWeight`.
    """

    _original: nn.Module

    def __init__(self, original: nn.Module, weights: dict[str, RotaryWeight]) -> None:
        super().__init__()
        vars(self).update(vars(original), _original=original)
        self._weights = weights

    @property
    def frozen(self) -> bool:
        return all(weight.frozen for weight in self._weights.values())

    def shipped(self, attribute: str) -> Tensor:
        """The values of one of its Parameters, as an exported model has them."""
        weight, adapter = self._weights.get(attribute), self.adapters().get(attribute)
        values = weight.exact() if weight else self.get_parameter(attribute).detach()
        return values if adapter is None else adapter.added_to(values)

    def adapters(self) -> dict[str, Any]:
        """Those that are mounted, by the name of the Parameter that each is added to."""
        return {}

    def extra_repr(self) -> str:
        backend = next(iter(self._weights.values())).backend
        details = [self._original.extra_repr(), f"backend={backend.name}", f"frozen={self.frozen}"]
        return ", ".join(filter(None, details))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RotaryModule":
        for name, weight in self._weights.items():
            self._parameters[name] = weight.parameter
            if weight.frozen:  # Converting the placeholder itself would fill a whole matrix.
                unpark(weight.parameter, weight.parameter.new_zeros(()))
        try:
            super()._apply(fn, recurse)
        finally:
            for name, weight in self._weights.items():
                weight.parameter = getattr(self, name)
                if weight.frozen:
                    park(weight.parameter, weight.shape, weight.name)
        for weight in self._weights.values():
            device = weight.parameter.device
            weight.packed = [tuple(tensor.to(device) for tensor in part) for part in weight.packed]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._weights.items():
            if not weight.is_here:
                del destination[prefix + name]
            elif weight.frozen and not weight.parameter.is_meta:
                destination[prefix + name] = weight.exact()

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        # The stock code checks keys and shapes, and loads the bias. It is kept from copying into a
        # placeholder, and from replacing a Parameter that the rotation and an optimizer hold.
        state, taken = dict(state), {}
        for name, weight in self._weights.items():
            values = state.get(prefix + name)
            if (isinstance(values, Tensor) and values.shape == weight.shape) or not weight.is_here:
                weight.assign(state.pop(prefix + name, None))
                taken[name], self._parameters[name] = weight.parameter, None
        try:
            metadata = {**metadata, "assign_to_params_buffers": False}
            super()._load_from_state_dict(state, prefix, metadata, *rest)
        finally:
            self._parameters.update(taken)


def exact_values(model: nn.Module, name: str) -> Tensor:
    """One Parameter as it is exported, with any adapter merged, without loading the others."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, RotaryModule):
        return module.shipped(attribute)
    return model.get_parameter(name).detach()


def exact_shape(model: nn.Module, name: str) -> torch.Size:
    """Of a Parameter or a buffer, even if another rank has the values."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    weight = module._weights.get(attribute) if isinstance(module, RotaryModule) else None
    return (weight or getattr(module, attribute)).shape


def stock_module(module: nn.Module) -> nn.Module:
    """The module that a rotary one stands in for. Any other stands for itself."""
    return module._original if isinstance(module, RotaryModule) else module
