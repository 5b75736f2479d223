from typing import ClassVar

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend, Packed, Shape, amax, checked
from qrotary_bench.errors import NonFiniteError


class _Half(Backend):
    storage: ClassVar[torch.dtype]

    def pack(self, weight: Tensor) -> Packed:
        values = checked(weight).to(self.storage, memory_format=torch.contiguous_format, copy=True)
        if not values.is_meta and amax(values).isinf():
            raise NonFiniteError(
                f"A weight of {amax(weight):.6g} is beyond {self.name}'s largest value, "
                f"{torch.finfo(self.storage).max:.6g}. Use bf16, dense or a scaled format."
            )
        return (values,)

    def _stored(self, packed: Packed, shape: Shape) -> Tensor:
        return packed[0]

    def _vendor_unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        return packed[0].to(dtype)


class Fp16(_Half):
    """IEEE half precision, unscaled. It is widened to the compute dtype for each matmul."""

    name = "fp16"
    storage = torch.float16


class Bf16(_Half):
    """bfloat16. It is widened to the compute dtype for each matmul."""

    name = "bf16"
    storage = torch.bfloat16
