"""Floating-point matmuls against a quantized matrix, and fake quantization of their operands.

The matrix is dequantized a tile of rows at a time, into one reused buffer. Fake quantization means
quantizing and dequantizing again. It takes one pass here, many times faster than torch's two casts.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.cpu.jit import FLOATS, INTS, Vectors, address, has_avx2, kernel
from qrotary_bench.kernels.micro import (
    EXPONENT_MASK,
    LOG2_E,
    MAX_E4M3,
    MIN_E4M3,
    MicroFormat,
    Recast,
)
from qrotary_bench.machine.cpu_matmul import onednn_linear, prefers_onednn

# A 16-bit matrix needs no table: torch's upcasting copy is already vectorized.
_Matrix = Coded | Recast | Tensor

# Smaller tiles would stay in a nearer cache, but lose more than that in launches.
_TILE_ROWS = 640
_NIBBLE_SHIFTS = [4, 0, 12, 8, 20, 16, 28, 24]  # The high nibble of each byte comes first.
_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def linear(x: Tensor, matrix: _Matrix, bias: Tensor | None) -> Tensor:
    """Return `x @ matrix.T + bias` for a 2-D `x`."""
    if _is_one_tile(matrix):
        return _linear(x, decode(matrix).to(x.dtype), bias)
    out = x.new_empty(len(x), matrix.shape[0])
    for rows, tile in _tiles(matrix, x):
        if prefers_onednn(x, tile):
            out[:, rows] = onednn_linear(x, tile, None if bias is None else bias[rows])
        elif bias is None:
            torch.mm(x, tile.t(), out=out[:, rows])
        else:
            torch.addmm(bias[rows], x, tile.t(), out=out[:, rows])
    return out


def input_grad(grad: Tensor, matrix: _Matrix) -> Tensor:
    """Return `grad @ matrix` for a 2-D `grad`."""
    if _is_one_tile(matrix):
        return _linear(grad, decode(matrix).to(grad.dtype).t(), None)
    # Summing the tiles' results in a 16-bit dtype would lose more than one whole matmul does.
    dtype = torch.promote_types(grad.dtype, torch.float32)
    out = grad.new_empty(0)
    for rows, tile in _tiles(matrix, grad):
        part, onednn = grad[:, rows], prefers_onednn(grad, tile)
        if rows.start and grad.dtype == dtype and not onednn:
            out.addmm_(part, tile)
            continue
        partial = onednn_linear(part, tile.t()) if onednn else part @ tile
        out = out.add_(partial) if rows.start else partial.to(dtype)
        del partial
    return out.to(grad.dtype)


def decode(matrix: _Matrix) -> Tensor:
    """Dequantize the whole matrix to fp32."""
    out = torch.empty(matrix.shape, dtype=torch.float32, device="cpu")
    _fill(matrix, 0, out)
    return out


def _linear(x: Tensor, tile: Tensor, bias: Tensor | None) -> Tensor:
    return onednn_linear(x, tile, bias) if prefers_onednn(x, tile) else F.linear(x, tile, bias)


def _is_one_tile(matrix: _Matrix) -> bool:
    """Return whether the matrix is so small that tiling would cost as much as dequantizing."""
    return matrix.shape[0] <= _TILE_ROWS


def _tiles(matrix: _Matrix, operand: Tensor) -> Iterator[tuple[slice, Tensor]]:
    rows, columns = matrix.shape
    count = -(-rows // _TILE_ROWS)
    step = matrix.micro.block_size if isinstance(matrix, Recast) else 16  # No block may be cut.
    height = min(rows, -(-rows // (count * step)) * step)  # Even tiles: a thin last one is slow.
    buffer = operand.new_empty(height, columns, dtype=torch.float32)
    for first in range(0, rows, height):
        tile = buffer[: rows - first]
        _fill(matrix, first, tile)
        yield slice(first, first + len(tile)), tile.to(operand.dtype)


def _fill(matrix: _Matrix, first: int, out: Tensor) -> None:
    if isinstance(matrix, Coded):
        _decode_rows(matrix, first, out)
    elif isinstance(matrix, Recast):
        _recast_rows(matrix, first, out)
    else:
        out.copy_(matrix[first : first + len(out)])


def _decode_rows(matrix: Coded, first: int, out: Tensor) -> None:
    """Fill the contiguous fp32 tensor `out` with the rows of `matrix` from `first` on."""
    columns, group_size = matrix.shape[1], matrix.group_size
    stride = columns if matrix.wraps else -(-columns // group_size) * group_size
    byte_scales = matrix.byte_scales()
    _decode(
        matrix.codes.view(torch.uint8).reshape(-1).contiguous(),
        matrix.table.float().contiguous(),
        (matrix.scales.float() if byte_scales is None else matrix.scales).reshape(-1),
        byte_scales,
        np.float32(matrix.factor),
        (group_size, matrix.group_rows, stride, first),
        out,
    )


@kernel
def _decode(
    codes: NDArray,
    table: NDArray,
    scales: NDArray,
    byte_scales: NDArray | None,  # Numba specializes on None, so the loop has no branch.
    factor: float,
    layout: tuple,
    out: NDArray,
) -> None:
    group_size, group_rows, stride, first = layout
    rows, columns = out.shape
    nibbles = len(table) == 16
    for index in prange(rows):
        row = first + np.int64(index)
        origin = row // group_rows * stride  # The row's start, on the axis that groups divide.
        group = origin // group_size
        column = 0
        while column < columns:
            end = min(columns, (group + 1) * group_size - origin)
            scale = scales[group] if byte_scales is None else byte_scales[scales[group]]
            position = row * columns + column
            num_vectors = 0 if nibbles and position % 2 else (end - column) // 8
            source = address(codes) + (position // 2 if nibbles else position)
            ptrs = source, address(table), address(out) + 4 * (np.int64(index) * columns + column)
            if nibbles:
                _look_up_nibbles(ptrs, num_vectors, scale, factor)
            else:
                _look_up_bytes(ptrs, num_vectors, scale, factor)
            for j in range(8 * num_vectors, end - column):
                code = np.int64(codes[(position + j) // 2 if nibbles else position + j])
                if nibbles:
                    code = code & 15 if (position + j) % 2 else code >> 4
                out[index, column + j] = table[code] * scale * factor
            column = end
            group += 1


@intrinsic
def _look_up_bytes(typing: Any, addresses: Any, num_vectors: Any, scale: Any, factor: Any) -> Any:
    """Look up and scale codes eight at a time. Left alone, LLVM would use a slower gather."""
    return _decoder(_byte_values)


@intrinsic
def _look_up_nibbles(typing: Any, addresses: Any, num_vectors: Any, scale: Any, factor: Any) -> Any:
    return _decoder(_nibble_values)


def _decoder(look_up: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        v = Vectors(builder)
        codes, table, out = (builder.extract_value(args[0], i) for i in range(3))  # Addresses.
        scale, factor = v.splat(args[2]), v.splat(args[3])
        with v.loop(args[1]) as vector:
            scaled = builder.fmul(builder.fmul(look_up(v, codes, vector, table), scale), factor)
            v.store(scaled, v.at(out, vector, 32))

    return types.void(types.UniTuple(types.intp, 3), types.intp, *[types.float32] * 2), emit


def _byte_values(v: Vectors, codes: ir.Value, vector: ir.Value, table: ir.Value) -> ir.Value:
    pairs = [v.load(ir.IntType(16), v.at(codes, vector, 8), 2 * i) for i in range(4)]
    fields = [_bit_field(v, pair, shift, 255) for pair in pairs for shift in (0, 8)]
    return _load_each(v, table, fields)


def _nibble_values(v: Vectors, codes: ir.Value, vector: ir.Value, table: ir.Value) -> ir.Value:
    builder, word = v.builder, v.load(INTS.element, v.at(codes, vector, 4))
    if not has_avx2():
        return _load_each(v, table, [_bit_field(v, word, shift, 15) for shift in _NIBBLE_SHIFTS])
    # The table fits in two registers, and a code's fourth bit says which.
    indices = builder.lshr(v.splat(word), INTS(_NIBBLE_SHIFTS))
    low, high = (
        v.call("x86.avx2.permps", FLOATS, v.load(FLOATS, table, half), indices) for half in (0, 32)
    )
    upper = builder.icmp_signed("<", builder.shl(indices, INTS([28] * 8)), INTS(None))
    return builder.select(upper, high, low)


def _bit_field(v: Vectors, word: ir.Value, shift: int, mask: int) -> ir.Value:
    extended = v.builder.zext(word, ir.IntType(64))
    return v.builder.and_(v.builder.lshr(extended, extended.type(shift)), extended.type(mask))


def _load_each(v: Vectors, table: ir.Value, codes: list[ir.Value]) -> ir.Value:
    values = FLOATS(None)
    for lane, code in enumerate(codes):
        value = v.load(FLOATS.element, v.at(table, code, 4))
        values = v.builder.insert_element(values, value, INTS.element(lane))
    return values


def fake_quantize_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Fake-quantize a 2-D `x` to FP8, with one scale or one per row.

    This equals `(x * scale).clamp(range).to(dtype).float() * (1 / scale)` bit for bit.
    """
    info = torch.finfo(dtype)
    values = x.float().contiguous()
    out = torch.empty_like(values)
    constants = (info.max, info.tiny, 2.0 ** (23 - _MANTISSA_BITS[dtype]))
    _round_fp8(values, scale.reshape(-1), tuple(map(np.float32, constants)), out)
    return out


