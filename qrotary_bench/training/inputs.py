"""The model, the data and the settings of a command, checked and completed before any training."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from qrotary_bench.backends.engines import ENGINE_NAMES
from qrotary_bench.backends.registry import backend_names, build_backend_map, runnable
from qrotary_bench.backends.spec import (
    ALL_BACKENDS,
    BackendSpec,
    MapSpec,
    RunSpec,
)
from qrotary_bench.errors import InputError, UnavailableError, check_choice
from qrotary_bench.machine.devices import DTYPES, Placement
from qrotary_bench.migrations import has_early_adapters
from qrotary_bench.options import build_settings, recorded_values
from qrotary_bench.rotary.plan import make_plan, model_names
from qrotary_bench.rotary.schedule import ADAPTER_LR, Schedule, adapter_rate, make_schedule
from qrotary_bench.training.settings import ADAPTER_RANK, CLIP, RunSettings, StepSettings
from qrotary_bench.training.spec import TaskSpec
from qrotary_bench.training.tasks.base import TaskInputs
from qrotary_bench.training.tasks.causal_lm import task_inputs

# The defaults that depend on the model or the machine, and the checks that go with them.

StepSettingsT = TypeVar("StepSettingsT", bound=StepSettings)
R = TypeVar("R", bound=RunSettings)

_PASS_STEPS = 20
_TIMED_INTERVAL = 5
_LEAST_SHARE, _RATE_AT_LEAST_SHARE = 0.1, 2e-4
_BESIDE_ADAPTERS = 0.25
# Compiling takes a minute or two, and should save about a third of each step. These are assumed,
# for a fast GPU: its useful arithmetic, and the host's time to launch one uncompiled block.
_REPAYING_SECONDS, _OPERATIONS_PER_SECOND, _BLOCK_SECONDS = 300, 2e14, 3e-3


def placed(
    settings: StepSettingsT, device: str | None = None, must_exist: bool = True
) -> tuple[StepSettingsT, Placement]:
    """Settle the device and the precision. Each command does it once, before anything else.

    The settings come back with their names, for the records. `device` stands in for `--device`.
    """
    check_choice("--engine", settings.engine, ENGINE_NAMES)
    placement = Placement.resolve(device or settings.device, settings.compute_dtype, must_exist)
    names: dict[str, Any] = {
        "device": str(placement.device),
        "compute_dtype": placement.precision.name,
    }
    return dataclasses.replace(settings, **names), placement


def with_stored(settings: R, stored: Mapping[str, Any] | None) -> R:
    """Before `placed`. A stored run keeps its settings, whatever the defaults are here and now."""
    if not stored:
        return settings
    then, dtype = stored["settings"], stored["settings"]["compute_dtype"]
    own: dict[str, Any] = {"compute_dtype": settings.compute_dtype}
    if not settings.compute_dtype and dtype in DTYPES:
        own["compute_dtype"] = dtype
    for name in ("adapter_rank", "clip", "warmup_steps", "schedule"):
        if getattr(settings, name) is None:
            own[name] = then[name]
    if own.get("adapter_rank", settings.adapter_rank) and settings.mode.rotates:
        own["adapter_lr"] = settings.adapter_lr or then["adapter_lr"]
    if "longest" not in stored["data"]:
        own["seq_len"] = settings.seq_len or then["seq_len"] or 0
    elif settings.seq_len in (0, then["seq_len"]):  # Its rows were whole, and that is the longest.
        own["seq_len"] = 0
    return dataclasses.replace(settings, **own)


def with_rotation(settings: StepSettingsT, skeleton: Any) -> tuple[StepSettingsT, Schedule]:
    """Settle the budget, and refuse a rotation that this model cannot have."""
    plan = make_plan(skeleton, settings.rotation())
    sizes = [sum(p.numel() for p in block.parameters) for block in plan.blocks if block.parameters]
    if settings.active_blocks is None and settings.active_params is None:
        settings = dataclasses.replace(settings, active_blocks=max(1, round(len(sizes) / 10)))
    if settings.checkpointing and not skeleton.supports_gradient_checkpointing:
        raise InputError(f"{type(skeleton).__name__} has no checkpointing. Drop --checkpointing.")
    return settings, make_schedule(sizes, settings.rotation())


def with_length(settings: R, schedule: Schedule) -> R:
    """Of the interval and the steps, whichever is missing is chosen to make whole passes."""
    stops, interval, steps = len(list(schedule.positions())), settings.interval, settings.steps
    if (
        not settings.mode.rotates
    ):  # The interval is then only BAdam's, which takes a block at a time.
        stops, steps = len(schedule.sizes), steps or (None if settings.time_budget else _PASS_STEPS)
    if steps is not None:
        interval = interval or max(1, min(50, steps // stops))
    elif settings.time_budget is not None:
        interval = interval or _TIMED_INTERVAL
    else:
        interval = interval or max(1, round(_PASS_STEPS / stops))
        steps = interval * stops
    return dataclasses.replace(settings, interval=interval, steps=steps)


def with_safeguards(settings: R) -> R:
    """Settle the clipping and the learning rate's schedule. A user's own task gets none unasked."""
    clip = CLIP * settings.is_language_model if settings.clip is None else settings.clip
    warmup, schedule = settings.warmup_steps or 0, settings.schedule or "constant"
    if settings.steps and warmup >= settings.steps:
        raise InputError(f"--warmup-steps must be fewer than the run's {settings.steps} steps.")
    if schedule != "constant" and not settings.steps:
        raise InputError(
            f"A {schedule} schedule needs --steps to end at, and no --time-budget alone."
        )
    return dataclasses.replace(settings, clip=clip, warmup_steps=warmup, schedule=schedule)


def with_compile(
    settings: R, schedule: Schedule, data: Mapping[str, Any], earlier: Mapping[str, Any] | None
) -> R:
    """Unless it is asked for or refused, compile on CUDA if the run is long enough to repay it.

    A run that continues or joins an `earlier` one does as that did.
    """
    if settings.compile and settings.no_compile:
        raise InputError("--compile and --no-compile contradict each other. Drop one of them.")
    if settings.compile is not None or settings.no_compile:
        return dataclasses.replace(settings, compile=bool(settings.compile))
    if earlier:
        return dataclasses.replace(settings, compile=earlier["settings"]["compile"])
    length = min(settings.seq_len, data.get("tokens", math.inf) / sum(data["sequences"].values()))
    arithmetic = 4 * sum(schedule.sizes) * settings.batch_size * length / _OPERATIONS_PER_SECOND
    step = settings.grad_accum * max(arithmetic, _BLOCK_SECONDS * len(schedule.sizes))
    seconds = min(step * (settings.steps or math.inf), settings.time_budget or math.inf)
    possible = str(settings.device).startswith("cuda") and settings.may_compile_unasked
    return dataclasses.replace(settings, compile=possible and seconds >= _REPAYING_SECONDS)


def settled_adapter_rate(settings: RunSettings, lr: float, begun_early: bool) -> float | None:
    """Of adapters beside blocks that train at `lr`. It follows a rate that the user gave."""
    if not settings.mode.has_two_lrs:
        return None
    follows = settings.lr and not begun_early
    return settings.adapter_lr or (adapter_rate(lr) if follows else ADAPTER_LR)


def default_rate(schedule: Schedule) -> float:
    """A weight trains for only its share of the steps, so the rate is divided by its square root.

    Nothing under a tenth was measured, so the rate rises no further. Beside adapters, which move
    every block at every step, the blocks do better at a lower one.
    """
    if schedule.settings.mode.lr_is_for_adapters:
        return schedule.settings.adapter_lr or ADAPTER_LR
    sets = [position.active for position in schedule.positions()]
    share = max(_LEAST_SHARE, sum(map(len, sets)) / len(sets) / len(schedule.sizes))
    rate = _RATE_AT_LEAST_SHARE * math.sqrt(_LEAST_SHARE / share)
    return float(f"{rate * (_BESIDE_ADAPTERS if schedule.settings.mode.has_two_lrs else 1):.2g}")


def with_overrides(spec: RunSpec, settings: StepSettingsT) -> StepSettingsT:
    """`settings`, with the row's own options over them."""
    given = spec.overrides
    try:
        checked = build_settings(StepSettings, given)
        changes: dict[str, Any] = {name: getattr(checked, name) for name in given}
        if changes.get("active_blocks"):
            raise InputError(
                "The rows share one schedule, so a row's own active_blocks can only be 0. Give "
                "any other number as --active-blocks."
            )
        if "rotate" in {changes.get("embeddings", settings.embeddings)} ^ {settings.embeddings}:
            raise InputError(
                "The rows share one schedule, so the embeddings rotate in all of them or in none. "
                "Give --embeddings rotate alone."
            )
        if "active_blocks" in changes:
            changes["active_params"] = None
        if changes.get("adapter_rank") == 0:
            changes.setdefault("adapter_lr", None)
        settings = dataclasses.replace(settings, **changes)
        if given:
            with_method(settings).rotation()
    except InputError as error:
        raise InputError(f"{spec.given.label}: {error}") from error
    return settings


