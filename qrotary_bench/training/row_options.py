"""Options that one row has for itself, after its backend's: `int8:adapter_rank=16`."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from qrotary_bench.backends.registry import backend_names, build_backend
from qrotary_bench.backends.spec import parse_spec
from qrotary_bench.backends.survey import runnable
from qrotary_bench.errors import InputError, UnavailableError
from qrotary_bench.options import build
from qrotary_bench.training.settings import StepSettings

S = TypeVar("S", bound=StepSettings)

_OWN = ("adapter_rank", "adapter_lr", "active_blocks", "embeddings")


def backend_part(spec: str) -> str:
    name, *pairs = spec.split(":")
    return ":".join([name, *(p for p in pairs if not _own_options(f"{name}:{p}"))])


def row_settings(spec: str, settings: S) -> S:
    """`settings`, with the row's own options over them."""
    given = _own_options(spec)
    try:
        checked = build(StepSettings, given)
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
            settings.rotation()
    except InputError as error:
        raise InputError(f"{spec}: {error}") from error
    return settings


def row_specs(
    asked: Sequence[str], settings: StepSettings, device: torch.device, say: Callable[[str], None]
) -> list[str]:
    """Checked, with `all` spelled out. One that cannot run here is for its worker to report."""
    specs = []
    for spec in asked:
        row_settings(spec, settings)
        if backend_part(spec) == "all":
            own = spec.removeprefix("all")
            names = [name for name in backend_names() if name + own not in asked]
            specs += [name + own for name in runnable(names, settings.engine, device, say)]
            continue
        with contextlib.suppress(UnavailableError):
            build_backend(backend_part(spec), settings.engine)
        specs.append(spec)
    return specs


def _own_options(spec: str) -> dict[str, Any]:
    return {key: value for key, value in parse_spec(spec)[1].items() if key in _OWN}
