"""Numba kernels for int8 matmuls.

Most run before or after oneDNN's integer GEMM, and each saves several passes over memory. On a CPU
without VNNI, an AVX2 kernel replaces that GEMM.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types, uint64
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from qrotary_bench.kernels.cpu.jit import (
    BYTES,
    FLOATS,
    INTS,
    SHORTS,
    Vectors,
    address,
    has_avx2,
    kernel,
)

# Magnitudes are compared as integers, which vectorize and sort like the floats, with NaN highest.
_ABS_MASK = np.int32(0x7FFFFFFF)
# AVX2's `vpmaddubsw` multiplies unsigned by signed bytes, and adds pairs in 16 bits. So weights get
# 128 added, activations have 7 bits, and a token's sum starts at -128 times the sum of its codes.
MAX_CODE = 63
_PLUS_128 = 0x80808080  # Flipping the sign bits of four weights adds 128 to each.
_ROWS, _WIDTH = 4, 16  # The tokens and outputs of a tile.
# A panel is `_WIDTH` weight columns: for every four inputs, a row with four weights of each column.
_PANELS = 4  # This many are laid out at a time, as together they are a cache line wide.
_HALVES = (0, 32)  # The byte offsets of a panel row's two vectors.


def column_amax(x: Tensor) -> Tensor:
    """Return `x.abs().amax(0)` for a contiguous fp32 matrix."""
    partial = x.new_zeros(min(len(x), torch.get_num_threads()), x.shape[1], dtype=torch.int32)
    _column_amax(x.view(torch.int32), partial)
    return partial.amax(0).view(torch.float32)


def quantize_rows(x: Tensor, factors: Tensor, qmax: int) -> tuple[Tensor, Tensor]:
    """Quantize `x * factors` to int8, and return the codes and each row's scale."""
    codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x))
    _quantize(x, factors, np.float32(qmax), codes, scales)
    return codes, scales


def scaled_columns(x: Tensor, columns: Tensor, factors: Tensor) -> Tensor:
    """Return `(x * factors)[:, columns]`."""
    out = x.new_empty(len(x), len(columns))
    _gather(x, columns, factors, out)
    return out


