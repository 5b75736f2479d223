"""Ctrl-C and SIGTERM, put off until the step has ended and its checkpoint is written."""

import signal
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StoppedError(Exception):
    """The run was asked to stop, and has saved."""


class DeferredStop:
    """A second Ctrl-C stops at once. SIGTERM does not: a scheduler may send it more than once."""

    def __init__(self) -> None:
        self.asked = False

    def __enter__(self) -> "DeferredStop":
        self._before = [signal.signal(number, self._note) for number in _SIGNALS]
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in zip(_SIGNALS, self._before, strict=True):
            signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        if self.asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.asked = True
