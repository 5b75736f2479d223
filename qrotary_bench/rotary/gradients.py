"""Gradients wherever they are held: in `.grad`, or as E4M3 for the FP8 optimizer."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from qrotary_bench.rotary.active_fp8 import PackedGrad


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


def clip_gradients(parameters: Iterable[nn.Parameter], limit: float) -> None:
    """As `clip_grad_norm_`, with at most one packed gradient unpacked at a time."""
    holders = list(filter(has_gradient, parameters))
    norm = torch.stack([gradient(parameter).norm() for parameter in holders]).norm()
    factor = (limit / (norm + 1e-6)).clamp(max=1.0)
    for parameter in holders:
        if parameter.grad is not None:
            parameter.grad.mul_(factor)
        if (packed := _packed(parameter)) and packed.total:
            packed.total.inverse.mul_(factor)


def _packed(parameter: nn.Parameter) -> PackedGrad | None:
    packed = getattr(parameter, "packed_grad", None)
    return packed if packed and packed.total else None
