import dataclasses
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend, Packed, Shape, amax, checked
from qrotary_bench.errors import InputError, NonFiniteError
from qrotary_bench.kernels.coded import Coded, byte_table


@dataclasses.dataclass(frozen=True, kw_only=True)
class BnbInt8(Backend):
    """LLM.int8: int8 weights and inputs with an absmax per row, as bitsandbytes rounds them.

    Input columns that reach `threshold` bypass the rounding; 0 turns that off. Gradients are not
    rounded. The stock module in train mode on a CPU skips all of this, so it is not used.
    """

    name = "bnb-int8"
    library = "bitsandbytes"

    threshold: float = 6.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.threshold, int | float) or not self.threshold >= 0:
            raise InputError(f"threshold must be a number of at least 0, not {self.threshold!r}.")

    def pack(self, weight: Tensor) -> Packed:
        self.engine_on(weight.device)
        from bitsandbytes.functional import int8_vectorwise_quant

        half = checked(weight).half().contiguous()
        if amax(half).isinf():
            raise NonFiniteError(
                "LLM.int8 packs through fp16, which overflows. Use another format."
            )
        codes, absmax, _ = int8_vectorwise_quant(half)
        return codes, absmax

    def linear(
        self, x: Tensor, packed: Packed, shape: Shape, bias: Tensor | None, scaling: Any = None
    ) -> Tensor:
        from bitsandbytes.functional import int8_vectorwise_quant

        half = x.to(torch.float16, memory_format=torch.contiguous_format, copy=True)
        codes, absmax, outliers = int8_vectorwise_quant(half, float(self.threshold))
        # oneDNN's integer GEMM misreads the strides of a matrix with a single column.
        if self.engine_on(x.device) == "vendor" and x.dtype != torch.float64 and shape[1] > 1:
            mixed = torch.ops.bitsandbytes.int8_mixed_scaled_mm
            out = mixed(x, codes, packed[0], absmax, packed[1], outliers, None)[0]
            return out if bias is None else out.add_(bias)  # CUDA's kernel would round it to fp16.
        rounded = (codes * (absmax / 127).unsqueeze(1)).to(x.dtype)
        if outliers is not None:
            rounded[:, outliers] = x[:, outliers]
        return super().linear(rounded, packed, shape, bias)

    def caveat(self, device: torch.device) -> str | None:
        if self.engine_on(device) == "fused":
            note = "Integer arithmetic is emulated: engine vendor times bitsandbytes' own matmul."
            return f"{note} {super().caveat(device) or ''}".strip()
        return super().caveat(device)

    def _stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, absmax = packed
        table = byte_table(torch.int8, codes.device)
        return Coded(codes, table, absmax, shape, shape[1], factor=1 / 127)

    def _vendor_unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import int8_vectorwise_dequant

        return int8_vectorwise_dequant(*packed).to(dtype)
