"""The weight-only formats of torchao."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed, Shape, check_weight
from qrotary_bench.kernels.coded import Coded, byte_table


class TorchaoBackend(Backend):
    """Quantizes only the weight, with one fp32 scale per row."""

    library = "torchao.quantization"
    class_name: ClassVar[str]
    storage: ClassVar[torch.dtype]

    def pack(self, weight: Tensor) -> Packed:
        self.require(weight.device)
        from torchao.quantization import PerRow

        values = check_weight(weight).float().contiguous()
        # torchao would take rows of a single value for one block.
        doubled = values.repeat(1, 2) if values.shape[1] == 1 else values
        quantized = self.tensor_class().from_hp(doubled, granularity=PerRow())
        codes = quantized.qdata.view(torch.uint8)[:, : values.shape[1]].contiguous()
        scale = quantized.scale
        # torchao divides a row of zeros by a scale of zero, and stores FP8's NaN.
        return codes.masked_fill_(scale == 0, 0), scale

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, scale = packed
        return Coded(codes, byte_table(self.storage, codes.device), scale, shape, shape[1])

    def tensor_class(self) -> Any:
        from torchao import quantization

        return getattr(quantization, self.class_name)


class TorchaoInt8(TorchaoBackend):
    """torchao's `Int8Tensor`: int8 weights with a scale per row."""

    name = "torchao-int8"
    class_name = "Int8Tensor"
    storage = torch.int8


class TorchaoFp8(TorchaoBackend):
    """torchao's `Float8Tensor`: E4M3 weights with a scale per row."""

    name = "torchao-fp8"
    class_name = "Float8Tensor"
    storage = torch.float8_e4m3fn
