import dataclasses
import functools
from typing import Any, ClassVar

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend, Packed, Shape, checked
from qrotary_bench.backends.bnb_blockwise import bnb_dtype, check_block_size, dynamic_table
from qrotary_bench.errors import InputError
from qrotary_bench.kernels.coded import Coded


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Bnb4bit(Backend):
    """Two codes to a byte, with one absmax per `block_size` weights.

    `double_quant` stores the absmax values themselves in 8 bits, as QLoRA does.
    """

    library = "bitsandbytes"
    quant_type: ClassVar[str]

    block_size: int = 64
    double_quant: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_block_size(self.block_size, smallest=32)
        if not isinstance(self.double_quant, bool):
            raise InputError(f"double_quant must be true or false, not {self.double_quant!r}.")

    def pack(self, weight: Tensor) -> Packed:
        self.engine_on(weight.device)
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(
            checked(weight).float().contiguous(),
            blocksize=self.block_size,
            compress_statistics=self.double_quant,
            quant_type=self.quant_type,
        )
        if self.double_quant:
            return codes, state.absmax, state.state2.absmax, state.offset
        return codes, state.absmax

    def linear(
        self, x: Tensor, packed: Packed, shape: Shape, bias: Tensor | None, scaling: Any = None
    ) -> Tensor:
        # On a CPU, `matmul_4bit` only dequantizes and multiplies, as the base class does.
        if not x.is_cuda or self.engine_on(x.device) != "vendor" or x.dtype == torch.float64:
            return super().linear(x, packed, shape, bias)
        from bitsandbytes import matmul_4bit

        return matmul_4bit(x, packed[0], self._state(packed, shape, x.dtype), bias=bias)

    def _stored(self, packed: Packed, shape: Shape) -> Coded:
        table = _table(self.quant_type, packed[0].device)
        return Coded(packed[0], table, self._absmax(packed), shape, self.block_size, wraps=True)

    def _vendor_unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        # The AVX-512 kernel misplaces scales unless rows hold whole blocks; one long row does.
        layout = shape if shape[1] % self.block_size == 0 else (1, shape[0] * shape[1])
        values = dequantize_4bit(packed[0], self._state(packed, layout, bnb_dtype(dtype)))
        return values.reshape(shape).to(dtype)

    def _state(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Any:
        from bitsandbytes.functional import QuantState

        table = _table(self.quant_type, packed[0].device)
        absmax = self._absmax(packed)
        return QuantState(absmax, torch.Size(shape), table, self.block_size, self.quant_type, dtype)

    def _absmax(self, packed: Packed) -> Tensor:
        if not self.double_quant:
            return packed[1]
        from bitsandbytes.functional import dequantize_blockwise

        _, codes, absmax, offset = packed
        table = dynamic_table(codes.device)
        return dequantize_blockwise(codes, absmax=absmax, code=table, blocksize=256).add_(offset)


class BnbNf4(_Bnb4bit):
    """bitsandbytes' 4-bit NormalFloat, QLoRA's format."""

    name = "bnb-nf4"
    quant_type = "nf4"


class BnbFp4(_Bnb4bit):
    """bitsandbytes' 4-bit float."""

    name = "bnb-fp4"
    quant_type = "fp4"


@functools.cache
def _table(quant_type: str, device: torch.device) -> Tensor:
    from bitsandbytes.functional import get_4bit_type

    with torch.inference_mode(False):
        return get_4bit_type(quant_type, device=device).float()
