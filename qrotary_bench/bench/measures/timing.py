"""A short timing, repeated in several processes to show how the machine drifts."""

import statistics
from collections.abc import Callable

from qrotary_bench.machine.clock import timed
from qrotary_bench.training.step import TrainingStep
from qrotary_bench.training.tasks.base import TaskBatch

_PROBE_SECONDS = 0.5


def probe_seconds(step: TrainingStep, batch: TaskBatch, progress: Callable[[], None]) -> float:
    """Time work that is the same in every process. How it varies between them is the drift."""
    step.method.fixed_position()
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < _PROBE_SECONDS:  # The first only warms up.
        seconds.append(timed(step.device, lambda: step.accumulate([batch]))[1])
        step.discard_gradients()
        progress()
    return statistics.fmean(seconds[1:])
