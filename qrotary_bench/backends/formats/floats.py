"""Formats that store plain floating-point weights."""

from typing import ClassVar

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import FP16_OVERFLOW, Packed, Shape, check_weight, weight_amax
from qrotary_bench.errors import NonFiniteError


class Dense(Backend):
    """The unquantized reference: the weight as it is, on torch's own matmul."""

    name = "dense"
    coded = False
    lossless = True

    def pack(self, weight: Tensor) -> Packed:
        return (check_weight(weight).clone(),)

    def stored(self, packed: Packed, shape: Shape) -> Tensor:
        return packed[0]

    def _allowed_engines(self) -> tuple[str, ...]:
        # With nothing to dequantize it needs no engine, so it runs under any `--engine`.
        return self.engines


class _Half(Backend):
    coded = False
    storage: ClassVar[torch.dtype]
    overflow: ClassVar[float]  # The smallest magnitude that rounds to infinity.

    def pack(self, weight: Tensor) -> Packed:
        weight, largest = check_weight(weight), weight_amax(weight)
        if largest >= self.overflow:
            raise NonFiniteError(
                f"A weight of {largest:.6g} is beyond {self.name}'s largest value, "
                f"{torch.finfo(self.storage).max:.6g}. Use bf16, dense or a scaled format."
            )
        return (weight.to(self.storage, memory_format=torch.contiguous_format, copy=True),)

    def stored(self, packed: Packed, shape: Shape) -> Tensor:
        return packed[0]


class Fp16(_Half):
    """IEEE half precision, unscaled. It is cast to the compute dtype for each matmul."""

    name = "fp16"
    storage = torch.float16
    overflow = FP16_OVERFLOW


class Bf16(_Half):
    """bfloat16. It is cast to the compute dtype for each matmul."""

    name = "bf16"
    storage = torch.bfloat16
    overflow = 2.0**128 - 2.0**119
