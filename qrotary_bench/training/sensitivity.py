"""How much each packed matrix's rounding moves the loss, and what becomes of its operands."""

from collections.abc import Callable

import torch

from qrotary_bench.backends.fp8.window import advance_together
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.sensitivity.gauge import Figures
from qrotary_bench.rotary.sensitivity.taps import tapped
from qrotary_bench.training.tasks.base import Loss, Task


def sensitivities(
    rotary: RotaryModel,
    stock_loss: Callable[[], Loss],
    task: Task,
    seed: int,
    sequences: int,
    progress: Callable[[], None] = lambda: None,
) -> dict[str, Figures]:
    """By matrix, on training sequences. All of `rotary` is frozen. `stock_loss` makes a model.

    The sequences go through one at a time. They follow those that a format calibrates on.
    """
    found: dict[str, Figures] = {
        weight.name: {"sensitivity": 0.0}
        for weight in rotary.weights.values()
        if weight.backend.lossless
    }
    if len(found) == len(rotary.weights):
        return found
    stock = stock_loss()
    gauges, device = tapped(stock.model, rotary), next(stock.model.parameters()).device
    windows = [window for gauge in gauges for window in gauge.windows]
    first = len(task.calibration(seed, 1))

    def measure(index: int) -> int:
        batch = task.training_batch(seed, first + index, 1)
        with torch.enable_grad():
            stock.total(batch.to(device)).backward()
        advance_together(windows)
        release_freed_memory()
        progress()
        return batch.terms

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        if windows:  # A format that scales by earlier steps needs one.
            measure(sequences)
            for gauge in gauges:
                gauge.reset()
        terms = sum(map(measure, range(sequences)))
    return {**found, **{gauge.weight.name: gauge.figures(terms) for gauge in gauges}}
