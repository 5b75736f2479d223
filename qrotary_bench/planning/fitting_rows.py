"""Making a batch of untruncated rows fit in memory, for `train` and `compare`."""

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
from qrotary_bench.planning.budgets import Footprint
from qrotary_bench.planning.costs import rough_footprint
from qrotary_bench.planning.estimate import planner_for_runs
from qrotary_bench.planning.target import process_cuda_bytes
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.units import format_size

S = TypeVar("S", bound=RunSettings)

_ADJUSTED = ("checkpointing", "batch_size", "grad_accum")
_MIN_SEQ_LEN, _LENGTH_RATIO = 16, 1.05  # The least --seq-len to suggest, and the spacing of others.
_ROUGH_MARGIN = 1.5


def fit_to_memory(
    inputs: PreparedInputs[S],
    specs: Sequence[RunSpec],
    scratch: Path,
    earlier: Mapping[str, Any] | None = None,
    ranks: Ranks | None = None,
    shard: bool = False,
) -> PreparedInputs[S]:
    """Turn on checkpointing, then split the batch, until it fits. Each step keeps its rows.

    A given `--seq-len` turns this off. A spec that cannot be made to fit is ignored, unless none
    can. `ranks` is given for a run in this process, which may depart from an `earlier` run's
    settings. Runs that are compared with earlier ones may not.
    """
    if "longest" not in inputs.shared["data"]:
        return inputs
    if earlier:
        inputs = _with_settings(inputs, _match_earlier(inputs.settings, earlier["settings"]))
    if not specs or (earlier and ranks is None):
        return inputs
    free = free_bytes(inputs.placement.device, query_driver=ranks is not None)
    if ranks:
        free = -int(ranks.all_reduce_max(-free)[0])
    if max(_upper_bound(inputs, spec) for spec in specs) <= free:
        return inputs
    planner = planner_for_runs(inputs.settings, specs, ranks.world_size if ranks and shard else 1)

    @functools.cache
    def needs(settings: S) -> list[int]:
        rows = [planner.predict(spec, settings) for spec in planner.specs]
        rows += [planner.predict_baseline(spec, settings) for spec in planner.baselines]
        sizes = [Footprint.of(row, planner.target).device for row in rows if row["status"] == "ok"]
        return sizes or [0]  # A backend that cannot run reports that itself.

    def num_fitting(settings: S) -> int:
        count = sum(need <= free for need in needs(settings))
        return -int(ranks.all_reduce_max(-count)[0]) if ranks else count

    variants = _variants(inputs.settings, inputs.source.empty_model.supports_gradient_checkpointing)
    given, leanest = variants[0], variants[-1]
    if num_fitting(given) == len(needs(given)):
        return inputs
    if not (most := num_fitting(leanest)):
        lack = f"needs {format_size(min(needs(leanest)))}, and {format_size(free)} is free"
        raise InputError(_too_long_message(inputs, leanest, lack, num_fitting, scratch))
    chosen = next(variant for variant in variants if num_fitting(variant) >= most)
    if chosen is given:
        return inputs
    note = (
        f"A batch of the longest rows ({chosen.seq_len:,} tokens) needs "
        f"{format_size(max(needs(given)))}, and {format_size(free)} is free. So this runs with "
        f"{_changed_flags(chosen, given)}, which is slower but trains the same."
    )
    return dataclasses.replace(_with_settings(inputs, chosen), notes=(note,))


def free_bytes(device: torch.device, query_driver: bool) -> int:
    """Return the memory that a whole process may take. A driver query creates a CUDA context."""
    if device.type == "cpu":
        return available_host_bytes() // local_world_size() + psutil.Process().memory_info().rss
    total = torch.cuda.get_device_properties(device).total_memory
    if not query_driver:  # Only a process that trains may have a context.
        return total
    return min(total, torch.cuda.mem_get_info(device)[0] + process_cuda_bytes(0))


def _upper_bound(inputs: PreparedInputs[S], spec: RunSpec) -> float:
    """Bound the memory with all attention scores saved. This spares most runs a slow trace."""
    settings, need = inputs.settings, rough_footprint(spec, inputs)
    config = inputs.source.empty_model.config.get_text_config()
    heads = len(inputs.schedule.sizes) * (getattr(config, "num_attention_heads", None) or 1)
    scores = 16 * heads * settings.batch_size * settings.seq_len**2
    on_cpu = inputs.placement.device.type == "cpu"
    process = need.host if on_cpu else process_cuda_bytes(round(need.device))
    return _ROUGH_MARGIN * process + scores


def _variants(settings: S, can_checkpoint: bool) -> list[S]:
    """List the settings to try, from those given to those that need the least memory."""
    lean = dataclasses.replace(settings, checkpointing=can_checkpoint)
    batch, rows = settings.batch_size, settings.batch_size * settings.grad_accum
    sizes = [n for n in range(batch, 0, -1) if batch % n == 0]
    splits = (dataclasses.replace(lean, batch_size=n, grad_accum=rows // n) for n in sizes)
    return [*dict.fromkeys([settings, *splits])]


def _match_earlier(settings: S, earlier: Mapping[str, Any]) -> S:
    """Return the variant of `settings` that an earlier run used, or else `settings` itself."""
    variants = _variants(settings, True)
    matches = (v for v in variants if all(getattr(v, n) == earlier[n] for n in _ADJUSTED))
    return next(matches, settings)


def _with_settings(inputs: PreparedInputs[S], settings: S) -> PreparedInputs[S]:
    recorded = inputs.shared["settings"] | {name: getattr(settings, name) for name in _ADJUSTED}
    shared = {**inputs.shared, "settings": recorded}
    return dataclasses.replace(inputs, settings=settings, shared=shared)


def _changed_flags(changed: S, given: S) -> str:
    values = {n: getattr(changed, n) for n in _ADJUSTED if getattr(changed, n) != getattr(given, n)}
    return " ".join(format_flags(values))


def _too_long_message(
    inputs: PreparedInputs[S], leanest: S, lack: str, num_fitting: Callable[[S], int], scratch: Path
) -> str:
    """Say that the longest row cannot fit, which `--seq-len` would, and what that would cost."""
    longest = leanest.seq_len
    count = math.ceil(math.log(max(1, longest / _MIN_SEQ_LEN), _LENGTH_RATIO))
    lengths = [int(longest / _LENGTH_RATIO**power) for power in range(1, count + 1)]

    def fits(length: int) -> bool:
        return bool(num_fitting(dataclasses.replace(leanest, seq_len=length)))

    lead = f"The longest row has {longest:,} tokens. Even in a batch of its own it {lack}."
    if not lengths or not fits(lengths[-1]):
        return (
            f"{lead} No shorter length would fit either. Free some memory, or let `qrotary-bench "
            f"pick` find settings that fit. --seq-len {longest} starts the run without this check."
        )
    length = lengths[bisect.bisect_left(lengths, True, hi=len(lengths) - 1, key=fits)]
    rows = [n for s in SPLITS if (scratch / s).exists() for n in row_lengths(scratch / s).tolist()]
    over = [n - length for n in rows if n > length]
    cost = f"which would cut {sum(over):,} tokens off {len(over):,} of the {len(rows):,} rows"
    if inputs.shared["data"]["columns"] in ([], ["text"]) or inputs.settings.text_column:
        cost = "which would split the text into shorter sequences, and cut nothing"
    remedy = f"--seq-len {length} {_changed_flags(leanest, inputs.settings)}".strip()
    return f"{lead} It would fit with {remedy}, {cost}."
