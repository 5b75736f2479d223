"""Multiplying by one part of a frozen weight, eagerly or under the compiler."""

import torch
from torch import Tensor

from qrotary_bench import compat
from qrotary_bench.rotary.frozen_op import FrozenLinear, as_operands
from qrotary_bench.rotary.weight import RotaryWeight


def frozen_linear(x: Tensor, weight: RotaryWeight, part: int, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with that part as its weight."""
    rows, bias = as_operands(x, bias)
    if not compat.is_compiling():
        out = _eager(rows, weight, part, bias)
    elif weight.scaling[part] is not None:  # An amax window is state, which a graph cannot hold.
        out = torch.compiler.disable(_eager)(rows, weight, part, bias)
    else:
        packed, shape = list(weight.packed[part]), weight.shapes[part]
        out = torch.ops.qrotary_bench.frozen_linear(rows, bias, packed, weight.key, *shape)
    return out.view(*x.shape[:-1], out.shape[1])


def _eager(x: Tensor, weight: RotaryWeight, part: int, bias: Tensor | None) -> Tensor:
    scaling = weight.scaling[part]
    if scaling is not None:
        scaling.input.recording = torch.is_grad_enabled()
    shape, packed = weight.shapes[part], weight.packed[part]
    return FrozenLinear.apply(x, bias, weight.backend, shape, scaling, *packed)
