"""From `--backends` and `--baselines` to the rows of a comparison."""

import collections
import contextlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from qrotary_bench.backends.registry import backend_names, build_backend
from qrotary_bench.backends.spec import parse_spec
from qrotary_bench.bench.baselines import parse_baseline
from qrotary_bench.bench.job import Entry
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.errors import InputError, UnavailableError, check_choice
from qrotary_bench.reports.records import REFERENCE


def backend_specs(
    asked: Sequence[str], engine: str, device: torch.device, say: Callable[[str], None]
) -> list[str]:
    """Checked, with `all` spelled out. One that cannot run here is for its worker to report."""
    specs = []
    for spec in asked:
        if spec != "all":
            with contextlib.suppress(UnavailableError):
                build_backend(spec, engine)
            specs.append(spec)
            continue
        for name in [name for name in backend_names() if name not in asked]:
            try:
                build_backend(name, engine).require(device)
                specs.append(name)
            except UnavailableError as error:
                say(f"Leaving out {name}. {error}")
    return specs


def make_entries(settings: CompareSettings, say: Callable[[str], None]) -> list[Entry]:
    specs = backend_specs(
        settings.backends, settings.engine, torch.device(str(settings.device)), say
    )
    if not settings.no_reference and REFERENCE not in specs:
        specs.insert(0, REFERENCE)
    for spec in settings.baselines:
        parse_baseline(spec)
    if not specs and not settings.baselines:
        raise InputError("There is nothing to run. Name a backend or a baseline.")
    seen: collections.Counter[str] = collections.Counter()
    entries = []
    for spec, baseline in [(s, False) for s in specs] + [(s, True) for s in settings.baselines]:
        seen[spec] += 1
        entries.append(Entry(spec if seen[spec] == 1 else f"{spec}#{seen[spec]}", spec, baseline))
    return entries


def rates(entry: Entry, settings: CompareSettings, rotation_lr: float) -> tuple[float, ...]:
    if not entry.baseline:
        return settings.lr or (rotation_lr,)
    cls, options = parse_baseline(entry.spec)
    return (float(options["lr"]),) if "lr" in options else settings.lr or (cls.lr,)


def interpreters(settings: CompareSettings, entries: Sequence[Entry]) -> dict[str, str]:
    """Each row's own interpreter, by label."""
    chosen = {}
    for pair in settings.python:
        name, equals, path = pair.partition("=")
        if not equals:
            raise InputError(f"Write --python as BACKEND=PATH, not {pair!r}.")
        check_choice("backend in --python", name, {parse_spec(e.spec)[0]: None for e in entries})
        found = shutil.which(str(Path(path).expanduser()) if path.startswith("~") else path)
        if found is None:
            raise InputError(f"--python {pair}: {path} is not a program. Give that python's path.")
        # Not resolved: a virtual environment's python is a link, and must be called as such.
        chosen.update(
            {e.label: str(Path(found).absolute()) for e in entries if parse_spec(e.spec)[0] == name}
        )
    return chosen
