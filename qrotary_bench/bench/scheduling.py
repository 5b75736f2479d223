"""Planning a comparison: its configurations, their learning rates, and interleaved timing."""

import dataclasses
import random
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from qrotary_bench.backends.spec import MapSpec, RunSpec, with_distinct_labels
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.machine.host import available_host_bytes
from qrotary_bench.migrations import with_former_defaults
from qrotary_bench.options import flag_name
from qrotary_bench.planning.costs import RoughFootprint, rough_footprint
from qrotary_bench.reports.records import REFERENCE, RunRecord
from qrotary_bench.rotary.schedule import ADAPTER_LR, RotationOptions
from qrotary_bench.training.inputs import (
    PreparedInputs,
    expand_specs,
    resolve_adapter_lr,
    with_overrides,
)
from qrotary_bench.training.spec import baseline_class

# The stages of an interleaved run. Each stage from `REPEATS` on trains and times it again.
LOADING, TRAINING, EVALUATING, MEASURING, REPEATS = range(5)

_REFERENCE_SPEC = RunSpec.parse(REFERENCE)
_CUDA_CONTEXT_BYTES = 2**30
_USABLE_SHARE = 0.85
_MAX_REPEATS = 7
_TIMING_SECONDS = 9  # Per run. Training is repeated only while another repeat fits in this time.


class PlannedRun(NamedTuple):
    spec: RunSpec
    seed: int
    lr: float
    lr_index: int = 0  # The position of its learning rate in a sweep.

    @property
    def key(self) -> tuple[str, int, float]:
        """The `key` of its record."""
        return self.spec.label, self.seed, self.lr


def resolve_specs(
    settings: CompareSettings, device: torch.device, log: Callable[[str], None]
) -> list[RunSpec]:
    """Return the checked specs of a comparison: the reference, the backends and the baselines."""
    specs = expand_specs(settings.backends, settings, device, log)
    if not settings.no_reference and _REFERENCE_SPEC not in specs:
        specs.insert(0, _REFERENCE_SPEC)
    for spec in settings.baselines:
        baseline_class(spec)
    if not specs and not settings.baselines:
        raise InputError("There is nothing to run. Name a backend or a baseline.")
    return assign_labels([*specs, *settings.baselines])


def assign_labels(specs: Sequence[RunSpec], earlier: Sequence[RunRecord] = ()) -> list[RunSpec]:
    """Give each spec a distinct label, in a folder that already holds the records `earlier`."""
    return with_distinct_labels(specs, {record.label: record.spec for record in earlier})


def with_stored_format_defaults(spec: RunSpec, earlier: Sequence[RunRecord]) -> RunSpec:
    """Return the spec with its format's former defaults, if its stored runs used those."""
    former = with_former_defaults(str(spec))
    is_stored = any((record.label, record.spec) == (spec.label, former) for record in earlier)
    return RunSpec.parse(former, spec.is_baseline, spec.label) if is_stored else spec


def learning_rates(spec: RunSpec, inputs: PreparedInputs[CompareSettings]) -> tuple[float, ...]:
    """Return the learning rates to run a configuration at. Several make a sweep."""
    baseline_lrs = inputs.settings.lr or (baseline_class(spec).lr,) if spec.is_baseline else ()
    overriding = _overriding_lrs(spec, inputs.settings, inputs.uses_legacy_lora)
    return overriding or baseline_lrs or inputs.learning_rates(spec)


def _overriding_lrs(spec: RunSpec, settings: CompareSettings, early: bool) -> tuple[float, ...]:
    """Return any learning rates that replace `--lr`. A LoRA baseline gets all of our adapters'."""
    configs = _lora_configs(settings)
    if not spec.is_baseline:
        config = with_overrides(spec, settings)
        return _adapter_lrs(config, configs, early) if config.mode.lr_is_for_adapters else ()
    cls, options = baseline_class(spec), spec.given.options
    if "lr" in options:
        return (float(options["lr"]),)
    lrs = [lr for config in configs for lr in _adapter_lrs(config, configs, early)]
    if len(settings.lr) > 1 and any(c.mode.rotates and not c.adapter_lr for c in configs):
        lrs.append(ADAPTER_LR)  # A sweep that suits the blocks may lie far below LoRA's default.
    return tuple(dict.fromkeys(lrs)) if "adapter_lr" in cls.rotation_options else ()


