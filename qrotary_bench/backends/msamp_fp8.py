import dataclasses

import torch

from qrotary_bench.backends.fp8.base import Fp8Backend, Vendor
from qrotary_bench.backends.fp8.cast import E4M3, E5M2, msamp_scale
from qrotary_bench.backends.fp8.window import AmaxWindow, Scaling
from qrotary_bench.backends.requirements import gpu_problem, import_problem
from qrotary_bench.errors import check_choice


@dataclasses.dataclass(frozen=True, kw_only=True)
class MsampFp8(Fp8Backend):
    """MS-AMP's scaling tensors: E4M3 with one power-of-two scale per tensor.

    The scales of inputs and gradients are `current` (taken just in time), or `delayed` (from the
    last 16 optimizer steps).
    """

    name = "msamp-fp8"
    rule = msamp_scale

    scaling: str = "current"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("msamp-fp8 scaling", self.scaling, ("current", "delayed"))

    def new_scaling(self) -> Scaling | None:
        return msamp_windows() if self.scaling == "delayed" else None

    def problem(self, engine: str, device: torch.device) -> str | None:
        if engine == "vendor":
            return gpu_problem(device) or import_problem("msamp")
        return super().problem(engine, device)

    def caveat(self, device: torch.device) -> str | None:
        vendor = self.engine_on(device) == "vendor"
        if vendor and "h100" not in torch.cuda.get_device_name(device).lower():
            return "MS-AMP uses its FP8 GEMM only on an H100; here it dequantizes and multiplies."
        return super().caveat(device)

    def _vendor(self) -> Vendor:
        from qrotary_bench.backends.fp8.msamp_vendor import MsampVendor

        return MsampVendor()


def msamp_windows() -> Scaling:
    return Scaling(*(AmaxWindow(msamp_scale, dtype, 16, warm_up=True) for dtype in (E4M3, E5M2)))
