"""Floating-point matmuls against a quantized matrix that is dequantized a tile at a time."""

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
from qrotary_bench.kernels.micro import EXPONENT, LARGEST_E4M3, LEAST_E4M3, LOG2_E, Micro, Recast
from qrotary_bench.machine import compat

# Looking up and scaling eight codes at a time. Left alone, LLVM uses a gather, which is slower.

_NIBBLE_SHIFTS = [4, 0, 12, 8, 20, 16, 28, 24]  # The high one of each byte is first.


@intrinsic
def look_up_bytes(typing: Any, addresses: Any, eights: Any, scale: Any, factor: Any) -> Any:
    """`addresses` are those of the codes, the table and the output."""
    return _decoder(_bytes)


@intrinsic
def look_up_nibbles(typing: Any, addresses: Any, eights: Any, scale: Any, factor: Any) -> Any:
    return _decoder(_nibbles)


def _decoder(values: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        v = Vectors(builder)
        codes, table, out = (builder.extract_value(args[0], i) for i in range(3))
        scale, factor = v.splat(args[2]), v.splat(args[3])
        with v.loop(args[1]) as eight:
            scaled = builder.fmul(builder.fmul(values(v, codes, eight, table), scale), factor)
            v.store(scaled, v.at(out, eight, 32))

    return types.void(types.UniTuple(types.intp, 3), types.intp, *[types.float32] * 2), emit


def _bytes(v: Vectors, codes: Any, eight: Any, table: Any) -> Any:
    pairs = [v.load(ir.IntType(16), v.at(codes, eight, 8), 2 * i) for i in range(4)]
    fields = [_field(v, pair, shift, 255) for pair in pairs for shift in (0, 8)]
    return _one_by_one(v, table, fields)


def _nibbles(v: Vectors, codes: Any, eight: Any, table: Any) -> Any:
    builder, word = v.builder, v.load(INTS.element, v.at(codes, eight, 4))
    if not has_avx2():
        return _one_by_one(v, table, [_field(v, word, shift, 15) for shift in _NIBBLE_SHIFTS])
    # The table fits in two registers, and a code's fourth bit says which.
    indices = builder.lshr(v.splat(word), INTS(_NIBBLE_SHIFTS))
    low, high = (
        v.call("x86.avx2.permps", FLOATS, v.load(FLOATS, table, half), indices) for half in (0, 32)
    )
    upper = builder.icmp_signed("<", builder.shl(indices, INTS([28] * 8)), INTS(None))
    return builder.select(upper, high, low)


def _field(v: Vectors, word: Any, shift: int, mask: int) -> Any:
    wide = v.builder.zext(word, ir.IntType(64))
    return v.builder.and_(v.builder.lshr(wide, wide.type(shift)), wide.type(mask))


def _one_by_one(v: Vectors, table: Any, codes: list[Any]) -> Any:
    values = FLOATS(None)
    for lane, code in enumerate(codes):
        value = v.load(FLOATS.element, v.at(table, code, 4))
        values = v.builder.insert_element(values, value, INTS.element(lane))
    return values


# Numba kernels that decode some rows of a `Coded` matrix.


def decode_rows(matrix: Coded, first: int, out: Tensor) -> None:
    """Fill the contiguous fp32 tensor `out` with the rows of `matrix` from `first` on."""
    columns, run = matrix.shape[1], matrix.run
    stride = columns if matrix.wraps else -(-columns // run) * run
    meanings = matrix.byte_scales()
    _decode(
        matrix.codes.view(torch.uint8).reshape(-1).contiguous(),
        matrix.table.float().contiguous(),
        (matrix.scales.float() if meanings is None else matrix.scales).reshape(-1),
        meanings,
        np.float32(matrix.factor),
        (run, matrix.group_rows, stride, first),
        out,
    )


@kernel
def _decode(
    codes: NDArray,
    table: NDArray,
    scales: NDArray,
    meanings: NDArray | None,  # Numba compiles apart for None, with no test left in the loop.
    factor: float,
    layout: tuple,
    out: NDArray,
) -> None:
    run, band, stride, first = layout
    rows, columns = out.shape
    nibbles = len(table) == 16
    for index in prange(rows):
        row = first + np.int64(index)
        origin = row // band * stride  # Where this row starts, on the axis that scales divide.
        block = origin // run
        column = 0
        while column < columns:
            end = min(columns, (block + 1) * run - origin)
            scale = scales[block] if meanings is None else meanings[scales[block]]
            position = row * columns + column
            eights = 0 if nibbles and position % 2 else (end - column) // 8
            source = address(codes) + (position // 2 if nibbles else position)
            places = source, address(table), address(out) + 4 * (np.int64(index) * columns + column)
            if nibbles:
                look_up_nibbles(places, eights, scale, factor)
            else:
                look_up_bytes(places, eights, scale, factor)
            for j in range(8 * eights, end - column):
                code = np.int64(codes[(position + j) // 2 if nibbles else position + j])
                if nibbles:
                    code = code & 15 if (position + j) % 2 else code >> 4
                out[index, column + j] = table[code] * scale * factor
            column = end
            block += 1


# Rounding to an FP8 grid and back in one pass. torch's two casts take many times as long.

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def round_to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`(x * scale).clamp(range).to(dtype).float() * (1 / scale)` for a 2-D `x`, bit for bit.

    There is one scale, or one per row.
    """
    info = torch.finfo(dtype)
    values = x.float().contiguous()
    out = torch.empty_like(values)
    constants = (info.max, info.tiny, 2.0 ** (23 - _MANTISSA_BITS[dtype]))
    _round(values, scale.reshape(-1), tuple(np.float32(constant) for constant in constants), out)
    return out


@kernel
def _round(x: NDArray, scales: NDArray, constants: tuple, out: NDArray) -> None:
    largest, smallest_normal, shift = constants
    for row in prange(x.shape[0]):
        scale = scales[np.int64(row) % len(scales)]
        inverse = np.float32(1) / scale
        for column in range(x.shape[1]):
            value = x[row, column] * scale
            size = abs(value)
            size = largest if size > largest else size
            power = np.int32(np.float32(size).view(np.int32) & 0x7F800000).view(np.float32)
            # Adding a number this large pushes the unwanted bits out, rounding ties to even.
            magic = max(power, smallest_normal) * shift
            out[row, column] = np.copysign((size + magic) - magic, value) * inverse


# Rounding to a microscaling format and back in one pass, bit for bit as `micro/cast.py` does.

_FLOOR, _RCEIL, _NEAREST = range(3)
_E4M3 = tuple(np.float32(value) for value in (LARGEST_E4M3, LEAST_E4M3, 2**20))
_inline = njit(inline="always")


def round_rows(micro: Micro, x: Tensor, overall: Tensor | None) -> Tensor:
    """`cast.rounded(micro, x, overall)`."""
    values = x.float().contiguous()
    out = torch.empty_like(values)
    _along_rows(values, _number(overall), *_constants(micro), out)
    return out


def recast_rows(matrix: Recast, first: int, out: Tensor) -> None:
    """Fill `out` with the rows of `matrix.decode()` from `first` on, where a block must start."""
    decode_rows(matrix.unscaled, first, out)
    _down_columns(out, _number(matrix.stored.tensor_scale), *_constants(matrix.micro))


def _number(scale: Tensor | None) -> Any:
    return np.float32(1 if scale is None else scale.item())


@functools.cache
def _constants(micro: Micro) -> tuple[Any, ...]:
    grid = micro.largest, micro.least_normal, 2 ** (23 - micro.mantissa)
    rule = ("floor", "rceil", "nearest").index(micro.rule)
    return micro.block, rule, micro.top_exponent, tuple(map(np.float32, grid))


@kernel
def _along_rows(
    x: NDArray, overall: float, block: int, rule: int, top: int, grid: tuple, out: NDArray
) -> None:
    columns = x.shape[1]
    for row in prange(x.shape[0]):
        for first in range(0, columns, block):
            # Unsigned indices spare the test for negative ones, which keeps loops from vectorizing.
            start, end = np.uint64(first), np.uint64(min(first + block, columns))
            amax = np.int32(0)
            for column in range(start, end):
                amax = max(amax, _magnitude(x[row, column]))
            inverse, scale = _scale(amax, overall, rule, top, grid[0])
            for column in range(start, end):
                out[row, column] = _nearest(x[row, column] * inverse, grid) * scale


@kernel
def _down_columns(x: NDArray, after: float, block: int, rule: int, top: int, grid: tuple) -> None:
    rows, columns = x.shape
    for index in prange(-(-rows // block)):
        band = x[index * block : (index + 1) * block]
        amax = np.zeros(columns, np.int32)
        inverses, scales = np.empty(columns, np.float32), np.empty(columns, np.float32)
        for row in range(len(band)):
            for column in range(columns):
                amax[column] = max(amax[column], _magnitude(band[row, column]))
        for column in range(columns):
            inverse, scale = _scale(amax[column], np.float32(1), rule, top, grid[0])
            inverses[column], scales[column] = inverse, scale
        for row in range(len(band)):
            for column in range(columns):
                value = _nearest(band[row, column] * inverses[column], grid)
                band[row, column] = value * scales[column] * after


@njit(error_model="numpy")
def _scale(amax: Any, overall: Any, rule: int, top: int, largest: Any) -> tuple[Any, Any]:
    """From the bits of a block's largest magnitude: its factor before rounding, and after."""
    one = np.float32(1)
    if amax >= EXPONENT:
        return one, np.float32(np.nan)
    if rule == _NEAREST:
        scale = _nearest(max(_float(amax) / largest / overall, _E4M3[1]), _E4M3)
        return one / overall / scale, scale * overall
    if rule == _FLOOR:
        code = (amax >> 23) - top
    else:
        bits = _magnitude(_float(amax) / largest * np.float32(4))
        whole = np.float32((bits >> 23) - 129)
        above = whole + np.float32(bits & 0x7FFFFF) * np.float32(LOG2_E / 2**23) > whole
        code = (bits >> 23) - 2 + above
    if code <= 0:
        return np.float32(2.0**126) if rule == _FLOOR else one, np.float32(2.0**-127)
    return _float((254 - code) << 23), _float(code << 23)


@_inline
def _nearest(value: Any, grid: tuple) -> Any:
    largest, least_normal, shift = grid
    size = abs(value)
    size = largest if size > largest else size
    magic = max(_float(_magnitude(size) & EXPONENT), least_normal) * shift
    return np.copysign((size + magic) - magic, value)


@_inline
def _magnitude(value: Any) -> Any:
    """As an integer, which orders alike and keeps a NaN on top."""
    return np.int32(np.float32(value).view(np.int32) & 0x7FFFFFFF)


@_inline
def _float(bits: Any) -> Any:
    return np.int32(bits).view(np.float32)


# Matmuls against a packed matrix, decoded a tile of rows at a time into one reused buffer.

# A 16-bit matrix needs no table: torch's own widening copy is already vectorized.
Stored = Coded | Recast | Tensor

# Below this many multiply-adds in a tile, setting up oneDNN costs more than it saves.
_ONEDNN_WORK = 2**23
# Smaller tiles would stay in a nearer cache, but lose more than that in launches.
_TILE_ROWS = 640


def linear(x: Tensor, matrix: Stored, bias: Tensor | None) -> Tensor:
    """`x @ matrix.T + bias` for a 2-D `x`."""
    if _is_one_tile(matrix):
        return _linear(x, decode(matrix).to(x.dtype), bias)
    out = x.new_empty(len(x), matrix.shape[0])
    for rows, tile in _tiles(matrix, x):
        if _suits_onednn(x, tile):
            out[:, rows] = _onednn_linear(x, tile, None if bias is None else bias[rows])
        elif bias is None:
            torch.mm(x, tile.t(), out=out[:, rows])
        else:
            torch.addmm(bias[rows], x, tile.t(), out=out[:, rows])
    return out


def input_grad(grad: Tensor, matrix: Stored) -> Tensor:
    """`grad @ matrix` for a 2-D `grad`."""
    if _is_one_tile(matrix):
        return _linear(grad, decode(matrix).to(grad.dtype).t(), None)
    # Summing the tiles' shares in a 16-bit dtype would lose more than one whole matmul does.
    dtype = torch.promote_types(grad.dtype, torch.float32)
    out = grad.new_empty(0)
    for rows, tile in _tiles(matrix, grad):
        part, onednn = grad[:, rows], _suits_onednn(grad, tile)
        if rows.start and grad.dtype == dtype and not onednn:
            out.addmm_(part, tile)
            continue
        share = _onednn_linear(part, tile.t(), None) if onednn else part @ tile
        out = out.add_(share) if rows.start else share.to(dtype)
        del share
    return out.to(grad.dtype)


def decode(matrix: Stored) -> Tensor:
    """The whole matrix in fp32."""
    out = torch.empty(matrix.shape, dtype=torch.float32, device="cpu")
    _fill(matrix, 0, out)
    return out


def _linear(x: Tensor, tile: Tensor, bias: Tensor | None) -> Tensor:
    return _onednn_linear(x, tile, bias) if _suits_onednn(x, tile) else F.linear(x, tile, bias)


def _suits_onednn(operand: Tensor, tile: Tensor) -> bool:
    if not compat.onednn_beats_mkl() or tile.dtype != torch.float32:
        return False
    return len(operand) * tile.numel() >= _ONEDNN_WORK and min(tile.shape) > 1


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _is_one_tile(matrix: Stored) -> bool:
    """On such a matrix, slicing and looping would cost as much as decoding."""
    return matrix.shape[0] <= _TILE_ROWS


def _tiles(matrix: Stored, operand: Tensor) -> Iterator[tuple[slice, Tensor]]:
    rows, columns = matrix.shape
    count = -(-rows // _TILE_ROWS)
    step = matrix.micro.block if isinstance(matrix, Recast) else 16  # No block may be cut.
    height = min(rows, -(-rows // (count * step)) * step)  # Even tiles: a thin last one is slow.
    buffer = operand.new_empty(height, columns, dtype=torch.float32)
    for first in range(0, rows, height):
        tile = buffer[: rows - first]
        _fill(matrix, first, tile)
        yield slice(first, first + len(tile)), tile.to(operand.dtype)


def _fill(matrix: Stored, first: int, out: Tensor) -> None:
    if isinstance(matrix, Coded):
        decode_rows(matrix, first, out)
    elif isinstance(matrix, Recast):
        recast_rows(matrix, first, out)
    else:
        out.copy_(matrix[first : first + len(out)])
