"""The linear layer that can be frozen and activated, and what all rotary modules share."""

import hashlib
import itertools
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines.base import Cast, QuantizedWeight
from qrotary_bench.backends.fp8 import DelayedScaling
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.backends.quantizers import Int8Quantizer, MicroQuantizer
from qrotary_bench.backends.registry import as_backend, plain_options
from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.rotary.active_fp8 import fp8_linear
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.weights import ops
from qrotary_bench.rotary.weights.masters import MasterStore, replace_placeholder, set_placeholder
from qrotary_bench.rotary.weights.weight import Layout, RotaryWeight


class RotaryModule(nn.Module):
    """Replaces a module, and shares its Parameters, attributes and hooks.

    The original still computes while active. So whatever the original model must not get, such as
    quantized tensors, is held by a `RotaryWeight`.
    """

    _original: nn.Module

    def __init__(self, original: nn.Module, weights: dict[str, RotaryWeight]) -> None:
        super().__init__()
        vars(self).update(vars(original), _original=original)
        self._weights = weights

    @property
    def frozen(self) -> bool:
        return all(weight.frozen for weight in self._weights.values())

    def exported(self, attribute: str) -> Tensor:
        """Return the exact values of one of its Parameters, with any LoRA adapter merged."""
        weight, adapter = self._weights.get(attribute), self.adapters().get(attribute)
        values = weight.exact() if weight else self.get_parameter(attribute).detach()
        return values if adapter is None else adapter.merged_with(values)

    def adapters(self) -> dict[str, Any]:
        """Return its LoRA adapters, by the name of the Parameter that each is added to."""
        return {}

    def extra_repr(self) -> str:
        backend = next(iter(self._weights.values())).backend
        details = [self._original.extra_repr(), f"backend={backend.name}", f"frozen={self.frozen}"]
        return ", ".join(filter(None, details))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RotaryModule":
        for name, weight in self._weights.items():
            self._parameters[name] = weight.parameter
            if weight.frozen:  # Converting the placeholder itself would fill a whole matrix.
                replace_placeholder(weight.parameter, weight.parameter.new_zeros(()))
        try:
            super()._apply(fn, recurse)
        finally:
            for name, weight in self._weights.items():
                weight.parameter = getattr(self, name)
                if weight.frozen:
                    set_placeholder(weight.parameter, weight.shape, weight.name)
        for weight in self._weights.values():
            device = weight.parameter.device
            weight.set_packed([tuple(t.to(device) for t in part) for part in weight.packed])
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._weights.items():
            if weight.frozen and _is_for_trl_hash():
                destination[prefix + name] = _fingerprint(weight)
            elif weight.frozen and not weight.parameter.is_meta:
                destination[prefix + name] = weight.saved()

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        # torch's code checks keys and shapes, and loads the bias. It is kept from copying into a
        # placeholder, and from replacing a Parameter that the rotation and an optimizer hold.
        state, withheld = dict(state), {}
        for name, weight in self._weights.items():
            values = state.get(prefix + name)
            if isinstance(values, Tensor) and values.shape == weight.shape:
                weight.assign(state.pop(prefix + name))
                withheld[name], self._parameters[name] = weight.parameter, None
        try:
            metadata = {**metadata, "assign_to_params_buffers": False}
            super()._load_from_state_dict(state, prefix, metadata, *rest)
        finally:
            self._parameters.update(withheld)


def _is_for_trl_hash() -> bool:
    """Return whether TRL wants the state dict only to key its cache of reference log-probabilities.

    The master weights would fill the host's memory, and are the same under every backend.
    """
    hashing = (f for f, _ in traceback.walk_stack(None) if f.f_code.co_name == "hash_module")
    return any(frame.f_globals["__name__"].startswith("trl.") for frame in hashing)


def _fingerprint(weight: RotaryWeight) -> Tensor:
    """Return a small tensor that depends on everything that a frozen weight computes with."""
    digest = hashlib.sha256(repr((weight.backend.name, plain_options(weight.backend))).encode())
    for tensor in itertools.chain.from_iterable(weight.packed):
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)


