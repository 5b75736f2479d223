"""The numbers that describe a microscaling format."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from qrotary_bench.kernels.coded import byte_table

EXPONENT = 0x7F800000  # Of an fp32.
LOG2_E = 1.4426950408889634
LEAST_E4M3, LARGEST_E4M3 = 2.0**-6, 448.0
# Below this, the reciprocal of a block's whole scale could overflow.
LEAST_TENSOR_SCALE = 2.0**-120


class Micro(NamedTuple):
    """E4M3 or E2M1 elements. The rules `floor` and `rceil` give each block a power of two (E8M0).
    The rule `nearest` gives it an E4M3 number, which is multiplied by one scale for the tensor."""

    bits: int
    rule: str

    @property
    def has_tensor_scale(self) -> bool:
        return self.rule == "nearest"

    @property
    def block(self) -> int:
        return 16 if self.has_tensor_scale else 32

    @property
    def mantissa(self) -> int:
        return 3 if self.bits == 8 else 1

    @property
    def largest(self) -> float:
        return LARGEST_E4M3 if self.bits == 8 else 6.0

    @property
    def least_normal(self) -> float:
        return LEAST_E4M3 if self.bits == 8 else 1.0

    @property
    def top_exponent(self) -> int:
        """That of `largest`."""
        return 8 if self.bits == 8 else 2


@functools.cache
def tables(micro: Micro, device: torch.device) -> tuple[Tensor, Tensor]:
    """What each element's code means, and each scale's. Older torch has no E2M1 or E8M0."""
    e4m3, sizes = byte_table(torch.float8_e4m3fn, device), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    with torch.inference_mode(False):
        e2m1, e8m0 = (
            torch.tensor(values, dtype=torch.float32, device=device)
            for values in (
                [sign * size for sign in (1.0, -1.0) for size in sizes],
                [*(2.0**power for power in range(-127, 128)), torch.nan],
            )
        )
    return e4m3 if micro.bits == 8 else e2m1, e4m3 if micro.has_tensor_scale else e8m0
