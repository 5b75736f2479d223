"""Defining and launching Triton kernels, and the device functions that they share.

Kernels compute in fp32, and follow the plain-torch reference step for step. The interpreter's casts
to bf16 and FP8 round wrongly, so under it kernels handle both as bits, and match a GPU's results.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from qrotary_bench.machine import compat

INTERPRETED: bool = triton.knobs.runtime.interpret

# The interpreter takes milliseconds for each program, so it gets fewer and larger ones.
LARGE_TILES = INTERPRETED
# Tensors from this size on get 64-bit offsets. Masked lanes count past the end, hence the margin.
INDEX64_FROM = 2**31 - 2**26
WIDEST_BLOCK = 2**14  # The most columns that a cast by rows holds at a time.
DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
INFINITY = tl.constexpr(0x7F800000)  # Also the mask of an fp32's exponent.
_INTERPRETED = tl.constexpr(INTERPRETED)


class Kernel:
    """A Triton kernel whose last argument is `INDEX64`. A count set by the batch is named `rows`.

    Widths are constants: a model has few, and the interpreter cannot loop to a run-time bound.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        # Triton would compile again for a count of 1, and for a multiple of 16.
        self.function = triton.jit(function, do_not_specialize=["rows"])

    def __call__(self, grid: tuple[int, ...], *args: Any, warps: int = 4, **constants: Any) -> None:
        index64 = any(isinstance(a, Tensor) and a.numel() >= INDEX64_FROM for a in args)
        # A fused multiply-add would round once where the reference rounds twice.
        options = {"num_warps": warps, "enable_fp_fusion": False}
        self.launch(grid, args, {**constants, "INDEX64": index64}, options)

    def launch(
        self,
        grid: tuple[int, ...],
        args: tuple[Any, ...],
        constants: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        if INTERPRETED:
            with np.errstate(all="ignore"):  # Infinity and NaN are meant to pass through.
                self.function[grid](*args, **constants)
            return
        with torch.cuda.device(args[0].device.index):
            compat.COMPILED_KERNELS.add(self.function[grid](*args, **constants, **options))


def has_fp8_cast(device: torch.device) -> bool:
    """Return whether Triton's own cast from fp32 to FP8 rounds correctly on `device`.

    At compute capability 8.9 it truncates to fp16 first, which turns a near tie into a tie.
    """
    return capability(device) >= (9, 0)


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """Return the compute capability to compile for, or (0, 0) under the interpreter or ROCm."""
    return (0, 0) if INTERPRETED or torch.version.hip else torch.cuda.get_device_capability(device)


def next_power_of_2(size: int) -> int:
    """Round up to a power of two. Unlike Triton's function, this never returns 0."""
    return 1 << (size - 1).bit_length()


def cdiv(size: int, divisor: int) -> int:
    """Divide, rounding up. `triton.cdiv` would add microseconds to every launch."""
    return -(-size // divisor)


def tile_rows(rows: int, width: int) -> int:
    """Return how many rows of that width a program takes. On a GPU, `rows` has no effect."""
    if LARGE_TILES:
        return max(1, min(2**17 // width, next_power_of_2(rows)))
    return max(1, 2**12 // width)


def block_and_warps(columns: int, max_block: int) -> tuple[int, int]:
    """Return the block width and the number of warps, for a program that takes whole rows."""
    block = min(next_power_of_2(columns), max_block)
    return block, max(4, block // 1024)


@triton.jit
def indices(program: tl.tensor, SIZE: tl.constexpr, INDEX64: tl.constexpr) -> tl.tensor:
    """Return the `SIZE` indices that belong to `program`."""
    if INDEX64:
        program = program.to(tl.int64)
    return program * SIZE + tl.arange(0, SIZE)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr = tl.float32) -> tl.tensor:
    """Load values as fp32, rounded as if they were cast to `DTYPE` first. Masked ones are 0."""
    values = tl.load(pointers, mask, other=0.0)
    if DTYPE != tl.float32 and DTYPE != values.dtype:
        values = _downcast(_upcast(values), DTYPE)
    return _upcast(values)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, _downcast(values, pointers.dtype.element_ty), mask)


@triton.jit
def bf16_dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return `total + left @ right`, with both operands rounded to bf16."""
    left, right = _downcast(left, tl.bfloat16), _downcast(right, tl.bfloat16)
    if _INTERPRETED:
        left, right = _upcast(left), _upcast(right)
    return tl.dot(left, right, total)


@triton.jit
def abs_bits(values: tl.tensor) -> tl.tensor:
    """Return the bits of `abs(values)`, which sort alike. `tl.max` of floats would drop a NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _upcast(values: tl.tensor) -> tl.tensor:
    if _INTERPRETED and values.dtype == tl.bfloat16:
        result = as_float(values.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        result = values.to(tl.float32)
    return result


@triton.jit
def _downcast(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and DTYPE == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        nearest = tl.where(abs_bits(values) > INFINITY, 0x7FC0, nearest)
        result = nearest.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(DTYPE)
    return result


@triton.jit
def fp8_scale(
    amax: tl.tensor, old: tl.tensor, MAX_VALUE: tl.constexpr, RULE: tl.constexpr
) -> tl.tensor:
    """Return a scale by `RULE`: `exact`, `power` (mantissa cleared) or `log2` (MS-AMP's)."""
    if RULE == "log2":
        ratio = reciprocal(amax) * MAX_VALUE
        exponent = tl.minimum(tl.maximum(tl.floor(tl.log2(ratio)), -126.0), 127.0)
        scale = as_float((exponent.to(tl.int32) + 127) << 23)
    else:
        bits = abs_bits(tl.div_rn(tl.full(amax.shape, MAX_VALUE, tl.float32), amax))
        bits = tl.minimum(bits, INFINITY - 1)
        scale = as_float(bits & INFINITY if RULE == "power" else bits)
    return tl.where((abs_bits(amax) > 0) & (abs_bits(amax) < INFINITY), scale, old)


@triton.jit
def float_codes(
    values: tl.tensor,
    MAX_VALUE: tl.constexpr,
    MANTISSA: tl.constexpr,
    BITS: tl.constexpr,
    HARDWARE: tl.constexpr = False,
) -> tl.tensor:
    """Encode to nearest even, saturating. `HARDWARE` uses the GPU's conversion, for 8 bits.

    That conversion keeps a NaN, and the integer arithmetic saturates it. No matmul shows the
    difference, because callers make the scale NaN as well.
    """
    if HARDWARE:
        fp8 = values.to(tl.float8e4nv if MANTISSA == 3 else tl.float8e5)
        codes = fp8.to(tl.uint8, bitcast=True)
    else:
        codes = _integer_codes(values, MAX_VALUE, MANTISSA, BITS)
    return codes


@triton.jit
def _integer_codes(
    values: tl.tensor, MAX_VALUE: tl.constexpr, MANTISSA: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    min_normal: tl.constexpr = (129 - (1 << (BITS - 2 - MANTISSA))) << 23
    magnitude = tl.minimum(abs_bits(values), abs_bits(tl.full((1, 1), MAX_VALUE, tl.float32)))
    power = tl.maximum(magnitude & INFINITY, min_normal)
    # Adding a number this large pushes the unwanted bits out, and leaves the count of steps.
    magic = power + ((23 - MANTISSA) << 23)
    steps = (as_float(magnitude) + as_float(magic)).to(tl.int32, bitcast=True) - magic
    sign = (values.to(tl.int32, bitcast=True) >> (32 - BITS)) & (1 << (BITS - 1))
    return (((power - min_normal) >> (23 - MANTISSA)) + steps) | sign


@triton.jit
def int8_codes(values: tl.tensor) -> tl.tensor:
    """Round to nearest even. After adding 1.5 x 2^23, an fp32's low bits are the integer."""
    return (values + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    """Return correctly rounded reciprocals, which `/` on a GPU does not give."""
    return tl.div_rn(tl.full(values.shape, 1.0, tl.float32), values)


@triton.jit
def power_reciprocal(powers: tl.tensor) -> tl.tensor:
    """Invert normal powers of two without dividing. Only 2^127 gives a subnormal result."""
    return as_float(tl.maximum((254 << 23) - powers.to(tl.int32, bitcast=True), 1 << 22))


@triton.jit
def load_block(
    row_ptrs: tl.tensor,
    valid: tl.tensor,
    factors: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Load a block of columns from the `valid` rows, times the columns' `factors` if given."""
    column = first + tl.arange(0, BLOCK)[None, :]
    values = load(row_ptrs + column, valid & (column < COLUMNS), DTYPE)
    if factors is not None:
        values *= load(factors + column, column < COLUMNS)
    return values


@triton.jit
def row_amax(
    block0: tl.tensor,
    row_ptrs: tl.tensor,
    valid: tl.tensor,
    factors: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return each row's amax. The first block, `block0`, stays in registers for the cast."""
    amax = tl.max(abs_bits(block0), 1, keep_dims=True)
    for first in range(BLOCK, COLUMNS, BLOCK):
        values = load_block(row_ptrs, valid, factors, first, COLUMNS, BLOCK, DTYPE)
        amax = tl.maximum(amax, tl.max(abs_bits(values), 1, keep_dims=True))
    return as_float(amax)
