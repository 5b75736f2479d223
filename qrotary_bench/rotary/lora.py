"""LoRA adapters: the layer that has one, and adding them to a model and merging them."""

import contextlib
import functools
import math
import traceback
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.rotary.layers import RotaryExperts
from qrotary_bench.rotary.linear import RotaryLinear, RotaryModule, frozen_matrix
from qrotary_bench.rotary.schedule import ADAPTER_LR, RotationSettings, adapter_rate
from qrotary_bench.rotary.weights.lora_ops import (
    SCALE,
    multiply_adapted,
    multiply_on_codes,
    reads_codes,
    shared_inner,
)
from qrotary_bench.rotary.weights.ops import compute_dtype
from qrotary_bench.rotary.weights.weight import Layout, RotaryWeight

# A low-rank adapter, and the linear layer that has one.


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


# The adapters of one model: putting them on, their rate, and merging them into its weights.


class Adapters:
    """One for each of `weights`, which may be none. Layers that share a weight share it too."""

    def __init__(self, weights: Collection[RotaryWeight], settings: RotationSettings) -> None:
        self._settings, rank = settings, settings.adapter_rank or 0
        self.of = {weight.parameter: Adapter(weight, rank, settings.seed) for weight in weights}
        self._removed: set[nn.Parameter] = set()

    @property
    def experts(self) -> list[nn.Parameter]:
        """The tensors of experts that have adapters."""
        return [parameter for parameter, adapter in self.of.items() if adapter.up.dim() == 3]

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for adapter in self.of.values() for parameter in adapter.parameters()]

    def mount(self, model: Any, undo: contextlib.ExitStack) -> None:
        if not self.of:
            return
        for layer in list(model.modules()):
            if isinstance(layer, AdaptedLinear):
                layer.adapter = self.of[layer.weight]
                undo.callback(delattr, layer, "adapter")
            elif isinstance(layer, RotaryExperts):
                self._mount_on_experts(layer)
                undo.callback(layer._modules.pop, "adapted", None)
        for group in (group for parent in model.modules() for group in expected_siblings(parent)):
            for place, layer in enumerate(group):
                layer.siblings = tuple(each.adapter for each in group), place
        for saver in (module for module in model.modules() if hasattr(module, "save_pretrained")):
            own = vars(saver).get("save_pretrained")
            saver.save_pretrained = functools.partial(_save_merged, saver, own)
            undo.callback(_restore_saver, saver, own)
        undo.callback(model._register_state_dict_hook(_merge_for_outer_model).remove)

    def remove_from_experts(self, model: nn.Module) -> set[nn.Parameter]:
        """Returns their Parameters, which an optimizer must then `forget`."""
        for parameter in self.experts:
            self._removed.update(self.of.pop(parameter).requires_grad_(False).parameters())
        for layer in [module for module in model.modules() if isinstance(module, RotaryExperts)]:
            layer._modules.pop("adapted", None)
        return self._removed

    def forget(self, optimizer: Optimizer) -> None:
        """Take out of its groups the adapters that were removed."""
        for group in optimizer.param_groups if self._removed else ():
            group.update(_members(group, [p not in self._removed for p in group["params"]]))
        for parameter in self._removed:
            optimizer.state.pop(parameter, None)

    def _mount_on_experts(self, layer: RotaryExperts) -> None:
        own = {n: self.of[w.parameter] for n, w in layer._weights.items() if w.parameter in self.of}
        if own:
            holders = {name: nn.ModuleDict({"adapter": adapter}) for name, adapter in own.items()}
            layer.adapted = nn.ModuleDict(holders)
            layer.adapted.register_load_state_dict_post_hook(_excuse_missing_keys)

    def set_rate(self, optimizer: Optimizer) -> None:
        """Those that share a group with other parameters move to one of their own."""
        own, given = set(self.parameters()), self._settings.adapter_lr
        for group in list(optimizer.param_groups):
            places = [parameter in own for parameter in group["params"]]
            shared = not all(places)
            rate = given
            if not given and shared and self._settings.rotates:
                # An optimizer that sets its own rate, as Adafactor can, has None.
                rate = ADAPTER_LR if group["lr"] is None else adapter_rate(float(group["lr"]))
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


def adapted_layers(model: nn.Module) -> dict[str, RotaryModule]:
    """By path, experts too. A layer that is mounted twice is here twice."""
    return {
        path: layer
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, RotaryModule) and layer.adapters()
    }


def stock_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """`named_parameters()`, without the adapters'."""
    own = {p for each in model.modules() if isinstance(each, Adapter) for p in each.parameters()}
    return {name: p for name, p in model.named_parameters() if p not in own}


def _members(group: Mapping[str, Any], wanted: list[bool]) -> dict[str, list[Any]]:
    keys = [key for key in ("params", "param_names") if key in group]
    return {k: [item for item, keep in zip(group[k], wanted, strict=True) if keep] for k in keys}


def _save_merged(model: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `save_pretrained`, because `from_pretrained` would drop the adapters' keys.

    `own` is what stood in for it before. Not every such method takes a `state_dict`.
    """
    if kwargs.get("state_dict") is not None:
        _merge(model, state := dict(kwargs["state_dict"]), "")
        kwargs["state_dict"] = state
    with model._register_state_dict_hook(_merge):
        return own(*args, **kwargs) if own else type(model).save_pretrained(model, *args, **kwargs)


def _restore_saver(model: Any, own: Any) -> None:
    vars(model).pop("save_pretrained", None)
    if own:
        model.save_pretrained = own


def _merge_for_outer_model(model: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
    """If a part of a model was rotated, we were never shown the whole, whose method it calls."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    if prefix and "save_pretrained" in callers:
        _merge(model, state, prefix)


def _merge(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any = None) -> None:
    for path, layer in adapted_layers(model).items():
        for name, adapter in layer.adapters().items():
            key = f"{prefix}{path}.{name}"
            keys = [f"{adapter_path(key, adapter.up.dim())}.{side}" for side in ("down", "up")]
            if keys[0] in state:
                state[key] = merged(state[key], adapter.layout, *map(state.pop, keys))


def _excuse_missing_keys(adapted: nn.Module, incompatible: Any) -> None:
    """A state dict from before experts had adapters is whole, while ours still add nothing."""
    own, missing = dict(adapted.named_parameters()), incompatible.missing_keys
    lacks_all = [key.rpartition(".adapted.")[2] for key in missing[-len(own) :]] == list(own)
    if lacks_all and not any(p.any() for name, p in own.items() if name.endswith(".up")):
        del missing[-len(own) :]
