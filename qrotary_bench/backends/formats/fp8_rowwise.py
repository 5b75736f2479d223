import functools

import torch
from torch import Tensor

from qrotary_bench.backends.formats.fp8_base import Fp8Backend
from qrotary_bench.backends.fp8 import cast
from qrotary_bench.backends.fp8.cast import E4M3, te_block_scale
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.backends.rounding import Fp8Rounding
from qrotary_bench.kernels.coded import Coded, tile_amax

# torchao's. It also keeps a row of zeros from outweighing the others in the gradient's scale.
_LEAST_AMAX = 1e-12


class Fp8Rowwise(Fp8Backend):
    """torchao's `rowwise` recipe: E4M3 weights, inputs and gradients, with a scale per row.

    For backward torchao casts its 16-bit weight again, by columns. We keep one copy, and move its
    scales into the gradient. All scales are powers of two, so the two ways round alike except in
    FP8's subnormal range.
    """

    name = "fp8-rowwise"

    @functools.cached_property
    def rounding(self) -> Fp8Rounding:
        return Fp8Rounding(te_block_scale, "row", grad_dtype=E4M3)

    def encode(self, weight: Tensor) -> Packed:
        largest = tile_amax(weight, 1, weight.shape[1]).clamp_(min=_LEAST_AMAX)
        scales = te_block_scale(largest, torch.finfo(E4M3).max)
        return cast.encode(weight, scales, E4M3).view(torch.uint8), scales.reciprocal().view(-1)

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        return super().stored(packed, shape)._replace(band=1)
