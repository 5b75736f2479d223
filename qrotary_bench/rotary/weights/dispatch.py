"""Multiplying by one part of a frozen weight, eagerly or under the compiler."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines.base import Matrix
from qrotary_bench.backends.micro_rounding import MicroRounding
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.backends.rounding import Int8Rounding
from qrotary_bench.machine import compat
from qrotary_bench.rotary.weights import compiled_op, frozen_op
from qrotary_bench.rotary.weights.weight import RotaryWeight


def frozen_linear(x: Tensor, weight: RotaryWeight, part: int, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with that part as its weight."""
    if not compat.is_compiling():
        return _eager(x, weight, part, bias)
    # An amax window is state, which a graph cannot hold, and the compiled op always rounds.
    if weight.scaling[part] is not None or _is_coarse_head(weight):
        return torch.compiler.disable(_eager)(x, weight, part, bias)
    packed, shape = weight.packed[part], weight.shapes[part]
    return compiled_op.multiply(x, weight.key, packed, shape, bias, frozen_op.compute_dtype(x))


def frozen_matrix(weight: RotaryWeight, part: int) -> Matrix:
    """That part, for one eager call."""
    scaling = weight.scaling[part]
    if scaling is not None:
        scaling.input.recording = torch.is_grad_enabled()
    backend = _UnroundedGradient(weight.backend) if _is_coarse_head(weight) else weight.backend
    return Matrix(backend, weight.packed[part], weight.shapes[part], scaling)


def rounds_gradient(weight: RotaryWeight) -> bool:
    """False where a format's own rounding of the gradient is left out."""
    return not _is_coarse_head(weight)


def _is_coarse_head(weight: RotaryWeight) -> bool:
    coarse = (Int8Rounding, MicroRounding)
    return weight.layout.rows is not None and isinstance(weight.backend.rounding, coarse)


class _UnroundedGradient(NamedTuple):
    """Stands for a head's backend. The logits' gradient is a few large values and a long tail of
    one sign. Evenly spaced or 4-bit levels would round that tail to zero, and MX's `floor` would
    clip the large values, which lie just under a power of two. Training would drift."""

    backend: Backend

    def cast(self, *args: Any) -> Any:
        return self.backend.cast(*args)

    def linear(self, *args: Any) -> Tensor:
        return self.backend.linear(*args)

    def input_grad(self, grad: Tensor, packed: Packed, shape: Shape, scaling: None) -> Tensor:
        return grad @ self.backend.unpack(packed, shape, grad.dtype)


def _eager(x: Tensor, weight: RotaryWeight, part: int, bias: Tensor | None) -> Tensor:
    return frozen_op.multiply(x, frozen_matrix(weight, part), bias, frozen_op.compute_dtype(x))
