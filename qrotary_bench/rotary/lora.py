"""LoRA adapters: the layer that has one, and adding them to a model and merging them."""

import contextlib
import functools
import math
import traceback
import warnings
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.rotary.layers import RotaryExperts
from qrotary_bench.rotary.linear import RotaryLinear, RotaryModule, quantized_part
from qrotary_bench.rotary.schedule import (
    ADAPTER_LR,
    ADAPTER_SCALE,
    RotationSettings,
    default_adapter_lr,
)
from qrotary_bench.rotary.weights.lora_ops import (
    adapted_fp8_linear,
    adapted_linear,
    reads_fp8_codes,
    shared_down,
)
from qrotary_bench.rotary.weights.ops import compute_dtype
from qrotary_bench.rotary.weights.weight import Layout, RotaryWeight

NO_EXPERT_DROPOUT = "As in PEFT, the LoRA adapters of experts take no dropout."


class Adapter(nn.Module):
    """Adds `scale * up @ down` to an (out, in) matrix. It is initialized as PEFT's LoRA is.

    For a tensor of experts, each factor has a first axis with a matrix for each. The initial values
    depend on the seed and the weight's name alone, so every rank draws the same.
    """

    def __init__(self, weight: RotaryWeight, settings: RotationSettings) -> None:
        super().__init__()
        rank, seed = settings.adapter_rank or 0, settings.seed
        self.alpha = settings.adapter_alpha or ADAPTER_SCALE * rank
        self.scale = self.alpha / rank
        like, experts, (outputs, inputs) = weight.parameter, weight.shape[:-2], weight.shapes[0]
        dtype = torch.promote_types(like.dtype, torch.float32)  # 16 bits would lose the updates.
        initial = init_down(weight.name, math.prod(experts) * rank, inputs, seed)
        self.down = nn.Parameter(initial.view(*experts, rank, inputs).to(like.device, dtype))
        self.up = nn.Parameter(self.down.new_zeros(*experts, outputs, rank))
        self.layout = weight.layout
        # A module, so that whatever turns a model's dropout off, as TRL does for DPO, finds it.
        self.dropout = nn.Dropout(0.0 if experts else settings.adapter_dropout or 0.0)

    @property
    def rank(self) -> int:
        return self.up.shape[-1]

    def merged_with(self, values: Tensor) -> Tensor:
        return merge_adapter(values, self.layout, self.down, self.up, self.scale)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha:g}"


def init_down(name: str, rank: int, inputs: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}:{name}".encode()))
    values = torch.empty(rank, inputs, dtype=torch.float32, device="cpu")
    return values.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)


class AdaptedLinear(RotaryLinear):
    """Computes as a plain `RotaryLinear` until its adapter is mounted."""

    adapter: Adapter
    # The adapters of the layers that are expected to read the same input, and the index of its own.
    siblings: tuple[tuple[Adapter, ...], int]

    def forward(self, input: Tensor) -> Tensor:
        adapter: Any = self._modules.get("adapter")
        if adapter is None:
            return super().forward(input)
        weight, dtype = self._weights["weight"], compute_dtype(input)
        bias, compiling = self._parameters.get("bias"), compat.is_compiling()
        up, scale = adapter.up, adapter.scale
        dropout = adapter.dropout.p if self.training else 0.0  # Then it has an input of its own.
        if weight.frozen and not compiling and not dropout:
            matrix = quantized_part(weight, 0)
            return adapted_linear(input, matrix, bias, adapter.down, up, scale, dtype)
        adapters, index = self.siblings
        downs: list[Tensor] = [each.down for each in adapters]
        shares_cast = weight.frozen and input.numel() and not dropout
        if shares_cast and reads_fp8_codes(weight.backend_key, input.device):
            stored = weight.backend_key, weight.packed[0], weight.shapes[0]
            return adapted_fp8_linear(input, *stored, bias, downs, index, up, scale, dtype)
        # One cast for both matmuls, or autocast would have each save a copy of its own.
        x = input.reshape(-1, input.shape[-1]).to(dtype)
        if compiling and not dropout:
            inner = shared_down(input, downs, index, scale, dtype)
        else:
            kept = nn.functional.dropout(x, dropout) if dropout else x
            inner = (kept @ adapter.down.to(dtype).t()) * scale
        out = super().forward(x).addmm_(inner, up.to(dtype).t())
        return out.view(*input.shape[:-1], self.out_features)

    def adapters(self) -> dict[str, Any]:
        return {"weight": self.adapter} if "adapter" in self._modules else {}

    def _saves_input(self) -> bool:
        return "adapter" in self._modules and not self.adapter.dropout.p


