import dataclasses
import functools

from qrotary_bench.backends.formats.fp8_base import Fp8Backend
from qrotary_bench.backends.fp8.cast import E4M3, E5M2, msamp_scale
from qrotary_bench.backends.fp8.window import AmaxWindow, Scaling
from qrotary_bench.backends.rounding import Fp8Rounding
from qrotary_bench.errors import check_choice


@dataclasses.dataclass(frozen=True, kw_only=True)
class MsampFp8(Fp8Backend):
    """MS-AMP's scaling tensors: E4M3 with one power-of-two scale per tensor.

    The scales of inputs and gradients are `current` (taken just in time), or `delayed` (from the
    last 16 optimizer steps).
    """

    name = "msamp-fp8"

    scaling: str = "current"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("msamp-fp8 scaling", self.scaling, ("current", "delayed"))

    @functools.cached_property
    def rounding(self) -> Fp8Rounding:
        return Fp8Rounding(msamp_scale, "tensor")

    def new_scaling(self) -> Scaling | None:
        if self.scaling != "delayed":
            return None
        return Scaling(*(AmaxWindow(msamp_scale, fp8, 16, warm_up=True) for fp8 in (E4M3, E5M2)))
