"""The process group of a job that torchrun started, and its collectives."""

import contextlib
import datetime
import hashlib
import json
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from qrotary_bench.errors import FailedError, InputError, one_line, oom_message
from qrotary_bench.machine.devices import default_device

T = TypeVar("T")

_TIMEOUT = 3600.0  # Loading times can differ between ranks by NCCL's default of ten minutes.
_ABORT_SECONDS = 10


class LostRankError(FailedError):
    """Another rank has failed, has exited, or does not respond."""


class Ranks:
    """Collectives over a job's ranks, or over this one `alone`. All must make the same calls."""

    def __init__(
        self, device: torch.device, alone: bool = False, timeout: float = _TIMEOUT
    ) -> None:
        grouped = not alone and dist.is_available() and dist.is_initialized()
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        self.device, self._timeout = device, datetime.timedelta(seconds=timeout)
        self._subgroups: list[Any] = []
        self.local_size = min(self.world_size, local_world_size())

    def machine_size(self) -> int | None:
        """Return the ranks on each machine, if there are several machines with as many each."""
        most, least = self.all_reduce_max(self.local_size, -self.local_size)
        return self.local_size if 1 < most == -least < self.world_size else None

    def new_subgroup(self, members: list[list[int]]) -> Any:
        """Make a group of each list of ranks, with our timeout, and return this rank's."""
        self._subgroups.append(dist.new_subgroups_by_enumeration(members, self._timeout)[0])
        return self._subgroups[-1]

    def hang_up(self) -> None:
        """Close gloo's connections, so that the ranks that wait for this one get an error.

        Destroying a group leaves them open while FSDP2 refers to it. A timeout closes them all.
        """
        groups: list[Any] = [dist.group.WORLD, *self._subgroups] if self.world_size > 1 else []
        for group in groups:
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.zeros(1)], peer, 1).wait(datetime.timedelta(milliseconds=1))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def all_reduce_sum(self, *values: float) -> list[float]:
        return self._all_reduce(values, "SUM")

    def all_reduce_max(self, *values: float) -> list[float]:
        return self._all_reduce(values, "MAX")

    def barrier(self) -> None:
        self.all_reduce_sum(0)

    def mismatched_keys(self, values: Mapping[str, Any]) -> list[str]:
        """Return the keys whose values are not the same on every rank."""
        hashes = [fingerprint(json.dumps(v, sort_keys=True).encode()) for v in values.values()]
        maxima = self.all_reduce_max(*hashes, *(-value for value in hashes))
        return [key for i, key in enumerate(values) if maxima[i] != -maxima[len(hashes) + i]]

    def all_reduce_(self, values: Tensor) -> None:
        """Replace `values` with their sum over the ranks."""
        with detect_lost_rank():
            dist.all_reduce(values)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which should be a small Python object."""
        gathered = [value] * self.world_size
        if self.world_size > 1:
            on_gpu = self.device.type == "cuda"  # NCCL sends from the current GPU.
            current = torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext()
            with detect_lost_rank(), current:
                dist.all_gather_object(gathered, value)
        return gathered

    def run_on_all(self, work: Callable[[], T]) -> T:
        """Call `work` on every rank. If it raises on one rank, all of them raise."""
        try:
            result = work()
        except Exception as error:
            with contextlib.suppress(LostRankError):
                self._failures(one_line(error))
            raise
        for rank, failure in enumerate(self._failures(None)):
            if failure:
                raise LostRankError(f"Rank {rank} has failed ({failure.rstrip('.')}).")
        return result

    def _failures(self, own: str | None) -> list[str | None]:
        return self.all_gather_object(own) if self.all_reduce_max(own is not None)[0] else []

    def _all_reduce(self, values: Sequence[float], operation: str) -> list[float]:
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        with detect_lost_rank():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
            return tensor.tolist()


def fingerprint(content: bytes | memoryview) -> int:
    """Return a 48-bit hash, which float64 represents exactly."""
    return int.from_bytes(hashlib.sha256(content).digest()[:6], "little")


def is_sharded(tensor: object) -> bool:
    """Return whether it is a DTensor, which an old torch cannot import."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Any:
    """Return a DTensor's values on this rank. Anything else is returned as it is."""
    return tensor._local_tensor.detach() if is_sharded(tensor) else tensor


