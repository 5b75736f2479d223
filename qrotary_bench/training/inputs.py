"""Check a command's model, data and settings, and resolve its defaults, before any training.

`prepare` is the entry point. The functions that take settings return a copy with more filled in.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from qrotary_bench.backends.engines import ENGINE_NAMES
from qrotary_bench.backends.registry import backend_names, build_backend_map, runnable_backends
from qrotary_bench.backends.spec import ALL_BACKENDS, BackendSpec, MapSpec, RunSpec
from qrotary_bench.errors import InputError, UnavailableError, check_choice
from qrotary_bench.machine.devices import DTYPES, Placement
from qrotary_bench.migrations import has_early_adapters
from qrotary_bench.options import build_settings, recorded_values
from qrotary_bench.rotary.plan import make_plan, model_names
from qrotary_bench.rotary.schedule import (
    ADAPTER_LR,
    ADAPTER_OPTIONS,
    Schedule,
    default_adapter_lr,
    make_schedule,
)
from qrotary_bench.training.settings import ADAPTER_RANK, CLIP, RunSettings, StepSettings
from qrotary_bench.training.spec import TaskSpec
from qrotary_bench.training.tasks.base import TaskInputs
from qrotary_bench.training.tasks.causal_lm import CausalLmInputs

StepSettingsT = TypeVar("StepSettingsT", bound=StepSettings)
RunSettingsT = TypeVar("RunSettingsT", bound=RunSettings)

_PASS_STEPS = 20
_TIME_BUDGET_INTERVAL = 5
_MIN_ACTIVE_SHARE, _MAX_DEFAULT_LR = 0.1, 2e-4
_LR_FACTOR_WITH_LORA = 0.25
# Compiling takes a minute or two, and should save about a third of each step. These are assumed,
# for a fast GPU: its effective FLOP/s, and the host's time to launch one uncompiled block.
_MIN_SECONDS_TO_COMPILE, _FLOPS, _BLOCK_LAUNCH_SECONDS = 300, 2e14, 3e-3


def resolve_placement(
    settings: StepSettingsT, device: str | None = None, must_exist: bool = True
) -> tuple[StepSettingsT, Placement]:
    """Resolve the device and the precision, before anything else. `device` overrides `--device`."""
    check_choice("--engine", settings.engine, ENGINE_NAMES)
    placement = Placement.resolve(device or settings.device, settings.compute_dtype, must_exist)
    device, dtype = str(placement.device), placement.precision.name
    return dataclasses.replace(settings, device=device, compute_dtype=dtype), placement


def with_stored_settings(settings: RunSettingsT, stored: Mapping[str, Any] | None) -> RunSettingsT:
    """Default to a stored run's settings. Call this before the placement is resolved."""
    if not stored:
        return settings
    previous, dtype = stored["settings"], stored["settings"]["compute_dtype"]
    changes: dict[str, Any] = {"compute_dtype": settings.compute_dtype}
    if not settings.compute_dtype and dtype in DTYPES:
        changes["compute_dtype"] = dtype
    for name in ("adapter_rank", "clip", "warmup_steps", "schedule"):
        if getattr(settings, name) is None:
            changes[name] = previous[name]
    if changes.get("adapter_rank", settings.adapter_rank):
        changes["adapter_alpha"] = settings.adapter_alpha or previous["adapter_alpha"]
        changes["adapter_targets"] = settings.adapter_targets or (*previous["adapter_targets"],)
        if settings.adapter_dropout is None:
            changes["adapter_dropout"] = previous["adapter_dropout"]
        if settings.mode.rotates:
            changes["adapter_lr"] = settings.adapter_lr or previous["adapter_lr"]
    if "longest" not in stored["data"]:
        changes["seq_len"] = settings.seq_len or previous["seq_len"] or 0
    elif settings.seq_len in (0, previous["seq_len"]):  # That was only the longest whole row.
        changes["seq_len"] = 0
    return dataclasses.replace(settings, **changes)


