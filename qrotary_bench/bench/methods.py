"""From `--backends` and `--baselines` to the rows of a comparison."""

import collections
import dataclasses
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from qrotary_bench.backends.spec import parse_spec
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.options import flag
from qrotary_bench.reports.records import REFERENCE
from qrotary_bench.rotary.settings import ADAPTER_LR, RotationOptions
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.methods.registry import MethodSpec, parse_baseline
from qrotary_bench.training.row_options import row_settings, row_specs


class PlannedRun(NamedTuple):
    method: MethodSpec
    seed: int
    lr: float
    place: int = 0  # Of its rate, in a sweep.


def method_specs(
    settings: CompareSettings, device: torch.device, say: Callable[[str], None]
) -> list[MethodSpec]:
    specs = row_specs(settings.backends, settings, device, say)
    if not settings.no_reference and REFERENCE not in specs:
        specs.insert(0, REFERENCE)
    for spec in settings.baselines:
        parse_baseline(spec)
    if not specs and not settings.baselines:
        raise InputError("There is nothing to run. Name a backend or a baseline.")
    seen: collections.Counter[str] = collections.Counter()
    methods = []
    for spec, baseline in [(s, False) for s in specs] + [(s, True) for s in settings.baselines]:
        seen[spec] += 1
        methods.append(
            MethodSpec(spec if seen[spec] == 1 else f"{spec}#{seen[spec]}", spec, baseline)
        )
    return methods


def rates(method: MethodSpec, inputs: PreparedInputs[CompareSettings]) -> tuple[float, ...]:
    """A baseline's own `lr=` comes first, then for LoRA our adapters' rate, then `--lr`."""
    if not method.baseline:
        return inputs.rates(method.spec)
    (cls, options), settings = parse_baseline(method.spec), inputs.settings
    if "lr" in options:
        return (float(options["lr"]),)
    if ours := "adapter_lr" in cls.follows and _adapters_rate(settings):
        swept = settings.lr if len(settings.lr) > 1 and settings.rotates else ()
        return tuple(dict.fromkeys((*swept, ours)))
    return settings.lr or (cls.lr,)


def _adapters_rate(settings: CompareSettings) -> float | None:
    """None if there are none, or `--lr` is theirs."""
    beside = settings.adapter_rank and settings.rotates
    return settings.adapter_lr or (ADAPTER_LR if beside else None)


def sweep(
    methods: Sequence[MethodSpec], inputs: PreparedInputs[CompareSettings]
) -> list[PlannedRun]:
    """The first seed's runs, a rate at a time, so that the rows can take turns at each."""
    runs = [
        PlannedRun(method, inputs.settings.seeds[0], lr, place)
        for method in methods
        for place, lr in enumerate(rates(method, inputs))
    ]
    return sorted(runs, key=lambda run: run.place)


def left_out(method: MethodSpec, given: CompareSettings) -> list[str]:
    """A note on the options that the user gave and this row cannot take, if there are any."""
    if method.baseline:
        follows, usual = parse_baseline(method.spec)[0].follows, CompareSettings()
        names = ["engine", *(field.name for field in dataclasses.fields(RotationOptions))]
        lost = [n for n in names if n not in follows and getattr(given, n) != getattr(usual, n)]
        if "adapter_rank" in follows and not given.rotates:  # It has no active block either.
            lost.remove("active_blocks")
        if "adapter_lr" in follows and _adapters_rate(given) and given.lr:
            lost += ["lr"] * (len(given.lr) == 1 or not given.rotates)
    else:
        lost = row_settings(method.spec, given).idle_options()
    return [f"It cannot take {', '.join(map(flag, lost))}."] if lost else []


def interpreters(pairs: Sequence[str], methods: Sequence[MethodSpec]) -> dict[str, str]:
    """Each row's own interpreter, by label."""
    chosen = {}
    for pair in pairs:
        name, equals, path = pair.partition("=")
        if not equals:
            raise InputError(f"Write --python as BACKEND=PATH, not {pair!r}.")
        check_choice("backend in --python", name, {parse_spec(m.spec)[0]: None for m in methods})
        found = shutil.which(str(Path(path).expanduser()) if path.startswith("~") else path)
        if found is None:
            raise InputError(f"--python {pair}: {path} is not a program. Give that python's path.")
        # Not resolved: a virtual environment's python is a link, and must be called as such.
        chosen.update(
            {m.label: str(Path(found).absolute()) for m in methods if parse_spec(m.spec)[0] == name}
        )
    return chosen
