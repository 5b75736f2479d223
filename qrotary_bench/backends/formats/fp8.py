"""Formats with FP8 weights, activations and gradients."""

import dataclasses
import functools

import torch
from torch import Tensor

from qrotary_bench.backends import fp8
from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.fp8 import (
    E4M3,
    E5M2,
    FP8_BLOCK,
    AmaxWindow,
    DelayedScaling,
    Fp8Quantizer,
    msamp_scale,
    te_block_scale,
    te_scale,
)
from qrotary_bench.backends.packed import Packed, Shape, check_weight
from qrotary_bench.errors import check_choice
from qrotary_bench.kernels.coded import Coded, byte_table, expand_grid, group_amax

# As in torchao. It also keeps a row of zeros from outweighing the others in the gradient's scale.
_MIN_AMAX = 1e-12


class Fp8Backend(Backend):
    """Stores (E4M3 bytes, fp32 inverse scales). This base class has one scale per tensor."""

    @functools.cached_property
    def quantizer(self) -> Fp8Quantizer:
        raise NotImplementedError

    @property
    def can_merge_chunks(self) -> bool:
        return self.quantizer.granularity != "tensor"

    def pack(self, weight: Tensor) -> Packed:
        weight = check_weight(weight).contiguous()
        return self.resolve_engine(weight.device).pack(self, weight) or self._quantize(weight)

    def _quantize(self, weight: Tensor) -> Packed:
        scale = self.quantizer.scale(weight, E4M3)
        return fp8.saturating_cast(weight, scale, E4M3).view(torch.uint8), scale.reciprocal()

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, inverse = packed
        return Coded(codes, byte_table(E4M3, codes.device), inverse, shape, shape[1], shape[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class MsampFp8(Fp8Backend):
    """MS-AMP's scaling tensors: E4M3 with one power-of-two scale per tensor.

    The scales of activations and gradients are `current` (from the tensor itself), or `delayed`
    (from the last 16 optimizer steps).
    """

    name = "msamp-fp8"

    scaling: str = "current"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("msamp-fp8 scaling", self.scaling, ("current", "delayed"))

    @functools.cached_property
    def quantizer(self) -> Fp8Quantizer:
        return Fp8Quantizer(msamp_scale, "tensor")

    def new_scaling(self) -> DelayedScaling | None:
        if self.scaling != "delayed":
            return None
        return DelayedScaling(*(AmaxWindow(msamp_scale, d, 16, warm_up=True) for d in (E4M3, E5M2)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeFp8(Fp8Backend):
    """Transformer Engine's FP8 recipes.

    `current`: one exact scale per tensor, from the tensor itself. `delayed`: activations and
    gradients use the last 1024 steps and start at 1; the weight, cast only once, uses its own amax.
    `block`: E4M3 throughout, with a power-of-two scale per 128 x 128 weights or 1 x 128 inputs.
    """

    name = "te-fp8"

    scaling: str = "current"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("te-fp8 scaling", self.scaling, ("current", "delayed", "block"))

    @functools.cached_property
    def quantizer(self) -> Fp8Quantizer:
        if self.scaling == "block":
            return Fp8Quantizer(te_block_scale, "block", grad_dtype=E4M3)
        return Fp8Quantizer(te_scale, "tensor")

    def new_scaling(self) -> DelayedScaling | None:
        if self.scaling != "delayed":
            return None
        return DelayedScaling(*(AmaxWindow(te_scale, d, 1024, warm_up=False) for d in (E4M3, E5M2)))

    def _quantize(self, weight: Tensor) -> Packed:
        if self.scaling != "block":
            return super()._quantize(weight)
        grid = te_block_scale(group_amax(weight, FP8_BLOCK, FP8_BLOCK), torch.finfo(E4M3).max)
        scales = expand_grid(grid, (len(weight), weight.shape[1]), FP8_BLOCK, FP8_BLOCK)
        return fp8.saturating_cast(weight, scales, E4M3).view(torch.uint8), grid.reciprocal()

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        coded = super().stored(packed, shape)
        if self.scaling != "block":
            return coded
        return coded._replace(group_size=FP8_BLOCK, group_rows=FP8_BLOCK)


class Fp8Rowwise(Fp8Backend):
    """torchao's `rowwise` recipe: E4M3 weights, activations and gradients, scaled per row.

    For backward torchao casts its 16-bit weight again, by columns. We keep one copy, and move its
    scales into the gradient. All scales are powers of two, so the two ways round alike except in
    FP8's subnormal range.
    """

    name = "fp8-rowwise"

    @functools.cached_property
    def quantizer(self) -> Fp8Quantizer:
        return Fp8Quantizer(te_block_scale, "row", grad_dtype=E4M3)

    def _quantize(self, weight: Tensor) -> Packed:
        largest = group_amax(weight, 1, weight.shape[1]).clamp_(min=_MIN_AMAX)
        scales = te_block_scale(largest, torch.finfo(E4M3).max)
        return fp8.saturating_cast(weight, scales, E4M3).view(
            torch.uint8
        ), scales.reciprocal().view(-1)

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        return super().stored(packed, shape)._replace(group_rows=1)
