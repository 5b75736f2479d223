"""The formats of bitsandbytes, which is imported only when one of them is used."""

import dataclasses
import functools
from typing import Any, ClassVar

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import (
    CHUNK_ROWS,
    FP16_OVERFLOW,
    Packed,
    Shape,
    check_weight,
    dequantize_rows,
    locate_scales,
    weight_amax,
)
from qrotary_bench.backends.quantizers import LlmInt8Quantizer
from qrotary_bench.errors import InputError, NonFiniteError
from qrotary_bench.kernels.coded import Coded, byte_table

_NESTED_BLOCK = 256  # Under `double_quant`, this many absmax values share a scale.


@dataclasses.dataclass(frozen=True, kw_only=True)
class BnbBlockwise(Backend):
    """bitsandbytes' dynamic 8-bit code, with one fp32 absmax per `block_size` weights."""

    name = "bnb-blockwise"
    library = "bitsandbytes"

    block_size: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_block_size(self.block_size, smallest=64)

    @property
    def can_merge_chunks(self) -> bool:
        return self.block_size <= CHUNK_ROWS  # Otherwise a chunk may end inside a block.

    def pack(self, weight: Tensor) -> Packed:
        self.require(weight.device)
        from bitsandbytes.functional import quantize_blockwise

        values = check_weight(weight).float().contiguous()
        codes, state = quantize_blockwise(values, blocksize=self.block_size)
        return codes, state.absmax

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, absmax = packed
        return Coded(codes, _8bit_table(codes.device), absmax, shape, self.block_size, wraps=True)


def _check_block_size(size: int, smallest: int) -> None:
    # A CPU takes any size, but a result there should carry over to CUDA, which takes only these.
    allowed = [2**power for power in range(5, 13) if 2**power >= smallest]
    if not isinstance(size, int) or size not in allowed:
        raise InputError(f"block_size must be one of {allowed}, not {size!r}.")


@functools.cache
def _8bit_table(device: torch.device) -> Tensor:
    from bitsandbytes.functional import create_dynamic_map

    with torch.inference_mode(False):
        return create_dynamic_map().to(device, torch.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BnbInt8(Backend):
    """LLM.int8: int8 weights and activations with an absmax per row, as in bitsandbytes.

    Input columns that reach `threshold` stay in floating point; 0 turns that off. Gradients are not
    quantized. `Linear8bitLt` skips all of this in train mode on a CPU, so it is not used.
    """

    name = "bnb-int8"
    library = "bitsandbytes"

    threshold: float = 6.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.threshold, int | float) or not self.threshold >= 0:
            raise InputError(f"threshold must be a number of at least 0, not {self.threshold!r}.")

    def pack(self, weight: Tensor) -> Packed:
        self.require(weight.device)
        from bitsandbytes.functional import int8_vectorwise_quant

        half = check_weight(weight).half().contiguous()
        if weight_amax(weight) >= FP16_OVERFLOW:
            raise NonFiniteError("The weight overflows LLM.int8's fp16 step. Use another format.")
        codes, absmax, _ = int8_vectorwise_quant(half)
        return codes, absmax

    @functools.cached_property
    def quantizer(self) -> LlmInt8Quantizer:
        return LlmInt8Quantizer(float(self.threshold))

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, absmax = packed
        table = byte_table(torch.int8, codes.device)
        return Coded(codes, table, absmax, shape, shape[1], factor=1 / 127)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bnb4bit(Backend):
    """Stores two codes per byte, with one absmax per `block_size` weights.

    `double_quant` stores the absmax values themselves in 8 bits, as QLoRA does.
    """

    library = "bitsandbytes"
    quant_type: ClassVar[str]

    block_size: int = 64
    double_quant: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_block_size(self.block_size, smallest=32)
        if not isinstance(self.double_quant, bool):
            raise InputError(f"double_quant must be true or false, not {self.double_quant!r}.")

    @property
    def can_merge_chunks(self) -> bool:
        return self.block_size <= CHUNK_ROWS and not self.double_quant

    def pack(self, weight: Tensor) -> Packed:
        self.require(weight.device)
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(
            check_weight(weight).float().contiguous(),
            blocksize=self.block_size,
            compress_statistics=self.double_quant,
            quant_type=self.quant_type,
        )
        if self.double_quant:
            return codes, state.absmax, state.state2.absmax, state.offset
        return codes, state.absmax

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        table = _4bit_table(self.quant_type, packed[0].device)
        return Coded(packed[0], table, self._absmax(packed), shape, self.block_size, wraps=True)

    def gather_rows(
        self, chunks: Packed, chunk_shape: Shape, ids: Tensor, dtype: torch.dtype
    ) -> Tensor:
        if not self.double_quant:
            return super().gather_rows(chunks, chunk_shape, ids, dtype)
        codes, scale_codes, absmax, offsets = chunks
        table = _4bit_table(self.quant_type, codes.device)
        coded = Coded(codes, table, scale_codes, chunk_shape, self.block_size, wraps=True)
        chunk, indices, per_chunk = locate_scales(coded, ids)
        scales = _8bit_table(codes.device)[scale_codes[chunk * per_chunk + indices].long()]
        scales.mul_(absmax[chunk * -(-per_chunk // _NESTED_BLOCK) + indices // _NESTED_BLOCK])
        return dequantize_rows(coded, ids, scales.add_(offsets.flatten()[chunk])).to(dtype)

    def quant_state(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Any:
        """Return the library's `QuantState` for these tensors, as its own layers would save it."""
        from bitsandbytes.functional import QuantState

        device, nested = packed[0].device, dict[str, Any]()
        if self.double_quant:
            table = _8bit_table(device)
            state = QuantState(packed[2], code=table, blocksize=_NESTED_BLOCK, dtype=torch.float32)
            nested = {"offset": packed[3], "state2": state}
        table, size = _4bit_table(self.quant_type, device), torch.Size(shape)
        return QuantState(packed[1], size, table, self.block_size, self.quant_type, dtype, **nested)

    def _absmax(self, packed: Packed) -> Tensor:
        if not self.double_quant:
            return packed[1]
        from bitsandbytes.functional import dequantize_blockwise

        _, codes, absmax, offset = packed
        table = _8bit_table(codes.device)
        scales = dequantize_blockwise(codes, absmax=absmax, code=table, blocksize=_NESTED_BLOCK)
        return scales.add_(offset)


class BnbNf4(Bnb4bit):
    """bitsandbytes' 4-bit NormalFloat, QLoRA's format."""

    name = "bnb-nf4"
    quant_type = "nf4"


class BnbFp4(Bnb4bit):
    """bitsandbytes' 4-bit float."""

    name = "bnb-fp4"
    quant_type = "fp4"


@functools.cache
def _4bit_table(quant_type: str, device: torch.device) -> Tensor:
    from bitsandbytes.functional import get_4bit_type

    with torch.inference_mode(False):
        return get_4bit_type(quant_type, device=device).float()
