"""Making a batch of untruncated rows fit in memory, for `train` and `compare`."""

import dataclasses
import functools
import shutil
from collections.abc import Mapping, Sequence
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
from qrotary_bench.planning.longest import longest_fitting
from qrotary_bench.planning.planner import Prediction
from qrotary_bench.planning.target import process_cuda_bytes
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.units import format_size

S = TypeVar("S", bound=RunSettings)

_ADJUSTED = ("checkpointing", "offload_activations", "batch_size", "grad_accum")
_ROUGH_MARGIN = 1.5


def fit_to_memory(
    inputs: PreparedInputs[S],
    specs: Sequence[RunSpec],
    scratch: Path,
    earlier: Mapping[str, Any] | None = None,
    ranks: Ranks | None = None,
    shard_size: int = 1,
) -> PreparedInputs[S]:
    """Checkpoint, then split the batch, then offload, until it fits. Each step keeps its rows.

    A given `--seq-len` turns this off, but offloading is still refused if it has no room. A spec
    that cannot be made to fit is ignored, unless none can. `ranks` is given for a run in this
    process, which may depart from an `earlier` run's settings. Runs that are compared with earlier
    ones may not.
    """
    adjusts = "longest" in inputs.shared["data"]
    if adjusts and earlier:
        kept = {n: earlier["settings"][n] for n in _ADJUSTED}
        if ranks:  # Offloading is decided again, since the device may be another.
            del kept["offload_activations"]
        inputs = _with_settings(inputs, _match_earlier(inputs.settings, kept))
    adjusts = adjusts and not (earlier and ranks is None)
    given = inputs.settings
    offloads = given.offload_activations and given.is_language_model
    if not specs or not (adjusts or offloads):
        return inputs
    room = _Room(inputs, specs, scratch, ranks, shard_size)
    if offloads and not adjusts and (lack := room.offloading_lack(given)):
        raise InputError(f"{lack} {room.offloading_remedy}, or lower --batch-size or --seq-len.")
    has_plenty = not offloads and max(_upper_bound(inputs, spec) for spec in specs) <= room.free
    if not adjusts or has_plenty or max(room.loads(given)) <= 1:
        return inputs
    variants = _variants(given, inputs.source.empty_model.supports_gradient_checkpointing)
    leanest = [variants[-1], *[v for v in variants if not v.offload_activations][-1:]]
    if not (most := max(map(room.num_fitting, leanest))):
        raise InputError(_too_long_message(inputs, leanest, room, scratch))
    chosen = next(variant for variant in variants if room.num_fitting(variant) >= most)
    if chosen is given:
        return inputs
    lack = room.offloading_lack(given) or (
        f"A batch of the longest rows ({chosen.seq_len:,} tokens) needs "
        f"{format_size(max(room.needs(given)))}, and {format_size(room.free)} is free."
    )
    flags = _changed_flags(chosen, given)
    note = f"{lack} So this runs with {flags}, which is slower but trains the same."
    return dataclasses.replace(_with_settings(inputs, chosen), notes=(note,))


def fits(
    inputs: PreparedInputs[S],
    specs: Sequence[RunSpec],
    scratch: Path,
    ranks: Ranks,
    shard_size: int,
) -> bool:
    """Return whether the runs fit as they are, if that many ranks share each copy of the model."""
    room, settings = _Room(inputs, specs, scratch, ranks, shard_size), inputs.settings
    rough = [rough_footprint(spec, inputs) for spec in specs]
    away = [each.disk if inputs.placement.device.type == "cpu" else each.host for each in rough]
    has_plenty = all(_upper_bound(inputs, spec) <= room.free for spec in specs)
    has_plenty &= max(away, default=0) <= shard_size * room.free_away
    return has_plenty or max(room.loads(settings, with_masters=True)) <= 1


