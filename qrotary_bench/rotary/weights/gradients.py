"""Gradients wherever they are held: in `.grad`, or as E4M3 for the FP8 optimizer."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from qrotary_bench.backends.packed import amax
from qrotary_bench.machine.processes.ranks import Ranks
from qrotary_bench.rotary.weights.scaled import PackedGrad


def has_gradient(parameter: nn.Parameter) -> bool:
    return parameter.grad is not None or _packed(parameter) is not None


def gradient(parameter: nn.Parameter) -> Tensor:
    """Zeros if there is none. Hand a changed one to `set_gradient`."""
    packed = _packed(parameter)
    if packed is None or packed.total is None:
        return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    values = packed.total.values()
    return values if parameter.grad is None else values.add_(parameter.grad)


def set_gradient(parameter: nn.Parameter, values: Tensor) -> None:
    if (packed := _packed(parameter)) is None:
        parameter.grad = values
    else:
        parameter.grad = packed.total = None
        packed.add(values)


def drop_gradient(parameter: nn.Parameter) -> None:
    parameter.grad = None
    if packed := _packed(parameter):
        packed.total = None


def clip_gradients(parameters: Iterable[nn.Parameter], limit: float, scale: float = 1.0) -> None:
    """As `clip_grad_norm_`, with at most one packed gradient unpacked at a time.

    They are `scale` times their true values, and stay so.
    """
    holders = list(filter(has_gradient, parameters))
    norm = torch.stack([gradient(parameter).norm() for parameter in holders]).norm() / scale
    scale_gradients(holders, (limit / (norm + 1e-6)).clamp(max=1.0))


def are_finite(parameters: Iterable[nn.Parameter]) -> bool:
    """It waits for the device once."""
    ends = [amax(gradient(parameter)) for parameter in filter(has_gradient, parameters)]
    return not ends or bool(torch.stack(ends).isfinite().all())


def zero_gradients(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in filter(has_gradient, parameters):
        set_gradient(parameter, gradient(parameter).zero_())


def scale_gradients(parameters: Iterable[nn.Parameter], factor: Tensor | float) -> None:
    """torch's own clipping and unscaling see only `.grad`."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(factor)
        if (packed := _packed(parameter)) and packed.total:
            packed.total.inverse.mul_(factor)


def add_across_ranks(parameters: Sequence[nn.Parameter], ranks: Ranks, weight: float = 1.0) -> None:
    """Each gradient becomes the sum over the ranks of `weight` times their own."""
    if ranks.count == 1:
        return
    active = [parameter for parameter in parameters if parameter.requires_grad]
    # A branch that only some ranks took has a gradient on only some.
    for parameter, used in zip(active, ranks.sum(*map(has_gradient, active)), strict=True):
        if used:
            values = gradient(parameter).contiguous()
            # A rank with no tokens has a mean loss of NaN, and no say.
            values = values.mul_(weight) if weight else values.zero_()
            ranks.add_(values)
            set_gradient(parameter, values)


def held_gradients(parameter: nn.Parameter) -> list[Tensor]:
    """The tensors that its gradient is stored in."""
    packed = _packed(parameter)
    stored = [*packed.total] if packed and packed.total else []
    return stored if parameter.grad is None else [*stored, parameter.grad]


def _packed(parameter: nn.Parameter) -> PackedGrad | None:
    packed = getattr(parameter, "packed_grad", None)
    return packed if packed and packed.total else None