def exported_values(model: nn.Module, name: str) -> Tensor:
    """Return one Parameter as it is exported, with any adapter merged, without loading others."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, RotaryModule):
        return module.exported(attribute)
    return model.get_parameter(name).detach()


def rotary_weights(model: nn.Module) -> list[RotaryWeight]:
    """Return the state of each Parameter that the model's layers quantize."""
    layers = (module for module in model.modules() if isinstance(module, RotaryModule))
    return list(dict.fromkeys(weight for layer in layers for weight in layer._weights.values()))


def original_module(module: nn.Module) -> nn.Module:
    """Return the module that a rotary one replaced. Any other is returned as it is."""
    return module._original if isinstance(module, RotaryModule) else module


def frozen_linear(x: Tensor, weight: RotaryWeight, part: int, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` with one part of a frozen weight, eagerly or under the compiler."""
    if not compat.is_compiling():
        return _eager_linear(x, weight, part, bias)
    # A graph cannot hold an amax window's state, and the compiled op always quantizes gradients.
    if weight.scaling[part] is not None or not quantizes_gradient(weight):
        return torch.compiler.disable(_eager_linear)(x, weight, part, bias)
    packed, shape = weight.packed[part], weight.shapes[part]
    return ops.compiled_linear(x, weight.backend_key, packed, shape, bias, ops.compute_dtype(x))


def _eager_linear(x: Tensor, weight: RotaryWeight, part: int, bias: Tensor | None) -> Tensor:
    return ops.linear(x, quantized_part(weight, part), bias, ops.compute_dtype(x))


def quantized_part(weight: RotaryWeight, part: int) -> ops.Weight:
    """Return one part of a frozen weight, ready for one eager call."""
    scaling = weight.scaling[part]
    if scaling is not None:
        scaling.input.recording = torch.is_grad_enabled()
    backend = weight.backend if quantizes_gradient(weight) else _UnquantizedGradient(weight.backend)
    return QuantizedWeight(backend, weight.packed[part], weight.shapes[part], scaling)


def quantizes_gradient(weight: RotaryWeight) -> bool:
    """Return False for a head whose format would quantize the logits' gradient too coarsely.

    That gradient is a few large values and a long tail of one sign. int8 or 4-bit codes would round
    the tail to zero, and MX's `floor` would clip the large values, which lie just under a power of
    two. Training would drift.
    """
    coarse = (Int8Quantizer, MicroQuantizer)
    return weight.layout.chunk_rows is None or not isinstance(weight.backend.quantizer, coarse)


class _UnquantizedGradient(NamedTuple):
    """The `LinearOps` of such a head: its backend's, with backward in floating point."""

    backend: Backend

    def cast(self, x: Tensor, dtype: torch.dtype, scaling: DelayedScaling | None) -> Tensor | Cast:
        return self.backend.cast(x, dtype, scaling)

    def linear(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.backend.linear(*args, **kwargs)

    def input_grad(self, grad: Tensor, packed: Packed, shape: Shape, scaling: object) -> Tensor:
        return grad @ self.backend.unpack(packed, shape, grad.dtype)


class RotaryLinear(RotaryModule):
    """A linear layer that is either active (dense, trainable) or frozen (quantized).

    Build one with `from_linear`. While it is frozen, `.weight` is a placeholder: read the values
    from `state_dict()`.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, original: nn.Module, weights: dict[str, RotaryWeight]) -> None:
        super().__init__(original, weights)
        shapes = weights["weight"].shapes
        self.out_features, self.in_features = sum(rows for rows, _ in shapes), shapes[0][1]
        self._trains_bias = self.bias is not None and self.bias.requires_grad

    @classmethod
    def from_linear(
        cls,
        linear: nn.Module,
        backend: object,
        *,
        master: str = "auto",
        active_precision: str = "full",
    ) -> "RotaryLinear":
        """Adopt the Parameters of an `nn.Linear` or a GPT-2 `Conv1D`. The layer starts active.

        `backend` is a name, or an object with `pack` and `unpack`. The other options are those of
        `rotate`.
        """
        RotationSettings(master=master, active_precision=active_precision)  # Validates them.
        layout = plain_layout(linear)
        if layout is None:
            raise InputError(
                f"{type(linear).__name__} is not a plain linear layer. Give an nn.Linear, or a "
                "subclass or Conv1D that computes the same."
            )
        weight = RotaryWeight(
            "weight",
            linear.get_parameter("weight"),
            layout,
            as_backend(backend),
            MasterStore(master),
            active_fp8=active_precision == "fp8",
        )
        return cls(linear, {"weight": weight})

    @property
    def computes_by_token(self) -> bool:
        """Whether no scale spans the tokens, as one does in an active FP8 layer's backward."""
        weight = self._weights["weight"]
        return weight.backend.computes_by_token and not weight.active_fp8

    def freeze(self) -> None:
        """Store the master weights, quantize, and stop training. A failure changes nothing."""
        weight = self._weights["weight"]
        if not weight.frozen:
            weight.commit(weight.prepare())
        if self.bias is not None:
            self.bias.requires_grad_(False).grad = None

    def activate(self) -> None:
        """Load the master weights, and train again."""
        self._weights["weight"].activate()
        if self.bias is not None:
            self.bias.requires_grad_(self._trains_bias)

    def forward(self, input: Tensor) -> Tensor:
        weight = self._weights["weight"]
        if weight.frozen:
            weight = weight.coarse or weight
            if len(weight.shapes) == 1:
                return frozen_linear(input, weight, 0, self._parameters.get("bias"))
            parts = [frozen_linear(input, weight, part) for part in range(len(weight.shapes))]
            out = torch.cat(parts, dim=-1)
            return out if self.bias is None else out + self.bias.to(out.dtype)
        compiling = compat.is_compiling()
        if weight.input_moments is not None:  # A Hessian is state, which a graph cannot hold.
            observe = weight.input_moments.observe
            (torch.compiler.disable(observe) if compiling else observe)(input)
        if not weight.active_fp8 or not input.numel():
            return self._original.forward(input)
        x = input.reshape(-1, input.shape[-1])
        matrix = self.weight.t() if weight.layout.transposed else self.weight
        dtype, engine = ops.compute_dtype(input), weight.backend.engine
        out = fp8_linear(x, matrix, self.bias, dtype, engine, self._saves_input(), compiling)
        return out.view(*input.shape[:-1], self.out_features)

    def _saves_input(self) -> bool:
        """Return whether something else in this layer keeps the input for backward."""
        return False


def linear_layout(module: nn.Module) -> Layout | None:
    """Return how a module stores its weight, or None if it does not look like a linear layer."""
    weight = module._parameters.get("weight")
    if weight is None or isinstance(weight, nn.UninitializedParameter) or weight.dim() != 2:
        return None
    if isinstance(module, nn.Linear):
        return Layout()
    return Layout(transposed=True) if type(module).__name__ == "Conv1D" else None


def plain_layout(module: nn.Module) -> Layout | None:
    """Return the layout of a linear layer, or None if it computes more, as some routers do."""
    layout = linear_layout(module)
    return layout if layout and computes_linear(module, layout) else None


def computes_linear(module: nn.Module, layout: Layout) -> bool:
    """Check on a small matrix whether a subclass's forward (Falcon's, a router's) is `F.linear`."""
    if "forward" in vars(module) or set(module._parameters) - {"weight", "bias"}:
        return False
    if type(module).forward is nn.Linear.forward:
        return True
    values = torch.arange(50.0, device="cpu").sin()
    x, matrix, bias = values[:10].view(2, 5), values[10:45].view(7, 5), values[43:]
    has_bias = module._parameters.get("bias") is not None
    probe: Any = type(module).__new__(type(module))
    parameters = {"weight": matrix.t() if layout.transposed else matrix}
    vars(probe).update(
        vars(module), nf=7, _parameters={**parameters, "bias": bias if has_bias else None}
    )
    try:
        with torch.random.fork_rng(devices=[]):
            return torch.allclose(probe.forward(x), F.linear(x, matrix, probe.bias), atol=1e-5)
    except Exception:
        return False
