"""The defaults that depend on the model or the machine, and the checks that go with them."""

import dataclasses
import math
import re
from typing import Any, TypeVar

import torch

from qrotary_bench.backends.engines.order import ENGINE_NAMES
from qrotary_bench.backends.registry import default_device
from qrotary_bench.bench.settings import RunSettings, StepSettings
from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.rotary.plan import make_plan
from qrotary_bench.rotary.schedule import Schedule

S = TypeVar("S", bound=StepSettings)
R = TypeVar("R", bound=RunSettings)

_PASS_STEPS = 20
_TIMED_INTERVAL = 5
_LEAST_SHARE, _RATE_AT_LEAST_SHARE = 0.1, 2e-4


def with_device(settings: S, must_exist: bool = True) -> S:
    check_choice("--engine", settings.engine, ENGINE_NAMES)
    name = (settings.device or str(default_device())).lower()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise InputError(f"There is no device {name!r}. Use cpu, cuda or cuda:N.")
    device, gpus = torch.device(name), torch.cuda.device_count()
    exists = device.type == "cpu" or (device.index or 0) < gpus
    if must_exist and not exists:
        raise InputError(f"There is no device {name}: torch sees {gpus} GPUs. Use --device cpu.")
    # Emulated bf16 is many times slower than fp32, so it must be native to be the default.
    native = device.type == "cuda" and (
        not exists or torch.cuda.get_device_capability(device) >= (8, 0)
    )
    dtype = settings.compute_dtype or ("bf16" if native else "fp32")
    return dataclasses.replace(settings, device=name, compute_dtype=dtype)


def with_rotation(settings: S, skeleton: Any) -> tuple[S, Schedule]:
    """Settle the budget, and refuse a rotation that this model cannot have."""
    plan = make_plan(skeleton, settings.rotation())
    sizes = [sum(p.numel() for p in block.parameters) for block in plan.blocks if block.parameters]
    if settings.active_blocks is None and settings.active_params is None:
        settings = dataclasses.replace(settings, active_blocks=max(1, round(len(sizes) / 10)))
    if settings.checkpointing and not skeleton.supports_gradient_checkpointing:
        raise InputError(f"{type(skeleton).__name__} has no checkpointing. Drop --checkpointing.")
    return settings, Schedule(sizes, settings.rotation())


def with_length(settings: R, schedule: Schedule) -> R:
    """Of the interval and the steps, whichever is missing is chosen to make whole passes."""
    stops, interval, steps = len(list(schedule.positions())), settings.interval, settings.steps
    if steps is not None:
        interval = interval or max(1, min(50, steps // stops))
    elif settings.time_budget is not None:
        interval = interval or _TIMED_INTERVAL
    else:
        interval = interval or max(1, round(_PASS_STEPS / stops))
        steps = interval * stops
    return dataclasses.replace(settings, interval=interval, steps=steps)


def default_rate(schedule: Schedule) -> float:
    """A weight trains for only its share of the steps, so the rate is divided by its square root.

    Nothing under a tenth was measured, so the rate rises no further.
    """
    sets = [position.active for position in schedule.positions()]
    share = max(_LEAST_SHARE, sum(map(len, sets)) / len(sets) / len(schedule.sizes))
    return float(f"{_RATE_AT_LEAST_SHARE * math.sqrt(_LEAST_SHARE / share):.2g}")