def for_numpy(tensor: Tensor) -> Tensor:
    """Return the tensor on a storage of its own: FSDP2 cannot free one that `numpy()` has seen."""
    if tensor.is_cuda or not (dist.is_available() and dist.is_initialized()):
        return tensor
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(tensor.untyped_storage()[:], *place)


def sum_over_shards(values: Tensor, like: Any) -> Tensor:
    """Sum `values` in place over the ranks that `like` is sharded over, if it is."""
    if is_sharded(like):
        with detect_lost_rank():
            dist.all_reduce(values, group=like.device_mesh.get_group("shard"))
    return values


@contextlib.contextmanager
def detect_lost_rank() -> Iterator[None]:
    """Turn the error of a collective, ours or FSDP2's, into a LostRankError."""
    try:
        yield
    except RuntimeError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_collective = frame.f_globals["__name__"] == "torch.distributed.distributed_c10d"
        is_collective |= isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        if not is_collective or isinstance(error, FailedError) or oom_message(error):
            raise
        raise LostRankError(
            f"Another rank has ended or does not answer ({one_line(error)[:160]}). See its output."
        ) from error


def env_world_size() -> int:
    """Return the world size that torchrun set, whether or not the process group exists yet."""
    return int(os.environ.get("WORLD_SIZE", 1))


def local_world_size() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def rank_device(name: str | None) -> str | None:
    """Return the value of `--device`, or under torchrun this rank's GPU."""
    if env_world_size() == 1:
        return name
    if not (name := (name or default_device().type).lower()).startswith("cuda"):
        return name
    if name != "cuda":
        raise InputError("Under torchrun each rank takes its own GPU. Use --device cuda.")
    # A launcher may show each process only one GPU. `init_distributed` checks the GPU count.
    return f"cuda:{0 if torch.cuda.device_count() == 1 else os.environ.get('LOCAL_RANK', 0)}"


def init_distributed(device: torch.device, timeout: float = _TIMEOUT) -> Ranks:
    """Initialize the default process group, if torchrun started several ranks and none exists."""
    if env_world_size() == 1 or dist.is_initialized():
        return Ranks(device, timeout=timeout)
    if device.type == "cuda":
        gpus, restricted = torch.cuda.device_count(), "CUDA_VISIBLE_DEVICES" in os.environ
        if local_world_size() > gpus and not (restricted and gpus == 1):
            raise InputError(
                f"{local_world_size()} ranks were started here, for {gpus} GPUs. NCCL needs one "
                "for each: lower --nproc-per-node."
            )
        torch.cuda.set_device(device)
    with detect_lost_rank():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
    return Ranks(device, timeout=timeout)


def destroy_distributed() -> None:
    """Destroy the process group. Call it last on every rank, as NCCL waits for the others."""
    if env_world_size() > 1 and dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def process_group(device: torch.device, timeout: float) -> Iterator[Ranks]:
    """Run the body in a process group, and abort that on an error. The process must then exit."""
    ranks = init_distributed(device, timeout)
    try:
        with detect_lost_rank():
            yield ranks
    except BaseException:
        _abort() if device.type == "cuda" else destroy_distributed()
        raise
    destroy_distributed()


def _abort() -> None:
    """Abort the group with a timeout: other ranks may be blocked, and NCCL's abort may hang too."""
    if env_world_size() == 1 or not dist.is_initialized():
        return
    thread = threading.Thread(target=dist.distributed_c10d._abort_process_group, daemon=True)
    thread.start()
    thread.join(_ABORT_SECONDS)
    if thread.is_alive():  # Python's exit would hang too. The delay lets the error print first.
        signal.alarm(_ABORT_SECONDS)
