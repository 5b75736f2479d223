"""The dtypes that options name, and computing in one."""

import contextlib
import dataclasses
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Precision:
    name: str
    dtype: torch.dtype

    @classmethod
    def named(cls, name: str) -> "Precision":
        return cls(name, DTYPES[name])

    @property
    def scales_loss(self) -> bool:
        return self.dtype == torch.float16

    def autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Weights are fp32, so fp32 needs none, and leaves a caller's own autocast as it is."""
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(device.type, self.dtype)


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FP32 = Precision.named("fp32")
