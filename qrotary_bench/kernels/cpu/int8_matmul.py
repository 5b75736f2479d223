"""Numba kernels for int8 matmuls: quantizing rows, an AVX2 product, and rescaling."""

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

# Numba kernels on either side of an integer GEMM. Each saves several passes over memory.

_MAGNITUDE = np.int32(0x7FFFFFFF)


def column_amax(x: Tensor) -> Tensor:
    """`x.abs().amax(0)` of a contiguous fp32 matrix."""
    partial = x.new_zeros(min(len(x), torch.get_num_threads()), x.shape[1], dtype=torch.int32)
    _column_amax(x.view(torch.int32), partial)
    return partial.amax(0).view(torch.float32)


def quantize_rows(x: Tensor, factors: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """`x * factors` as int8 codes, and each row's step."""
    codes, steps = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x))
    _quantize(x, factors, np.float32(levels), codes, steps)
    return codes, steps


def scaled_columns(x: Tensor, columns: Tensor, factors: Tensor) -> Tensor:
    """`(x * factors)[:, columns]`."""
    out = x.new_empty(len(x), len(columns))
    _gather(x, columns, factors, out)
    return out


def rescaled(products: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`products * rows[:, None] * columns` in fp32, written over the products."""
    out = products.view(torch.float32)
    if products.dtype == torch.float32:
        return out.mul_(rows.unsqueeze(1)).mul_(columns)
    _rescale(products, rows, columns)
    return out


def transposed(matrix: Tensor) -> Tensor:
    """`matrix.t().contiguous()`, on all threads and a cache-sized square at a time."""
    out = matrix.new_empty(matrix.shape[::-1])
    _transpose(matrix.contiguous(), out)
    return out


@kernel
def _transpose(matrix: NDArray, out: NDArray) -> None:
    rows, columns = matrix.shape
    for band in prange((columns + 63) // 64):
        left = np.int64(band) * 64
        for top in range(0, rows, 8):
            for column in range(uint64(left), uint64(min(left + 64, columns))):
                for row in range(uint64(top), uint64(min(top + 8, rows))):
                    out[column, row] = matrix[row, column]


@kernel
def _gather(x: NDArray, columns: NDArray, factors: NDArray, out: NDArray) -> None:
    for row in prange(len(x)):
        for place in range(len(columns)):
            column = uint64(columns[place])
            out[row, place] = x[row, column] * factors[column]


# Magnitudes are compared as integers, which order alike, vectorize, and keep a NaN on top.


@kernel
def _column_amax(bits: NDArray, partial: NDArray) -> None:
    for part in prange(len(partial)):
        largest = partial[part]
        for row in range(np.int64(part), len(bits), len(partial)):
            for column in range(bits.shape[1]):
                largest[column] = max(largest[column], np.int32(bits[row, column] & _MAGNITUDE))


@kernel
def _quantize(x: NDArray, factors: NDArray, levels: float, codes: NDArray, steps: NDArray) -> None:
    for row in prange(len(x)):
        largest = np.int32(0)
        for column in range(x.shape[1]):
            bits = np.float32(x[row, column] * factors[column]).view(np.int32)
            largest = max(largest, np.int32(bits & _MAGNITUDE))
        step = np.int32(largest).view(np.float32) / levels
        steps[row] = step
        inverse = np.float32(1) / max(step, np.float32(1e-37))
        for column in range(x.shape[1]):
            codes[row, column] = np.int8(np.rint(x[row, column] * factors[column] * inverse))


@kernel
def _rescale(products: NDArray, rows: NDArray, columns: NDArray) -> None:
    for row in prange(len(products)):
        step = rows[row]
        for column in range(products.shape[1]):
            value = np.float32(products[row, column]) * step * columns[column]
            products[row, column] = np.float32(value).view(np.int32)


# The inner loop of the AVX2 integer product: a tile of `ROWS` tokens by `WIDTH` outputs.
#
# `vpmaddubsw` multiplies unsigned by signed bytes, and adds pairs in 16 bits. So a weight is laid
# out plus 128, an activation has 7 bits, and each token's sum starts at minus 128 times its levels.
#
# A panel holds `WIDTH` columns: for every four inputs, a row with four weights of each column.

ROWS, WIDTH = 4, 16
PLUS_128 = 0x80808080  # Flipping the sign bits of four weights adds it to each.
_HALVES = (0, 32)  # The two vectors of a row.


@intrinsic
def multiply_tile(typing: Any, integers: Any, scales: Any, floats: Any, out: Any) -> Any:
    """`(levels @ panel) * steps[:, None] * after + left @ right`. Each argument is a tuple:
    (levels, inputs, panel, starts), (steps, after), (left, columns, right), (out, columns)."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        v = Vectors(builder)
        integers, (steps, after), floats, (out, columns) = (
            [builder.extract_value(arg, i) for i in range(len(arg.type))] for arg in args
        )
        scaled = []
        for index, total in enumerate(_integer_sums(v, *integers)):
            step = v.splat(v.load(FLOATS.element, steps, 4 * (index // 2)))
            value = builder.fmul(builder.sitofp(total, FLOATS), step)
            scaled.append(builder.fmul(value, v.load(FLOATS, after, _HALVES[index % 2])))
        for index, value in enumerate(_plus_floats(v, scaled, *floats)):
            v.store(value, v.at(out, columns, 4 * (index // 2)), _HALVES[index % 2])

    return types.void(*(types.UniTuple(types.intp, size) for size in (4, 2, 3, 2))), emit


@intrinsic
def interleave(typing: Any, codes: Any, columns: Any, panel_row: Any) -> Any:
    """A row of a panel, from `WIDTH` codes in each of four rows of a matrix."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        v = Vectors(builder)
        for half in _HALVES:
            words = INTS([PLUS_128] * 8)
            for row in range(4):
                eight = v.load(
                    ir.VectorType(BYTES.element, 8), v.at(args[0], args[1], row), half // 4
                )
                shifted = builder.shl(builder.zext(eight, INTS), INTS([8 * row] * 8))
                words = builder.xor(words, shifted)
            v.store(words, args[2], half)

    return types.void(*[types.intp] * 3), emit


def _integer_sums(v: Vectors, levels: Any, inputs: Any, panel: Any, starts: Any) -> list[Any]:
    firsts = [v.splat(v.load(INTS.element, starts, 4 * row)) for row in range(ROWS)]
    builder, totals = v.builder, v.variables([first for first in firsts for _ in _HALVES])
    with v.loop(builder.lshr(inputs, inputs.type(2))) as word:
        for row in range(ROWS):
            four = v.load(INTS.element, v.at(v.at(levels, inputs, row), word, 4))
            spread = builder.bitcast(v.splat(four), BYTES)
            for total, half in zip(totals[2 * row :], _HALVES, strict=False):
                weights = v.load(BYTES, v.at(panel, word, 4 * WIDTH), half)
                pairs = v.call("x86.avx2.pmadd.ub.sw", SHORTS, weights, spread)
                sums = v.call("x86.avx2.pmadd.wd", INTS, pairs, SHORTS([1] * 16))
                builder.store(builder.add(builder.load(total), sums), total)
    return [builder.load(total) for total in totals]


def _plus_floats(v: Vectors, start: list[Any], left: Any, count: Any, right: Any) -> list[Any]:
    builder, totals = v.builder, v.variables(start)
    with v.loop(count) as index:
        for row in range(ROWS):
            factor = v.splat(v.load(FLOATS.element, v.at(v.at(left, count, 4 * row), index, 4)))
            for total, half in zip(totals[2 * row :], _HALVES, strict=False):
                weights = v.load(FLOATS, v.at(right, index, 4 * WIDTH), half)
                builder.store(
                    v.call("fma.v8f32", FLOATS, factor, weights, builder.load(total)), total
                )
    return [builder.load(total) for total in totals]


# The `int8` product on a CPU without VNNI, in one kernel from the levels to the fp32 result.
#
# oneDNN would copy the whole matrix into its own layout on each call, and leave the scales and the
# outliers to three more passes. Here each thread lays out a few columns at a time, in its cache.

LEVELS = 63
_PANELS = 4  # At a time: together they are as wide as a cache line.


def supports(tokens: int, codes: Tensor) -> bool:
    whole = tokens >= ROWS and codes.shape[0] % 4 == 0 and codes.shape[1] % WIDTH == 0
    return whole and (codes.is_contiguous() or codes.t().is_contiguous()) and has_avx2()


def product(
    levels: Tensor, steps: Tensor, outliers: Tensor, wide: Tensor, codes: Tensor, after: Tensor
) -> Tensor:
    """`((levels @ codes) * steps[:, None] + outliers @ codes[wide]) * after`."""
    (inputs, outputs), across = codes.shape, codes.is_contiguous()
    threads = min(torch.get_num_threads(), outputs // WIDTH)
    panels = steps.new_empty(threads, _PANELS, inputs // 4, WIDTH, dtype=torch.int32)
    rights, out = steps.new_empty(threads, len(wide), WIDTH), steps.new_empty(len(steps), outputs)
    tokens = levels, steps, torch.empty_like(steps, dtype=torch.int32), outliers
    _product(
        *tokens,
        wide,
        codes if across else codes.t(),
        across,
        after.float().contiguous(),
        panels,
        rights,
        out,
    )
    return out


@kernel
def _product(
    levels: NDArray,
    steps: NDArray,
    starts: NDArray,
    left: NDArray,
    wide: NDArray,
    stored: NDArray,
    across: bool,
    after: NDArray,
    panels: NDArray,
    rights: NDArray,
    out: NDArray,
) -> None:
    """`stored` is (inputs, outputs) if `across`, and else the transpose."""
    (tokens, inputs), outputs, count = levels.shape, out.shape[1], len(wide)
    for token in prange(tokens):
        total = np.int32(0)
        for i in range(inputs):
            total = np.int32(total + levels[token, i])
        starts[token] = -128 * total
    for thread in prange(len(panels)):
        first = np.int64(thread) * (outputs // WIDTH) // len(panels)
        last = (np.int64(thread) + 1) * (outputs // WIDTH) // len(panels)
        for index in range(first, last):
            slot, column = (index - first) % _PANELS if across else 0, index * WIDTH
            if not across:
                _lay_out_rows(stored[column : column + WIDTH].view(np.int32), panels[thread, 0])
            elif slot == 0:
                _lay_out_columns(stored, column, panels[thread, : last - index])
            for i in range(count):
                for j in range(WIDTH):
                    code = stored[wide[i], column + j] if across else stored[column + j, wide[i]]
                    rights[thread, i, j] = np.float32(code) * after[column + j]
            panel, right = address(panels[thread, slot]), address(rights[thread])
            for top in range(0, tokens, ROWS):
                row = min(top, tokens - ROWS)  # The last tile overlaps the one before it.
                multiply_tile(
                    (address(levels) + row * inputs, inputs, panel, address(starts) + 4 * row),
                    (address(steps) + 4 * row, address(after) + 4 * column),
                    (address(left) + 4 * row * count, count, right),
                    (address(out) + 4 * (row * outputs + column), outputs),
                )


@njit
def _lay_out_rows(words: NDArray, panel: NDArray) -> None:
    for word in range(words.shape[1]):
        for j in range(WIDTH):
            panel[word, j] = words[j, word] ^ PLUS_128


@njit
def _lay_out_columns(codes: NDArray, first: int, panels: NDArray) -> None:
    (slots, words, _), columns = panels.shape, codes.shape[1]
    for word in range(words):
        for slot in range(slots):
            source = address(codes) + 4 * word * columns + first + slot * WIDTH
            interleave(source, columns, address(panels) + 4 * WIDTH * (slot * words + word))
