from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed, Shape, checked


class Dense(Backend):
    """The uncompressed reference: the weight as it is, on torch's own matmul."""

    name = "dense"
    coded = False
    lossless = True

    def pack(self, weight: Tensor) -> Packed:
        return (checked(weight).clone(),)

    def stored(self, packed: Packed, shape: Shape) -> Tensor:
        return packed[0]

    def _allowed(self) -> tuple[str, ...]:
        # With nothing to decode it needs no engine, so it is the reference under any `--engine`.
        return self.engines
