"""Triton kernels that cast to a microscaling format, step for step as `kernels/micro.py` does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qrotary_bench.kernels import micro
from qrotary_bench.kernels.gpu.decode import decode
from qrotary_bench.kernels.gpu.fp8 import update_amax
from qrotary_bench.kernels.gpu.launch import (
    DTYPES,
    INFINITY,
    Kernel,
    abs_bits,
    as_float,
    cdiv,
    float_codes,
    has_fp8_cast,
    indices,
    load,
    reciprocal,
    store,
    tile_rows,
)
from qrotary_bench.kernels.micro import GemmOperand, MicroFormat, Recast, code_tables, empty_operand

_MAX_E4M3, _MIN_E4M3 = tl.constexpr(micro.MAX_E4M3), tl.constexpr(micro.MIN_E4M3)
_MIN_TENSOR_SCALE = tl.constexpr(micro.MIN_TENSOR_SCALE)
_LOG2_PER_BIT = tl.constexpr(micro.LOG2_E / 2**23)


def fake_quantize(micro: MicroFormat, x: Tensor) -> Tensor:
    """Quantize `x` and dequantize it to its own dtype, bit for bit as the reference does."""
    out, tensor_amax = torch.empty_like(x), None
    if micro.has_tensor_scale:
        tensor_amax = x.new_zeros((), dtype=torch.float32)
        update_amax(tensor_amax, x, x.dtype)
    _launch(micro, x, x.dtype, False, out, None, tensor_amax, None)
    return out


def recast(matrix: Recast, dtype: torch.dtype) -> Tensor:
    """Quantize a weight again down its columns, and dequantize it to `dtype`."""
    x = decode(matrix.unscaled, torch.bfloat16)
    out = torch.empty_like(x, dtype=dtype)
    _launch(matrix.micro, x, x.dtype, True, out, None, None, matrix.stored.tensor_scale)
    return out


def cast_operand(micro: MicroFormat, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantize `x.to(dtype)` into the two tensors of an `empty_operand`, and return them."""
    codes, scale_buffer = empty_operand(micro, x, *x.shape)
    operand, tensor_amax = GemmOperand.from_buffers(micro, codes, scale_buffer), None
    if micro.has_tensor_scale:
        tensor_amax = scale_buffer.view(torch.float32)[-1]
        update_amax(tensor_amax, x, dtype)
    _launch(micro, x, dtype, False, codes, operand.scales, tensor_amax, operand.tensor_scale)
    return codes, scale_buffer


def recast_operand(matrix: Recast) -> GemmOperand:
    """Return the transpose of `matrix` as a GEMM operand."""
    x, micro = decode(matrix.unscaled, torch.bfloat16), matrix.micro
    operand = GemmOperand.from_buffers(
        micro, *empty_operand(micro, x, x.shape[1], x.shape[0], row_multiple=32)
    )
    _launch(micro, x, x.dtype, True, operand.codes, operand.scales, None, None)
    return operand._replace(tensor_scale=matrix.stored.tensor_scale)


def _launch(
    micro: MicroFormat, x: Tensor, dtype: torch.dtype, transposed: bool, *tensors: Tensor | None
) -> None:
    rows, columns = x.shape[::-1] if transposed else x.shape
    blocks = cdiv(columns, 32) * 32 // micro.block_size
    height = tile_rows(rows * blocks, micro.block_size)
    _cast(
        (cdiv(rows * blocks, height),),
        x,
        code_tables(micro, x.device)[0],
        *tensors,
        rows * blocks,
        RULE=micro.rule,
        BITS=micro.bits,
        MANTISSA=micro.mantissa,
        MAX_VALUE=micro.max_value,
        MAX_EXPONENT=micro.max_exponent,
        HARDWARE=micro.bits == 8 and has_fp8_cast(x.device),
        DTYPE=DTYPES[dtype],
        STRIDE=rows if transposed else 0,
        COLUMNS=columns,
        BLOCKS=blocks,
        ROWS=height,
        SIZE=micro.block_size,
    )


