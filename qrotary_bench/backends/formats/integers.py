"""Our own integer formats: row-wise int8, and GPTQ in 4 and 8 bits."""

import dataclasses
import functools
import warnings
from typing import ClassVar

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed, Shape, check_weight
from qrotary_bench.backends.quantizers import Int8Quantizer
from qrotary_bench.errors import NonFiniteError, check_count
from qrotary_bench.kernels.coded import Coded, byte_table, expand_grid, group_amax

# The share of its mean diagonal that GPTQ adds to the Hessian. It is above the paper's 0.01 because
# a block's active period may see fewer tokens than the matrix has columns.
_DAMPING = 0.05
_GPTQ_BATCH = 128  # This many columns pass their errors on to the rest in one matmul.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Int8(Backend):
    """int8 weights with a scale per row, multiplied by int8 activations and int8 gradients.

    Each token gets its own scale. A few channels of a real model are a hundred times larger than
    the rest, which would then round to zero, so the `outliers` largest are multiplied in floating
    point. A fixed count, unlike a threshold, keeps shapes static and needs no host sync.
    """

    name = "int8"

    outliers: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("outliers", self.outliers, minimum=0)

    def pack(self, weight: Tensor) -> Packed:
        weight = check_weight(weight).float().contiguous()
        scales = group_amax(weight, 1, weight.shape[1]) / 127
        return (weight / scales.clamp(min=1e-37)).round_().to(torch.int8), scales.view(-1)

    @functools.cached_property
    def quantizer(self) -> Int8Quantizer:
        return Int8Quantizer(self.outliers)

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, scales = packed
        return Coded(codes, byte_table(torch.int8, codes.device), scales, shape, shape[1])


def gptq_codes(weight: Tensor, scales: Tensor, hessian: Tensor, half: int) -> Tensor:
    """Return integers in [-half, half) such that `codes * scales` acts most like `weight`.

    This is GPTQ with static group scales and act-order: the most used columns go first.
    """
    order = hessian.diagonal().argsort(descending=True, stable=True)
    upper = _inverse_factor(hessian.float()[order][:, order])
    # Transposed, so that the column being rounded is contiguous.
    pending, scales = weight.t()[order].contiguous(), scales.t()[order].contiguous()
    codes = torch.empty_like(pending)
    for start in range(0, len(pending), _GPTQ_BATCH):
        end = min(start + _GPTQ_BATCH, len(pending))
        for i in range(start, end):
            code = torch.div(pending[i], scales[i], out=codes[i]).round_().clamp_(-half, half - 1)
            error = pending[i].addcmul_(code, scales[i], value=-1)
            pending[i + 1 : end].addr_(upper[i, i + 1 : end], error, alpha=-1)
        pending[end:].addmm_(upper[start:end, end:].t(), pending[start:end], alpha=-1)
    return codes[order.argsort()].t().contiguous()


def _inverse_factor(hessian: Tensor) -> Tensor:
    """Return the upper Cholesky factor of the damped inverse, each row divided by its diagonal."""
    mean = hessian.diagonal().mean()
    if not mean.isfinite():
        raise NonFiniteError(
            "The layer's inputs held NaN or infinity. Check the checkpoint and the calibration "
            "data, or if the model has trained, lower the learning rate."
        )
    hessian = hessian / mean if mean > 0 else hessian
    hessian.diagonal().add_(_DAMPING)
    # Factoring the matrix with its axes reversed, and inverting that, gives the same factor with
    # one decomposition instead of two.
    lower = torch.linalg.cholesky(hessian.flip(0, 1))
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    upper = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    return (upper / upper.diagonal().unsqueeze(1)).contiguous()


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
            f"{self.name} has no calibration data, so it rounds to nearest, without GPTQ's error "
            "compensation. Give rotate() a few training batches as calibration=.",
            stacklevel=1,
        )
        return self.pack_calibrated(weight, None)

    def pack_calibrated(self, weight: Tensor, hessian: Tensor | None) -> Packed:
        weight, half = check_weight(weight).float().contiguous(), 2 ** (self.bits - 1)
        rows, columns = weight.shape
        group_size = min(self.group_size, columns)
        scales = group_amax(weight, 1, group_size) / (half - 0.5)
        tiny = torch.finfo(torch.float32).tiny
        steps = expand_grid(scales, (rows, columns), 1, group_size).clamp(min=tiny)
        if hessian is None:
            signed = (weight / steps).round_().clamp_(-half, half - 1)
        else:
            signed = gptq_codes(weight, steps.expand_as(weight), hessian, half)
        codes = signed.add_(half).to(torch.uint8).flatten()
        if self.bits == 4:
            codes = torch.nn.functional.pad(codes, (0, len(codes) % 2))
            codes = codes[0::2] << 4 | codes[1::2]
        return codes, scales

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, scales = packed
        table = _integer_table(self.bits, codes.device)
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
def _integer_table(bits: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1), dtype=torch.float32, device=device)
