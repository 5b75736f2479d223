import dataclasses
import functools

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import FP16_OVERFLOW, Packed, Shape, checked, magnitude
from qrotary_bench.backends.rounding import LlmInt8Rounding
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
        self.require(weight.device)
        from bitsandbytes.functional import int8_vectorwise_quant

        half = checked(weight).half().contiguous()
        if magnitude(weight) >= FP16_OVERFLOW:
            raise NonFiniteError(
                "LLM.int8 packs through fp16, which overflows. Use another format."
            )
        codes, absmax, _ = int8_vectorwise_quant(half)
        return codes, absmax

    @functools.cached_property
    def rounding(self) -> LlmInt8Rounding:
        return LlmInt8Rounding(float(self.threshold))

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, absmax = packed
        table = byte_table(torch.int8, codes.device)
        return Coded(codes, table, absmax, shape, shape[1], factor=1 / 127)
