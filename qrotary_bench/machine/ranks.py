"""The processes that torchrun started, and what they tell each other."""

import contextlib
import datetime
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qrotary_bench.errors import FailedError, InputError, one_line
from qrotary_bench.machine.devices import default_device


class LostRankError(FailedError):
    """Another process of the job has ended, or does not answer."""


class Ranks:
    """The processes of a job, or this one alone. Every rank must make the same calls."""

    def __init__(self, device: torch.device, alone: bool = False) -> None:
        grouped = not alone and dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        self.device = device

    def sum(self, *values: float) -> list[float]:
        return self._combined(values, "SUM")

    def highest(self, *values: float) -> list[float]:
        return self._combined(values, "MAX")

    def wait(self) -> None:
        self.sum(0)

    def differing(self, facts: Mapping[str, Any]) -> list[str]:
        """The keys whose values are not the same on every rank."""
        marks = [fingerprint(json.dumps(v, sort_keys=True).encode()) for v in facts.values()]
        ends = self.highest(*marks, *(-mark for mark in marks))
        return [key for i, key in enumerate(facts) if ends[i] != -ends[len(marks) + i]]

    def add_(self, values: Tensor) -> None:
        """Replace `values` with their sum over the ranks."""
        with _reaching_others():
            dist.all_reduce(values)

    def _combined(self, values: Sequence[float], operation: str) -> list[float]:
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        with _reaching_others():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
            return tensor.tolist()


def own_device(name: str | None) -> str | None:
    """`--device`, or under torchrun this rank's own GPU."""
    if _started_alone() or not (name := (name or default_device().type).lower()).startswith("cuda"):
        return name
    if name != "cuda":
        raise InputError("Under torchrun each rank takes its own GPU. Use --device cuda.")
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}"


@contextlib.contextmanager
def joined(device: torch.device, timeout: float) -> Iterator[Ranks]:
    """Join the other processes, if torchrun started any."""
    if _started_alone():
        yield Ranks(device)
        return
    backend = "gloo" if device.type == "cpu" else "nccl"
    with _reaching_others():
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
    try:
        yield Ranks(device)
    except BaseException:
        # NCCL's orderly end waits for the other ranks, which may be waiting for this one.
        (
            dist.distributed_c10d._abort_process_group
            if backend == "nccl"
            else dist.destroy_process_group
        )()
        raise
    dist.destroy_process_group()


def fingerprint(content: bytes | memoryview) -> int:
    """A hash that float64 holds exactly."""
    return int.from_bytes(hashlib.sha256(content).digest()[:6], "little")


@contextlib.contextmanager
def _reaching_others() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRankError(
            f"Another rank has ended or does not answer ({one_line(error)[:160]}). See its output."
        ) from error


def _started_alone() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) == 1
