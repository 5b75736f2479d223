"""The adapters of one model: putting them on, their rate, and merging them into its weights."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from qrotary_bench.errors import InputError
from qrotary_bench.rotary.layers.adapter import AdaptedLinear, Adapter, expected_siblings, merged
from qrotary_bench.rotary.settings import ADAPTER_LR, RotationSettings
from qrotary_bench.rotary.weights.weight import RotaryWeight


class Adapters:
    """One for each of `weights`, which may be none. Layers that share a weight share it too."""

    def __init__(self, weights: Collection[RotaryWeight], settings: RotationSettings) -> None:
        self._settings, rank = settings, settings.adapter_rank or 0
        self.of = {
            w.parameter: Adapter(w.name, w.shapes[0], rank, settings.seed, w.parameter)
            for w in weights
        }

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for adapter in self.of.values() for parameter in adapter.parameters()]

    def mount(self, model: Any, undo: contextlib.ExitStack) -> None:
        for layer in dict.fromkeys(adapted_layers(model).values()):
            layer.adapter = self.of[layer.weight]
            undo.callback(delattr, layer, "adapter")
        for group in (group for parent in model.modules() for group in expected_siblings(parent)):
            for place, layer in enumerate(group):
                layer.siblings = tuple(each.adapter for each in group), place
        if self.of and hasattr(model, "save_pretrained"):
            model.save_pretrained = functools.partial(_save_merged, model)
            undo.callback(delattr, model, "save_pretrained")

    def set_rate(self, optimizer: Optimizer) -> None:
        """Those that share a group with other parameters move to one of their own."""
        own, given = set(self.parameters()), self._settings.adapter_lr
        for group in list(optimizer.param_groups):
            places = [parameter in own for parameter in group["params"]]
            shared = not all(places)
            rate = given or (ADAPTER_LR if shared and self._settings.rotates else None)
            if not any(places) or rate is None:
                continue
            if not shared and rate == group.get("initial_lr", group["lr"]):
                continue
            if "initial_lr" in group:
                raise InputError(
                    f"The adapters need a rate of {rate:g}, but this optimizer has a scheduler "
                    "already. Call rotation.attach(optimizer) before you make the scheduler."
                )
            if shared:
                optimizer.param_groups.append({**group, **_members(group, places), "lr": rate})
                group.update(_members(group, [not place for place in places]))
            else:
                group["lr"] = rate


def adapted_layers(model: nn.Module) -> dict[str, AdaptedLinear]:
    """By path. A layer that is mounted twice is here twice."""
    modules = model.named_modules(remove_duplicate=False)
    return {path: module for path, module in modules if isinstance(module, AdaptedLinear)}


def stock_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """`named_parameters()`, without the adapters'."""
    own = {p for each in model.modules() if isinstance(each, Adapter) for p in each.parameters()}
    return {name: p for name, p in model.named_parameters() if p not in own}


def _members(group: Mapping[str, Any], wanted: list[bool]) -> dict[str, list[Any]]:
    keys = [key for key in ("params", "param_names") if key in group]
    return {k: [item for item, keep in zip(group[k], wanted, strict=True) if keep] for k in keys}


def _save_merged(
    model: Any, *args: Any, state_dict: Mapping[str, Tensor] | None = None, **kwargs: Any
) -> Any:
    """Stands in for `save_pretrained`, because `from_pretrained` would drop the adapters' keys."""
    state = dict(model.state_dict() if state_dict is None else state_dict)
    for path, layer in adapted_layers(model).items():
        if f"{path}.adapter.up" in state:
            factors = (state.pop(f"{path}.adapter.{name}") for name in ("down", "up"))
            state[f"{path}.weight"] = merged(layer, state[f"{path}.weight"], *factors)
    return type(model).save_pretrained(model, *args, state_dict=state, **kwargs)