def resolve_rotation(settings: StepSettingsT, model: Any) -> tuple[StepSettingsT, Schedule]:
    """Resolve the active blocks and checkpointing, and refuse what `model` cannot have."""
    plan = make_plan(model, settings.rotation())
    sizes = [sum(p.numel() for p in block.parameters) for block in plan.blocks if block.parameters]
    if settings.active_blocks is None and settings.active_params is None:
        settings = dataclasses.replace(settings, active_blocks=max(1, round(len(sizes) / 10)))
    if settings.offload_activations:
        settings = dataclasses.replace(settings, checkpointing=True)
    if settings.checkpointing and not model.supports_gradient_checkpointing:
        flag = "--offload-activations" if settings.offload_activations else "--checkpointing"
        raise InputError(f"{type(model).__name__} has no checkpointing. Drop {flag}.")
    return settings, make_schedule(sizes, settings.rotation())


def _resolve_length(settings: RunSettingsT, schedule: Schedule) -> RunSettingsT:
    """Resolve `interval` and `steps`. Whichever is missing is chosen to make whole passes."""
    periods, interval, steps = len(list(schedule.positions())), settings.interval, settings.steps
    if not settings.mode.rotates:  # Then only BAdam uses the interval, for one block at a time.
        periods = len(schedule.sizes)
        steps = steps or (None if settings.time_budget else _PASS_STEPS)
    if steps is not None:
        interval = interval or max(1, min(50, steps // periods))
    elif settings.time_budget is not None:
        interval = interval or _TIME_BUDGET_INTERVAL
    else:
        interval = interval or max(1, round(_PASS_STEPS / periods))
        steps = interval * periods
    return dataclasses.replace(settings, interval=interval, steps=steps)


def _resolve_clip_and_schedule(settings: RunSettingsT) -> RunSettingsT:
    """Resolve clipping and the learning rate schedule. By default a custom task is not clipped."""
    clip = CLIP * settings.is_language_model if settings.clip is None else settings.clip
    warmup, schedule = settings.warmup_steps or 0, settings.schedule or "constant"
    if settings.steps and warmup >= settings.steps:
        raise InputError(f"--warmup-steps must be fewer than the run's {settings.steps} steps.")
    if schedule != "constant" and not settings.steps:
        raise InputError(f"A {schedule} schedule needs --steps; --time-budget is not enough.")
    return dataclasses.replace(settings, clip=clip, warmup_steps=warmup, schedule=schedule)


def resolve_compile(
    settings: RunSettingsT,
    schedule: Schedule,
    data: Mapping[str, Any],
    earlier: Mapping[str, Any] | None,
) -> RunSettingsT:
    """Resolve `compile`. By default it is on for a CUDA run that is long enough to gain from it.

    A run that continues or joins an `earlier` one defaults to that run's choice.
    """
    if settings.compile and settings.no_compile:
        raise InputError("--compile and --no-compile contradict each other. Drop one of them.")
    if settings.compile is not None or settings.no_compile:
        return dataclasses.replace(settings, compile=bool(settings.compile))
    if earlier:
        return dataclasses.replace(settings, compile=earlier["settings"]["compile"])
    length = min(settings.seq_len, data.get("tokens", math.inf) / sum(data["sequences"].values()))
    gpu_seconds = 4 * sum(schedule.sizes) * settings.batch_size * length / _FLOPS
    per_step = settings.grad_accum * max(gpu_seconds, _BLOCK_LAUNCH_SECONDS * len(schedule.sizes))
    seconds = min(per_step * (settings.steps or math.inf), settings.time_budget or math.inf)
    possible = str(settings.device).startswith("cuda") and settings.can_auto_compile
    return dataclasses.replace(settings, compile=possible and seconds >= _MIN_SECONDS_TO_COMPILE)


def resolve_adapter_lr(settings: RunSettings, lr: float, uses_legacy_lora: bool) -> float | None:
    """Return LoRA's learning rate when blocks train at `lr` too. A given `--lr` scales it."""
    if not settings.mode.has_two_lrs:
        return None
    follows_lr = settings.lr and not uses_legacy_lora  # Legacy: `--lr` did not affect it.
    return settings.adapter_lr or (default_adapter_lr(lr) if follows_lr else ADAPTER_LR)


def default_lr(schedule: Schedule) -> float:
    """Return the default learning rate, which goes as 1 / sqrt(the share of active blocks).

    A weight trains for only that share of the steps. Nothing under a tenth was measured, so it
    rises no further. With LoRA, which moves every block at every step, a lower one does better.
    """
    if schedule.settings.mode.lr_is_for_adapters:
        return schedule.settings.adapter_lr or ADAPTER_LR
    sets = [position.active for position in schedule.positions()]
    share = max(_MIN_ACTIVE_SHARE, sum(map(len, sets)) / len(sets) / len(schedule.sizes))
    lr = _MAX_DEFAULT_LR * math.sqrt(_MIN_ACTIVE_SHARE / share)
    return float(f"{lr * (_LR_FACTOR_WITH_LORA if schedule.settings.mode.has_two_lrs else 1):.2g}")


def with_overrides(spec: RunSpec, settings: StepSettingsT) -> StepSettingsT:
    """Apply the options in a spec, as in `int8:adapter_rank=0`, over `settings`."""
    given = spec.overrides
    try:
        checked = build_settings(StepSettings, given)
        changes: dict[str, Any] = {name: getattr(checked, name) for name in given}
        if changes.get("active_blocks"):
            raise InputError(
                "All configurations share one rotation schedule, so active_blocks after a backend "
                "can only be 0. Give any other number as --active-blocks."
            )
        if "rotate" in {changes.get("embeddings", settings.embeddings)} ^ {settings.embeddings}:
            raise InputError(
                "All configurations share one rotation schedule, so the embeddings rotate in all "
                "of them or in none. Give --embeddings rotate, and no :embeddings= after a backend."
            )
        if "active_blocks" in changes:
            changes["active_params"] = None
        if changes.get("adapter_rank") == 0:
            changes = {**{name: getattr(StepSettings, name) for name in ADAPTER_OPTIONS}, **changes}
        settings = dataclasses.replace(settings, **changes)
        if given:
            resolve_adapter_rank(settings).rotation()  # Raises if the options conflict.
    except InputError as error:
        raise InputError(f"{spec.given.label}: {error}") from error
    return settings


def resolve_adapter_rank(settings: StepSettingsT, specs: Sequence[RunSpec] = ()) -> StepSettingsT:
    """Resolve the LoRA rank. It defaults to 0 for a custom task, or if a spec asks for LoRA."""
    if settings.adapter_rank is not None:
        return settings
    set_by_spec = any(with_overrides(spec, settings).adapter_rank for spec in specs)
    uses_lora = settings.is_language_model and not set_by_spec
    return dataclasses.replace(settings, adapter_rank=ADAPTER_RANK if uses_lora else 0)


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
            specs += [each[name] for name in runnable_backends(names, settings.engine, device, log)]
            continue
        with contextlib.suppress(UnavailableError):
            build_backend_map(spec.backend, settings.engine)
        specs.append(spec)
    return specs


def check_map(spec: RunSpec, settings: StepSettings, empty_model: Any) -> None:
    """Refuse a backend map that does not fit this model, under the spec's overrides."""
    if isinstance(spec.backend, MapSpec):
        plan = make_plan(empty_model, with_overrides(spec, settings).rotation())
        with contextlib.suppress(UnavailableError):
            backends = build_backend_map(spec.backend, settings.engine)
            backends.assign_globs(model_names(empty_model, plan))


@dataclasses.dataclass(frozen=True)
class PreparedInputs(Generic[RunSettingsT]):
    settings: RunSettingsT  # With every default resolved.
    placement: Placement
    source: TaskInputs
    task: TaskSpec  # For the first seed.
    shared: dict[str, Any]  # The `settings`, `model` and `data` of every run's record.
    schedule: Schedule
    auto_compiled: bool = False  # Compiling was not asked for, so it may fall back to eager.
    notes: tuple[str, ...] = ()  # Which settings were changed to fit in memory.

    @property
    def uses_legacy_lora(self) -> bool:
        """Whether this continues a run of a release whose LoRA skipped experts and ignored --lr."""
        return has_early_adapters(self.shared["data"])

    def schedule_of(self, spec: RunSpec) -> Schedule:
        """Return the rotation schedule under the spec's overrides."""
        rotation = with_overrides(spec, self.settings).rotation(seed=self.settings.seeds[0])
        return make_schedule(self.schedule.sizes, rotation)

    def learning_rates(self, spec: RunSpec) -> tuple[float, ...]:
        """Return the learning rates to try for a backend. With LoRA alone, they are LoRA's."""
        schedule = self.schedule_of(spec)
        fixed = schedule.settings.adapter_lr and schedule.settings.mode.lr_is_for_adapters
        return self.settings.lr if self.settings.lr and not fixed else (default_lr(schedule),)

    def announce(self, log: Callable[[str], None]) -> None:
        """Log what was read, and what the user should know before waiting for a run."""
        for line in (*self.source.describe(self.shared["data"]).splitlines(), *self.notes):
            log(line)
        if self.auto_compiled:
            log("The blocks are compiled, so the first steps are slow. --no-compile turns it off.")
        short = self.settings.steps and self.schedule.too_short_reason(self.settings.steps)
        for warning in filter(None, (short, self.placement.warning())):
            log(f"Warning: {warning}")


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
    """Check the model, write the data to `scratch`, and resolve the remaining defaults.

    With `epochs`, all the data is read, and it sets the steps. `earlier` is the `to_json()` of a
    run that this one continues or joins. `specs` are the backends that will run. `make_source`
    returns the settings and the task's inputs, in place of the default language model's.
    """
    if not settings.seeds or len(set(settings.seeds)) < len(settings.seeds):
        raise InputError("--seeds needs one or more different seeds, such as 0,1,2.")
    settings, source = (
        make_source(settings) if make_source else (settings, CausalLmInputs(settings, earlier))
    )
    settings, schedule = resolve_rotation(settings, source.empty_model)
    for spec in specs:
        check_map(spec, settings, source.empty_model)
    per_step, wanted = settings.batch_size * settings.grad_accum * ranks, None
    if epochs is None:
        settings = _resolve_length(settings, schedule)
        wanted = (settings.steps or 0) * per_step
    data = source.write_data(scratch, wanted, earlier["data"] if earlier else None)
    settings = dataclasses.replace(settings, seq_len=settings.seq_len or data["longest"])
    if data.get("unread") and not settings.steps:  # Or it would repeat batches before the rest.
        settings = dataclasses.replace(settings, steps=data["sequences"]["train"] // per_step)
    if epochs is not None:
        steps = math.ceil(epochs * data["sequences"]["train"] / per_step)
        settings = _resolve_length(dataclasses.replace(settings, steps=steps), schedule)
    settings = _resolve_clip_and_schedule(settings)
    asked, settings = settings.compile, resolve_compile(settings, schedule, data, earlier)
    settings = dataclasses.replace(settings, lr=tuple(dict.fromkeys(settings.lr)))
    if len(settings.lr) > 1 and not data["sequences"]["validation"]:
        raise InputError("There is too little data to sweep --lr. Give more, or a single --lr.")
    model = {} if settings.dry_run else source.write_model(scratch)  # That reads every weight.
    recorded = {**recorded_values(settings), "adapter_dropout": settings.adapter_dropout or 0.0}
    shared = {"settings": recorded, "model": model, "data": data}
    schedule = make_schedule(schedule.sizes, settings.rotation(seed=settings.seeds[0]))
    task = source.spec(scratch, settings.seeds[0])
    by_default = bool(settings.compile and not asked and settings.can_auto_compile)
    return PreparedInputs(settings, placement, source, task, shared, schedule, by_default)
