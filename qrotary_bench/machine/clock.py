"""Timing on the device's own clock."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

from qrotary_bench.machine.transfers import join_downloads

T = TypeVar("T")


def timed(device: torch.device, work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the seconds until the device finished it."""
    if device.type != "cuda":
        began = time.perf_counter()
        return work(), time.perf_counter() - began
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        result = work()
        join_downloads(device)
        end.record()
        end.synchronize()
    return result, start.elapsed_time(end) / 1000
