"""An FP8 weight that multiplies FP8 inputs and FP8 output gradients."""

import functools

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.fp8 import cast
from qrotary_bench.backends.fp8.cast import E4M3
from qrotary_bench.backends.packed import Packed, Shape, checked
from qrotary_bench.backends.rounding import Fp8Rounding
from qrotary_bench.kernels.coded import Coded, byte_table


class Fp8Backend(Backend):
    """Packs as (E4M3 bytes, fp32 inverse scales). As it stands, with one scale for the tensor."""

    @functools.cached_property
    def rounding(self) -> Fp8Rounding:
        raise NotImplementedError

    @property
    def joins_bands(self) -> bool:
        return self.rounding.span != "tensor"

    def pack(self, weight: Tensor) -> Packed:
        weight = checked(weight).contiguous()
        return self.runner(weight.device).pack(self, weight) or self.encode(weight)

    def encode(self, weight: Tensor) -> Packed:
        scale = self.rounding.scale(weight, E4M3)
        return cast.encode(weight, scale, E4M3).view(torch.uint8), scale.reciprocal()

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, inverse = packed
        return Coded(codes, byte_table(E4M3, codes.device), inverse, shape, shape[1], shape[0])
