"""Signals that would end the process, put off until the step has ended and is saved."""

import signal
from typing import Any

# A closed terminal sends SIGHUP, and schedulers warn with the last four.
_NAMES = ("INT", "TERM", "HUP", "QUIT", "BREAK", "USR1", "USR2", "ALRM", "XCPU")
_SIGNALS = [getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")]


class StoppedError(Exception):
    """The run was asked to stop, and has saved."""


class DeferredStop:
    """A second Ctrl-C stops at once. SIGTERM does not: a scheduler may send it more than once."""

    def __init__(self) -> None:
        self.asked = False

    def __enter__(self) -> "DeferredStop":
        # One that is ignored, as under nohup, or that someone else handles, would not end it.
        caught = (n for n in _SIGNALS[2:] if signal.getsignal(n) == signal.SIG_DFL)
        self._before = {n: signal.signal(n, self._note) for n in (*_SIGNALS[:2], *caught)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        if self.asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.asked = True
