"""The inner loop of the AVX2 integer product: a tile of `ROWS` tokens by `WIDTH` outputs.

`vpmaddubsw` multiplies unsigned by signed bytes, and adds pairs in 16 bits. So a weight is laid
out plus 128, an activation has 7 bits, and each token's sum starts at minus 128 times its levels.

A panel holds `WIDTH` columns: for every four inputs, a row with four weights of each column.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from qrotary_bench.kernels.cpu.vectors import BYTES, FLOATS, INTS, SHORTS, Vectors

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
