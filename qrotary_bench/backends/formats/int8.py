import dataclasses
import functools

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed, Shape, checked
from qrotary_bench.backends.rounding import Int8Rounding
from qrotary_bench.errors import check_count
from qrotary_bench.kernels.coded import Coded, byte_table, tile_amax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Int8(Backend):
    """int8 weights with a scale per row, multiplied by int8 inputs and int8 gradients.

    Each token gets its own scale. A few channels of a real model are a hundred times larger than
    the rest and would leave those no levels, so the `outliers` largest are multiplied in floating
    point. A fixed count, unlike a threshold, keeps shapes static and the host from waiting.
    """

    name = "int8"

    outliers: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("outliers", self.outliers, minimum=0)

    def pack(self, weight: Tensor) -> Packed:
        weight = checked(weight).float().contiguous()
        scales = tile_amax(weight, 1, weight.shape[1]) / 127
        return (weight / scales.clamp(min=1e-37)).round_().to(torch.int8), scales.view(-1)

    @functools.cached_property
    def rounding(self) -> Int8Rounding:
        return Int8Rounding(self.outliers)

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, scales = packed
        return Coded(codes, byte_table(torch.int8, codes.device), scales, shape, shape[1])
