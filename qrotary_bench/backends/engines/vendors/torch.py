"""The `vendor` engine of the plain floating-point formats: torch's own cast and matmul."""

from typing import Any

from qrotary_bench.backends.engines.base import Engine


class TorchVendor(Engine):
    name = "vendor"

    def serves(self, backend: Any) -> bool:
        return not backend.coded
