"""Runs that take turns, so that the machine's drift falls on all of them alike."""

import random
import threading
import time
import uuid

# The stages of a run. Each from `REPEATS` on times its training again.
LOADING, TRAINING, MEASURING, REPEATS = range(4)

_MOST_REPEATS = 7
_TIMING_SECONDS = 9  # For each run. Training is repeated only while that leaves room for it.


class Turns:
    """Lets one of `count` runs work at a time, each from its own thread.

    The run that is furthest behind goes next, once all the others wait or have left. At the start
    of a stage they go in order, and otherwise in a new order each round.
    """

    def __init__(self, count: int) -> None:
        self.name = uuid.uuid4().hex[:12]  # Runs whose records have the same were timed together.
        self._present = set(range(count))
        self._waiting: dict[int, tuple[float, ...]] = {}
        self._began: dict[int, float] = {}
        self._budget, self._changed = _TIMING_SECONDS * count, threading.Condition()

    def wait(self, run: int, stage: int, round: float) -> bool:
        """Returns, the same for every run, whether that stage is to be made."""
        place = random.Random(f"{run}:{stage}:{round}").random() if round else run
        with self._changed:
            self._waiting[run] = stage, round, place
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._next() == run)
            del self._waiting[run]
            self._began.setdefault(stage, time.monotonic())
            return stage < REPEATS or self._has_time_for(stage)

    def leave(self, run: int) -> None:
        with self._changed:
            self._present.remove(run)
            self._changed.notify_all()

    def _next(self) -> int | None:
        if self._waiting.keys() != self._present:
            return None
        return min(self._waiting, key=self._waiting.__getitem__)

    def _has_time_for(self, stage: int) -> bool:
        once = self._began[MEASURING] - self._began[TRAINING]
        spent = once + self._began[stage] - self._began[REPEATS]
        return stage - REPEATS < _MOST_REPEATS and spent + once < self._budget
