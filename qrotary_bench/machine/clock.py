"""Timing on the device's own clock."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from qrotary_bench.machine.transfers import join_downloads

T = TypeVar("T")

_stopped_seconds = 0.0


def timed(device: torch.device, work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the seconds until the device finished it."""
    if device.type != "cuda":
        began = _now()
        return work(), _now() - began
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        result = work()
        join_downloads(device)
        end.record()
        end.synchronize()
    return result, start.elapsed_time(end) / 1000


@contextlib.contextmanager
def clock_stopped() -> Iterator[None]:
    """On a CPU, `timed` leaves this stretch out."""
    global _stopped_seconds
    began = time.perf_counter()
    try:
        yield
    finally:
        _stopped_seconds += time.perf_counter() - began


def _now() -> float:
    return time.perf_counter() - _stopped_seconds
