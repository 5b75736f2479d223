"""How much quantizing each matrix moves the loss, measured by hooks in the unquantized model.

The hooks also count the activations and gradients that a format would underflow or saturate.
"""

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

# A scale that maps the maximum onto the largest value may overshoot by fp32's own rounding.
_OVERSHOOT = 1 + 2**-20

MatrixMetrics = dict[str, float | None]  # What was measured on one matrix, by column name.


class Lost(NamedTuple):
    nonzero: int  # The total: a zero can neither underflow nor saturate.
    underflow: int  # Rounded to zero.
    saturation: int  # Clamped to the format's largest value.


def count_lost_inputs(x: Tensor, weight: QuantizedWeight) -> Lost | None:
    """Count what quantizing a 2-D fp32 input loses. Return None for a weight-only format."""
    quantizer = weight.backend.quantizer
    if isinstance(quantizer, Fp8Quantizer):
        return _lost_fp8(x, quantizer, E4M3, weight.input_window)
    if isinstance(quantizer, Int8Quantizer):
        return _lost_int8(x, quantizer, x.new_ones(x.shape[1]))
    if isinstance(quantizer, LlmInt8Quantizer):
        return _count(x, quantizer.fake_quantize(x) == 0)
    return _lost_micro(x, quantizer) if isinstance(quantizer, MicroQuantizer) else None


def count_lost_gradients(grad: Tensor, weight: QuantizedWeight) -> Lost | None:
    """Count what quantizing the output's gradient loses, with any row scales folded into it."""
    quantizer = weight.backend.quantizer
    if isinstance(quantizer, Fp8Quantizer):
        values = grad * weight.packed[1] if quantizer.granularity == "row" else grad
        return _lost_fp8(values, quantizer, quantizer.grad_dtype, weight.grad_window)
    if isinstance(quantizer, Int8Quantizer):
        return _lost_int8(grad, quantizer, weight.packed[1])
    return _lost_micro(grad, quantizer) if isinstance(quantizer, MicroQuantizer) else None


def _lost_fp8(x: Tensor, fp8: Fp8Quantizer, dtype: torch.dtype, window: AmaxWindow | None) -> Lost:
    info, magnitudes = torch.finfo(dtype), (x * fp8.scale(x, dtype, window)).abs_()
    tiny = torch.ones((), dtype=torch.uint8).view(dtype).item()
    return _count(x, magnitudes <= tiny / 2, magnitudes > info.max * _OVERSHOOT)


def _lost_micro(x: Tensor, quantizer: MicroQuantizer) -> Lost:
    magnitudes = quantizer.scaled_magnitudes(x)
    tiny = quantizer.micro.min_normal / 2**quantizer.micro.mantissa
    return _count(x, magnitudes <= tiny / 2, magnitudes > quantizer.micro.max_value * _OVERSHOOT)


def _lost_int8(x: Tensor, quantizer: Int8Quantizer, factors: Tensor) -> Lost:
    codes, _, outlier_columns, _ = quantizer.quantize(x, factors)
    return _count(x, (codes == 0).index_fill_(1, outlier_columns, False))


def _count(x: Tensor, zero: Tensor, clamped: Tensor | None = None) -> Lost:
    """Count from masks. A format that scales by the maximum clamps nothing."""
    saturation = 0 if clamped is None else int(clamped.count_nonzero())
    return Lost(int(x.count_nonzero()), int(zero.logical_and_(x).count_nonzero()), saturation)


class _Observer:
    """Estimates the KL that quantizing one matrix alone causes, from its inputs and gradients.

    Quantization changes the output at a position, and so the loss by that change times the output's
    gradient. Half the sum of those deltas' squares estimates the KL, with the empirical Fisher
    information in place of the Hessian. A large delta counts only linearly, as in a cross-entropy:
    its square would overrate several times the few matrices that carry massive activations.
    """

    def __init__(self, weight: RotaryWeight) -> None:
        self.weight, backend = weight, weight.backend
        # It gets its own amax windows, so that the layer's are left unchanged.
        parts = zip(weight.packed, weight.shapes, strict=True)
        self._parts = [QuantizedWeight(backend, *p, backend.new_scaling()) for p in parts]
        self.windows = [window for part in self._parts for window in part.scaling or ()]
        self.reset()

    def reset(self) -> None:
        self._divergences: list[float] = []
        self._lost: dict[str, list[Lost]] = collections.defaultdict(list)

    def add_matmul(self, x: Tensor, grad: Tensor, exact: Sequence[Tensor], first: int = 0) -> None:
        """Observe `x` times each of `exact`, side by side. They are the parts from `first` on."""
        x, deltas = _fp32_rows(x), []
        grads = _fp32_rows(grad).split([len(values) for values in exact], dim=1)
        for values, grad_out, part in zip(exact, grads, self._parts[first:], strict=False):
            out = part.backend.linear(x, part.packed, part.shape, None, part.scaling)
            deltas.append(torch.linalg.vecdot(out - F.linear(x, values.float()), grad_out))
            if lost := count_lost_inputs(x, part):
                self._lost["input"].append(lost)
            if quantizes_gradient(self.weight):
                if lost := count_lost_gradients(grad_out.contiguous(), part):
                    self._lost["gradient"].append(lost)
        self._add(torch.stack(deltas).sum(0))

    def add_lookup(self, change: Tensor, grad: Tensor) -> None:
        self._add(torch.linalg.vecdot(_fp32_rows(change), _fp32_rows(grad)))

    def metrics(self, num_terms: int) -> MatrixMetrics:
        """Return the metrics, or none if the loss never reached this matrix or was not finite."""
        total = sum(self._divergences)
        if not self._divergences or not math.isfinite(total):
            return {}
        metrics: MatrixMetrics = {"sensitivity": total / num_terms}
        for operand, counts in self._lost.items():
            nonzero, *lost = map(sum, zip(*counts, strict=True))
            for kind, count in zip(Lost._fields[1:], lost, strict=True):
                metrics[f"{operand}_{kind}"] = count / nonzero if nonzero else None
        return metrics

    def _add(self, deltas: Tensor) -> None:
        magnitudes = deltas.double().abs_()
        self._divergences.append((magnitudes + torch.expm1(-magnitudes)).sum().item())


