"""Multiplying by one part of a frozen weight, eagerly or under the compiler."""

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import Matrix
from qrotary_bench.machine import compat
from qrotary_bench.rotary.weights import compiled_op, frozen_op
from qrotary_bench.rotary.weights.weight import RotaryWeight


def frozen_linear(x: Tensor, weight: RotaryWeight, part: int, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with that part as its weight."""
    if not compat.is_compiling():
        return _eager(x, weight, part, bias)
    if weight.scaling[part] is not None:  # An amax window is state, which a graph cannot hold.
        return torch.compiler.disable(_eager)(x, weight, part, bias)
    packed, shape = weight.packed[part], weight.shapes[part]
    return compiled_op.multiply(x, weight.key, packed, shape, bias, frozen_op.compute_dtype(x))


def frozen_matrix(weight: RotaryWeight, part: int) -> Matrix:
    """That part, for one eager call."""
    scaling = weight.scaling[part]
    if scaling is not None:
        scaling.input.recording = torch.is_grad_enabled()
    return Matrix(weight.backend, weight.packed[part], weight.shapes[part], scaling)


def _eager(x: Tensor, weight: RotaryWeight, part: int, bias: Tensor | None) -> Tensor:
    return frozen_op.multiply(x, frozen_matrix(weight, part), bias, frozen_op.compute_dtype(x))
