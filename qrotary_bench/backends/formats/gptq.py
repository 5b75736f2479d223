import dataclasses
import functools
import warnings
from typing import ClassVar

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.formats.gptq_solver import compensated_levels
from qrotary_bench.backends.packed import Packed, Shape, checked
from qrotary_bench.errors import check_count
from qrotary_bench.kernels.coded import Coded, spread, tile_amax


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Gptq(Backend):
    """Symmetric integers with one fp32 scale per `group_size` weights of a row.

    Given the inputs' second moments, each column's rounding error is made up for by the columns
    still to be rounded (GPTQ; Frantar et al., 2022).
    """

    calibrates = True
    bits: ClassVar[int]

    group_size: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("group_size", self.group_size)

    def pack(self, weight: Tensor) -> Packed:
        warnings.warn(
            f"{self.name} has no calibration data, so it rounds to the nearest level and does not "
            "compensate. Give rotate() a few training batches as calibration=.",
            stacklevel=1,
        )
        return self.pack_calibrated(weight, None)

    def pack_calibrated(self, weight: Tensor, hessian: Tensor | None) -> Packed:
        weight, half = checked(weight).float().contiguous(), 2 ** (self.bits - 1)
        rows, columns = weight.shape
        run = min(self.group_size, columns)
        scales = tile_amax(weight, 1, run) / (half - 0.5)
        steps = spread(scales, (rows, columns), 1, run).clamp(min=torch.finfo(torch.float32).tiny)
        if hessian is None:
            levels = (weight / steps).round_().clamp_(-half, half - 1)
        else:
            levels = compensated_levels(weight, steps.expand_as(weight), hessian, half)
        codes = levels.add_(half).to(torch.uint8).flatten()
        if self.bits == 4:
            codes = torch.nn.functional.pad(codes, (0, len(codes) % 2))
            codes = codes[0::2] << 4 | codes[1::2]
        return codes, scales

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, scales = packed
        table = _levels(self.bits, codes.device)
        return Coded(codes, table, scales, shape, min(self.group_size, shape[1]))


class GptqInt4(_Gptq):
    """Error-compensated 4-bit integers with group scales."""

    name = "gptq-int4"
    bits = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptqInt8(_Gptq):
    """Error-compensated 8-bit integers with group scales."""

    name = "gptq-int8"
    bits = 8

    group_size: int = 128


@functools.cache
def _levels(bits: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1), dtype=torch.float32, device=device)