def _fp32_rows(values: Tensor) -> Tensor:
    """Flatten to 2-D and upcast, or the compute dtype's rounding would pass for the format's."""
    return values.reshape(-1, values.shape[-1]).float().contiguous()


def _add_observers(original: nn.Module, rotary: RotaryModel) -> list[_Observer]:
    """Hook an observer into `original` for each matrix that `rotary` quantizes lossily."""
    every = {p: _Observer(w) for p, w in rotary.weights.items() if not w.backend.lossless}
    for mount in {mount.module: mount for mount in rotary.plan.mounts}.values():
        local = {n: every[p] for n, p in mount.module.named_parameters(recurse=False) if p in every}
        module, layer = original.get_submodule(mount.path), rotary.model.get_submodule(mount.path)
        if local and isinstance(layer, RotaryExperts):
            module.forward = layer.forward_with(functools.partial(_expert, module, layer, local))
        elif local and isinstance(layer, RotaryEmbedding):
            hook = functools.partial(_embedding_hook, local["weight"], layer)
            module.register_forward_hook(hook, with_kwargs=True)
        elif local:
            hook = functools.partial(_linear_hook, local["weight"])
            module.register_forward_hook(hook, with_kwargs=True)
    return list(every.values())


class _BackwardHook(torch.autograd.Function):
    """An identity that calls `measure` in backward. Checkpointing drops the tensors it saves."""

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


def _on_backward(out: Tensor, measure: Callable[..., None], *saved: Tensor) -> Tensor:
    # No Parameter takes a gradient, so without the anchor backward would not come here.
    anchor = torch.zeros((), requires_grad=True)
    return _BackwardHook.apply(out, measure, anchor, *(tensor.detach() for tensor in saved))


def _linear_hook(observer: _Observer, module: Any, args: Any, kwargs: Any, out: Tensor) -> Tensor:
    def measure(grad: Tensor, x: Tensor, exact: Tensor) -> None:
        observer.add_matmul(x, grad, observer.weight.layout.split(exact))

    return _on_backward(out, measure, (*args, *kwargs.values())[0], module.weight)


def _embedding_hook(
    observer: _Observer, quantized: nn.Module, module: Any, args: Any, kwargs: Any, out: Tensor
) -> Tensor:
    change = quantized((*args, *kwargs.values())[0]) - out
    return _on_backward(out, lambda grad, change: observer.add_lookup(change, grad), change)


def _expert(
    module: Any, layer: RotaryExperts, observers: dict[str, _Observer], x: Tensor, name: str, i: int
) -> Tensor:
    """Multiply by the unquantized matrix `name` of expert `i`, and observe that in backward."""

    def measure(grad: Tensor, x: Tensor, exact: Tensor) -> None:
        observers[name].add_matmul(x, grad, [exact], first=i)

    exact = layer.layout.split(getattr(module, name))[i]
    biases = getattr(module, f"{name}_bias", None)
    out = F.linear(x, exact, None if biases is None else biases[i])
    return _on_backward(out, measure, x, exact) if name in observers else out


def measure_sensitivities(
    rotary: RotaryModel,
    make_original_loss: Callable[[], Loss],
    task: Task,
    seed: int,
    sequences: int,
    progress: Callable[[], None] = lambda: None,
) -> dict[str, MatrixMetrics]:
    """Measure each matrix of an all-frozen `rotary`, on training sequences taken one at a time.

    The sequences come after those that a backend calibrates on.
    """
    lossless: dict[str, MatrixMetrics] = {
        w.name: {"sensitivity": 0.0} for w in rotary.weights.values() if w.backend.lossless
    }
    if len(lossless) == len(rotary.weights):
        return lossless
    loss = make_original_loss()
    observers, device = _add_observers(loss.model, rotary), next(loss.model.parameters()).device
    windows = [window for observer in observers for window in observer.windows]
    first = len(task.calibration(seed, 1))

    def measure(index: int) -> int:
        batch = task.training_batch(seed, first + index, 1)
        with torch.enable_grad():
            loss.total(batch.to(device)).backward()
        advance_together(windows)
        release_freed_memory()
        progress()
        return batch.num_loss_terms

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        if windows:  # Delayed FP8 scaling needs an earlier step.
            measure(sequences)
            for observer in observers:
                observer.reset()
        num_terms = sum(map(measure, range(sequences)))
    return {**lossless, **{each.weight.name: each.metrics(num_terms) for each in observers}}
