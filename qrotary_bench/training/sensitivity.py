"""How much quantizing each matrix moves the loss, measured by hooks in the unquantized model."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qrotary_bench.backends.engines.base import QuantizedWeight
from qrotary_bench.backends.fp8 import E4M3, AmaxWindow, Fp8Quantizer, advance_together
from qrotary_bench.backends.quantizers import Int8Quantizer, LlmInt8Quantizer, MicroQuantizer
from qrotary_bench.machine import compat
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.rotary.layers import RotaryEmbedding, RotaryExperts
from qrotary_bench.rotary.linear import quantizes_gradient
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.weights.weight import RotaryWeight
from qrotary_bench.training.tasks.base import Loss, Task

# How many of an operand's values a format rounds to zero, or clamps.

# A scale that maps the maximum onto the largest value may overshoot by fp32's own rounding.
_OVERSHOOT = 1 + 2**-20


class Lost(NamedTuple):
    """Counts. A zero can do neither, so it is not among the `values`."""

    values: int
    underflow: int
    saturation: int


def lost_inputs(x: Tensor, weight: QuantizedWeight) -> Lost | None:
    """For a 2-D fp32 `x`, by the format's reference rounding. None if it rounds no input."""
    quantizer = weight.backend.quantizer
    if isinstance(quantizer, Fp8Quantizer):
        return _fp8(x, quantizer, E4M3, weight.input_window)
    if isinstance(quantizer, Int8Quantizer):
        return _int8(x, quantizer, x.new_ones(x.shape[1]))
    if isinstance(quantizer, LlmInt8Quantizer):
        return _counted(x, quantizer.fake_quantize(x) == 0)
    return _micro(x, quantizer) if isinstance(quantizer, MicroQuantizer) else None


def lost_gradients(grad: Tensor, weight: QuantizedWeight) -> Lost | None:
    """The same for the gradient of the output, into which a scale per row goes first."""
    quantizer = weight.backend.quantizer
    if isinstance(quantizer, Fp8Quantizer):
        values = grad * weight.packed[1] if quantizer.granularity == "row" else grad
        return _fp8(values, quantizer, quantizer.grad_dtype, weight.grad_window)
    if isinstance(quantizer, Int8Quantizer):
        return _int8(grad, quantizer, weight.packed[1])
    return _micro(grad, quantizer) if isinstance(quantizer, MicroQuantizer) else None


def _fp8(x: Tensor, quantizer: Fp8Quantizer, dtype: torch.dtype, window: AmaxWindow | None) -> Lost:
    info, sizes = torch.finfo(dtype), (x * quantizer.scale(x, dtype, window)).abs_()
    least = torch.ones((), dtype=torch.uint8).view(dtype).item()
    return _counted(x, sizes <= least / 2, sizes > info.max * _OVERSHOOT)


def _micro(x: Tensor, quantizer: MicroQuantizer) -> Lost:
    sizes = quantizer.scaled_magnitudes(x)
    least = quantizer.micro.min_normal / 2**quantizer.micro.mantissa
    return _counted(x, sizes <= least / 2, sizes > quantizer.micro.max_value * _OVERSHOOT)


def _int8(x: Tensor, quantizer: Int8Quantizer, factors: Tensor) -> Lost:
    levels, _, wide, _ = quantizer.quantize(x, factors)
    return _counted(x, (levels == 0).index_fill_(1, wide, False))


def _counted(x: Tensor, zero: Tensor, clamped: Tensor | None = None) -> Lost:
    """Without `clamped`, the scale is the maximum's, which no value exceeds."""
    saturation = 0 if clamped is None else int(clamped.count_nonzero())
    return Lost(int(x.count_nonzero()), int(zero.logical_and_(x).count_nonzero()), saturation)


# One packed matrix, measured on the inputs and gradients that the stock model has there.

Figures = dict[str, float | None]


