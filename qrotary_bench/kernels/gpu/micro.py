"""Triton kernels that cast to a microscaling format."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels import micro
from qrotary_bench.kernels.gpu.decode import decode
from qrotary_bench.kernels.gpu.fp8 import raise_to_amax
from qrotary_bench.kernels.gpu.launch import (
    DTYPES,
    INFINITY,
    Kernel,
    as_float,
    converts_fp8,
    float_codes,
    load,
    magnitude,
    programs,
    reciprocal,
    span,
    store,
    tile_rows,
)
from qrotary_bench.kernels.micro import Micro, Operand, Recast, empty_operand, tables

# A microscaling block's scale inside a kernel. It repeats `micro/cast.py` step for step.

_LARGEST_E4M3, _LEAST_E4M3 = tl.constexpr(micro.LARGEST_E4M3), tl.constexpr(micro.LEAST_E4M3)
_LEAST_TENSOR_SCALE = tl.constexpr(micro.LEAST_TENSOR_SCALE)
_LOG2_PER_BIT = tl.constexpr(micro.LOG2_E / 2**23)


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


# Casting to a microscaling format: to the values that it reads as, or to the bytes of a GEMM.


def rounded(micro: Micro, x: Tensor) -> Tensor:
    """`MicroRounding.rounded(x).to(x.dtype)`, bit for bit."""
    out, largest = torch.empty_like(x), None
    if micro.has_tensor_scale:
        largest = x.new_zeros((), dtype=torch.float32)
        raise_to_amax(largest, x, x.dtype)
    _launch(micro, x, x.dtype, False, out, None, largest, None)
    return out


def recast(matrix: Recast, dtype: torch.dtype) -> Tensor:
    """`matrix.decode().to(dtype)`."""
    x = decode(matrix.unscaled, torch.bfloat16)
    out = torch.empty_like(x, dtype=dtype)
    _launch(matrix.micro, x, x.dtype, True, out, None, None, matrix.stored.tensor_scale)
    return out


def cast_operand(micro: Micro, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`x.to(dtype)`, as the two tensors of an `empty_operand`."""
    codes, room = empty_operand(micro, x, *x.shape)
    operand, largest = Operand.of(micro, codes, room), None
    if micro.has_tensor_scale:
        largest = room.view(torch.float32)[-1]
        raise_to_amax(largest, x, dtype)
    _launch(micro, x, dtype, False, codes, operand.scales, largest, operand.tensor_scale)
    return codes, room


def recast_operand(matrix: Recast) -> Operand:
    """The transpose of `matrix`."""
    x, micro = decode(matrix.unscaled, torch.bfloat16), matrix.micro
    operand = Operand.of(micro, *empty_operand(micro, x, x.shape[1], x.shape[0], row_multiple=32))
    _launch(micro, x, x.dtype, True, operand.codes, operand.scales, None, None)
    return operand._replace(tensor_scale=matrix.stored.tensor_scale)


def _launch(
    micro: Micro, x: Tensor, dtype: torch.dtype, down: bool, *tensors: Tensor | None
) -> None:
    rows, columns = x.shape[::-1] if down else x.shape
    blocks = programs(columns, 32) * 32 // micro.block
    each = tile_rows(rows * blocks, micro.block)
    _cast(
        (programs(rows * blocks, each),),
        x,
        tables(micro, x.device)[0],
        *tensors,
        rows * blocks,
        RULE=micro.rule,
        BITS=micro.bits,
        MANTISSA=micro.mantissa,
        LARGEST=micro.largest,
        TOP=micro.top_exponent,
        HARDWARE=micro.bits == 8 and converts_fp8(x.device),
        DTYPE=DTYPES[dtype],
        STRIDE=rows if down else 0,
        COLUMNS=columns,
        BLOCKS=blocks,
        ROWS=each,
        SIZE=micro.block,
    )


@Kernel
def _cast(
    x: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,  # Codes if there are `scales`, and otherwise values, laid out as `x` is.
    scales: tl.tensor,
    largest: tl.tensor,  # The tensor's amax. Without it, its scale counts as 1.
    overall: tl.tensor,  # With `largest`, the tensor's scale goes here. Without, it scales `out`.
    rows: tl.tensor,  # Each is a block.
    RULE: tl.constexpr,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    LARGEST: tl.constexpr,
    TOP: tl.constexpr,
    HARDWARE: tl.constexpr,
    DTYPE: tl.constexpr,
    STRIDE: tl.constexpr,  # Unless it is 0, `x` is read as its transpose, which has this many rows.
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    index = span(tl.program_id(0), ROWS, WIDE)[:, None]
    if STRIDE:
        row, block, real = index % STRIDE, index // STRIDE, index < STRIDE * BLOCKS
    else:
        row, block, real = index // BLOCKS, index % BLOCKS, index < rows
    column = block * SIZE + tl.arange(0, SIZE)[None, :]
    places = column * STRIDE + row if STRIDE else row * COLUMNS + column
    values = load(x + places, real & (column < COLUMNS), DTYPE)
    unit = tl.full((ROWS, 1), 1.0, tl.float32)
    if largest is not None:
        unit = tensor_scale(unit * tl.load(largest), LARGEST)
        if overall is not None:
            tl.store(overall + index, unit, index == 0)
    amax = tl.max(magnitude(values), 1, keep_dims=True)
    byte, inverse, scale = block_scale(amax, unit, RULE, LARGEST, TOP)
    codes = float_codes(values * inverse, LARGEST, MANTISSA, BITS, HARDWARE)
    if scales is None:
        values = tl.load(table + codes) * scale
        if overall is not None:
            values *= tl.load(overall)
        store(out + places, values, real & (column < COLUMNS))
    else:
        if BITS == 4:
            high, low = tl.split(tl.reshape(codes, (ROWS, SIZE // 2, 2)))
            codes = high << 4 | low
        width: tl.constexpr = SIZE * BITS // 8
        first = (row * BLOCKS + block) * width
        tl.store(out + first + tl.arange(0, width)[None, :], codes.to(tl.uint8), real)
        # The order of `gemm_operand.swizzled`.
        tile = row // 128 * ((BLOCKS + 3) // 4) + block // 4
        inner = row % 32 * 16 + row % 128 // 32 * 4 + block % 4
        tl.store(scales + tile * 512 + inner, byte.to(tl.uint8), real)
