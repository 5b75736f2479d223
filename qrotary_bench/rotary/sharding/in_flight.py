"""The blocks in flight: the one that computes, and the next, which arrives meanwhile."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.rotary.sharding.bundle import Bundle


class _Arriving(NamedTuple):
    bundle: Bundle
    buffer: Tensor
    wait: Callable[[], None]


class InFlight:
    """Gathers and prefetches buffers. All ranks must ask for the same ones in the same order."""

    def __init__(self, ranks: Ranks, allocate: Callable[[Bundle], Tensor]) -> None:
        self._ranks, self._allocate = ranks, allocate
        self._arriving: _Arriving | None = None
        self.buffer: Tensor | None = None
        self.in_use = contextlib.ExitStack()  # Undone when the buffer is dropped.

    def take(self, bundle: Bundle, following: Bundle | None = None) -> Tensor:
        self.drop()
        if self._arriving is None or self._arriving.bundle is not bundle:
            self.clear()
        _, self.buffer, wait = self._arriving or self._start(bundle)
        self._arriving = None
        wait()
        self._arriving = self._start(following) if following else None
        return self.buffer

    def drop(self) -> None:
        self.in_use.close()
        self.buffer = None

    def clear(self) -> None:
        """Drop the buffer in use and the prefetched one, which may be stale soon."""
        self.drop()
        arriving, self._arriving = self._arriving, None
        if arriving:
            arriving.wait()

    def _start(self, bundle: Bundle) -> _Arriving:
        buffer = self._allocate(bundle)
        return _Arriving(bundle, buffer, bundle.start_filling(buffer, self._ranks))