def _guess_siblings(parent: nn.Module) -> list[list[AdaptedLinear]]:
    """Group a module's adapted layers by the input that they most likely read.

    Siblings have one width and one format. The last layer is the output projection, and stands
    alone. A wrong guess only costs time.
    """
    layers = [child for child in parent.children() if isinstance(child, AdaptedLinear)]
    groups: dict[tuple[int, str, bool], list[AdaptedLinear]] = {}
    for layer in layers:
        kind = layer.in_features, layer._weights["weight"].backend_key, layer is layers[-1]
        groups.setdefault(kind, []).append(layer)
    return list(groups.values())


def merge_adapter(values: Tensor, layout: Layout, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Return `values + scale * up @ down` as a new tensor, laid out as `values` is."""
    factors = (down.mT, up.mT) if layout.transposed else (up, down)
    left, right = (factor.detach().to(values.device) for factor in factors)
    add = torch.baddbmm if values.dim() == 3 else torch.addmm
    with compat.without_autocast():
        return add(values.to(left.dtype), left, right, alpha=scale).to(values.dtype)


def peft_factors(layer: Any, layout: Layout, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Convert the factors to PEFT's `lora_A` and `lora_B`, which hold experts side by side."""
    if down.dim() == 2:
        return down, up
    if layout.transposed != getattr(layer, "is_transposed", False):  # PEFT goes by that alone.
        down, up = up.mT, down.mT
    return down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)


def adapter_path(name: str, dims: int) -> str:
    """Return the module path of the adapter of the Parameter with that name and so many axes."""
    path, _, attribute = name.rpartition(".")
    return f"{path}.adapted.{attribute}.adapter" if dims == 3 else f"{path}.adapter"


class Adapters:
    """A model's LoRA adapters, one for each of `weights`. Layers that share a weight share one."""

    def __init__(self, weights: Collection[RotaryWeight], settings: RotationSettings) -> None:
        self._settings = settings
        self.by_parameter = {weight.parameter: Adapter(weight, settings) for weight in weights}
        self._removed: set[nn.Parameter] = set()
        if settings.adapter_dropout and self.experts:
            warnings.warn(NO_EXPERT_DROPOUT, stacklevel=4)

    @property
    def experts(self) -> list[nn.Parameter]:
        """The tensors of experts that have adapters."""
        return [
            parameter for parameter, adapter in self.by_parameter.items() if adapter.up.dim() == 3
        ]

    def parameters(self) -> list[nn.Parameter]:
        return [
            parameter
            for adapter in self.by_parameter.values()
            for parameter in adapter.parameters()
        ]

    def mount(self, model: Any, undo: contextlib.ExitStack) -> None:
        if not self.by_parameter:
            return
        for layer in list(model.modules()):
            if isinstance(layer, AdaptedLinear):
                layer.adapter = self.by_parameter[layer.weight]
                undo.callback(delattr, layer, "adapter")
            elif isinstance(layer, RotaryExperts):
                self._mount_on_experts(layer)
                undo.callback(layer._modules.pop, "adapted", None)
        for group in (group for parent in model.modules() for group in _guess_siblings(parent)):
            for index, layer in enumerate(group):
                layer.siblings = tuple(each.adapter for each in group), index
        for saver in (module for module in model.modules() if hasattr(module, "save_pretrained")):
            previous = vars(saver).get("save_pretrained")
            saver.save_pretrained = functools.partial(_save_merged, saver, previous)
            undo.callback(_restore_saver, saver, previous)
        undo.callback(model._register_state_dict_hook(_merge_for_outer_model).remove)

    def remove_from_experts(self, model: nn.Module) -> set[nn.Parameter]:
        """Remove the experts' adapters, and return their Parameters, which optimizers must drop."""
        for parameter in self.experts:
            self._removed.update(
                self.by_parameter.pop(parameter).requires_grad_(False).parameters()
            )
        for layer in [module for module in model.modules() if isinstance(module, RotaryExperts)]:
            layer._modules.pop("adapted", None)
        return self._removed

    def drop_removed(self, optimizer: Optimizer) -> None:
        """Take the adapters that were removed out of an optimizer's groups and state."""
        for group in optimizer.param_groups if self._removed else ():
            group.update(_select(group, [p not in self._removed for p in group["params"]]))
        for parameter in self._removed:
            optimizer.state.pop(parameter, None)

    def _mount_on_experts(self, layer: RotaryExperts) -> None:
        adapters = {
            name: self.by_parameter.get(weight.parameter) for name, weight in layer._weights.items()
        }
        holders = {name: nn.ModuleDict({"adapter": a}) for name, a in adapters.items() if a}
        if holders:
            layer.adapted = nn.ModuleDict(holders)
            layer.adapted.register_load_state_dict_post_hook(_excuse_missing_keys)

    def set_learning_rate(self, optimizer: Optimizer) -> None:
        """Give the adapters their learning rate, moving them out of any group that they share."""
        parameters, given = set(self.parameters()), self._settings.adapter_lr
        for group in list(optimizer.param_groups):
            is_adapter = [parameter in parameters for parameter in group["params"]]
            shared = not all(is_adapter)
            lr = given
            if not given and shared and self._settings.mode.rotates:
                # An optimizer that sets its own learning rate, as Adafactor can, has None.
                lr = ADAPTER_LR if group["lr"] is None else default_adapter_lr(float(group["lr"]))
            if not any(is_adapter) or lr is None:
                continue
            if not shared and lr == group.get("initial_lr", group["lr"]):
                continue
            if "initial_lr" in group:
                raise InputError(
                    f"The LoRA adapters need a learning rate of {lr:g}, but this optimizer has a "
                    "scheduler already. Call rotation.attach(optimizer) before you create one."
                )
            if shared:
                optimizer.param_groups.append({**group, **_select(group, is_adapter), "lr": lr})
                group.update(_select(group, [not flag for flag in is_adapter]))
            else:
                group["lr"] = lr