@kernel
def _round_fp8(x: NDArray, scales: NDArray, constants: tuple, out: NDArray) -> None:
    max_value, min_normal, shift = constants
    for row in prange(x.shape[0]):
        scale = scales[np.int64(row) % len(scales)]
        inverse = np.float32(1) / scale
        for column in range(x.shape[1]):
            value = x[row, column] * scale
            magnitude = abs(value)
            magnitude = max_value if magnitude > max_value else magnitude
            power = np.int32(np.float32(magnitude).view(np.int32) & 0x7F800000).view(np.float32)
            # Adding a number this large pushes the unwanted bits out, rounding ties to even.
            magic = max(power, min_normal) * shift
            out[row, column] = np.copysign((magnitude + magic) - magic, value) * inverse


_FLOOR, _RCEIL, _NEAREST = range(3)
_E4M3 = tuple(np.float32(value) for value in (MAX_E4M3, MIN_E4M3, 2**20))
_inline = njit(inline="always")


def fake_quantize_micro(micro: MicroFormat, x: Tensor, global_scale: Tensor | None) -> Tensor:
    """Fake-quantize `x` to a microscaling format, bit for bit as `kernels/micro.py` does."""
    values = x.float().contiguous()
    out = torch.empty_like(values)
    _round_by_row(values, _scalar(global_scale), *_micro_constants(micro), out)
    return out


