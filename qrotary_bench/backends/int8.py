import dataclasses
from typing import Any

import torch
from torch import Tensor

from qrotary_bench import compat
from qrotary_bench.backends.base import UNFUSED, Backend, Packed, Shape, checked
from qrotary_bench.backends.padding import padded
from qrotary_bench.backends.requirements import gpu_problem
from qrotary_bench.errors import check_count
from qrotary_bench.kernels.coded import Coded, byte_table, tile_amax
from qrotary_bench.kernels.int8_gemm import integer_gemm


@dataclasses.dataclass(frozen=True, kw_only=True)
class Int8(Backend):
    """int8 weights with a scale per row, multiplied by int8 inputs and int8 gradients.

    Each token gets its own scale. A few channels of a real model are a hundred times larger than
    the rest and would leave those no levels, so the `outliers` largest are multiplied in floating
    point. A fixed count, unlike a threshold, keeps shapes static and the host from waiting.
    """

    name = "int8"
    engines = ("fused", "int-mm", "emulated")

    outliers: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("outliers", self.outliers, minimum=0)

    def pack(self, weight: Tensor) -> Packed:
        weight = checked(weight).float().contiguous()
        scales = tile_amax(weight, 1, weight.shape[1]) / 127
        return (weight / scales.clamp(min=1e-37)).round_().to(torch.int8), scales.view(-1)

    def linear(
        self, x: Tensor, packed: Packed, shape: Shape, bias: Tensor | None, scaling: Any = None
    ) -> Tensor:
        codes, scales = packed
        out = self._product(x, scales.new_ones(shape[1]), codes.t(), scales)
        return (out if bias is None else out.add_(bias)).to(x.dtype)

    def input_grad(self, grad: Tensor, packed: Packed, shape: Shape, scaling: Any = None) -> Tensor:
        # The weight's scales lie along the axis being summed, so they go into the gradient first.
        codes, scales = packed
        return self._product(grad, scales, codes, scales.new_ones(shape[1])).to(grad.dtype)

    def problem(self, engine: str, device: torch.device) -> str | None:
        if engine == "int-mm":
            # On a CPU it is for checking: only when asked for by name.
            checking = device.type == "cpu" and self.engine == engine and compat.HAS_CPU_INT_MM
            return None if checking else gpu_problem(device, (8, 0))
        problem = super().problem(engine, device)
        if problem is None and engine == "fused" and integer_gemm() is None:
            return "this CPU or this build of torch has no fast integer GEMM. Use engine auto."
        return problem

    def caveat(self, device: torch.device) -> str | None:
        if self.engine_on(device) == "emulated":
            return "Integer arithmetic is emulated in floating point, so it is slower than dense."
        if _levels(self.engine_on(device)) < 127:
            return "This CPU saturates at 8-bit activations, so they are rounded to 7 bits."
        return UNFUSED if self.engine_on(device) == "int-mm" else None

    def _product(self, x: Tensor, before: Tensor, codes: Tensor, after: Tensor) -> Tensor:
        """`((x * before) @ codes) * after`, in fp32."""
        engine, x = self.engine_on(x.device), x.float().contiguous()
        # oneDNN misreads the strides of a matrix with one row or one column.
        fused = engine == "fused" and min(codes.shape) > 1
        if fused:
            from qrotary_bench.kernels import int8_rows
        largest = int8_rows.column_amax(x) if fused else x.abs().amax(0)
        wide = (largest * before).topk(min(self.outliers, len(codes) // 8), sorted=False).indices
        factors = before.index_fill(0, wide, 0.0)
        if fused and (gemm := integer_gemm()):
            rounded, steps = int8_rows.quantize_rows(x, factors, gemm.levels)
            out = int8_rows.rescaled(gemm.multiply(rounded, codes), steps, after)
            outliers = int8_rows.scaled_columns(x, wide, before)
        else:
            rest = x * factors
            steps = rest.abs().amax(1, keepdim=True) / _levels(engine)
            rounded = rest.mul_(steps.clamp(min=1e-37).reciprocal()).round_()
            products = _int_mm(rounded, codes) if engine == "int-mm" else rounded @ codes.float()
            out = (products * steps).mul_(after)
            outliers = x.index_select(1, wide).mul_(before[wide])
        return out.addmm_(outliers, codes[wide] * after)

    def _stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, scales = packed
        return Coded(codes, byte_table(torch.int8, codes.device), scales, shape, shape[1])


def _levels(engine: str) -> int:
    gemm = integer_gemm() if engine == "fused" else None
    return gemm.levels if gemm else 127


def _int_mm(a: Tensor, b: Tensor) -> Tensor:
    """CUDA wants more than 16 rows, the other sizes in eights, and `b` column-major."""
    products = torch._int_mm(padded(a.to(torch.int8), 32, 8), padded(b.t(), 8, 8).t())
    return products[: len(a), : b.shape[1]]
