from qrotary_bench.backends.formats.micro_base import MxBackend
from qrotary_bench.kernels.micro.layout import Micro


class MxFp4(MxBackend):
    """MXFP4: E2M1 with a power of two for each 32 values."""

    name = "mxfp4"

    @property
    def micro(self) -> Micro:
        return Micro(4, self.scale_rule)