def with_method(settings: StepSettingsT, specs: Sequence[RunSpec] = ()) -> StepSettingsT:
    """A language model trains adapters beside the rotation, unless `--adapter-rank` says otherwise.

    Where some of the rows `specs` ask for adapters by name, the others are those without.
    """
    if settings.adapter_rank is not None:
        return settings
    named = any(with_overrides(spec, settings).adapter_rank for spec in specs)
    usual = settings.is_language_model and not named
    return dataclasses.replace(settings, adapter_rank=ADAPTER_RANK if usual else 0)


def expand_specs(
    asked: Sequence[RunSpec],
    settings: StepSettings,
    device: torch.device,
    log: Callable[[str], None],
) -> list[RunSpec]:
    """Check the specs, and expand `all`. One that cannot run here is for its worker to report."""
    specs = []
    for spec in asked:
        with_overrides(spec, settings)
        if spec.backend == ALL_BACKENDS:
            options = spec.given.typed_options
            each = {n: RunSpec.of(BackendSpec(n, typed_options=options)) for n in backend_names()}
            names = [name for name in each if each[name] not in asked]
            specs += [each[name] for name in runnable(names, settings.engine, device, log)]
            continue
        with contextlib.suppress(UnavailableError):
            build_backend_map(spec.backend, settings.engine)
        specs.append(spec)
    return specs