def _adapter_lrs(
    config: CompareSettings, configs: Sequence[CompareSettings], early: bool
) -> tuple[float, ...]:
    """Return the learning rates for the adapters of `config`, among the LoRA `configs`.

    If any of those also rotates, a single `--lr` is meant for the blocks, and far too low for LoRA.
    """
    if config.adapter_lr and config.mode.lr_is_for_adapters:
        return (config.adapter_lr,)
    if not any(other.mode.rotates for other in configs):
        return config.lr or (ADAPTER_LR,)
    swept = config.lr if len(config.lr) > 1 else ()
    rotating = next(other for other in (config, *configs) if other.mode.rotates)
    derived = (resolve_adapter_lr(rotating, lr, early) or ADAPTER_LR for lr in config.lr or (0,))
    return tuple(dict.fromkeys((*swept, *derived)))


def _lora_configs(settings: CompareSettings) -> list[CompareSettings]:
    """Return the settings of each backend that trains LoRA adapters, with its overrides."""
    specs = [*settings.backends, *[_REFERENCE_SPEC] * (not settings.no_reference)]
    configs = [with_overrides(spec, settings) for spec in specs]
    if not configs and not settings.mode.rotates:
        configs = [settings]
    return [config for config in configs if config.adapter_rank]


def plan_sweep(
    specs: Sequence[RunSpec], inputs: PreparedInputs[CompareSettings]
) -> list[PlannedRun]:
    """Plan the first seed's runs, a learning rate at a time, so that they can be interleaved."""
    runs = [
        PlannedRun(spec, inputs.settings.seeds[0], lr, index)
        for spec in specs
        for index, lr in enumerate(learning_rates(spec, inputs))
    ]
    return sorted(runs, key=lambda run: run.lr_index)


def ignored_option_notes(
    spec: RunSpec, given: CompareSettings, inputs: PreparedInputs[CompareSettings]
) -> list[str]:
    """Return notes on the options that the user gave, and this configuration does not take."""
    rank = inputs.settings.adapter_rank
    notes, settings = [], dataclasses.replace(given, adapter_rank=rank)
    if spec.is_baseline:
        cls, options, defaults = baseline_class(spec), spec.given.options, CompareSettings()
        names = ["engine", *(field.name for field in dataclasses.fields(RotationOptions))]
        changed = [name for name in names if getattr(given, name) != getattr(defaults, name)]
        ignored = [name for name in changed if name not in cls.rotation_options]
        ignored = [name for name in ignored if name != "adapter_rank" or given.adapter_rank]
        if "adapter_rank" in cls.rotation_options:
            ignored = [name for name in ignored if name != "active_blocks" or given.mode.rotates]
            rank = options.get("rank", rank or cls.rank)
            if {config.adapter_rank for config in _lora_configs(settings)} - {rank}:
                notes.append(f"Its LoRA rank is {rank}, unlike some others': write {spec}:rank=N.")
    else:
        options, ignored = {}, with_overrides(spec, settings).ignored_options()
    overriding = _overriding_lrs(spec, settings, inputs.uses_legacy_lora)
    if overriding and "lr" not in (*options, *ignored) and not set(given.lr) <= set(overriding):
        ignored.append("lr")
    return [f"It cannot take {', '.join(map(flag_name, ignored))}."] * bool(ignored) + notes


