"""Which runs fit in memory together. It errs high, and a run that still lacks room goes alone."""

import shutil
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from qrotary_bench.bench.methods import PlannedRun
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.machine.host import available_bytes
from qrotary_bench.rotary.weights.masters import MasterStore
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.methods.registry import MethodSpec, parse_baseline

_PROCESS_BYTES = {"cpu": 768 * 2**20, "cuda": 2**31}
_CUDA_CONTEXT_BYTES = 2**30
_USABLE = 0.85


class Bytes(NamedTuple):
    device: float  # On a CPU, all of it is in `host` too.
    host: float
    disk: float


def rough_need(method: MethodSpec, inputs: PreparedInputs[CompareSettings]) -> Bytes:
    """From the shapes alone, as if nothing were packed. `estimate` is closer, but takes seconds."""
    settings, schedule, device = inputs.settings, inputs.schedule, inputs.placement.device
    shapes = [parameter.shape for parameter in inputs.source.skeleton.parameters()]
    weights = sum(shape.numel() for shape in shapes)
    trained = max(sum(schedule.sizes[i] for i in p.active) for p in schedule.positions())
    rank = (
        inputs.schedule if method.baseline else inputs.schedule_of(method.spec)
    ).settings.adapter_rank
    trained += (rank or 0) * sum(sum(shape) for shape in shapes if len(shape) == 2)
    if method.baseline and parse_baseline(method.spec)[0].trains_everything:
        trained = weights
    # A token leaves about each matrix's input and output behind for backward.
    widths = sum(sum(shape[-2:]) for shape in shapes if len(shape) > 1)
    if settings.checkpointing:
        widths *= min(1, 0.1 + 2 / len(schedule.sizes))
    tensors = 4 * weights + 12 * trained + 5 * widths * settings.batch_size * settings.seq_len
    place = "none" if method.baseline else MasterStore(settings.master).kind_for(device)
    # Pinned masters are rounded up to a power of two.
    host = _PROCESS_BYTES[device.type] + (place == "host") * 4 * weights * (
        1 + (device.type == "cuda")
    )
    return Bytes(tensors, host + tensors * (device.type == "cpu"), (place == "disk") * 4 * weights)


def together(
    runs: Sequence[PlannedRun],
    inputs: PreparedInputs[CompareSettings],
    scratch: str,
    say: Callable[[str], None],
) -> list[list[PlannedRun]]:
    """Groups of two or more runs that fit. Only those of one seed and one place in a sweep meet."""
    device, free = inputs.placement.device, available_bytes()
    # The card's size and not what is free, which only a process with a CUDA context may ask.
    card = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else free
    room = Bytes(card, free, shutil.disk_usage(scratch).free)
    context = _CUDA_CONTEXT_BYTES * (device.type == "cuda")
    needs = {run: rough_need(run.method, inputs) for run in runs}

    def fits(group: list[PlannedRun]) -> bool:
        total = Bytes(*map(sum, zip(*(needs[run] for run in group), strict=True)))
        total = total._replace(device=total.device + context * len(group))
        return all(need <= _USABLE * limit for need, limit in zip(total, room, strict=True))

    groups: list[list[PlannedRun]] = []
    for run in runs:
        meets = groups and (groups[-1][0].seed, groups[-1][0].place) == (run.seed, run.place)
        if meets and fits([*groups[-1], run]):
            groups[-1].append(run)
        else:
            groups.append([run])
    if len(groups) > len({(run.seed, run.place) for run in runs}):
        say("There is no room for all rows to take turns, so some speeds will be less sure.")
    return [group for group in groups if len(group) > 1]
