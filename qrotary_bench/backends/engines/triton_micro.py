"""The `triton` engine for microscaled operands, on a GPU that has no product for them."""

from typing import Any

from torch import Tensor

from qrotary_bench.backends.engines.base import Matrix, as_dtype
from qrotary_bench.backends.engines.triton import TritonEngine, kernel_dtype, readable
from qrotary_bench.backends.micro_rounding import MicroRounding
from qrotary_bench.kernels.micro.recast import Recast


class TritonMicro(TritonEngine):
    """Kernels round both operands and widen them again, and cuBLAS multiplies them."""

    def serves(self, backend: Any) -> bool:
        return isinstance(backend.rounding, MicroRounding)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return super().linear(self._rounded(x, weight), weight, bias)

    def input_grad(self, grad: Tensor, weight: Matrix) -> Tensor:
        from qrotary_bench.kernels.gpu.micro_cast import recast

        matrix = Recast(weight.stored(), weight.backend.rounding.micro)
        values = as_dtype(recast(matrix, kernel_dtype(grad.dtype)), grad.dtype)
        return self._rounded(grad, weight) @ values

    def _rounded(self, x: Tensor, weight: Matrix) -> Tensor:
        from qrotary_bench.kernels.gpu.micro_cast import rounded

        return as_dtype(rounded(weight.backend.rounding.micro, readable(x)), x.dtype)
