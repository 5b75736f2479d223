"""The reference's twin: the same run with other rounding. Their distance is training noise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.errors import NonFiniteError
from qrotary_bench.rotary.plan.discovery import find_blocks
from qrotary_bench.training.loop import History
from qrotary_bench.training.run import TrainingRun

# FP8's. With 7 the twin often stayed close at rates where 8-bit formats had parted from dense.
_SIGNIFICANT_BITS = 4


def train_twin(run: TrainingRun, progress: Callable[[float], None]) -> dict[str, Any] | None:
    """Its loss at each step and on each held-out sequence; None if it diverged.

    Only backward is rounded. So each step's loss is exact for the twin's weights, on text that it
    has not seen, and says how far it has parted from the reference by then.
    """
    for block in find_blocks(run.method.model).values():
        block.register_forward_hook(_round_backward)
    history = History()
    try:
        for _ in run.train(history):
            progress(history.done)
        run.method.freeze_all()
        shipped = run.method.shipped if run.method.merges else None
        sums = run.evaluate(shipped, progress=lambda: progress(1.0)).sums
    except NonFiniteError:
        return None
    return {"losses": [step["loss"] for step in history.steps], "export_loss_sums": sums}


def _round_backward(block: nn.Module, args: Any, output: Any) -> None:
    hidden = output[0] if isinstance(output, tuple | list) else output
    if isinstance(hidden, Tensor) and hidden.requires_grad:
        hidden.register_hook(_rounded)


def _rounded(grad: Tensor) -> Tensor:
    fraction, exponent = torch.frexp(grad.float())
    levels = 2**_SIGNIFICANT_BITS
    return torch.ldexp(fraction.mul_(levels).round_().div_(levels), exponent).to(grad.dtype)
