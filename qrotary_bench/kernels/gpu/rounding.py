"""Scale rules and small numbers' codes inside kernels. Each repeats plain torch step for step."""

import triton
import triton.language as tl

from qrotary_bench.kernels.gpu.values import INFINITY, as_float, magnitude


@triton.jit
def fp8_scale(
    amax: tl.tensor, old: tl.tensor, LARGEST: tl.constexpr, RULE: tl.constexpr
) -> tl.tensor:
    """`RULE` is `exact`, `power` (that with its mantissa cleared) or `log2` (MS-AMP's)."""
    if RULE == "log2":
        ratio = reciprocal(amax) * LARGEST
        exponent = tl.minimum(tl.maximum(tl.floor(tl.log2(ratio)), -126.0), 127.0)
        scale = as_float((exponent.to(tl.int32) + 127) << 23)
    else:
        bits = magnitude(tl.div_rn(tl.full(amax.shape, LARGEST, tl.float32), amax))
        bits = tl.minimum(bits, INFINITY - 1)
        scale = as_float(bits & INFINITY if RULE == "power" else bits)
    return tl.where((magnitude(amax) > 0) & (magnitude(amax) < INFINITY), scale, old)


@triton.jit
def float_codes(
    values: tl.tensor,
    LARGEST: tl.constexpr,
    MANTISSA: tl.constexpr,
    BITS: tl.constexpr,
    HARDWARE: tl.constexpr = False,
) -> tl.tensor:
    """To nearest, ties to even, saturating. `HARDWARE` takes the GPU's conversion, for 8 bits.

    That conversion keeps a NaN, and the integer arithmetic saturates it. No product shows the
    difference, because callers make the scale NaN as well.
    """
    if HARDWARE:
        fp8 = values.to(tl.float8e4nv if MANTISSA == 3 else tl.float8e5)
        codes = fp8.to(tl.uint8, bitcast=True)
    else:
        codes = _integer_codes(values, LARGEST, MANTISSA, BITS)
    return codes


@triton.jit
def _integer_codes(
    values: tl.tensor, LARGEST: tl.constexpr, MANTISSA: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    smallest_normal: tl.constexpr = (129 - (1 << (BITS - 2 - MANTISSA))) << 23
    size = tl.minimum(magnitude(values), magnitude(tl.full((1, 1), LARGEST, tl.float32)))
    power = tl.maximum(size & INFINITY, smallest_normal)
    # Adding a number this large pushes the unwanted bits out, and leaves the count of steps.
    magic = power + ((23 - MANTISSA) << 23)
    steps = (as_float(size) + as_float(magic)).to(tl.int32, bitcast=True) - magic
    sign = (values.to(tl.int32, bitcast=True) >> (32 - BITS)) & (1 << (BITS - 1))
    return (((power - smallest_normal) >> (23 - MANTISSA)) + steps) | sign


@triton.jit
def int8_codes(values: tl.tensor) -> tl.tensor:
    """To nearest, ties to even. Past 1.5 x 2^23 an fp32's low bits are the whole number."""
    return (values + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` on a GPU is not."""
    return tl.div_rn(tl.full(values.shape, 1.0, tl.float32), values)


@triton.jit
def power_reciprocal(powers: tl.tensor) -> tl.tensor:
    """Of normal powers of two, with no division. That of 2^127 is the one subnormal result."""
    return as_float(tl.maximum((254 << 23) - powers.to(tl.int32, bitcast=True), 1 << 22))
