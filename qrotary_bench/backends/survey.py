"""What every backend can do on this machine."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from qrotary_bench.backends.options import plain_options
from qrotary_bench.backends.plugin import Plugin
from qrotary_bench.backends.registry import backend_names, build_backend
from qrotary_bench.errors import UnavailableError
from qrotary_bench.machine.devices import default_device


def survey() -> list[dict[str, Any]]:
    return [_row(name) for name in backend_names()]


def runnable(
    names: Sequence[str], engine: str, device: torch.device, say: Callable[[str], None]
) -> list[str]:
    found = []
    for name in names:
        try:
            build_backend(name, engine).require(device)
            found.append(name)
        except UnavailableError as error:
            say(f"Leaving out {name}. {error}")
    return found


def _row(name: str) -> dict[str, Any]:
    device = default_device()
    row = {"backend": name, "engine": None, "status": "unavailable", "detail": ""}
    extras: dict[str, Any] = {"engines": [], "unavailable": {}, "options": {}}
    try:
        backend = build_backend(name)
        problems = {engine: backend.problem(engine, device) for engine in backend.engines}
        extras["engines"] = [engine for engine, problem in problems.items() if not problem]
        extras["unavailable"] = {engine: problem for engine, problem in problems.items() if problem}
        if not isinstance(backend, Plugin):
            extras["options"] = plain_options(backend)
        row.update(
            engine=backend.engine_on(device), status="ok", detail=backend.caveat(device) or ""
        )
    except UnavailableError as error:
        row["detail"] = str(error)
    return {**row, **extras}
