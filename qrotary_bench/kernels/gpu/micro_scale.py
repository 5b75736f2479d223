"""A microscaling block's scale inside a kernel. It repeats `micro/cast.py` step for step."""

import triton
import triton.language as tl

from qrotary_bench.kernels.gpu.rounding import float_codes, reciprocal
from qrotary_bench.kernels.gpu.values import INFINITY, as_float, magnitude
from qrotary_bench.kernels.micro import layout

_LARGEST_E4M3, _LEAST_E4M3 = tl.constexpr(layout.LARGEST_E4M3), tl.constexpr(layout.LEAST_E4M3)
_LEAST_TENSOR_SCALE = tl.constexpr(layout.LEAST_TENSOR_SCALE)
_LOG2_PER_BIT = tl.constexpr(layout.LOG2_E / 2**23)


@triton.jit
def tensor_scale(amax: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    scale = _divided(amax, _LARGEST_E4M3 * LARGEST)
    return tl.maximum(scale, _LEAST_TENSOR_SCALE) + (amax - amax)


@triton.jit
def block_scale(
    amax: tl.tensor,
    overall: tl.tensor,
    RULE: tl.constexpr,
    LARGEST: tl.constexpr,
    TOP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From the bits of a block's largest magnitude: its byte, and its factors before and after."""
    if RULE == "nearest":
        wanted = tl.maximum(tl.div_rn(_divided(as_float(amax), LARGEST), overall), _LEAST_E4M3)
        code = float_codes(wanted, _LARGEST_E4M3, 3, 8)
        scale = as_float((code + (120 << 3)) << 20)  # Always a normal number.
        inverse = tl.div_rn(reciprocal(overall), scale)
        scale *= overall
    else:
        if RULE == "floor":
            code = tl.maximum((amax >> 23) - TOP, 0)
            power = tl.maximum(code, 1)
        else:
            bits = magnitude(_divided(as_float(amax), LARGEST) * 4.0)
            whole = ((bits >> 23) - 129).to(tl.float32)
            above = whole + (bits & 0x7FFFFF).to(tl.float32) * _LOG2_PER_BIT > whole
            code = tl.maximum((bits >> 23) - 2 + above.to(tl.int32), 0)
            power = tl.where(code == 0, 127, code)
        inverse, scale = as_float((254 - power) << 23), as_float(tl.maximum(code << 23, 1 << 22))
    nan = 0x7F if RULE == "nearest" else 0xFF
    return tl.where(amax < INFINITY, code, nan), inverse, scale + (as_float(amax) - as_float(amax))


@triton.jit
def _divided(values: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    return tl.div_rn(values, tl.full(values.shape, DIVISOR, tl.float32))
