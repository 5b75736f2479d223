"""A short timing, repeated in several processes to show how the machine drifts."""

import statistics
from collections.abc import Callable

from qrotary_bench.bench.clock import timed
from qrotary_bench.bench.learner import Learner
from qrotary_bench.workload.sequences import Batch

_PROBE_SECONDS = 0.5


def probe_seconds(learner: Learner, batch: Batch, progress: Callable[[], None]) -> float:
    """Time work that is the same in every process. How it varies between them is the drift."""
    learner.method.fixed_position()
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < _PROBE_SECONDS:  # The first only warms up.
        seconds.append(timed(learner.device, lambda: learner.accumulate([batch]))[1])
        learner.discard_gradients()
        progress()
    return statistics.fmean(seconds[1:])
