"""The optimizers that `--optimizer` names."""

from typing import Any

import torch
from torch import nn

from qrotary_bench import compat
from qrotary_bench.backends.requirements import import_problem
from qrotary_bench.errors import UnavailableError
from qrotary_bench.rotary.adamw_fp8 import AdamWFp8


def make_optimizer(
    name: str, parameters: list[nn.Parameter], lr: float, weight_decay: float
) -> torch.optim.Optimizer:
    """Only matrices decay: not biases or norms."""
    groups: list[Any] = parameters
    if weight_decay:
        matrices = {"params": [p for p in parameters if p.dim() > 1], "weight_decay": weight_decay}
        groups = [matrices, {"params": [p for p in parameters if p.dim() <= 1]}]
    if name == "adamw-fp8":
        return AdamWFp8(groups, lr)
    if name == "adamw-8bit":
        if problem := import_problem("bitsandbytes"):
            raise UnavailableError(f"adamw-8bit cannot run: {problem}")
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, lr, weight_decay=0.0)
    fused = parameters[0].is_cuda or compat.HAS_FUSED_CPU_ADAMW
    return torch.optim.AdamW(groups, lr, weight_decay=0.0, fused=fused)
