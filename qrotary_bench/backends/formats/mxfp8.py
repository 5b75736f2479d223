import dataclasses

from qrotary_bench.backends.formats.micro_base import MxBackend
from qrotary_bench.kernels.micro.layout import Micro


@dataclasses.dataclass(frozen=True, kw_only=True)
class MxFp8(MxBackend):
    """MXFP8: E4M3 with a power of two for each 32 values. By default all operands are rounded."""

    name = "mxfp8"

    operands: str = "all"

    @property
    def micro(self) -> Micro:
        return Micro(8, self.scale_rule)
