"""Loading, storing and indexing inside kernels.

Kernels compute in fp32. The interpreter's own casts to bf16 and FP8 round wrongly, so under it they
touch both only as bits, and give what a GPU gives.
"""

import torch
import triton
import triton.language as tl

from qrotary_bench.kernels.gpu import launch

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
INFINITY = tl.constexpr(0x7F800000)  # Also the mask of an fp32's exponent.
_INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.jit
def span(program: tl.tensor, SIZE: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """That program's `SIZE` indices."""
    if WIDE:
        program = program.to(tl.int64)
    return program * SIZE + tl.arange(0, SIZE)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr = tl.float32) -> tl.tensor:
    """Values in fp32, as they would read after a cast to `DTYPE`. Masked ones are 0."""
    values = tl.load(pointers, mask, other=0.0)
    if DTYPE != tl.float32 and DTYPE != values.dtype:
        values = _narrowed(_widened(values), DTYPE)
    return _widened(values)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, _narrowed(values, pointers.dtype.element_ty), mask)


@triton.jit
def bf16_dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`, with both operands rounded to bf16."""
    left, right = _narrowed(left, tl.bfloat16), _narrowed(right, tl.bfloat16)
    if _INTERPRETED:
        left, right = _widened(left), _widened(right)
    return tl.dot(left, right, total)


@triton.jit
def magnitude(values: tl.tensor) -> tl.tensor:
    """As integers, which order alike and keep a NaN on top. `tl.max` of floats would drop it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _widened(values: tl.tensor) -> tl.tensor:
    if _INTERPRETED and values.dtype == tl.bfloat16:
        result = as_float(values.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        result = values.to(tl.float32)
    return result


@triton.jit
def _narrowed(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and DTYPE == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        nearest = tl.where(magnitude(values) > INFINITY, 0x7FC0, nearest)
        result = nearest.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(DTYPE)
    return result
