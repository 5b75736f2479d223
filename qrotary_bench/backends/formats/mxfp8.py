import dataclasses

from qrotary_bench.backends.formats.micro_base import MxBackend
from qrotary_bench.kernels.micro.layout import Micro


@dataclasses.dataclass(frozen=True, kw_only=True)
class MxFp8(MxBackend):
    """MXFP8: E4M3 with a power of two for each 32 values. By default all operands are rounded.

    The default rule is `rceil`, since what `floor` clips is far more than E4M3's rounding.
    """

    name = "mxfp8"

    operands: str = "all"
    scale_rule: str = ""

    def __post_init__(self) -> None:
        if not self.scale_rule:
            vars(self).update(scale_rule="rceil", unchosen=("scale_rule",))
        super().__post_init__()

    @property
    def micro(self) -> Micro:
        return Micro(8, self.scale_rule)
