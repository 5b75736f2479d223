"""The `int8` product on a CPU without VNNI, in one kernel from the levels to the fp32 result.

oneDNN would copy the whole matrix into its own layout on each call, and leave the scales and the
outliers to three more passes. Here each thread lays out a few columns at a time, in its cache.
"""

import numpy as np
import torch
from numba import njit, prange
from numpy.typing import NDArray
from torch import Tensor

from qrotary_bench.kernels.cpu.int8_tile import PLUS_128, ROWS, WIDTH, interleave, multiply_tile
from qrotary_bench.kernels.cpu.jit import kernel
from qrotary_bench.kernels.cpu.vectors import address, has_avx2

LEVELS = 63
_PANELS = 4  # At a time: together they are as wide as a cache line.


def serves(tokens: int, codes: Tensor) -> bool:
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
