"""How the microscaling formats round inputs and gradients."""

import dataclasses

from torch import Tensor

from qrotary_bench.backends.packed import amax
from qrotary_bench.kernels.micro import cast
from qrotary_bench.kernels.micro.layout import Micro


@dataclasses.dataclass(frozen=True)
class MicroRounding:
    """Inputs and gradients to nearest, in blocks along each row, which is the summed axis.

    The weight's blocks run along `in` and backward sums over `out`, so backward rounds the stored
    weight again, as a `Recast`.
    """

    micro: Micro

    def rounded(self, x: Tensor) -> Tensor:
        """`x` as it reads after the cast, in fp32. A block that is not finite reads as NaN."""
        return cast.rounded(self.micro, x.detach(), overall_scale(self.micro, x))

    def scaled_sizes(self, x: Tensor) -> Tensor:
        """Each magnitude over its scale, before it is rounded or clamped to an element."""
        values = cast.scaled(self.micro, x.detach(), overall_scale(self.micro, x))[0]
        return values.flatten(1)[:, : x.shape[1]].abs_()


def overall_scale(micro: Micro, x: Tensor) -> Tensor | None:
    """The scale of the whole tensor, in a format that has one."""
    return cast.tensor_scale(micro, amax(x)) if micro.has_tensor_scale else None
