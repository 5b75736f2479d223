"""Options that one row has for itself, after its backend's: `int8:adapter_rank=16`."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from qrotary_bench.backends.maps.rows import label_of, split_options
from qrotary_bench.backends.maps.spec import is_map
from qrotary_bench.backends.registry import backend_names, build_backend_map
from qrotary_bench.backends.spec import ROW_OPTIONS, parse_spec
from qrotary_bench.backends.survey import runnable
from qrotary_bench.errors import InputError, UnavailableError
from qrotary_bench.options import build
from qrotary_bench.rotary.plan.names import model_names
from qrotary_bench.rotary.plan.parameters import make_plan
from qrotary_bench.training.settings import ADAPTER_RANK, StepSettings

S = TypeVar("S", bound=StepSettings)


def backend_part(spec: str) -> str:
    name, pairs = split_options(spec)
    return ":".join([name, *(pair for pair in pairs if not _own_options(spec, [pair]))])


def row_settings(spec: str, settings: S) -> S:
    """`settings`, with the row's own options over them."""
    given = _own_options(spec, split_options(spec)[1])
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
            with_method(settings).rotation()
    except InputError as error:
        raise InputError(f"{label_of(spec)}: {error}") from error
    return settings


def with_method(settings: S, specs: Sequence[str] = ()) -> S:
    """A language model trains adapters beside the rotation, unless `--adapter-rank` says otherwise.

    Where some of the rows `specs` ask for adapters by name, the others are those without.
    """
    if settings.adapter_rank is not None:
        return settings
    named = any(row_settings(spec, settings).adapter_rank for spec in specs)
    usual = settings.is_language_model and not named
    return dataclasses.replace(settings, adapter_rank=ADAPTER_RANK if usual else 0)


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
            build_backend_map(backend_part(spec), settings.engine)
        specs.append(spec)
    return specs


def check_map(spec: str, settings: StepSettings, skeleton: Any) -> None:
    """Refuse a map that does not fit this model, under the row's own options."""
    if is_map(spec):
        plan = make_plan(skeleton, row_settings(spec, settings).rotation())
        with contextlib.suppress(UnavailableError):
            backends = build_backend_map(backend_part(spec), settings.engine)
            backends.deciding_globs(model_names(skeleton, plan))


def _own_options(spec: str, pairs: Sequence[str]) -> dict[str, Any]:
    name = "MAP" if is_map(spec) else spec.partition(":")[0]
    options = parse_spec(":".join([name, *pairs]))[1]
    return {key: value for key, value in options.items() if key in ROW_OPTIONS}
