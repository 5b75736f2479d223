"""The defaults that depend on the model or the machine, and the checks that go with them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from qrotary_bench.backends.engines.order import ENGINE_NAMES
from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.machine.devices import Placement
from qrotary_bench.machine.precision import DTYPES
from qrotary_bench.rotary.plan.parameters import make_plan
from qrotary_bench.rotary.schedule import Schedule, make_schedule
from qrotary_bench.rotary.settings import ADAPTER_LR, adapter_rate
from qrotary_bench.training.settings import CLIP, RunSettings, StepSettings

S = TypeVar("S", bound=StepSettings)
R = TypeVar("R", bound=RunSettings)

# What a stored run had if its record lacks the option.
_BEFORE_DEFAULTS = {"adapter_rank": 0, "clip": 0.0, "warmup_steps": 0, "schedule": "constant"}
_PASS_STEPS = 20
_TIMED_INTERVAL = 5
_LEAST_SHARE, _RATE_AT_LEAST_SHARE = 0.1, 2e-4
_BESIDE_ADAPTERS = 0.25
# Compiling takes a minute or two, and should save about a third of each step. These are assumed,
# for a fast GPU: its useful arithmetic, and the host's time to launch one uncompiled block.
_REPAYING_SECONDS, _OPERATIONS_PER_SECOND, _BLOCK_SECONDS = 300, 2e14, 3e-3


def placed(settings: S, device: str | None = None, must_exist: bool = True) -> tuple[S, Placement]:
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
    then, dtype = stored["settings"], str(stored["settings"].get("compute_dtype"))
    own: dict[str, Any] = {"compute_dtype": settings.compute_dtype}
    if not settings.compute_dtype and dtype in DTYPES:
        own["compute_dtype"] = dtype
    for name, unset in _BEFORE_DEFAULTS.items():
        if getattr(settings, name) is None:
            own[name] = then.get(name) or unset
    if own.get("adapter_rank", settings.adapter_rank) and settings.rotates:
        own["adapter_lr"] = settings.adapter_lr or then.get("adapter_lr")
    if "longest" not in stored["data"]:
        own["seq_len"] = settings.seq_len or then.get("seq_len") or 0
    elif settings.seq_len in (0, then["seq_len"]):  # Its rows were whole, and that is the longest.
        own["seq_len"] = 0
    return dataclasses.replace(settings, **own)


def with_rotation(settings: S, skeleton: Any) -> tuple[S, Schedule]:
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
    if not settings.rotates:  # The interval is then only BAdam's, which takes a block at a time.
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
        return dataclasses.replace(settings, compile=bool(earlier["settings"].get("compile")))
    length = min(settings.seq_len, data.get("tokens", math.inf) / sum(data["sequences"].values()))
    arithmetic = 4 * sum(schedule.sizes) * settings.batch_size * length / _OPERATIONS_PER_SECOND
    step = settings.grad_accum * max(arithmetic, _BLOCK_SECONDS * len(schedule.sizes))
    seconds = min(step * (settings.steps or math.inf), settings.time_budget or math.inf)
    possible = str(settings.device).startswith("cuda") and settings.may_compile_unasked
    return dataclasses.replace(settings, compile=possible and seconds >= _REPAYING_SECONDS)


def settled_adapter_rate(settings: RunSettings, lr: float, begun_early: bool) -> float | None:
    """Of adapters beside blocks that train at `lr`. It follows a rate that the user gave."""
    if not (settings.adapter_rank and settings.rotates):
        return None
    follows = settings.lr and not begun_early
    return settings.adapter_lr or (adapter_rate(lr) if follows else ADAPTER_LR)


def default_rate(schedule: Schedule) -> float:
    """A weight trains for only its share of the steps, so the rate is divided by its square root.

    Nothing under a tenth was measured, so the rate rises no further. Beside adapters, which move
    every block at every step, the blocks do better at a lower one.
    """
    if not schedule.settings.rotates:
        return schedule.settings.adapter_lr or ADAPTER_LR
    sets = [position.active for position in schedule.positions()]
    share = max(_LEAST_SHARE, sum(map(len, sets)) / len(sets) / len(schedule.sizes))
    rate = _RATE_AT_LEAST_SHARE * math.sqrt(_LEAST_SHARE / share)
    return float(f"{rate * (_BESIDE_ADAPTERS if schedule.settings.adapter_rank else 1):.2g}")
