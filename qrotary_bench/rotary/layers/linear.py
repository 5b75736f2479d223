"""The linear layer that can be frozen and activated."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qrotary_bench.backends.registry import as_backend
from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.rotary.layers.active_fp8 import multiply_fp8
from qrotary_bench.rotary.layers.module import RotaryModule
from qrotary_bench.rotary.settings import RotationSettings
from qrotary_bench.rotary.weights.dispatch import frozen_linear
from qrotary_bench.rotary.weights.frozen_op import compute_dtype
from qrotary_bench.rotary.weights.layout import Layout
from qrotary_bench.rotary.weights.masters import MasterStore
from qrotary_bench.rotary.weights.weight import RotaryWeight


class RotaryLinear(RotaryModule):
    """A linear layer that is either active (dense, trainable) or frozen (packed).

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
        backend: Any,
        *,
        master: str = "auto",
        active_precision: str = "full",
    ) -> "RotaryLinear":
        """Adopt the Parameters of an `nn.Linear` or a GPT-2 `Conv1D`. The layer starts active.

        `backend` is a name or an instance. The other options are those of `rotate`.
        """
        RotationSettings(master=master, active_precision=active_precision)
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

    def freeze(self) -> None:
        """Store the master, pack the weight and stop training. A failure changes nothing."""
        weight = self._weights["weight"]
        if not weight.frozen:
            weight.commit(weight.prepare())
        if self.bias is not None:
            self.bias.requires_grad_(False).grad = None

    def activate(self) -> None:
        """Load the master and train again."""
        self._weights["weight"].activate()
        if self.bias is not None:
            self.bias.requires_grad_(self._trains_bias)

    def forward(self, input: Tensor) -> Tensor:
        weight = self._weights["weight"]
        if weight.frozen:
            weight = weight.widened or weight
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
        x, matrix = input.reshape(-1, input.shape[-1]), self.weight
        options = compute_dtype(input), weight.backend.engine, self._saves_input(), compiling
        out = multiply_fp8(
            x, matrix.t() if weight.layout.transposed else matrix, self.bias, *options
        )
        return out.view(*input.shape[:-1], self.out_features)

    def _saves_input(self) -> bool:
        """Whether something else in this layer keeps the input for backward."""
        return False


def linear_layout(module: nn.Module) -> Layout | None:
    """How a module that looks like a linear layer stores its weight."""
    weight = module._parameters.get("weight")
    if weight is None or isinstance(weight, nn.UninitializedParameter) or weight.dim() != 2:
        return None
    if isinstance(module, nn.Linear):
        return Layout()
    return Layout(transposed=True) if type(module).__name__ == "Conv1D" else None


def plain_layout(module: nn.Module) -> Layout | None:
    """That of a linear layer which computes nothing else. Some routers do."""
    layout = linear_layout(module)
    return layout if layout and computes_linear(module, layout) else None


def computes_linear(module: nn.Module, layout: Layout) -> bool:
    """Subclasses (Falcon's, some routers) have their own forward, so try it on a small matrix."""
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