class Gauge:
    """Rounding changes the output at a position, and so the loss by that change times the
    output's gradient. Half the sum of those moves' squares estimates the KL that this matrix alone
    causes, with the empirical Fisher information in place of the Hessian.

    A large move counts only linearly, as it does in a cross-entropy. Its square would overrate
    several times the few matrices that carry a model's massive activations.
    """

    def __init__(self, weight: RotaryWeight) -> None:
        self.weight = weight
        # Amax windows of its own, so that the layer's are left as they are.
        parts = zip(weight.packed, weight.shapes, strict=True)
        self._parts = [
            QuantizedWeight(weight.backend, *p, weight.backend.new_scaling()) for p in parts
        ]
        self.windows = [window for part in self._parts for window in part.scaling or ()]
        self.reset()

    def reset(self) -> None:
        self._harm: list[float] = []
        self._lost: dict[str, list[Lost]] = collections.defaultdict(list)

    def products(self, x: Tensor, grad: Tensor, exact: Sequence[Tensor], first: int = 0) -> None:
        """The output is `x` times each of `exact`, side by side: the parts from `first` on."""
        x, moves = _rows(x), []
        shares = _rows(grad).split([len(values) for values in exact], dim=1)
        for values, share, part in zip(exact, shares, self._parts[first:], strict=False):
            rounded = part.backend.linear(x, part.packed, part.shape, None, part.scaling)
            moves.append(torch.linalg.vecdot(rounded - F.linear(x, values.float()), share))
            if lost := lost_inputs(x, part):
                self._lost["input"].append(lost)
            if quantizes_gradient(self.weight) and (
                lost := lost_gradients(share.contiguous(), part)
            ):
                self._lost["gradient"].append(lost)
        self._add(torch.stack(moves).sum(0))

    def looked_up(self, change: Tensor, grad: Tensor) -> None:
        self._add(torch.linalg.vecdot(_rows(change), _rows(grad)))

    def figures(self, terms: int) -> Figures:
        """Empty if the loss never reached this matrix, or was not finite."""
        total = sum(self._harm)
        if not self._harm or not math.isfinite(total):
            return {}
        figures: Figures = {"sensitivity": total / terms}
        for operand, counts in self._lost.items():
            values, *lost = map(sum, zip(*counts, strict=True))
            for kind, count in zip(Lost._fields[1:], lost, strict=True):
                figures[f"{operand}_{kind}"] = count / values if values else None
        return figures

    def _add(self, moves: Tensor) -> None:
        sizes = moves.double().abs_()
        self._harm.append((sizes + torch.expm1(-sizes)).sum().item())


def _rows(values: Tensor) -> Tensor:
    """In fp32, or the compute dtype's own rounding would pass for the format's."""
    return values.reshape(-1, values.shape[-1]).float().contiguous()


# Gauges put into a stock model, wherever a rotary model of the same shape has a packed matrix.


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


# How much each packed matrix's rounding moves the loss, and what becomes of its operands.


def sensitivities(
    rotary: RotaryModel,
    stock_loss: Callable[[], Loss],
    task: Task,
    seed: int,
    sequences: int,
    progress: Callable[[], None] = lambda: None,
) -> dict[str, Figures]:
    """By matrix, on training sequences. All of `rotary` is frozen. `stock_loss` makes a model.

    The sequences go through one at a time. They follow those that a format calibrates on.
    """
    found: dict[str, Figures] = {
        weight.name: {"sensitivity": 0.0}
        for weight in rotary.weights.values()
        if weight.backend.lossless
    }
    if len(found) == len(rotary.weights):
        return found
    stock = stock_loss()
    gauges, device = tapped(stock.model, rotary), next(stock.model.parameters()).device
    windows = [window for gauge in gauges for window in gauge.windows]
    first = len(task.calibration(seed, 1))

    def measure(index: int) -> int:
        batch = task.training_batch(seed, first + index, 1)
        with torch.enable_grad():
            stock.total(batch.to(device)).backward()
        advance_together(windows)
        release_freed_memory()
        progress()
        return batch.num_loss_terms

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        if windows:  # A format that scales by earlier steps needs one.
            measure(sequences)
            for gauge in gauges:
                gauge.reset()
        terms = sum(map(measure, range(sequences)))
    return {**found, **{gauge.weight.name: gauge.figures(terms) for gauge in gauges}}
