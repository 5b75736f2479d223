"""What packing and training did to each matrix."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.errors import NonFiniteError
from qrotary_bench.rotary.sensitivity.gauge import Figures
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.methods.rotary import RotaryMethod
from qrotary_bench.training.run import Read, TrainingRun
from qrotary_bench.training.sensitivity import sensitivities
from qrotary_bench.training.tasks.base import Weights

_SEQUENCES = 4


def packing_errors(method: Method, weights: Weights) -> tuple[dict[str, float], float | None]:
    """The relative Frobenius error of each frozen matrix, and of all together."""
    errors, squares = {}, [0.0, 0.0]
    for name in weights.names:
        packed = method.as_packed(name)
        if packed is not None:
            error, norm = _distance(packed, weights.read(name))
            errors[name] = error / norm if norm else error
            squares = [squares[0] + error**2, squares[1] + norm**2]
    return errors, math.sqrt(squares[0] / squares[1]) if squares[1] else None


def rounding_figures(
    run: TrainingRun, original: Read, seed: int, progress: Callable[[], None]
) -> dict[str, Figures]:
    """Each frozen matrix's sensitivity, and its operands' lost values. A baseline has none."""
    if not isinstance(run.method, RotaryMethod):
        return {}
    stock = functools.partial(run.stock_loss, original)
    found = sensitivities(run.method.rotary, stock, run.task, seed, _SEQUENCES, progress)
    run.tidy()
    return found


def movement(
    method: Method, weights: Weights, errors: dict[str, Figures]
) -> tuple[list[dict[str, Any]], float]:
    """A record for each matrix, and the share of all parameters in tensors that changed."""
    layers, moved, total = [], 0, 0
    for name in weights.names:
        original = weights.read(name)
        size, is_matrix = original.numel(), original.dim() > 1
        distance, norm = _distance(method.shipped(name), original)
        if not math.isfinite(distance):
            raise NonFiniteError(f"{name} is not finite after training. Lower the learning rate.")
        moved, total = moved + size * (distance > 0 and method.trained(name)), total + size
        if is_matrix:
            record = {"layer": name, "parameters": size, "weight_error": None}
            record.update(errors.get(name, {}))
            layers.append({**record, "distance": distance / norm if norm else distance})
    return layers, moved / total


def _distance(values: Tensor, original: Tensor) -> tuple[float, float]:
    """The norms of the difference and of the original, which is overwritten."""
    original = original.to(values.device)
    norm = _norm(original)
    return _norm(original.sub_(values)), norm


def _norm(values: Tensor) -> float:
    # By rows first: one fp32 sum over millions of values loses digits.
    return torch.linalg.vector_norm(torch.atleast_2d(values), dim=-1).double().norm().item()
