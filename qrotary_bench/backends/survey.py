"""What every backend can do on this machine."""

import dataclasses
from typing import Any

from qrotary_bench.backends.plugin import Plugin
from qrotary_bench.backends.registry import backend_names, build_backend, default_device
from qrotary_bench.errors import UnavailableError


def survey() -> list[dict[str, Any]]:
    return [_row(name) for name in backend_names()]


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
            extras["options"] = {
                k: v for k, v in dataclasses.asdict(backend).items() if k != "engine"
            }
        row.update(
            engine=backend.engine_on(device), status="ok", detail=backend.caveat(device) or ""
        )
    except UnavailableError as error:
        row["detail"] = str(error)
    return {**row, **extras}
