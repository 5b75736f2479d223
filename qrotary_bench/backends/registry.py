"""Backends by name. A format's module, or a plug-in, is imported only when it is asked for."""

import dataclasses
import pkgutil
from importlib.metadata import entry_points
from typing import Any

import torch

from qrotary_bench.backends import formats
from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.formats import BUILT_IN
from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.backends.plugin import Plugin, load_plugin
from qrotary_bench.backends.spec import parse_spec
from qrotary_bench.errors import InputError, UnavailableError, check_choice
from qrotary_bench.machine.devices import default_device

# Plug-ins register under this name, so it stays whatever the package's layout.
GROUP = "qrotary_bench.backends"


def get_backend(name: str, engine: str = "auto", **options: Any) -> Backend:
    """The backend called `name`, which may carry options: `"bnb-nf4:double_quant=true"`.

    Raises `InputError` for an unknown name or option, and `UnavailableError` if no device of this
    machine can run it on `engine`.
    """
    backend = build_backend(name, engine, **options)
    try:
        backend.require(default_device())
    except UnavailableError:
        if backend.problem(backend.engine, torch.device("cpu")):
            raise
    return backend


def build_backend(spec: str, engine: str = "auto", **options: Any) -> Backend:
    """Check a name and its options, without asking whether it can run in this process."""
    name, written = parse_spec(spec)
    options = {"engine": engine, **written, **options}
    if name not in BUILT_IN:
        check_choice("backend", name, backend_names())
        return load_plugin(entry_points(group=GROUP)[name], options)
    cls = pkgutil.resolve_name(f"{formats.__name__}.{BUILT_IN[name]}")
    for key in options:
        check_choice(f"{name} option", key, [field.name for field in dataclasses.fields(cls)])
    return cls(**options)


def as_backend(backend: Any) -> Backend:
    """A `Backend` from a name, or from any object with `pack` and `unpack`."""
    if isinstance(backend, str):
        return get_backend(backend)
    if isinstance(backend, Backend):
        return backend
    if isinstance(backend, type):
        raise InputError(f"Give an instance of the backend, {backend.__name__}(), not its class.")
    return Plugin(inner=backend, label=getattr(backend, "name", type(backend).__name__))


def as_backend_map(backend: Any) -> BackendMap:
    """The backend of each matrix, from whatever the user gave as `backend`."""
    return BackendMap.uniform(as_backend(backend))


def backend_names() -> list[str]:
    """Built-in names first. A plug-in cannot take one of them over."""
    return [*BUILT_IN, *sorted(entry_points(group=GROUP).names - BUILT_IN.keys())]
