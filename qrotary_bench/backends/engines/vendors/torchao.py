"""The `vendor` engine of torchao's weight-only formats."""

from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import Engine, Matrix


class TorchaoVendor(Engine):
    """Dequantizes with torchao and then multiplies.

    torchao's own int8 linear scales after the matmul, which overflows in fp16.
    """

    name = "vendor"

    def serves(self, backend: Any) -> bool:
        return backend.name in ("torchao-int8", "torchao-fp8")

    def unpack(self, weight: Matrix, dtype: torch.dtype) -> Tensor:
        (codes, scale), backend, columns = weight.packed, weight.backend, weight.shape[1]
        if columns == 1:  # torchao would take rows of a single value for one block.
            return super().unpack(weight, dtype)
        cls = backend.tensor_class()
        tensor = cls(codes.view(backend.storage), scale, [1, columns], dtype=torch.float32)
        return tensor.dequantize().to(dtype)
