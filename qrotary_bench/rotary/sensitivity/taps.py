"""Gauges put into a stock model, wherever a rotary model of the same shape has a packed matrix."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qrotary_bench.machine import compat
from qrotary_bench.rotary.layers.embedding import RotaryEmbedding
from qrotary_bench.rotary.layers.experts import RotaryExperts
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.sensitivity.gauge import Gauge


def tapped(stock: nn.Module, rotary: RotaryModel) -> list[Gauge]:
    """Backward through `stock` then feeds a gauge for each of `rotary`'s frozen, lossy matrices."""
    gauges = {p: Gauge(w) for p, w in rotary.weights.items() if not w.backend.lossless}
    for mount in {mount.module: mount for mount in rotary.plan.mounts}.values():
        own = {n: gauges[p] for n, p in mount.module.named_parameters(recurse=False) if p in gauges}
        module, ours = stock.get_submodule(mount.path), rotary.model.get_submodule(mount.path)
        if own and isinstance(ours, RotaryExperts):
            module.forward = ours.forward_with(functools.partial(_expert, module, ours, own))
        elif own and isinstance(ours, RotaryEmbedding):
            hook = functools.partial(_embedding, own["weight"], ours)
            module.register_forward_hook(hook, with_kwargs=True)
        elif own:
            hook = functools.partial(_linear, own["weight"])
            module.register_forward_hook(hook, with_kwargs=True)
    return list(gauges.values())


class _Tap(torch.autograd.Function):
    """Passes `out` on, and calls `measure` in backward. Checkpointing drops what it saves."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, measure: Any, anchor: Tensor, *saved: Tensor) -> Tensor:
        ctx.measure = measure
        ctx.save_for_backward(*saved)
        return out.clone()  # The model may change it in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if grad.numel():
            with compat.without_autocast():
                ctx.measure(grad, *saved)
        return grad, None, None, *[None] * len(saved)


def _tap(out: Tensor, measure: Callable[..., None], *saved: Tensor) -> Tensor:
    # No Parameter takes a gradient, so without the anchor backward would not come here.
    anchor = torch.zeros((), requires_grad=True)
    return _Tap.apply(out, measure, anchor, *(tensor.detach() for tensor in saved))


def _linear(gauge: Gauge, module: Any, args: Any, kwargs: dict[str, Any], out: Tensor) -> Tensor:
    def measure(grad: Tensor, x: Tensor, exact: Tensor) -> None:
        gauge.products(x, grad, gauge.weight.layout.split(exact))

    return _tap(out, measure, (*args, *kwargs.values())[0], module.weight)


def _embedding(
    gauge: Gauge, ours: nn.Module, module: Any, args: Any, kwargs: dict[str, Any], out: Tensor
) -> Tensor:
    change = ours((*args, *kwargs.values())[0]) - out
    return _tap(out, lambda grad, change: gauge.looked_up(change, grad), change)


def _expert(
    module: nn.Module, ours: RotaryExperts, gauges: dict[str, Gauge], x: Tensor, name: str, e: int
) -> Tensor:
    def measure(grad: Tensor, x: Tensor, exact: Tensor) -> None:
        gauges[name].products(x, grad, [exact], first=e)

    exact, biases = (
        ours.layout.split(getattr(module, name))[e],
        getattr(module, f"{name}_bias", None),
    )
    out = F.linear(x, exact, None if biases is None else biases[e])
    return _tap(out, measure, x, exact) if name in gauges else out
