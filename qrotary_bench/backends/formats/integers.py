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
        # Servers load the scales in bf16. That is near enough for the largest code to stay 127.
        scales = (group_amax(weight, 1, weight.shape[1]) / 127).bfloat16().float()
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
    upper = _inverse_factor(hessian.float(), order)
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


def _inverse_factor(hessian: Tensor, order: Tensor) -> Tensor:
    """Return the upper Cholesky factor of the damped inverse, each row divided by its diagonal.

    Its rows and columns are in that `order`. Besides `hessian`, two of its size exist at a time.
    """
    mean = hessian.diagonal()[order].mean()
    if not mean.isfinite():
        raise NonFiniteError(
            "The layer's inputs held NaN or infinity. Check the checkpoint and the calibration "
            "data, or if the model has trained, lower the learning rate."
        )
    # Factoring the matrix with its axes reversed, and inverting that, gives the same factor with
    # one decomposition instead of two.
    backwards = order.flip(0)
    matrix = hessian[backwards[:, None], backwards].div_(mean if mean > 0 else 1)
    matrix.diagonal().add_(_DAMPING)
    matrix = torch.linalg.cholesky(matrix)
    matrix = matrix.flip(0, 1)
    upper = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device).t()  # As LAPACK's.
    torch.linalg.solve_triangular(matrix, upper, upper=True, out=upper)
    del matrix
    return upper.div_(upper.diagonal().unsqueeze(1).clone()).contiguous()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gptq(Backend):
    """Symmetric integers with one scale per `group_size` weights of a row, or with -1 per row.

    Given the inputs' second moments, each column's rounding error is made up for by the columns
    still to be rounded (GPTQ; Frantar et al., 2022).
    """

    calibrates = True
    bits: ClassVar[int]

    group_size: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size != -1:
            check_count("group_size", self.group_size)

    def _group_width(self, columns: int) -> int:
        return columns if self.group_size == -1 else min(self.group_size, columns)

    def pack(self, weight: Tensor) -> Packed:
        warnings.warn(
            f"{self.name} has no calibration data, so it rounds to nearest, without GPTQ's error "
            "compensation. Give rotate() a few training batches as calibration=.",
            stacklevel=1,
        )
        return self.pack_calibrated(weight, None)

    def pack_calibrated(self, weight: Tensor, hessian: Tensor | None) -> Packed:
        weight, half = check_weight(weight).float().contiguous(), 2 ** (self.bits - 1)
        scales = self._scales(weight)
        if hessian is None:
            signed = self._nearest(weight, scales)
        else:
            signed = gptq_codes(weight, self._steps(weight, scales), hessian, half)
        return pack_integers(signed, self.bits), scales

    def pack_updated(self, weight: Tensor, before: Tensor, packed: Packed) -> tuple[Packed, float]:
        """Quantize `weight`, and keep the corrections that calibration made when it was `before`.

        Calibrating again would round about a third of the codes differently, and so lose what
        training has learned about their errors. This moves only those that the update carries over
        a rounding boundary, and also returns their share. The more move, the less the corrections
        fit.
        """
        weight, half = check_weight(weight).float().contiguous(), 2 ** (self.bits - 1)
        coded, scales = self.stored(packed, (len(weight), weight.shape[1])), self._scales(weight)
        moves = self._nearest(weight, scales).sub_(self._nearest(before.float(), coded.scales))
        signed = coded._replace(scales=torch.ones_like(scales)).decode().add_(moves)
        share = moves.count_nonzero().item() / moves.numel()
        return (pack_integers(signed.clamp_(-half, half - 1), self.bits), scales), share

    def _scales(self, weight: Tensor) -> Tensor:
        """Return the groups' scales, rounded up to values of bf16, in which servers load them."""
        largest = group_amax(weight, 1, self._group_width(weight.shape[1]))
        bits = largest.div_(2 ** (self.bits - 1) - 0.5).view(torch.int32)
        return bits.add_(0xFFFF).bitwise_and_(-0x10000).view(torch.float32)

    def _steps(self, weight: Tensor, scales: Tensor) -> Tensor:
        """Return the scale of each weight."""
        (rows, columns), tiny = weight.shape, torch.finfo(torch.float32).tiny
        steps = expand_grid(scales.clamp(min=tiny), (rows, columns), 1, self._group_width(columns))
        return steps.expand_as(weight)

    def _nearest(self, weight: Tensor, scales: Tensor) -> Tensor:
        half = 2 ** (self.bits - 1)
        return (weight / self._steps(weight, scales)).round_().clamp_(-half, half - 1)

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, scales = packed
        table = integer_table(self.bits, codes.device)
        return Coded(codes, table, scales, shape, self._group_width(shape[1]))


class GptqInt4(Gptq):
    """Error-compensated 4-bit integers with group scales."""

    name = "gptq-int4"
    bits = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptqInt8(Gptq):
    """Error-compensated 8-bit integers with group scales."""

    name = "gptq-int8"
    bits = 8

    group_size: int = 128


def pack_integers(signed: Tensor, bits: int) -> Tensor:
    """Return the codes that `integer_table` decodes to these whole numbers. Overwrites `signed`."""
    codes = signed.add_(2 ** (bits - 1)).to(torch.uint8).flatten()
    if bits == 4:
        codes = torch.nn.functional.pad(codes, (0, len(codes) % 2))
        codes = codes[0::2] << 4 | codes[1::2]
    return codes


@functools.cache
def integer_table(bits: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1), dtype=torch.float32, device=device)
