"""What the processes of a job tell each other."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from qrotary_bench.errors import FailedError, one_line

T = TypeVar("T")


class LostRankError(FailedError):
    """Another process of the job has failed, has ended, or does not answer."""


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
        with reaching_others():
            dist.all_reduce(values)

    def add_at(self, rank: int, values: Tensor) -> None:
        """The same on that rank alone. On the others, `values` are spoilt."""
        with reaching_others():
            dist.reduce(values, rank)

    def start_broadcasts(self, by_source: Mapping[int, Tensor]) -> Callable[[], None]:
        """Returns what waits for them. Under NCCL it is the current stream that waits."""
        with reaching_others():
            works = [dist.broadcast(t, rank, async_op=True) for rank, t in by_source.items()]

        def wait() -> None:
            with reaching_others():
                while works:  # Each holds on to its tensor.
                    works.pop(0).wait()

        return wait

    def gathered(self, own: Any) -> list[Any]:
        """Each rank's small Python object."""
        found = [own] * self.count
        if self.count > 1:
            on_gpu = self.device.type == "cuda"  # NCCL sends it from the current one.
            current = torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext()
            with reaching_others(), current:
                dist.all_gather_object(found, own)
        return found

    def together(self, work: Callable[[], T]) -> T:
        """Each rank does its own `work`. If that fails on one, all raise."""
        try:
            result = work()
        except Exception as error:
            with contextlib.suppress(LostRankError):
                self.gathered(one_line(error))
            raise
        for rank, failure in enumerate(self.gathered(None)):
            if failure:
                raise LostRankError(f"Rank {rank} has failed ({failure.rstrip('.')}).")
        return result

    def _combined(self, values: Sequence[float], operation: str) -> list[float]:
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        with reaching_others():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
            return tensor.tolist()


def fingerprint(content: bytes | memoryview) -> int:
    """A hash that float64 holds exactly."""
    return int.from_bytes(hashlib.sha256(content).digest()[:6], "little")


@contextlib.contextmanager
def reaching_others() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRankError(
            f"Another rank has ended or does not answer ({one_line(error)[:160]}). See its output."
        ) from error
