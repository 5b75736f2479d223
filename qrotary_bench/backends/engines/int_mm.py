"""The `int-mm` engine: torch's own integer GEMM between casts in plain torch."""

from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import UNFUSED
from qrotary_bench.backends.engines.emulated import EmulatedInt8
from qrotary_bench.backends.engines.self_check import SelfChecked, slow_int8_note
from qrotary_bench.backends.padding import padded
from qrotary_bench.machine import compat
from qrotary_bench.machine.requirements import gpu_problem


class IntMm(SelfChecked, EmulatedInt8):
    name = "int-mm"
    capability = (8, 0)

    def obstacle(self, backend: Any, device: torch.device) -> str | None:
        # On a CPU it is for checking: only when asked for by name.
        checking = device.type == "cpu" and backend.engine == self.name and compat.HAS_CPU_INT_MM
        return None if checking else gpu_problem(device, self.capability)

    def units(self, backend: Any) -> tuple[str, ...]:
        return ("int8",) * 2

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        return " ".join(filter(None, [UNFUSED, slow_int8_note(device)]))

    def multiply(self, levels: Tensor, codes: Tensor) -> Tensor:
        """CUDA wants more than 16 rows, the other sizes in eights, and `codes` column-major."""
        products = torch._int_mm(padded(levels.to(torch.int8), 32, 8), padded(codes.t(), 8, 8).t())
        return products[: len(levels), : codes.shape[1]]
