"""How Triton kernels are launched, and the device functions that they share."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from qrotary_bench.machine import compat

# How every Triton kernel is defined and launched.

INTERPRETED: bool = triton.knobs.runtime.interpret

# The interpreter takes milliseconds for each program, so it gets fewer and larger ones.
LARGE_TILES = INTERPRETED
# Tensors from this size on get 64-bit offsets. Masked lanes count past the end, so there is room.
WIDE_FROM = 2**31 - 2**26


class Kernel:
    """A kernel's last argument is `WIDE`, and the count that follows the batch is `rows`.

    Widths are constants: a model has few, and the interpreter cannot loop to a run-time bound.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        # Triton would compile again for a count of 1, and for a multiple of 16.
        self.function = triton.jit(function, do_not_specialize=["rows"])

    def __call__(self, grid: tuple[int, ...], *args: Any, warps: int = 4, **constants: Any) -> None:
        wide = any(isinstance(a, Tensor) and a.numel() >= WIDE_FROM for a in args)
        # A fused multiply-add would round once where the reference rounds twice.
        options = {"num_warps": warps, "enable_fp_fusion": False}
        self.launch(grid, args, {**constants, "WIDE": wide}, options)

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
            compat.KERNELS.add(self.function[grid](*args, **constants, **options))


def converts_fp8(device: torch.device) -> bool:
    """Whether Triton's own cast from fp32 to FP8 rounds correctly there.

    At compute capability 8.9 it truncates to fp16 first, which turns a near tie into a tie.
    """
    return capability(device) >= (9, 0)


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """The compute capability that kernels are compiled for. The interpreter and ROCm have none."""
    return (0, 0) if INTERPRETED or torch.version.hip else torch.cuda.get_device_capability(device)


def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << (size - 1).bit_length()


def programs(size: int, each: int) -> int:
    return -(-size // each)


def tile_rows(rows: int, width: int) -> int:
    """How many rows of that width a program holds. On a GPU it does not depend on `rows`."""
    if LARGE_TILES:
        return max(1, min(2**17 // width, power_of_two(rows)))
    return max(1, 2**12 // width)


def row_block(columns: int, widest: int) -> tuple[int, int]:
    """For a program that takes whole rows: the columns that it holds at a time, and its warps."""
    block = min(power_of_two(columns), widest)
    return block, max(4, block // 1024)


# Loading, storing and indexing inside kernels.
#
# Kernels compute in fp32. The interpreter's own casts to bf16 and FP8 round wrongly, so under it
# they touch both only as bits, and give what a GPU gives.

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
INFINITY = tl.constexpr(0x7F800000)  # Also the mask of an fp32's exponent.
_INTERPRETED = tl.constexpr(INTERPRETED)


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


# Scale rules and small numbers' codes inside kernels. Each repeats plain torch step for step.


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


# The two passes of a cast over whole rows. A row's first block stays in registers between them.

WIDEST_BLOCK = 2**14


@triton.jit
def read_block(
    starts: tl.tensor,
    real: tl.tensor,
    factors: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """From the `real` ones of the rows at `starts`, times each column's factor if there are any."""
    column = first + tl.arange(0, BLOCK)[None, :]
    values = load(starts + column, real & (column < COLUMNS), DTYPE)
    if factors is not None:
        values *= load(factors + column, column < COLUMNS)
    return values


@triton.jit
def row_amax(
    head: tl.tensor,
    starts: tl.tensor,
    real: tl.tensor,
    factors: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    largest = tl.max(magnitude(head), 1, keep_dims=True)
    for first in range(BLOCK, COLUMNS, BLOCK):
        values = read_block(starts, real, factors, first, COLUMNS, BLOCK, DTYPE)
        largest = tl.maximum(largest, tl.max(magnitude(values), 1, keep_dims=True))
    return as_float(largest)