def resolve_interpreters(pairs: Sequence[str], specs: Sequence[RunSpec]) -> dict[str, str]:
    """Parse `--python` into an interpreter by label. A map follows any backend that it contains."""
    chosen: dict[str, str] = {}
    for pair in pairs:
        name, equals, path = pair.partition("=")
        if not equals:
            raise InputError(f"Write --python as BACKEND=PATH, not {pair!r}.")
        check_choice("backend in --python", name, {n: None for s in specs for n in s.given.names})
        found = shutil.which(str(Path(path).expanduser()) if path.startswith("~") else path)
        if found is None:
            raise InputError(f"--python {pair}: {path} is not a program. Give a Python's path.")
        # Not resolved: a virtual environment's python is a link, and must be called as such.
        python = str(Path(found).absolute())
        for spec in (spec for spec in specs if name in spec.given.names):
            if isinstance(spec.given, MapSpec) and chosen.get(spec.label, python) != python:
                raise InputError(
                    f"--python gives the backends of {spec.label} two interpreters, but a backend "
                    "map runs in one process. Give them the same one."
                )
            chosen[spec.label] = python
    return chosen


def interleaved_groups(
    runs: Sequence[PlannedRun],
    inputs: PreparedInputs[CompareSettings],
    scratch: Path,
    log: Callable[[str], None],
) -> list[list[PlannedRun]]:
    """Return groups of two or more runs that fit in memory together, by an estimate that errs high.

    A group has one seed and one `lr_index`. A run that still lacks memory is later repeated alone.
    """
    device, free = inputs.placement.device, available_host_bytes()
    # The GPU's total memory, since only a process with a CUDA context can ask what is free.
    size = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else free
    room = RoughFootprint(size, free, shutil.disk_usage(scratch).free)
    context = _CUDA_CONTEXT_BYTES * (device.type == "cuda")
    needs = {run: rough_footprint(run.spec, inputs) for run in runs}

    def fits(group: list[PlannedRun]) -> bool:
        total = RoughFootprint(*map(sum, zip(*(needs[run] for run in group), strict=True)))
        total = total._replace(device=total.device + context * len(group))
        return all(need <= _USABLE_SHARE * limit for need, limit in zip(total, room, strict=True))

    groups: list[list[PlannedRun]] = []
    for run in runs:
        first = groups[-1][0] if groups else None
        same_set = first and (first.seed, first.lr_index) == (run.seed, run.lr_index)
        if same_set and fits([*groups[-1], run]):
            groups[-1].append(run)
        else:
            groups.append([run])
    if len(groups) > len({(run.seed, run.lr_index) for run in runs}):
        log("The runs do not all fit in memory for interleaved timing, so speeds are less certain.")
    return [group for group in groups if len(group) > 1]


class Interleaver:
    """Lets `count` runs work one at a time, so that a drift in speed affects them all alike.

    Each run calls from its own thread. The run that is furthest behind goes next, once all the
    others are waiting or have left. They start a stage in order, and are shuffled in each round.
    """

    def __init__(self, count: int) -> None:
        self.name = uuid.uuid4().hex[:12]  # Stored as `turns`, in the record of each of these runs.
        self.has_trained = False  # One run has, so the others are at most a round from their end.
        self._present = set(range(count))
        self._waiting: dict[int, tuple[float, ...]] = {}
        self._began: dict[int, float] = {}
        self._budget, self._changed = _TIMING_SECONDS * count, threading.Condition()

    def wait(self, run: int, stage: int, round: float) -> bool:
        """Block until `run` may work. Return whether to do that stage, the same for every run."""
        tiebreak = random.Random(f"{run}:{stage}:{round}").random() if round else run
        with self._changed:
            self._waiting[run] = stage, round, tiebreak
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._next() == run)
            del self._waiting[run]
            self._began.setdefault(stage, time.monotonic())
            return stage < REPEATS or self._has_time_for(stage)

    def leave(self, run: int) -> None:
        with self._changed:
            self._present.remove(run)
            self._changed.notify_all()

    def _next(self) -> int | None:
        if self._waiting.keys() != self._present:
            return None
        return min(self._waiting, key=self._waiting.__getitem__)

    def _has_time_for(self, stage: int) -> bool:
        once = self._began[EVALUATING] - self._began[TRAINING]
        spent = once + self._began[stage] - self._began[REPEATS]
        return stage - REPEATS < _MAX_REPEATS and spent + once < self._budget
