from qrotary_bench.backends.formats.micro_base import MicroBackend
from qrotary_bench.kernels.micro.layout import Micro


class NvFp4(MicroBackend):
    """NVFP4: E2M1 with an E4M3 scale for each 16 values, and an fp32 scale for the tensor.

    NVIDIA's training recipe adds 16 x 16 blocks of weights, stochastic rounding and a Hadamard
    transform. This is the format alone, as torchao's `NVFP4Tensor` holds it.
    """

    name = "nvfp4"

    @property
    def micro(self) -> Micro:
        return Micro(4, "nearest")
