"""The weight as backward multiplies by it."""

from typing import NamedTuple

from torch import Tensor

from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.micro.cast import rounded
from qrotary_bench.kernels.micro.layout import Micro


class Recast(NamedTuple):
    """A stored matrix that is rounded once more, in blocks down its columns, as backward needs.

    The tensor's scale stays out of that rounding, so its input has at most six significant bits,
    and is exact in bf16 unless it is below 1e-38.
    """

    stored: Coded
    micro: Micro

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape

    @property
    def unscaled(self) -> Coded:
        return self.stored._replace(tensor_scale=None)

    def decode(self) -> Tensor:
        values = rounded(self.micro, self.unscaled.decode().t(), None).t()
        return values if self.stored.tensor_scale is None else values.mul_(self.stored.tensor_scale)
