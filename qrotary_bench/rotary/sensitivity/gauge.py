"""One packed matrix, measured on the inputs and gradients that the stock model has there."""

import collections
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.backends.engines.base import Matrix
from qrotary_bench.backends.lost_values import Lost, lost_gradients, lost_inputs
from qrotary_bench.rotary.weights.dispatch import rounds_gradient
from qrotary_bench.rotary.weights.weight import RotaryWeight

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
        self._parts = [Matrix(weight.backend, *p, weight.backend.new_scaling()) for p in parts]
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
            if rounds_gradient(self.weight) and (lost := lost_gradients(share.contiguous(), part)):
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