def check_map(spec: RunSpec, settings: StepSettings, empty_model: Any) -> None:
    """Refuse a map that does not fit this model, under the spec's overrides."""
    if isinstance(spec.backend, MapSpec):
        plan = make_plan(empty_model, with_overrides(spec, settings).rotation())
        with contextlib.suppress(UnavailableError):
            backends = build_backend_map(spec.backend, settings.engine)
            backends.deciding_globs(model_names(empty_model, plan))


# The model, the data and the settings of a command, checked and prepared before any training.

RunSettingsT = TypeVar("RunSettingsT", bound=RunSettings)


@dataclasses.dataclass(frozen=True)
class PreparedInputs(Generic[RunSettingsT]):
    settings: RunSettingsT  # With every default settled.
    placement: Placement
    source: TaskInputs
    task: TaskSpec  # Of the first seed.
    shared: dict[str, Any]  # The part of every record that says what was run.
    schedule: Schedule
    compiles_unasked: bool = False  # The run then goes on uncompiled if compiling fails.
    notes: tuple[str, ...] = ()  # On settings that were changed to fit the memory.

    @property
    def begun_early(self) -> bool:
        """By a release whose adapters left experts out, and did not follow `--lr`."""
        return has_early_adapters(self.shared["data"])

    def schedule_of(self, spec: RunSpec) -> Schedule:
        """Under the row's own options."""
        own = with_overrides(spec, self.settings).rotation(seed=self.settings.seeds[0])
        return make_schedule(self.schedule.sizes, own)

    def rates(self, spec: RunSpec) -> tuple[float, ...]:
        """Those of a backend's runs. With no active block, they are the adapters'."""
        schedule = self.schedule_of(spec)
        fixed = schedule.settings.adapter_lr and schedule.settings.mode.lr_is_for_adapters
        return self.settings.lr if self.settings.lr and not fixed else (default_rate(schedule),)

    def announce(self, say: Callable[[str], None]) -> None:
        """What was read, and what the user should know before waiting for a run."""
        for line in (*self.source.describe(self.shared["data"]).splitlines(), *self.notes):
            say(line)
        if self.compiles_unasked:
            say(
                "The blocks are compiled, so the first steps are slow. --no-compile turns that off."
            )
        short = self.settings.steps and self.schedule.too_short(self.settings.steps)
        for warning in filter(None, (short, self.placement.warning())):
            say(f"Warning: {warning}")


