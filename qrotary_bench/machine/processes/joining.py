"""Starting and ending the process group of a job that torchrun started."""

import contextlib
import datetime
import os
import signal
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from qrotary_bench.errors import InputError
from qrotary_bench.machine.devices import default_device
from qrotary_bench.machine.processes.ranks import Ranks, reaching_others

_TIMEOUT = 3600.0  # NCCL's own is ten minutes, which ranks may well differ by as they load.
_ABORT_SECONDS = 10


def started_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_count() -> int:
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
        if local_count() > gpus and not (chosen and gpus == 1):
            raise InputError(
                f"{local_count()} ranks were started here, for {gpus} GPUs. NCCL needs one for "
                "each: lower --nproc-per-node."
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
