"""How gradients become an update: the optimizers, the learning rate and fp16 loss scaling."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.backends.fp8 import E4M3
from qrotary_bench.errors import NonFiniteError, UnavailableError
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import import_unavailable_reason
from qrotary_bench.machine.distributed import local
from qrotary_bench.options import shared_fields
from qrotary_bench.rotary.weights.gradients import Fp8Gradient, ScaledTensor

GROWTH_STEPS = 500  # The loss scale doubles after this many steps without an overflow.


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateSettings:
    optimizer: str
    lr: float
    weight_decay: float = 0.0
    clip: float = 0.0  # The maximum gradient norm, or 0 for no clipping.
    warmup_steps: int = 0
    schedule: str = "constant"
    steps: int | None = None  # Where a decaying schedule ends.

    @classmethod
    def of(cls, settings: Any, lr: float) -> "UpdateSettings":
        given = {k: v for k, v in shared_fields(settings, cls).items() if v is not None}
        return cls(**{**given, "lr": lr})

    def lr_at(self, steps_done: int) -> float:
        """Return the next step's learning rate, never 0: an active period may be a single step."""
        if steps_done < self.warmup_steps:
            return self.lr * ((steps_done + 1) / self.warmup_steps)
        if self.schedule == "constant" or self.steps is None:
            return self.lr
        done = (steps_done - self.warmup_steps) / max(1, self.steps - self.warmup_steps)
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.lr * left


def make_optimizer(
    name: str, parameters: list[nn.Parameter], lr: float, weight_decay: float
) -> torch.optim.Optimizer:
    """Build the optimizer that `--optimizer` names. Biases and norms get no weight decay."""
    groups: list[Any] = parameters
    if weight_decay:
        matrices = {"params": [p for p in parameters if p.dim() > 1], "weight_decay": weight_decay}
        groups = [matrices, {"params": [p for p in parameters if p.dim() <= 1]}]
    if name == "adamw-fp8":
        return AdamWFp8(groups, lr)
    if name == "adamw-8bit":
        if reason := import_unavailable_reason("bitsandbytes"):
            raise UnavailableError(f"adamw-8bit cannot run: {reason}")
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, lr, weight_decay=0.0)
    fused = parameters[0].is_cuda or compat.HAS_FUSED_CPU_ADAMW
    return torch.optim.AdamW(groups, lr, weight_decay=0.0, fused=fused)


def record_lr_factors(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Store each group's ratio to `lr`, so that `set_lr` keeps LoRA's in proportion."""
    for group in optimizer.param_groups:
        group["lr_factor"] = group["lr"] / lr


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_factor", 1)


def initial_loss_scale(num_terms: float) -> float:
    """Return a loss scale for a mean of `num_terms`, whose gradient falls as their square root.

    torch's 65,536 overflows on pretrained models, and a short run would skip many of its steps.
    """
    return 2.0 ** round(math.log2(64 * math.sqrt(num_terms)))


@dataclasses.dataclass
class LossScale:
    """The factor on the loss that keeps fp16 gradients from underflowing. Checkpoints store it.

    It follows torch's `GradScaler`, which we cannot use: that misses FP8 gradients and BAdam's.
    """

    value: float = 0.0  # A power of two, so that scaling is exact. The first step sets it.
    good_steps: int = 0  # Steps since the value last changed.

    def current(self, num_terms: float) -> float:
        return self.value or initial_loss_scale(num_terms)

    def update(self, used: float, overflowed: bool) -> None:
        if overflowed and used <= 1:
            raise NonFiniteError(
                "fp16 overflows even at a loss scale of 1. Lower --lr, or if this model's values "
                "exceed fp16's range, use --compute-dtype bf16 or fp32."
            )
        self.value, self.good_steps = (used / 2, 0) if overflowed else (used, self.good_steps + 1)
        if self.good_steps == GROWTH_STEPS:
            self.value, self.good_steps = 2 * used, 0


class AdamWFp8(torch.optim.Optimizer):
    """AdamW with 3 bytes of state a weight, as in MS-AMP's O2: moments in E4M3 and scaled fp16.

    Each step computes in fp32, a tensor at a time, and quantizes the moments only to store them.
    FP8 active layers leave their gradients in `parameter.fp8_grad`, as E4M3, instead of `.grad`.
    """

    def __init__(
        self, params: Iterable[nn.Parameter], lr: float, weight_decay: float = 0.0
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": (0.9, 0.999), "eps": 1e-8}
        super().__init__(params, defaults)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.fp8_grad = Fp8Gradient()

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                # BAdam puts its own copies in the groups, and they lack the attribute.
                fp8_grad = getattr(parameter, "fp8_grad", None)
                grad = fp8_grad.take(local(parameter.grad)) if fp8_grad else local(parameter.grad)
                if grad is not None and grad.numel():
                    self._update(parameter, grad.float(), group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                if fp8_grad := getattr(parameter, "fp8_grad", None):
                    fp8_grad.total = None

    def _update(self, parameter: nn.Parameter, grad: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        step = state["step"] = state.get("step", 0) + 1
        first = _load_moment(state, "exp_avg", grad).lerp_(grad, 1 - beta1)
        second = (
            _load_moment(state, "exp_avg_sq", grad)
            .mul_(beta2)
            .addcmul_(grad, grad, value=1 - beta2)
        )
        for key, values, dtype in (("exp_avg", first, E4M3), ("exp_avg_sq", second, torch.float16)):
            state[key], state[f"{key}_inverse"] = ScaledTensor.of(values, dtype)
        denominator = second.div_(1 - beta2**step).sqrt_().add_(group["eps"])
        values = local(parameter).mul_(1 - group["lr"] * group["weight_decay"])
        values.addcdiv_(first, denominator, value=-group["lr"] / (1 - beta1**step))


def _load_moment(state: dict[str, Any], key: str, like: Tensor) -> Tensor:
    if key not in state:
        return torch.zeros_like(like)
    return ScaledTensor(state[key], state[f"{key}_inverse"]).dequantize()
