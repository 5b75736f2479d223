import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend, Packed, Shape, checked


class Dense(Backend):
    """The uncompressed reference: the weight as it is, on torch's own matmul."""

    name = "dense"
    engines = ("vendor",)
    lossless = True

    def pack(self, weight: Tensor) -> Packed:
        return (checked(weight).clone(),)

    def unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        return packed[0].to(dtype)

    def engine_on(self, device: torch.device) -> str:
        # With nothing to decode it needs no engine, so it is the reference under any `--engine`.
        return "vendor"