def _recast_rows(matrix: Recast, first: int, out: Tensor) -> None:
    """Fill `out` with the dequantized rows from `first` on, which must start a block."""
    _decode_rows(matrix.unscaled, first, out)
    _round_by_column(out, _scalar(matrix.stored.tensor_scale), *_micro_constants(matrix.micro))


def _scalar(scale: Tensor | None) -> Any:
    return np.float32(1 if scale is None else scale.item())


@functools.cache
def _micro_constants(micro: MicroFormat) -> tuple[Any, ...]:
    grid = micro.max_value, micro.min_normal, 2 ** (23 - micro.mantissa)
    rule = ("floor", "rceil", "nearest").index(micro.rule)
    return micro.block_size, rule, micro.max_exponent, tuple(map(np.float32, grid))


@kernel
def _round_by_row(
    x: NDArray, global_scale: float, block: int, rule: int, emax: int, grid: tuple, out: NDArray
) -> None:
    columns = x.shape[1]
    for row in prange(x.shape[0]):
        for first in range(0, columns, block):
            # Unsigned indices skip the check for negative ones, which would prevent vectorizing.
            start, end = np.uint64(first), np.uint64(min(first + block, columns))
            amax = np.int32(0)
            for column in range(start, end):
                amax = max(amax, _abs_bits(x[row, column]))
            inverse, scale = _block_scale(amax, global_scale, rule, emax, grid[0])
            for column in range(start, end):
                out[row, column] = _round_nearest(x[row, column] * inverse, grid) * scale


@kernel
def _round_by_column(
    x: NDArray, post_scale: float, block: int, rule: int, emax: int, grid: tuple
) -> None:
    rows, columns = x.shape
    for index in prange(-(-rows // block)):
        slab = x[index * block : (index + 1) * block]
        amax = np.zeros(columns, np.int32)
        inverses, scales = np.empty(columns, np.float32), np.empty(columns, np.float32)
        for row in range(len(slab)):
            for column in range(columns):
                amax[column] = max(amax[column], _abs_bits(slab[row, column]))
        for column in range(columns):
            inverse, scale = _block_scale(amax[column], np.float32(1), rule, emax, grid[0])
            inverses[column], scales[column] = inverse, scale
        for row in range(len(slab)):
            for column in range(columns):
                value = _round_nearest(slab[row, column] * inverses[column], grid)
                slab[row, column] = value * scales[column] * post_scale


@njit(error_model="numpy")
def _block_scale(
    amax: Any, global_scale: Any, rule: int, emax: int, max_value: Any
) -> tuple[Any, Any]:
    """Return a block's factors for before and after rounding, given the bits of its amax."""
    one = np.float32(1)
    if amax >= EXPONENT_MASK:
        return one, np.float32(np.nan)
    if rule == _NEAREST:
        scale = _round_nearest(max(_as_float(amax) / max_value / global_scale, _E4M3[1]), _E4M3)
        return one / global_scale / scale, scale * global_scale
    if rule == _FLOOR:
        code = (amax >> 23) - emax
    else:
        bits = _abs_bits(_as_float(amax) / max_value * np.float32(4))
        exponent = np.float32((bits >> 23) - 129)
        round_up = exponent + np.float32(bits & 0x7FFFFF) * np.float32(LOG2_E / 2**23) > exponent
        code = (bits >> 23) - 2 + round_up
    if code <= 0:
        return np.float32(2.0**126) if rule == _FLOOR else one, np.float32(2.0**-127)
    return _as_float((254 - code) << 23), _as_float(code << 23)


@_inline
def _round_nearest(value: Any, grid: tuple) -> Any:
    max_value, min_normal, shift = grid
    magnitude = abs(value)
    magnitude = max_value if magnitude > max_value else magnitude
    magic = max(_as_float(_abs_bits(magnitude) & EXPONENT_MASK), min_normal) * shift
    return np.copysign((magnitude + magic) - magic, value)


@_inline
def _abs_bits(value: Any) -> Any:
    """Return the bits of `abs(value)`, which sort like the floats, with NaN highest."""
    return np.int32(np.float32(value).view(np.int32) & 0x7FFFFFFF)


@_inline
def _as_float(bits: Any) -> Any:
    return np.int32(bits).view(np.float32)
