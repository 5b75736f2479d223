"""Where a training run hands the machine to the other rows."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from qrotary_bench.bench.job import Job
from qrotary_bench.machine.clock import clock_stopped
from qrotary_bench.rotary.plan.discovery import find_blocks
from qrotary_bench.training.loop import History
from qrotary_bench.training.run import TrainingRun

_BUDGET_ROUNDS = 20
# On a shared machine, turns of this length left a third of the noise of turns of a second.
_TURN_SECONDS = 0.2


class Pacing:
    """A round is one step, or under a time budget a share of it.

    `wait(round)` returns when no other run is further behind.
    """

    def __init__(self, wait: Callable[[float], object], job: Job) -> None:
        self._wait, self._job = wait, job
        self._round, self._blocks_passed, self._since = 0, 0, 0.0

    def steps(self, run: TrainingRun, history: History) -> Iterator[dict[str, Any]]:
        """Those of `run.train`, each with its round."""
        # Only a CPU pauses between blocks too: a GPU would lose its queue of work.
        finely = self._job.in_turns and run.device.type == "cpu"
        blocks = find_blocks(run.method.model).values() if finely else ()
        hooks = [block.register_forward_hook(self._passed) for block in blocks]
        self._before_step(history)
        for record in run.train(history):
            record["round"] = self._round
            yield record
            if history.done < 1:
                self._before_step(history)
        for hook in hooks:
            hook.remove()

    def _before_step(self, history: History) -> None:
        by_time = self._job.settings.time_budget
        following = 1 + (int(history.done * _BUDGET_ROUNDS) if by_time else len(history.steps))
        if following > self._round:
            self._round, self._blocks_passed = following, 0
            self._pause()

    def _passed(self, block: nn.Module, args: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple | list) else output
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(self._between_blocks)
        self._between_blocks()

    def _between_blocks(self, grad: Tensor | None = None) -> None:
        self._blocks_passed += 1
        if time.perf_counter() - self._since > _TURN_SECONDS:
            self._pause()

    def _pause(self) -> None:
        with clock_stopped():
            self._wait(self._round + 1 - 1 / (1 + self._blocks_passed))
        self._since = time.perf_counter()
