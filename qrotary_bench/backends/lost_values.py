"""How many of an operand's values a format rounds to zero, or clamps."""

from typing import NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import Matrix
from qrotary_bench.backends.fp8.cast import E4M3
from qrotary_bench.backends.fp8.window import AmaxWindow
from qrotary_bench.backends.micro_rounding import MicroRounding
from qrotary_bench.backends.rounding import Fp8Rounding, Int8Rounding, LlmInt8Rounding

# A scale that maps the maximum onto the largest value may overshoot by fp32's own rounding.
_OVERSHOOT = 1 + 2**-20


class Lost(NamedTuple):
    """Counts. A zero can do neither, so it is not among the `values`."""

    values: int
    underflow: int
    saturation: int


def lost_inputs(x: Tensor, weight: Matrix) -> Lost | None:
    """For a 2-D fp32 `x`, by the format's reference rounding. None if it rounds no input."""
    rounding = weight.backend.rounding
    if isinstance(rounding, Fp8Rounding):
        return _fp8(x, rounding, E4M3, weight.input_window)
    if isinstance(rounding, Int8Rounding):
        return _int8(x, rounding, x.new_ones(x.shape[1]))
    if isinstance(rounding, LlmInt8Rounding):
        return _counted(x, rounding.rounded(x) == 0)
    return _micro(x, rounding) if isinstance(rounding, MicroRounding) else None


def lost_gradients(grad: Tensor, weight: Matrix) -> Lost | None:
    """The same for the gradient of the output, into which a scale per row goes first."""
    rounding = weight.backend.rounding
    if isinstance(rounding, Fp8Rounding):
        values = grad * weight.packed[1] if rounding.span == "row" else grad
        return _fp8(values, rounding, rounding.grad_dtype, weight.grad_window)
    if isinstance(rounding, Int8Rounding):
        return _int8(grad, rounding, weight.packed[1])
    return _micro(grad, rounding) if isinstance(rounding, MicroRounding) else None


def _fp8(x: Tensor, rounding: Fp8Rounding, dtype: torch.dtype, window: AmaxWindow | None) -> Lost:
    info, sizes = torch.finfo(dtype), (x * rounding.scale(x, dtype, window)).abs_()
    least = torch.ones((), dtype=torch.uint8).view(dtype).item()
    return _counted(x, sizes <= least / 2, sizes > info.max * _OVERSHOOT)


def _micro(x: Tensor, rounding: MicroRounding) -> Lost:
    sizes = rounding.scaled_sizes(x)
    least = rounding.micro.least_normal / 2**rounding.micro.mantissa
    return _counted(x, sizes <= least / 2, sizes > rounding.micro.largest * _OVERSHOOT)


def _int8(x: Tensor, rounding: Int8Rounding, factors: Tensor) -> Lost:
    levels, _, wide, _ = rounding.split(x, factors)
    return _counted(x, (levels == 0).index_fill_(1, wide, False))


def _counted(x: Tensor, zero: Tensor, clamped: Tensor | None = None) -> Lost:
    """Without `clamped`, the scale is the maximum's, which no value exceeds."""
    saturation = 0 if clamped is None else int(clamped.count_nonzero())
    return Lost(int(x.count_nonzero()), int(zero.logical_and_(x).count_nonzero()), saturation)