def rescale_(sums: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    """Return `sums * row_scales[:, None] * column_scales` in fp32, overwriting `sums`."""
    out = sums.view(torch.float32)
    if sums.dtype == torch.float32:
        return out.mul_(row_scales.unsqueeze(1)).mul_(column_scales)
    _rescale(sums, row_scales, column_scales)
    return out


def transposed(matrix: Tensor) -> Tensor:
    """Return `matrix.t().contiguous()`, using all threads and cache-sized tiles."""
    out = matrix.new_empty(matrix.shape[::-1])
    _transpose(matrix.contiguous(), out)
    return out


@kernel
def _transpose(matrix: NDArray, out: NDArray) -> None:
    rows, columns = matrix.shape
    for strip in prange((columns + 63) // 64):
        left = np.int64(strip) * 64
        for top in range(0, rows, 8):
            for column in range(uint64(left), uint64(min(left + 64, columns))):
                for row in range(uint64(top), uint64(min(top + 8, rows))):
                    out[column, row] = matrix[row, column]


@kernel
def _gather(x: NDArray, columns: NDArray, factors: NDArray, out: NDArray) -> None:
    for row in prange(len(x)):
        for index in range(len(columns)):
            column = uint64(columns[index])
            out[row, index] = x[row, column] * factors[column]


@kernel
def _column_amax(bits: NDArray, partial: NDArray) -> None:
    for part in prange(len(partial)):
        amax = partial[part]
        for row in range(np.int64(part), len(bits), len(partial)):
            for column in range(bits.shape[1]):
                amax[column] = max(amax[column], np.int32(bits[row, column] & _ABS_MASK))


@kernel
def _quantize(x: NDArray, factors: NDArray, qmax: float, codes: NDArray, scales: NDArray) -> None:
    for row in prange(len(x)):
        amax = np.int32(0)
        for column in range(x.shape[1]):
            bits = np.float32(x[row, column] * factors[column]).view(np.int32)
            amax = max(amax, np.int32(bits & _ABS_MASK))
        scale = np.int32(amax).view(np.float32) / qmax
        scales[row] = scale
        inverse = np.float32(1) / max(scale, np.float32(1e-37))
        for column in range(x.shape[1]):
            codes[row, column] = np.int8(np.rint(x[row, column] * factors[column] * inverse))


@kernel
def _rescale(sums: NDArray, row_scales: NDArray, column_scales: NDArray) -> None:
    for row in prange(len(sums)):
        scale = row_scales[row]
        for column in range(sums.shape[1]):
            value = np.float32(sums[row, column]) * scale * column_scales[column]
            sums[row, column] = np.float32(value).view(np.int32)


def supports(tokens: int, codes: Tensor) -> bool:
    """Return whether the AVX2 matmul can run on this CPU, with these shapes and strides."""
    aligned = tokens >= _ROWS and codes.shape[0] % 4 == 0 and codes.shape[1] % _WIDTH == 0
    return aligned and (codes.is_contiguous() or codes.t().is_contiguous()) and has_avx2()


def matmul(
    x: Tensor, scales: Tensor, outliers: Tensor, channels: Tensor, codes: Tensor, post_scale: Tensor
) -> Tensor:
    """Return `((x @ codes) * scales[:, None] + outliers @ codes[channels]) * post_scale`.

    oneDNN would copy the whole matrix into its own layout on each call, and leave the scales and
    outliers to three more passes. Here each thread lays out a few columns at a time, in its cache.
    """
    (inputs, outputs), row_major = codes.shape, codes.is_contiguous()
    threads = min(torch.get_num_threads(), outputs // _WIDTH)
    panels = scales.new_empty(threads, _PANELS, inputs // 4, _WIDTH, dtype=torch.int32)
    rights = scales.new_empty(threads, len(channels), _WIDTH)
    out = scales.new_empty(len(scales), outputs)
    per_token = x, scales, torch.empty_like(scales, dtype=torch.int32), outliers
    _matmul(
        *per_token,
        channels,
        codes if row_major else codes.t(),
        row_major,
        post_scale.float().contiguous(),
        panels,
        rights,
        out,
    )
    return out


@kernel
def _matmul(
    x_codes: NDArray,
    scales: NDArray,
    offsets: NDArray,
    left: NDArray,
    channels: NDArray,
    weight: NDArray,
    row_major: bool,
    post_scale: NDArray,
    panels: NDArray,
    rights: NDArray,
    out: NDArray,
) -> None:
    """Fill `out`. `weight` is (inputs, outputs) if `row_major`, and otherwise the transpose."""
    (tokens, inputs), outputs, count = x_codes.shape, out.shape[1], len(channels)
    for token in prange(tokens):
        total = np.int32(0)
        for i in range(inputs):
            total = np.int32(total + x_codes[token, i])
        offsets[token] = -128 * total
    for thread in prange(len(panels)):
        first = np.int64(thread) * (outputs // _WIDTH) // len(panels)
        last = (np.int64(thread) + 1) * (outputs // _WIDTH) // len(panels)
        for index in range(first, last):
            slot, column = (index - first) % _PANELS if row_major else 0, index * _WIDTH
            if not row_major:
                _panel_from_rows(weight[column : column + _WIDTH].view(np.int32), panels[thread, 0])
            elif slot == 0:
                _panels_from_columns(weight, column, panels[thread, : last - index])
            for i in range(count):
                for j in range(_WIDTH):
                    code = (
                        weight[channels[i], column + j]
                        if row_major
                        else weight[column + j, channels[i]]
                    )
                    rights[thread, i, j] = np.float32(code) * post_scale[column + j]
            panel, right = address(panels[thread, slot]), address(rights[thread])
            for top in range(0, tokens, _ROWS):
                row = min(top, tokens - _ROWS)  # The last tile overlaps the one before it.
                _multiply_tile(
                    (address(x_codes) + row * inputs, inputs, panel, address(offsets) + 4 * row),
                    (address(scales) + 4 * row, address(post_scale) + 4 * column),
                    (address(left) + 4 * row * count, count, right),
                    (address(out) + 4 * (row * outputs + column), outputs),
                )


@intrinsic
def _multiply_tile(typing: Any, integers: Any, factors: Any, floats: Any, out: Any) -> Any:
    """Compute one tile of `(x_codes @ panel) * scales[:, None] * post_scale + left @ right`.

    The arguments are tuples of addresses and sizes: (x_codes, inputs, panel, offsets), (scales,
    post_scale), (left, columns, right) and (out, columns).
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        v = Vectors(builder)
        integers, (scales, post_scale), floats, (out, columns) = (
            [builder.extract_value(arg, i) for i in range(len(arg.type))] for arg in args
        )
        scaled = []
        for index, total in enumerate(_integer_sums(v, *integers)):
            scale = v.splat(v.load(FLOATS.element, scales, 4 * (index // 2)))
            value = builder.fmul(builder.sitofp(total, FLOATS), scale)
            scaled.append(builder.fmul(value, v.load(FLOATS, post_scale, _HALVES[index % 2])))
        for index, value in enumerate(_add_float_matmul(v, scaled, *floats)):
            v.store(value, v.at(out, columns, 4 * (index // 2)), _HALVES[index % 2])

    return types.void(*(types.UniTuple(types.intp, size) for size in (4, 2, 3, 2))), emit


@intrinsic
def _interleave(typing: Any, codes: Any, columns: Any, panel_row: Any) -> Any:
    """Write one row of a panel, from `_WIDTH` codes in each of four rows of a matrix."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        v = Vectors(builder)
        for half in _HALVES:
            words = INTS([_PLUS_128] * 8)
            for row in range(4):
                eight = v.load(
                    ir.VectorType(BYTES.element, 8), v.at(args[0], args[1], row), half // 4
                )
                shifted = builder.shl(builder.zext(eight, INTS), INTS([8 * row] * 8))
                words = builder.xor(words, shifted)
            v.store(words, args[2], half)

    return types.void(*[types.intp] * 3), emit


def _integer_sums(v: Vectors, x_codes: Any, inputs: Any, panel: Any, offsets: Any) -> list[Any]:
    initial = [v.splat(v.load(INTS.element, offsets, 4 * row)) for row in range(_ROWS)]
    builder, totals = v.builder, v.variables([first for first in initial for _ in _HALVES])
    with v.loop(builder.lshr(inputs, inputs.type(2))) as word:
        for row in range(_ROWS):
            four = v.load(INTS.element, v.at(v.at(x_codes, inputs, row), word, 4))
            spread = builder.bitcast(v.splat(four), BYTES)
            for total, half in zip(totals[2 * row :], _HALVES, strict=False):
                weights = v.load(BYTES, v.at(panel, word, 4 * _WIDTH), half)
                pairs = v.call("x86.avx2.pmadd.ub.sw", SHORTS, weights, spread)
                sums = v.call("x86.avx2.pmadd.wd", INTS, pairs, SHORTS([1] * 16))
                builder.store(builder.add(builder.load(total), sums), total)
    return [builder.load(total) for total in totals]


def _add_float_matmul(v: Vectors, start: list[Any], left: Any, count: Any, right: Any) -> list[Any]:
    builder, totals = v.builder, v.variables(start)
    with v.loop(count) as index:
        for row in range(_ROWS):
            factor = v.splat(v.load(FLOATS.element, v.at(v.at(left, count, 4 * row), index, 4)))
            for total, half in zip(totals[2 * row :], _HALVES, strict=False):
                weights = v.load(FLOATS, v.at(right, index, 4 * _WIDTH), half)
                builder.store(
                    v.call("fma.v8f32", FLOATS, factor, weights, builder.load(total)), total
                )
    return [builder.load(total) for total in totals]


@njit
def _panel_from_rows(words: NDArray, panel: NDArray) -> None:
    for word in range(words.shape[1]):
        for j in range(_WIDTH):
            panel[word, j] = words[j, word] ^ _PLUS_128


@njit
def _panels_from_columns(codes: NDArray, first: int, panels: NDArray) -> None:
    (slots, words, _), columns = panels.shape, codes.shape[1]
    for word in range(words):
        for slot in range(slots):
            source = address(codes) + 4 * word * columns + first + slot * _WIDTH
            _interleave(source, columns, address(panels) + 4 * _WIDTH * (slot * words + word))
