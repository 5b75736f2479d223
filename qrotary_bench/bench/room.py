"""Which runs fit in memory together. It errs high, and a run that still lacks room goes alone."""

import shutil
from collections.abc import Callable, Sequence

import torch

from qrotary_bench.bench.methods import PlannedRun
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.machine.host import available_bytes
from qrotary_bench.planning.rough import Bytes, rough_need
from qrotary_bench.training.inputs import PreparedInputs

_CUDA_CONTEXT_BYTES = 2**30
_USABLE = 0.85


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
