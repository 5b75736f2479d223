"""The process group of a job that torchrun started, and its collectives."""

import contextlib
import datetime
import hashlib
import json
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from qrotary_bench.errors import FailedError, InputError, one_line
from qrotary_bench.machine.devices import default_device

# What the processes of a job tell each other.

T = TypeVar("T")


class LostRankError(FailedError):
    """Another process of the job has failed, has ended, or does not answer."""


class Ranks:
    """The processes of a job, or this one alone. Every rank must make the same calls."""

    def __init__(self, device: torch.device, alone: bool = False) -> None:
        grouped = not alone and dist.is_available() and dist.is_initialized()
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        self.device = device

    def all_reduce_sum(self, *values: float) -> list[float]:
        return self._combined(values, "SUM")

    def all_reduce_max(self, *values: float) -> list[float]:
        return self._combined(values, "MAX")

    def barrier(self) -> None:
        self.all_reduce_sum(0)

    def differing(self, facts: Mapping[str, Any]) -> list[str]:
        """The keys whose values are not the same on every rank."""
        marks = [fingerprint(json.dumps(v, sort_keys=True).encode()) for v in facts.values()]
        ends = self.all_reduce_max(*marks, *(-mark for mark in marks))
        return [key for i, key in enumerate(facts) if ends[i] != -ends[len(marks) + i]]

    def all_reduce_(self, values: Tensor) -> None:
        """Replace `values` with their sum over the ranks."""
        with reaching_others():
            dist.all_reduce(values)

    def reduce_to(self, rank: int, values: Tensor) -> None:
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

    def all_gather_object(self, own: Any) -> list[Any]:
        """Each rank's small Python object."""
        found = [own] * self.world_size
        if self.world_size > 1:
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
                self.all_gather_object(one_line(error))
            raise
        for rank, failure in enumerate(self.all_gather_object(None)):
            if failure:
                raise LostRankError(f"Rank {rank} has failed ({failure.rstrip('.')}).")
        return result

    def _combined(self, values: Sequence[float], operation: str) -> list[float]:
        if self.world_size == 1:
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


# Starting and ending the process group of a job that torchrun started.

_TIMEOUT = 3600.0  # NCCL's own is ten minutes, which ranks may well differ by as they load.
_ABORT_SECONDS = 10


def started_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_world_size() -> int:
    """Those on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def own_device(name: str | None) -> str | None:
    """`--device`, or under torchrun this rank's own GPU."""
    if started_count() == 1:
        return name
    if not (name := (name or default_device().type).lower()).startswith("cuda"):
        return name
    if name != "cuda":
        raise InputError("Under torchrun each rank takes its own GPU. Use --device cuda.")
    # A launcher may show each process a GPU of its own, and no other. `join` checks the rest.
    return f"cuda:{0 if torch.cuda.device_count() == 1 else os.environ.get('LOCAL_RANK', 0)}"


def join(device: torch.device, timeout: float = _TIMEOUT) -> Ranks:
    """Start the default group, if torchrun started others and nobody has yet."""
    if started_count() == 1 or dist.is_initialized():
        return Ranks(device)
    if device.type == "cuda":
        gpus, chosen = torch.cuda.device_count(), "CUDA_VISIBLE_DEVICES" in os.environ
        if local_world_size() > gpus and not (chosen and gpus == 1):
            raise InputError(
                f"{local_world_size()} ranks were started here, for {gpus} GPUs. NCCL needs one "
                "for each: lower --nproc-per-node."
            )
        torch.cuda.set_device(device)
    with reaching_others():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
    return Ranks(device)


def leave() -> None:
    """After the last collective, on every rank: under NCCL each waits here for the others."""
    if started_count() > 1 and dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def joined(device: torch.device, timeout: float) -> Iterator[Ranks]:
    """For a process of our own, which ends after an error."""
    ranks = join(device, timeout)
    try:
        yield ranks
    except BaseException:
        _abort() if device.type == "cuda" else leave()
        raise
    leave()


def _abort() -> None:
    """The other ranks may be waiting for this one, and even NCCL's abort may wait for them."""
    if started_count() == 1 or not dist.is_initialized():
        return
    thread = threading.Thread(target=dist.distributed_c10d._abort_process_group, daemon=True)
    thread.start()
    thread.join(_ABORT_SECONDS)
    if thread.is_alive():  # Then so would the interpreter's exit. The error is printed first.
        signal.alarm(_ABORT_SECONDS)
