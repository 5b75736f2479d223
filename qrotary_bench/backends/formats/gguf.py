"""llama.cpp's block formats Q8_0 and Q4_0, with the values that its `gguf` library gives."""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.formats.integers import integer_table, pack_integers
from qrotary_bench.backends.packed import FP16_OVERFLOW, Packed, Shape, check_weight, weight_amax
from qrotary_bench.errors import NonFiniteError
from qrotary_bench.kernels.coded import Coded

GGUF_BLOCK = 32


class GgufBackend(Backend):
    """Integers with an fp16 scale for each 32 values of a row. Only the weight is quantized.

    The codes are chosen with the scale in fp32, as llama.cpp does. They are stored in the order of
    our other formats, and not in a GGUF file's.
    """

    bits: ClassVar[int]
    extreme: ClassVar[int]  # The code of a block's largest magnitude.

    @property
    def peak_code(self) -> int:
        return abs(self.extreme)  # llama.cpp's quantizer must find the same scales again.

    def pack(self, weight: Tensor) -> Packed:
        (rows, columns), largest = check_weight(weight).shape, weight_amax(weight)
        if largest >= FP16_OVERFLOW * abs(self.extreme):
            raise NonFiniteError(
                f"A weight of {largest:.6g} overflows {self.name}'s fp16 scale. Use another format."
            )
        padded = F.pad(weight.detach().float(), (0, -columns % GGUF_BLOCK))
        blocks = padded.reshape(rows, -1, GGUF_BLOCK)
        # By a tensor: given a number, CUDA would multiply by its rounded reciprocal.
        scales = self._peaks(blocks) / blocks.new_full((), self.extreme)
        inverse = scales.reciprocal().nan_to_num_(posinf=0.0, neginf=0.0)
        codes = self._round(blocks * inverse).flatten(1)[:, :columns]
        return pack_integers(codes, self.bits), scales.squeeze(2).half()

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, scales = packed
        table = integer_table(self.bits, codes.device)
        return Coded(codes, table, scales.float(), shape, min(GGUF_BLOCK, shape[1]))

    def _peaks(self, blocks: Tensor) -> Tensor:
        raise NotImplementedError

    def _round(self, scaled: Tensor) -> Tensor:
        raise NotImplementedError


class GgufQ8(GgufBackend):
    """llama.cpp's Q8_0: codes from -127 to 127, with halves rounded away from zero."""

    name = "gguf-q8_0"
    bits, extreme = 8, 127

    def _peaks(self, blocks: Tensor) -> Tensor:
        return blocks.abs().amax(2, keepdim=True)

    def _round(self, scaled: Tensor) -> Tensor:
        whole = scaled.trunc()
        return whole.add_(scaled.sub_(whole).mul_(2).trunc_())


class GgufQ4(GgufBackend):
    """llama.cpp's Q4_0: codes from -8 to 7. The scale's sign puts the largest magnitude at -8."""

    name = "gguf-q4_0"
    bits, extreme = 4, -8

    def _peaks(self, blocks: Tensor) -> Tensor:
        return blocks.gather(2, blocks.abs().argmax(2, keepdim=True))

    def _round(self, scaled: Tensor) -> Tensor:
        return scaled.add_(8.5).trunc_().clamp_(0, 15).sub_(8)
