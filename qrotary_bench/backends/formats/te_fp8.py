import dataclasses
import functools

import torch
from torch import Tensor

from qrotary_bench.backends.formats.fp8_base import Fp8Backend
from qrotary_bench.backends.fp8 import cast
from qrotary_bench.backends.fp8.cast import E4M3, E5M2, te_block_scale, te_scale
from qrotary_bench.backends.fp8.window import AmaxWindow, Scaling
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.backends.rounding import FP8_BLOCK, Fp8Rounding
from qrotary_bench.errors import check_choice
from qrotary_bench.kernels.coded import Coded, spread, tile_amax


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeFp8(Fp8Backend):
    """Transformer Engine's FP8 recipes.

    `current`: one exact scale per tensor, taken just in time. `delayed`: inputs and gradients use
    the last 1024 steps and start at 1, while the weight, cast only once, uses its own amax.
    `block`: E4M3 throughout, with a power-of-two scale per 128 x 128 weights or 1 x 128 inputs.
    """

    name = "te-fp8"

    scaling: str = "current"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("te-fp8 scaling", self.scaling, ("current", "delayed", "block"))

    @functools.cached_property
    def rounding(self) -> Fp8Rounding:
        if self.scaling == "block":
            return Fp8Rounding(te_block_scale, "block", grad_dtype=E4M3)
        return Fp8Rounding(te_scale, "tensor")

    def new_scaling(self) -> Scaling | None:
        if self.scaling != "delayed":
            return None
        return Scaling(*(AmaxWindow(te_scale, d, 1024, warm_up=False) for d in (E4M3, E5M2)))

    def encode(self, weight: Tensor) -> Packed:
        if self.scaling != "block":
            return super().encode(weight)
        grid = te_block_scale(tile_amax(weight, FP8_BLOCK, FP8_BLOCK), torch.finfo(E4M3).max)
        scales = spread(grid, (len(weight), weight.shape[1]), FP8_BLOCK, FP8_BLOCK)
        return cast.encode(weight, scales, E4M3).view(torch.uint8), grid.reciprocal()

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        coded = super().stored(packed, shape)
        return coded._replace(run=FP8_BLOCK, band=FP8_BLOCK) if self.scaling == "block" else coded
