"""The microscaling formats: MXFP8, MXFP4 and NVFP4."""

import dataclasses
import functools

import torch
import torch.nn.functional as F

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines.base import join_notes
from qrotary_bench.backends.packed import Packed, Shape, check_weight
from qrotary_bench.backends.quantizers import MicroQuantizer
from qrotary_bench.errors import check_choice
from qrotary_bench.kernels.coded import Coded, amax
from qrotary_bench.kernels.micro import (
    MicroFormat,
    code_tables,
    encode_elements,
    scale_blocks,
    tensor_scale,
)

# A large weight is quantized in this many slices of rows, of at least so many weights each. More
# would save memory, and cost launches.
_SLICES, _MIN_SLICE = 8, 2**16


@dataclasses.dataclass(frozen=True, kw_only=True)
class MicroBackend(Backend):
    """Stores (codes, a byte for each block's scale), and then the tensor's scale if it has one.

    `operands=weight` quantizes only the weight, and `all` also activations and gradients.
    """

    microscaled = True

    operands: str = "weight"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(f"{self.name} operands", self.operands, ("weight", "all"))

    @functools.cached_property
    def micro(self) -> MicroFormat:
        raise NotImplementedError

    @functools.cached_property
    def quantizer(self) -> MicroQuantizer | None:
        return MicroQuantizer(self.micro) if self.operands == "all" else None

    @property
    def can_merge_chunks(self) -> bool:
        return not self.micro.has_tensor_scale

    def pack(self, weight: torch.Tensor) -> Packed:
        return self.pack_fused(weight, 0.0)

    def pack_fused(self, weight: torch.Tensor, largest: float) -> Packed:
        weight, overall = check_weight(weight), None
        if self.micro.has_tensor_scale:
            overall = tensor_scale(self.micro, amax(weight).clamp_(min=largest))
        return self._pack_under(weight, overall)

    def _pack_under(self, weight: torch.Tensor, overall: torch.Tensor | None) -> Packed:
        (rows, columns), micro = weight.shape, self.micro
        codes = weight.new_empty(rows, columns, dtype=torch.uint8)
        scales = codes.new_empty(rows, -(-columns // micro.block_size))
        height = max(-(-rows // _SLICES), _MIN_SLICE // columns)
        for part in (slice(first, first + height) for first in range(0, rows, height)):
            values, scales[part] = scale_blocks(micro, weight[part], overall)
            codes[part] = encode_elements(micro, values).flatten(1)[:, :columns]
            del values
        if micro.bits == 4:
            flat = F.pad(codes.view(-1), (0, 1)) if codes.numel() % 2 else codes.view(-1)
            codes = torch.add(flat[1::2], flat[::2], alpha=16)
        return (codes, scales) if overall is None else (codes, scales, overall)

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        (codes, scales, *overall), micro = packed, self.micro
        table, scale_table = code_tables(micro, codes.device)
        coded = Coded(codes, table, scales, shape, micro.block_size, scale_table=scale_table)
        return coded._replace(tensor_scale=overall[0]) if overall else coded

    def caveat(self, device: torch.device) -> str | None:
        if self.resolve_engine(device).has_block_scaled_gemm:
            return super().caveat(device)
        what = "both operands are" if self.quantizer else "the weight is"
        note = (
            f"This format is emulated: {what} really quantized, but multiplied in the compute "
            "dtype. Hardware for it would take a different time."
        )
        return join_notes(super().caveat(device), note)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MxBackend(MicroBackend):
    """The Open Compute formats: a power of two (E8M0) for each 32 values of a row.

    `scale_rule=floor` is the specification's, under which a block's largest values may saturate.
    `rceil` is NVIDIA's, which rounds the scale up until they fit.
    """

    scale_rule: str = "floor"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(f"{self.name} scale_rule", self.scale_rule, ("floor", "rceil"))

    def grid_for(self, weight: torch.Tensor, nearest: Packed) -> Packed:
        # A block's largest weight that has slipped under a power of two would halve the scale, and
        # be clipped by up to a quarter.
        return self.pack(weight * 1.125) if self.scale_rule == "floor" else nearest


@dataclasses.dataclass(frozen=True, kw_only=True)
class MxFp8(MxBackend):
    """MXFP8: E4M3 with a power of two for each 32 values. By default it quantizes all operands.

    The default rule is `rceil`, since what `floor` clips is far more than E4M3's rounding.
    """

    name = "mxfp8"

    operands: str = "all"
    scale_rule: str = ""

    def __post_init__(self) -> None:
        if not self.scale_rule:  # `unchosen` lets a saved state keep the default that it ran with.
            vars(self).update(scale_rule="rceil", unchosen=("scale_rule",))
        super().__post_init__()

    @functools.cached_property
    def micro(self) -> MicroFormat:
        return MicroFormat(8, self.scale_rule)


class MxFp4(MxBackend):
    """MXFP4: E2M1 with a power of two for each 32 values."""

    name = "mxfp4"

    @functools.cached_property
    def micro(self) -> MicroFormat:
        return MicroFormat(4, self.scale_rule)


class NvFp4(MicroBackend):
    """NVFP4: E2M1 with an E4M3 scale for each 16 values, and an fp32 scale for the tensor.

    NVIDIA's training recipe adds 16 x 16 blocks of weights, stochastic rounding and a Hadamard
    transform. This is the format alone, as torchao's `NVFP4Tensor` holds it. In a model, the
    matrices that a server fuses share the tensor's scale.
    """

    name = "nvfp4"
    shares_scale = True

    @functools.cached_property
    def micro(self) -> MicroFormat:
        return MicroFormat(4, "nearest")

    def pack_beside(self, weight: torch.Tensor, earlier: Packed) -> Packed | None:
        weight, overall = check_weight(weight), earlier[-1].to(weight.device)
        # Up to half a step beyond the last level, clipping is no worse than rounding.
        fits = tensor_scale(self.micro, amax(weight)) <= overall * (7 / 6)
        return self._pack_under(weight, overall) if fits else None