def prepare(
    settings: RunSettingsT,
    placement: Placement,
    scratch: Path,
    epochs: float | None = None,
    ranks: int = 1,
    earlier: Mapping[str, Any] | None = None,
    specs: Sequence[RunSpec] = (),
    make_source: Callable[[RunSettingsT], tuple[RunSettingsT, TaskInputs]] | None = None,
) -> PreparedInputs[RunSettingsT]:
    """With `epochs`, all the data is read, and it sets the steps.

    `earlier` is the `to_json()` of a run that this one continues or joins. `specs` are the backends
    that will run. `make_source` gives the user's own task, and the settings that it implies.
    """
    if not settings.seeds or len(set(settings.seeds)) < len(settings.seeds):
        raise InputError("--seeds needs one or more different seeds, such as 0,1,2.")
    settings, source = (
        make_source(settings) if make_source else (settings, task_inputs(settings, earlier))
    )
    settings, schedule = with_rotation(settings, source.empty_model)
    for spec in specs:
        check_map(spec, settings, source.empty_model)
    per_step, wanted = settings.batch_size * settings.grad_accum * ranks, None
    if epochs is None:
        settings = with_length(settings, schedule)
        wanted = (settings.steps or 0) * per_step
    data = source.write_data(scratch, wanted, earlier["data"] if earlier else None)
    settings = dataclasses.replace(settings, seq_len=settings.seq_len or data["longest"])
    if data.get("unread") and not settings.steps:  # Or it would repeat batches before the rest.
        settings = dataclasses.replace(settings, steps=data["sequences"]["train"] // per_step)
    if epochs is not None:
        steps = math.ceil(epochs * data["sequences"]["train"] / per_step)
        settings = with_length(dataclasses.replace(settings, steps=steps), schedule)
    settings = with_safeguards(settings)
    asked, settings = settings.compile, with_compile(settings, schedule, data, earlier)
    settings = dataclasses.replace(settings, lr=tuple(dict.fromkeys(settings.lr)))
    if len(settings.lr) > 1 and not data["sequences"]["validation"]:
        raise InputError("There is too little data to choose among rates. Give more, or one --lr.")
    model = {} if settings.dry_run else source.write_model(scratch)  # That reads every weight.
    shared = {"settings": recorded_values(settings), "model": model, "data": data}
    schedule = make_schedule(schedule.sizes, settings.rotation(seed=settings.seeds[0]))
    task = source.spec(scratch, settings.seeds[0])
    unasked = bool(settings.compile and not asked and settings.may_compile_unasked)
    return PreparedInputs(settings, placement, source, task, shared, schedule, unasked)