def adapted_layers(model: nn.Module) -> dict[str, RotaryModule]:
    """Return the layers that have adapters, by path. One with two paths is listed twice."""
    return {
        path: layer
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, RotaryModule) and layer.adapters()
    }


def base_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return `named_parameters()` without those of the adapters."""
    lora = {p for each in model.modules() if isinstance(each, Adapter) for p in each.parameters()}
    return {name: p for name, p in model.named_parameters() if p not in lora}


def _select(group: Mapping[str, Any], wanted: list[bool]) -> dict[str, list[Any]]:
    keys = [key for key in ("params", "param_names") if key in group]
    return {k: [item for item, keep in zip(group[k], wanted, strict=True) if keep] for k in keys}


def _save_merged(model: Any, previous: Any, *args: Any, **kwargs: Any) -> Any:
    """Replace `save_pretrained`, because `from_pretrained` would drop the adapters' keys.

    `previous` is any earlier replacement. Not every such method takes a `state_dict`.
    """
    if kwargs.get("state_dict") is not None:
        _merge(model, state := dict(kwargs["state_dict"]), "")
        kwargs["state_dict"] = state
    save = previous or functools.partial(type(model).save_pretrained, model)
    with model._register_state_dict_hook(_merge):
        return save(*args, **kwargs)


def _restore_saver(model: Any, previous: Any) -> None:
    vars(model).pop("save_pretrained", None)
    if previous:
        model.save_pretrained = previous


def _merge_for_outer_model(model: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
    """Merge when a model around the rotated one is saved, whose method we could not replace."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    if prefix and "save_pretrained" in callers:
        _merge(model, state, prefix)


def _merge(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any = None) -> None:
    for path, layer in adapted_layers(model).items():
        for name, adapter in layer.adapters().items():
            key = f"{prefix}{path}.{name}"
            keys = [f"{adapter_path(key, adapter.up.dim())}.{side}" for side in ("down", "up")]
            if keys[0] in state:
                down, up = map(state.pop, keys)
                state[key] = merge_adapter(state[key], adapter.layout, down, up, adapter.scale)


def _excuse_missing_keys(adapted: nn.Module, incompatible: Any) -> None:
    """Accept a state dict with no adapters on its experts, while ours still add nothing."""
    named, missing = dict(adapted.named_parameters()), incompatible.missing_keys
    lacks_all = [key.rpartition(".adapted.")[2] for key in missing[-len(named) :]] == list(named)
    if lacks_all and not any(p.any() for name, p in named.items() if name.endswith(".up")):
        del missing[-len(named) :]
