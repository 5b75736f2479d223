"""The runs of a comparison, and which of them share the machine for interleaved timing."""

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

from qrotary_bench.backends.spec import (
    MapSpec,
    RunSpec,
    with_distinct_labels,
)
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.machine.host import available_host_bytes
from qrotary_bench.migrations import with_former_defaults
from qrotary_bench.options import flag_name
from qrotary_bench.planning.costs import Bytes, rough_need
from qrotary_bench.reports.records import REFERENCE, RunRecord
from qrotary_bench.rotary.schedule import ADAPTER_LR, RotationOptions
from qrotary_bench.training.inputs import (
    PreparedInputs,
    expand_specs,
    settled_adapter_rate,
    with_overrides,
)
from qrotary_bench.training.spec import baseline_class

# From `--backends` and `--baselines` to the rows of a comparison.


_REFERENCE_SPEC = RunSpec.parse(REFERENCE)


class PlannedRun(NamedTuple):
    method: RunSpec
    seed: int
    lr: float
    place: int = 0  # Of its rate, in a sweep.


def run_specs(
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
    return labelled([*specs, *settings.baselines])


def labelled(specs: Sequence[RunSpec], earlier: Sequence[RunRecord] = ()) -> list[RunSpec]:
    """Give each spec a label of its own, for a folder that holds `earlier`."""
    return with_distinct_labels(specs, {record.label: record.spec for record in earlier})


def as_begun(spec: RunSpec, earlier: Sequence[RunRecord]) -> RunSpec:
    """Return the spec with the format's defaults that its stored runs were begun with."""
    former = with_former_defaults(str(spec))
    begun = any((record.label, record.spec) == (spec.label, former) for record in earlier)
    return RunSpec.parse(former, spec.is_baseline, spec.label) if begun else spec


def rates(method: RunSpec, inputs: PreparedInputs[CompareSettings]) -> tuple[float, ...]:
    usual = inputs.settings.lr or (baseline_class(method).lr,) if method.is_baseline else ()
    own = _own_rates(method, inputs.settings, inputs.begun_early)
    return own or usual or inputs.rates(method)


def _own_rates(method: RunSpec, settings: CompareSettings, early: bool) -> tuple[float, ...]:
    """Those that come before `--lr`. LoRA is tried at every rate that our adapters are."""
    rows = _adapted_rows(settings)
    if not method.is_baseline:
        own = with_overrides(method, settings)
        return _adapter_rates(own, rows, early) if own.mode.lr_is_for_adapters else ()
    cls, options = baseline_class(method), method.given.options
    if "lr" in options:
        return (float(options["lr"]),)
    found = [rate for row in rows for rate in _adapter_rates(row, rows, early)]
    if len(settings.lr) > 1 and any(row.mode.rotates and not row.adapter_lr for row in rows):
        found.append(ADAPTER_LR)  # A sweep that suits the blocks may lie far below its own rate.
    return tuple(dict.fromkeys(found)) if "adapter_lr" in cls.follows else ()


def _adapter_rates(
    row: CompareSettings, rows: Sequence[CompareSettings], early: bool
) -> tuple[float, ...]:
    """Beside adapters a single `--lr` is the blocks', and far too low for any adapter."""
    if row.adapter_lr and row.mode.lr_is_for_adapters:
        return (row.adapter_lr,)
    if not any(other.mode.rotates for other in rows):
        return row.lr or (ADAPTER_LR,)
    swept = row.lr if len(row.lr) > 1 else ()
    beside = next(other for other in rows if other.mode.rotates) if not row.mode.rotates else row
    own = (settled_adapter_rate(beside, lr, early) or ADAPTER_LR for lr in row.lr or (0,))
    return tuple(dict.fromkeys((*swept, *own)))


def _adapted_rows(settings: CompareSettings) -> list[CompareSettings]:
    specs = [*settings.backends, *[_REFERENCE_SPEC] * (not settings.no_reference)]
    rows = [with_overrides(spec, settings) for spec in specs] or [settings] * (
        not settings.mode.rotates
    )
    return [row for row in rows if row.adapter_rank]


def sweep(methods: Sequence[RunSpec], inputs: PreparedInputs[CompareSettings]) -> list[PlannedRun]:
    """The first seed's runs, a rate at a time, so that the rows can take turns at each."""
    runs = [
        PlannedRun(method, inputs.settings.seeds[0], lr, place)
        for method in methods
        for place, lr in enumerate(rates(method, inputs))
    ]
    return sorted(runs, key=lambda run: run.place)


def left_out(
    method: RunSpec, given: CompareSettings, inputs: PreparedInputs[CompareSettings]
) -> list[str]:
    """Notes on the options that the user gave and this row does not take."""
    rank = inputs.settings.adapter_rank
    notes, settings = [], dataclasses.replace(given, adapter_rank=rank)
    if method.is_baseline:
        cls, options, usual = baseline_class(method), method.given.options, CompareSettings()
        names = ["engine", *(field.name for field in dataclasses.fields(RotationOptions))]
        lost = [n for n in names if n not in cls.follows and getattr(given, n) != getattr(usual, n)]
        lost = [name for name in lost if name != "adapter_rank" or given.adapter_rank]
        if "adapter_rank" in cls.follows:
            lost = [name for name in lost if name != "active_blocks" or given.mode.rotates]
            rank = options.get("rank", rank or cls.rank)
            if {row.adapter_rank for row in _adapted_rows(settings)} - {rank}:
                notes.append(f"Its rank is {rank}, unlike some rows': write {method}:rank=N.")
    else:
        options, lost = {}, with_overrides(method, settings).idle_options()
    own = _own_rates(method, settings, inputs.begun_early)
    if own and "lr" not in (*options, *lost) and not set(given.lr) <= set(own):
        lost.append("lr")
    return [f"It cannot take {', '.join(map(flag_name, lost))}."] * bool(lost) + notes


def interpreters(pairs: Sequence[str], methods: Sequence[RunSpec]) -> dict[str, str]:
    """Each row's own interpreter, by label. A map runs in that of any of its backends."""
    chosen: dict[str, str] = {}
    for pair in pairs:
        name, equals, path = pair.partition("=")
        if not equals:
            raise InputError(f"Write --python as BACKEND=PATH, not {pair!r}.")
        check_choice("backend in --python", name, {n: None for m in methods for n in m.given.names})
        found = shutil.which(str(Path(path).expanduser()) if path.startswith("~") else path)
        if found is None:
            raise InputError(f"--python {pair}: {path} is not a program. Give that python's path.")
        # Not resolved: a virtual environment's python is a link, and must be called as such.
        python = str(Path(found).absolute())
        for method in (method for method in methods if name in method.given.names):
            if isinstance(method.given, MapSpec) and chosen.get(method.label, python) != python:
                raise InputError(
                    f"--python gives the backends of {method.label} two interpreters, and a row "
                    "runs in one. Give them the same."
                )
            chosen[method.label] = python
    return chosen


# Which runs fit in memory together. It errs high, and a run that still lacks room goes alone.

_CUDA_CONTEXT_BYTES = 2**30
_USABLE = 0.85


def together(
    runs: Sequence[PlannedRun],
    inputs: PreparedInputs[CompareSettings],
    scratch: str,
    say: Callable[[str], None],
) -> list[list[PlannedRun]]:
    """Groups of two or more runs that fit. Only those of one seed and one place in a sweep meet."""
    device, free = inputs.placement.device, available_host_bytes()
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


# Runs that take turns, so that the machine's drift falls on all of them alike.

# The stages of a run. Each from `REPEATS` on times its training again.
LOADING, TRAINING, MEASURING, REPEATS = range(4)

_MOST_REPEATS = 7
_TIMING_SECONDS = 9  # For each run. Training is repeated only while that leaves room for it.


class Turns:
    """Lets one of `count` runs work at a time, each from its own thread.

    The run that is furthest behind goes next, once all the others wait or have left. At the start
    of a stage they go in order, and otherwise in a new order each round.
    """

    def __init__(self, count: int) -> None:
        self.name = uuid.uuid4().hex[:12]  # Runs whose records have the same were timed together.
        self._present = set(range(count))
        self._waiting: dict[int, tuple[float, ...]] = {}
        self._began: dict[int, float] = {}
        self._budget, self._changed = _TIMING_SECONDS * count, threading.Condition()

    def wait(self, run: int, stage: int, round: float) -> bool:
        """Returns, the same for every run, whether that stage is to be made."""
        place = random.Random(f"{run}:{stage}:{round}").random() if round else run
        with self._changed:
            self._waiting[run] = stage, round, place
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
        once = self._began[MEASURING] - self._began[TRAINING]
        spent = once + self._began[stage] - self._began[REPEATS]
        return stage - REPEATS < _MOST_REPEATS and spent + once < self._budget
