"""How every Triton kernel is defined and launched."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from qrotary_bench.machine import compilations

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
            compilations.KERNELS.add(self.function[grid](*args, **constants, **options))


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
