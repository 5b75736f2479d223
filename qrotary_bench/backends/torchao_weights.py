from typing import Any, ClassVar

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend, Packed, Shape, checked
from qrotary_bench.kernels.coded import Coded, byte_table


class _Torchao(Backend):
    """Weight-only, with one fp32 scale per row.

    The `vendor` engine dequantizes with torchao and then multiplies. torchao's own int8 linear
    scales after the matmul, which overflows in fp16.
    """

    library = "torchao.quantization"
    tensor_class: ClassVar[str]
    storage: ClassVar[torch.dtype]

    def pack(self, weight: Tensor) -> Packed:
        self.engine_on(weight.device)
        from torchao.quantization import PerRow

        values = checked(weight).float().contiguous()
        # torchao would take rows of a single value for one block.
        widened = values.repeat(1, 2) if values.shape[1] == 1 else values
        quantized = self._class().from_hp(widened, granularity=PerRow())
        codes = quantized.qdata.view(torch.uint8)[:, : values.shape[1]].contiguous()
        scale = quantized.scale
        # torchao divides a row of zeros by a scale of zero, and stores FP8's NaN.
        return codes.masked_fill_(scale == 0, 0), scale

    def _stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, scale = packed
        return Coded(codes, byte_table(self.storage, codes.device), scale, shape, shape[1])

    def _vendor_unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        codes, scale = packed
        if shape[1] == 1:
            return self._stored(packed, shape).decode().to(dtype)
        tensor = self._class()(codes.view(self.storage), scale, [1, shape[1]], dtype=torch.float32)
        return tensor.dequantize().to(dtype)

    def _class(self) -> Any:
        from torchao import quantization

        return getattr(quantization, self.tensor_class)


class TorchaoInt8(_Torchao):
    """torchao's `Int8Tensor`: int8 weights with a scale per row."""

    name = "torchao-int8"
    tensor_class = "Int8Tensor"
    storage = torch.int8


class TorchaoFp8(_Torchao):
    """torchao's `Float8Tensor`: E4M3 weights with a scale per row."""

    name = "torchao-fp8"
    tensor_class = "Float8Tensor"
    storage = torch.float8_e4m3fn
