"""Looking up and scaling eight codes at a time. Left alone, LLVM uses a gather, which is slower."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from qrotary_bench.kernels.cpu.vectors import FLOATS, INTS, Vectors, has_avx2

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