@Kernel
def _cast(
    x: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,  # Codes if there are `scales`, and otherwise values, laid out as `x` is.
    scales: tl.tensor,
    tensor_amax: tl.tensor,  # Without it, the global scale is taken as 1.
    global_scale: tl.tensor,  # An output if `tensor_amax` is given, and else a factor of `out`.
    rows: tl.tensor,  # The number of blocks.
    RULE: tl.constexpr,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    MAX_EXPONENT: tl.constexpr,
    HARDWARE: tl.constexpr,
    DTYPE: tl.constexpr,
    STRIDE: tl.constexpr,  # Unless it is 0, `x` is read as its transpose, which has this many rows.
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    INDEX64: tl.constexpr,
) -> None:
    index = indices(tl.program_id(0), ROWS, INDEX64)[:, None]
    if STRIDE:
        row, block, valid = index % STRIDE, index // STRIDE, index < STRIDE * BLOCKS
    else:
        row, block, valid = index // BLOCKS, index % BLOCKS, index < rows
    column = block * SIZE + tl.arange(0, SIZE)[None, :]
    offsets = column * STRIDE + row if STRIDE else row * COLUMNS + column
    values = load(x + offsets, valid & (column < COLUMNS), DTYPE)
    outer_scale = tl.full((ROWS, 1), 1.0, tl.float32)
    if tensor_amax is not None:
        outer_scale = _global_scale(outer_scale * tl.load(tensor_amax), MAX_VALUE)
        if global_scale is not None:
            tl.store(global_scale + index, outer_scale, index == 0)
    amax = tl.max(abs_bits(values), 1, keep_dims=True)
    byte, inverse, scale = _block_scale(amax, outer_scale, RULE, MAX_VALUE, MAX_EXPONENT)
    codes = float_codes(values * inverse, MAX_VALUE, MANTISSA, BITS, HARDWARE)
    if scales is None:
        values = tl.load(table + codes) * scale
        if global_scale is not None:
            values *= tl.load(global_scale)
        store(out + offsets, values, valid & (column < COLUMNS))
    else:
        if BITS == 4:
            high, low = tl.split(tl.reshape(codes, (ROWS, SIZE // 2, 2)))
            codes = high << 4 | low
        width: tl.constexpr = SIZE * BITS // 8
        first = (row * BLOCKS + block) * width
        tl.store(out + first + tl.arange(0, width)[None, :], codes.to(tl.uint8), valid)
        # The order of `_swizzle` in `kernels/micro.py`.
        tile = row // 128 * ((BLOCKS + 3) // 4) + block // 4
        inner = row % 32 * 16 + row % 128 // 32 * 4 + block % 4
        tl.store(scales + tile * 512 + inner, byte.to(tl.uint8), valid)


@triton.jit
def _global_scale(amax: tl.tensor, MAX_VALUE: tl.constexpr) -> tl.tensor:
    scale = _divide(amax, _MAX_E4M3 * MAX_VALUE)
    return tl.maximum(scale, _MIN_TENSOR_SCALE) + (amax - amax)


@triton.jit
def _block_scale(
    amax: tl.tensor,
    global_scale: tl.tensor,
    RULE: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    MAX_EXPONENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Given the bits of a block's amax, return its scale's code, its inverse and the scale."""
    if RULE == "nearest":
        ideal = tl.maximum(tl.div_rn(_divide(as_float(amax), MAX_VALUE), global_scale), _MIN_E4M3)
        code = float_codes(ideal, _MAX_E4M3, 3, 8)
        scale = as_float((code + (120 << 3)) << 20)  # Always a normal number.
        inverse = tl.div_rn(reciprocal(global_scale), scale)
        scale *= global_scale
    else:
        if RULE == "floor":
            code = tl.maximum((amax >> 23) - MAX_EXPONENT, 0)
            power = tl.maximum(code, 1)
        else:
            bits = abs_bits(_divide(as_float(amax), MAX_VALUE) * 4.0)
            exponent = ((bits >> 23) - 129).to(tl.float32)
            round_up = exponent + (bits & 0x7FFFFF).to(tl.float32) * _LOG2_PER_BIT > exponent
            code = tl.maximum((bits >> 23) - 2 + round_up.to(tl.int32), 0)
            power = tl.where(code == 0, 127, code)
        inverse, scale = as_float((254 - power) << 23), as_float(tl.maximum(code << 23, 1 << 22))
    nan = 0x7F if RULE == "nearest" else 0xFF
    return tl.where(amax < INFINITY, code, nan), inverse, scale + (as_float(amax) - as_float(amax))


@triton.jit
def _divide(values: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    return tl.div_rn(values, tl.full(values.shape, DIVISOR, tl.float32))