class _Room:
    """Sets what each spec needs against what is free. All ranks get the same answers."""

    def __init__(
        self,
        inputs: PreparedInputs[Any],
        specs: Sequence[RunSpec],
        scratch: Path,
        ranks: Ranks | None,
        shard_size: int,
    ) -> None:
        device, self._ranks = inputs.placement.device, ranks
        self._on_cpu, self._scratch = device.type == "cpu", scratch
        self.free = self._least(free_bytes(device, query_driver=ranks is not None))
        away = shutil.disk_usage(scratch).free if self._on_cpu else available_host_bytes()
        self.free_away = max(1, self._least(away // local_world_size()))
        self._planner = functools.cache(
            lambda: planner_for_runs(inputs.settings, specs, shard_size)
        )
        self._rows = functools.cache(self._predict)

    def needs(self, settings: RunSettings) -> list[int]:
        target = self._planner().target
        return [Footprint.of(row, target).device for row in self._rows(settings)] or [0]

    def loads(self, settings: RunSettings, with_masters: bool = False) -> list[float]:
        """Return the largest share that each spec takes: of the device, or of where it offloads."""
        pairs = zip(self.needs(settings), self._needs_away(settings, with_masters), strict=True)
        loads = [max(need / max(1, self.free), away / self.free_away) for need, away in pairs]
        return self._ranks.all_reduce_max(*loads) if self._ranks else loads

    def num_fitting(self, settings: RunSettings) -> int:
        return sum(load <= 1 for load in self.loads(settings))

    def offloading_lack(self, settings: RunSettings) -> str | None:
        """Return a sentence on what is missing, if no spec that fits the device can offload."""
        pairs = list(zip(self.needs(settings), self._needs_away(settings), strict=True))
        fitting = [away for need, away in pairs if need <= self.free]
        need, free = min(fitting or [away for _, away in pairs]), format_size(self.free_away)
        if need <= self.free_away:
            return None
        where = f"on the disk of {self._scratch.parent}" if self._on_cpu else "of host memory"
        each = " for each rank" * (local_world_size() > 1)
        return (
            f"The offloaded activations, with any master weights, need {format_size(need)} "
            f"{where}, and {free} is free{each}."
        )

    @property
    def offloading_remedy(self) -> str:
        if self._on_cpu:
            return "Give a --master-dir on a larger disk"
        return "Free some, or move the master weights with --master disk"

    def _needs_away(self, settings: RunSettings, always: bool = False) -> list[int]:
        """Return the bytes on the disk, or for a GPU in host memory, if the settings offload."""

        def away(row: Prediction) -> int:
            in_memory = row["offloaded_bytes"] + row["master_bytes"] - row["disk_bytes"]
            return row["disk_bytes"] if self._on_cpu else in_memory

        counts = always or settings.offload_activations
        return [away(row) * counts for row in self._rows(settings)] or [0]

    def _predict(self, settings: RunSettings) -> list[Prediction]:
        planner = self._planner()
        rows = [planner.predict(spec, settings) for spec in planner.specs]
        rows += [planner.predict_baseline(spec, settings) for spec in planner.baselines]
        return [row for row in rows if row["status"] == "ok"]  # Any other reports that itself.

    def _least(self, nbytes: int) -> int:
        return -int(self._ranks.all_reduce_max(-nbytes)[0]) if self._ranks else nbytes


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
    splits = [dataclasses.replace(lean, batch_size=n, grad_accum=rows // n) for n in sizes]
    offloading = dataclasses.replace(splits[-1], offload_activations=can_checkpoint)
    return [*dict.fromkeys([settings, *splits, offloading])]


def _match_earlier(settings: S, earlier: Mapping[str, Any]) -> S:
    """Return the variant of `settings` that an earlier run used, or else `settings` itself."""
    variants = _variants(settings, True)
    matches = (v for v in variants if all(getattr(v, n) == earlier[n] for n in earlier))
    return next(matches, settings)


def _with_settings(inputs: PreparedInputs[S], settings: S) -> PreparedInputs[S]:
    recorded = inputs.shared["settings"] | {name: getattr(settings, name) for name in _ADJUSTED}
    shared = {**inputs.shared, "settings": recorded}
    return dataclasses.replace(inputs, settings=settings, shared=shared)


def _changed_flags(changed: S, given: S) -> str:
    values = {n: getattr(changed, n) for n in _ADJUSTED if getattr(changed, n) != getattr(given, n)}
    if changed.offload_activations:  # That implies it.
        values.pop("checkpointing", None)
    return " ".join(format_flags(values))


def _too_long_message(
    inputs: PreparedInputs[S], leanest: Sequence[S], room: _Room, scratch: Path
) -> str:
    """Say that the longest row cannot fit, which `--seq-len` would, and what that would cost."""
    longest, need = leanest[0].seq_len, min(room.needs(leanest[0]))

    def load(settings: S, length: int) -> float:
        return min(room.loads(dataclasses.replace(settings, seq_len=length)))

    lead = f"The longest row has {longest:,} tokens. "
    lack = room.offloading_lack(leanest[0])
    if need > room.free or not lack:
        lead += f"Even in a batch of its own it needs {format_size(need)}, and "
        lead += f"{format_size(room.free)} is free."
    else:
        lead += f"{lack} {room.offloading_remedy}."
    # Where there is little room to offload to, a longer row may fit without it.
    tried = leanest if lack else leanest[:1]
    found = {s: longest_fitting(functools.partial(load, s), longest) or 0 for s in tried}
    settings, length = max(found.items(), key=lambda item: item[1])
    if not length:
        return (
            f"{lead} No shorter length would fit either. Free some memory, or let `qrotary-bench "
            f"pick` find settings that fit. --seq-len {longest} starts the run without this check."
        )
    rows = [n for s in SPLITS if (scratch / s).exists() for n in row_lengths(scratch / s).tolist()]
    over = [n - length for n in rows if n > length]
    cost = f"which would cut {sum(over):,} tokens off {len(over):,} of the {len(rows):,} rows"
    if inputs.shared["data"]["columns"] in ([], ["text"]) or inputs.settings.text_column:
        cost = "which would split the text into shorter sequences, and cut nothing"
    remedy = f"--seq-len {length} {_changed_flags(settings, inputs.settings)}".strip()
    return f"{lead} It would fit with {remedy}, {cost}."
