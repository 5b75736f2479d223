"""The microscaling formats: MXFP8, MXFP4 and NVFP4."""

import dataclasses
import functools

import torch
import torch.nn.functional as F

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed, Shape, checked
from qrotary_bench.backends.rounding import MicroRounding, overall_scale
from qrotary_bench.errors import check_choice
from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.micro import Micro, element_codes, scaled, tables

# What the microscaling formats share.

# A large weight is packed in this many bands of rows. More would save memory, and cost launches.
_BANDS, _LEAST_BAND = 8, 2**16
_NOT_NATIVE = "the rounding is real, the time is not that of hardware with this format."


@dataclasses.dataclass(frozen=True, kw_only=True)
class MicroBackend(Backend):
    """Packs as (codes, a byte for each block's scale), and then the tensor's scale if it has one.

    `operands=weight` rounds only the weight. `operands=all` also rounds inputs and gradients.
    """

    operands: str = "weight"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(f"{self.name} operands", self.operands, ("weight", "all"))

    @property
    def micro(self) -> Micro:
        raise NotImplementedError

    @functools.cached_property
    def rounding(self) -> MicroRounding | None:
        return MicroRounding(self.micro) if self.operands == "all" else None

    @property
    def joins_bands(self) -> bool:
        return not self.micro.has_tensor_scale

    def pack(self, weight: torch.Tensor) -> Packed:
        weight, micro = checked(weight), self.micro
        (rows, columns), overall = weight.shape, overall_scale(micro, weight)
        codes = weight.new_empty(rows, columns, dtype=torch.uint8)
        scales = codes.new_empty(rows, -(-columns // micro.block))
        height = max(-(-rows // _BANDS), _LEAST_BAND // columns)
        for band in (slice(first, first + height) for first in range(0, rows, height)):
            values, scales[band] = scaled(micro, weight[band], overall)
            codes[band] = element_codes(micro, values).flatten(1)[:, :columns]
            del values
        if micro.bits == 4:
            flat = F.pad(codes.view(-1), (0, 1)) if codes.numel() % 2 else codes.view(-1)
            codes = torch.add(flat[1::2], flat[::2], alpha=16)
        return (codes, scales) if overall is None else (codes, scales, overall)

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        (codes, scales, *overall), micro = packed, self.micro
        table, scale_table = tables(micro, codes.device)
        coded = Coded(codes, table, scales, shape, micro.block, scale_table=scale_table)
        return coded._replace(tensor_scale=overall[0]) if overall else coded

    def caveat(self, device: torch.device) -> str | None:
        if self.runner(device).scales_blocks:
            return super().caveat(device)
        what = "Both operands are rounded, decoded" if self.rounding else "The weight is decoded"
        note = f"{what} and multiplied in the compute dtype: {_NOT_NATIVE}"
        return " ".join(filter(None, [super().caveat(device), note]))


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class MxFp8(MxBackend):
    """MXFP8: E4M3 with a power of two for each 32 values. By default all operands are rounded.

    The default rule is `rceil`, since what `floor` clips is far more than E4M3's rounding.
    """

    name = "mxfp8"

    operands: str = "all"
    scale_rule: str = ""

    def __post_init__(self) -> None:
        if not self.scale_rule:
            vars(self).update(scale_rule="rceil", unchosen=("scale_rule",))
        super().__post_init__()

    @property
    def micro(self) -> Micro:
        return Micro(8, self.scale_rule)


class MxFp4(MxBackend):
    """MXFP4: E2M1 with a power of two for each 32 values."""

    name = "mxfp4"

    @property
    def micro(self) -> Micro:
        return Micro(4, self.scale_rule)


class NvFp4(MicroBackend):
    """NVFP4: E2M1 with an E4M3 scale for each 16 values, and an fp32 scale for the tensor.

    NVIDIA's training recipe adds 16 x 16 blocks of weights, stochastic rounding and a Hadamard
    transform. This is the format alone, as torchao's `NVFP4Tensor` holds it.
    """

    name = "nvfp4"

    @property
    def micro(self) -> Micro:
        return Micro(4, "nearest")
