"""The training loop of `compare` and `train`."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

from qrotary_bench import compilations
from qrotary_bench.bench.clock import timed
from qrotary_bench.bench.trainee import Trainee
from qrotary_bench.errors import NonFiniteError


@dataclasses.dataclass
class Progress:
    """How far a run is. It is plain JSON, and also the position in the data."""

    steps: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tokens: int = 0
    seconds: float = 0.0
    done: float = 0.0  # From 0 to 1, by steps or by the time budget.
    # Over the whole passes, because a step's time depends on how deep its active blocks lie.
    tokens_per_s: float | None = None
    initial_loss: float | None = None
    # A step that compiled is no timing: its first calls also load and tune kernels. It counts
    # here, and neither in `seconds` nor in the speed.
    compile_seconds: float = 0.0
    compile_tokens: int = 0

    def add(self, tokens: int, seconds: float, compiled: bool) -> None:
        self.tokens += tokens
        if compiled:
            self.compile_tokens += tokens
            self.compile_seconds += seconds
        else:
            self.seconds += seconds


def training_steps(trainee: Trainee, progress: Progress) -> Iterator[dict[str, Any]]:
    """Train to the end, and yield each step's record. What the caller does then is not timed."""
    learner, method, settings = trainee.learner, trainee.method, trainee.settings
    while progress.done < 1:
        step = len(progress.steps) + 1
        batches, active = trainee.batches(step - 1), method.active()
        passes = method.passes(step - 1)
        compiled_before = compilations.count()
        value, seconds = timed(learner.device, functools.partial(learner.step, batches))
        loss, tokens = learner.ranks.sum(value.item(), sum(batch.tokens for batch in batches))
        seconds, compiled = learner.ranks.highest(seconds, compilations.count() != compiled_before)
        if not math.isfinite(loss):
            raise NonFiniteError(f"The loss is {loss} at step {step}. Lower --lr.")
        record = {"step": step, "loss": loss, "seconds": seconds, "tokens": int(tokens)}
        progress.steps.append({**record, "active": active, "compiled": bool(compiled)})
        progress.add(int(tokens), seconds, bool(compiled))
        if method.passes(step) > passes and progress.seconds:
            progress.tokens_per_s = (progress.tokens - progress.compile_tokens) / progress.seconds
        by_time = progress.seconds / (settings.time_budget or math.inf)
        progress.done = min(1, max(step / (settings.steps or math.inf), by_time))
        yield progress.steps[-1]
