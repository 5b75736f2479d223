"""The one training loop."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from qrotary_bench.errors import NonFiniteError
from qrotary_bench.machine import compilations
from qrotary_bench.machine.clock import timed
from qrotary_bench.training.optimizers import set_rate
from qrotary_bench.training.step import TrainingStep
from qrotary_bench.training.tasks.base import TaskBatch


@dataclasses.dataclass
class History:
    """A run's steps so far. It is plain JSON, and also the position in the data."""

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
    skipped: int = 0  # Steps that overflowed in fp16, and made no update.

    def add(self, tokens: int, seconds: float, compiled: bool) -> None:
        self.tokens += tokens
        if compiled:
            self.compile_tokens += tokens
            self.compile_seconds += seconds
        else:
            self.seconds += seconds

    @property
    def padding_share(self) -> float | None:
        """Of the positions that the steps computed on. None unless every step says."""
        if not self.steps or any("padding" not in step for step in self.steps):
            return None
        padding = sum(step["padding"] for step in self.steps)
        return padding / (padding + self.tokens)

    def notes(self, blocks: Sequence[str]) -> list[str]:
        """On what did not train. `blocks` are those that were to be active in turn."""
        notes = []
        if self.skipped:
            notes.append(
                f"Skipped {self.skipped} of {len(self.steps)} steps, which overflowed in fp16: "
                "they made no update, and did not move the rotation."
            )
        reached = {name for s in self.steps if not s.get("skipped") for name in s["active"]}
        if missed := [name for name in blocks if name not in reached]:
            notes.append(
                f"The run ended before {len(missed)} of the {len(blocks)} blocks were active, so "
                f"their own weights never trained: {', '.join(missed)}. Train for longer, or give "
                "a shorter --interval or more --active-blocks."
            )
        return notes

    def measure(self, steps: int | None, time_budget: float | None) -> None:
        """Set `done`, for a run of that length."""
        by_time = self.seconds / (time_budget or math.inf)
        self.done = min(1, max(len(self.steps) / (steps or math.inf), by_time))


def step_text(record: Mapping[str, Any]) -> str:
    """For a progress bar."""
    outcome = "skipped" if record.get("skipped") else f"loss {record['loss']:.3f}"
    return f"step {record['step']}, {outcome}"


def training_steps(
    step: TrainingStep,
    batches_of: Callable[[int], Sequence[TaskBatch]],
    history: History,
    steps: int | None,
    time_budget: float | None,
) -> Iterator[dict[str, Any]]:
    """Train to the end, and yield each step's record. What the caller does then is not timed."""
    method, ranks = step.method, step.ranks
    while history.done < 1:
        number = len(history.steps) + 1
        batches, active = batches_of(number - 1), method.active()
        passes = method.passes(number - 1, history.skipped)
        set_rate(step.inner_optimizer, step.update.rate(number - 1))
        compiled_before = compilations.count()
        take = functools.partial(step.take, batches, len(history.steps) == history.skipped)
        (value, scaling), seconds = timed(step.device, take)
        counts = sum(b.tokens for b in batches), sum(b.padding or 0 for b in batches)
        loss, tokens, padding = ranks.sum(value.item(), *counts)
        seconds, compiled = ranks.highest(seconds, compilations.count() != compiled_before)
        if not math.isfinite(loss) and not scaling.get("skipped"):
            raise NonFiniteError(f"The loss is {loss} at step {number}. Lower --lr.")
        record = {"step": number, "loss": loss if math.isfinite(loss) else None}
        record.update(seconds=seconds, tokens=int(tokens))
        if batches[0].padding is not None:
            record["padding"] = int(padding)
        history.steps.append({**record, "active": active, "compiled": bool(compiled), **scaling})
        history.skipped += scaling.get("skipped", 0)
        history.add(int(tokens), seconds, bool(compiled))
        if method.passes(number, history.skipped) > passes and history.seconds:
            history.tokens_per_s = (history.tokens - history.compile_tokens) / history.seconds
        history.measure(steps, time_budget)
        yield history.steps[-1]
