"""Making room for whole rows: checkpointing, then smaller batches, or else a refusal."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.data.corpus import SPLITS, row_lengths
from qrotary_bench.errors import InputError
from qrotary_bench.machine.distributed import Ranks, local_world_size
from qrotary_bench.machine.host import available_host_bytes
from qrotary_bench.options import format_flags
from qrotary_bench.planning.budgets import Need
from qrotary_bench.planning.costs import rough_need
from qrotary_bench.planning.estimate import planner_of
from qrotary_bench.planning.target import cuda_need
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.units import format_size

S = TypeVar("S", bound=RunSettings)

_CHANGED = ("checkpointing", "batch_size", "grad_accum")
_SHORTEST, _LENGTH_RATIO = 16, 1.05  # Of the lengths that a refusal tries.
_ROUGH_MARGIN = 1.5


def fitted(
    inputs: PreparedInputs[S],
    methods: Sequence[RunSpec],
    scratch: Path,
    earlier: Mapping[str, Any] | None = None,
    ranks: Ranks | None = None,
    shard: bool = False,
) -> PreparedInputs[S]:
    """With the first set-up in which the longest batch fits. A step's rows stay the same.

    A given `--seq-len` leaves all as it is. Of the `methods`, one that no set-up helps is
    passed over, unless none fits. `ranks` is for a run in this process, which may depart from the
    set-up of an `earlier` one. Runs that are compared with earlier ones may not.
    """
    if "longest" not in inputs.shared["data"]:
        return inputs
    if earlier:
        inputs = _changed(inputs, _as_before(inputs.settings, earlier["settings"]))
    if not methods or (earlier and ranks is None):
        return inputs
    room = free_bytes(inputs.placement.device, asks_driver=ranks is not None)
    if ranks:
        room = -int(ranks.all_reduce_max(-room)[0])
    if max(_upper_bound(inputs, method) for method in methods) <= room:
        return inputs
    planner = planner_of(inputs.settings, methods, ranks.world_size if ranks and shard else 1)

    @functools.cache
    def needs(setup: S) -> list[int]:
        rows = [planner.row(spec, setup) for spec in planner.specs]
        rows += [planner.baseline_row(spec, setup) for spec in planner.baselines]
        found = [Need.of(row, planner.target).device for row in rows if row["status"] == "ok"]
        return found or [0]  # A backend that cannot run says so itself.

    def fitting(setup: S) -> int:
        count = sum(need <= room for need in needs(setup))
        return -int(ranks.all_reduce_max(-count)[0]) if ranks else count

    setups = _setups(inputs.settings, inputs.source.empty_model.supports_gradient_checkpointing)
    if fitting(setups[0]) == len(needs(setups[0])):
        return inputs
    if not (most := fitting(setups[-1])):
        lack = f"needs {format_size(min(needs(setups[-1])))}, and {format_size(room)} is free"
        raise InputError(_refusal(inputs, setups[-1], lack, fitting, scratch))
    chosen = next(setup for setup in setups if fitting(setup) >= most)
    if chosen is setups[0]:
        return inputs
    note = (
        f"A batch of the longest rows ({chosen.seq_len:,} tokens) needs "
        f"{format_size(max(needs(setups[0])))}, and {format_size(room)} is free. So this runs with "
        f"{_flags(chosen, setups[0])}, which is slower and trains the same."
    )
    return dataclasses.replace(_changed(inputs, chosen), notes=(note,))


def free_bytes(device: torch.device, asks_driver: bool) -> int:
    """For a whole process. Only one that trains may ask the driver, which makes a CUDA context."""
    if device.type == "cpu":
        return available_host_bytes() // local_world_size() + psutil.Process().memory_info().rss
    total = torch.cuda.get_device_properties(device).total_memory
    return min(total, torch.cuda.mem_get_info(device)[0] + cuda_need(0)) if asks_driver else total


def _upper_bound(inputs: PreparedInputs[S], method: RunSpec) -> float:
    """With every matrix of attention scores kept. It spares most runs a trace of some seconds."""
    settings, need = inputs.settings, rough_need(method, inputs)
    config = inputs.source.empty_model.config.get_text_config()
    heads = len(inputs.schedule.sizes) * (getattr(config, "num_attention_heads", None) or 1)
    scores = 16 * heads * settings.batch_size * settings.seq_len**2
    own = need.host if inputs.placement.device.type == "cpu" else cuda_need(round(need.device))
    return _ROUGH_MARGIN * own + scores


def _setups(settings: S, can_checkpoint: bool) -> list[S]:
    """From the one that was asked for to the leanest."""
    lean = dataclasses.replace(settings, checkpointing=can_checkpoint)
    batch, rows = settings.batch_size, settings.batch_size * settings.grad_accum
    sizes = [n for n in range(batch, 0, -1) if batch % n == 0]
    split = (dataclasses.replace(lean, batch_size=n, grad_accum=rows // n) for n in sizes)
    return [*dict.fromkeys([settings, *split])]


def _as_before(settings: S, then: Mapping[str, Any]) -> S:
    """As far as that is one of the set-ups that these settings may come to."""
    same = (s for s in _setups(settings, True) if all(getattr(s, n) == then[n] for n in _CHANGED))
    return next(same, settings)


def _changed(inputs: PreparedInputs[S], settings: S) -> PreparedInputs[S]:
    recorded = inputs.shared["settings"] | {name: getattr(settings, name) for name in _CHANGED}
    shared = {**inputs.shared, "settings": recorded}
    return dataclasses.replace(inputs, settings=settings, shared=shared)


def _flags(setup: S, asked: S) -> str:
    changes = {n: getattr(setup, n) for n in _CHANGED if getattr(setup, n) != getattr(asked, n)}
    return " ".join(format_flags(changes))


def _refusal(
    inputs: PreparedInputs[S], leanest: S, lack: str, fitting: Callable[[S], int], scratch: Path
) -> str:
    longest = leanest.seq_len
    count = math.ceil(math.log(max(1, longest / _SHORTEST), _LENGTH_RATIO))
    lengths = [int(longest / _LENGTH_RATIO**power) for power in range(1, count + 1)]

    def fits(length: int) -> bool:
        return bool(fitting(dataclasses.replace(leanest, seq_len=length)))

    lead = f"The longest row has {longest:,} tokens. Even in a batch of its own it {lack}."
    if not lengths or not fits(lengths[-1]):
        return (
            f"{lead} No shorter length would fit either. Free some memory, or let `qrotary-bench "
            f"pick` find a smaller set-up. --seq-len {longest} starts the run without this check."
        )
    length = lengths[bisect.bisect_left(lengths, True, hi=len(lengths) - 1, key=fits)]
    rows = [n for s in SPLITS if (scratch / s).exists() for n in row_lengths(scratch / s).tolist()]
    over = [n - length for n in rows if n > length]
    cost = f"which would cut {sum(over):,} tokens off {len(over):,} of the {len(rows):,} rows"
    if inputs.shared["data"]["columns"] in ([], ["text"]):
        cost = "which would split the text into shorter sequences, and cut nothing"
    remedy = f"--seq-len {length} {_flags(leanest, inputs.settings)}".strip()
    return f"{lead} It would fit with {remedy}, {cost}."
