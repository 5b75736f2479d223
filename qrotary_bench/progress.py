"""Listeners that receive a command's messages and progress."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Protocol


class ProgressListener(Protocol):
    def log(self, message: str) -> None: ...
    def progress(self, done: float, total: float, description: str) -> None: ...


class SilentListener:
    def log(self, message: str) -> None:
        pass

    def progress(self, done: float, total: float, description: str) -> None:
        pass


class StderrListener(SilentListener):
    """A listener that prints messages to stderr, and ignores progress."""

    def log(self, message: str) -> None:
        with contextlib.suppress(OSError):  # A full disk or a closed pipe must not end a run.
            print(message, file=sys.stderr)


class ProgressTotal:
    """The total progress of jobs that may run concurrently, reported to one listener."""

    def __init__(self, listener: ProgressListener) -> None:
        self._listener, self._lock = listener, threading.Lock()
        self._done: list[float] = []
        self._expected = 0.0

    def add_work(self, *work: float) -> None:
        with self._lock:
            self._expected += sum(work)

    @contextlib.contextmanager
    def track(self, name: str, work: float) -> Iterator[Callable[[str, float], None]]:
        """Yield a callback that takes a job's current phase, and how much of its `work` is done."""
        with self._lock:
            index = len(self._done)
            self._done.append(0.0)

        def progress(phase: str, amount: float) -> None:
            with self._lock:
                self._done[index] = min(amount, work)
                done = sum(self._done)
                self._listener.progress(done, max(done, self._expected, work), f"{name}: {phase}")

        progress("starting", 0.0)
        yield progress
        self._done[index] = work
