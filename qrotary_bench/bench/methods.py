"""From `--backends` and `--baselines` to the rows of a comparison."""

import collections
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from qrotary_bench.backends.spec import parse_spec
from qrotary_bench.backends.survey import backend_specs
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.reports.records import REFERENCE
from qrotary_bench.training.methods.registry import MethodSpec, parse_baseline


def method_specs(
    settings: CompareSettings, device: torch.device, say: Callable[[str], None]
) -> list[MethodSpec]:
    specs = backend_specs(settings.backends, settings.engine, device, say)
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


def rates(method: MethodSpec, given: tuple[float, ...], rotation_lr: float) -> tuple[float, ...]:
    """A baseline's own `lr=` comes before `--lr`, and that before the method's default."""
    if not method.baseline:
        return given or (rotation_lr,)
    cls, options = parse_baseline(method.spec)
    return (float(options["lr"]),) if "lr" in options else given or (cls.lr,)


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
