"""Backends by name. A format's module, or a plug-in, is imported only when it is asked for."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any

import torch

from qrotary_bench.backends import formats
from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines.order import ENGINE_NAMES
from qrotary_bench.backends.formats import BUILT_IN
from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.backends.maps.entries import UNNAMED, check_shape
from qrotary_bench.backends.maps.rows import members_of
from qrotary_bench.backends.maps.spec import MapSpec, check_member, is_map, read_spec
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
    _refuse_map(spec)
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
    _refuse_map(backend)
    if isinstance(backend, str):
        return get_backend(backend)
    if isinstance(backend, Backend):
        return backend
    if isinstance(backend, type):
        raise InputError(f"Give an instance of the backend, {backend.__name__}(), not its class.")
    return Plugin(inner=backend, label=getattr(backend, "name", type(backend).__name__))


def as_backend_map(backend: Any) -> BackendMap:
    """The backend of each matrix, from whatever the user gave as `backend`."""
    if isinstance(backend, BackendMap):
        return backend
    if isinstance(backend, Mapping):  # Only here can a member be an object.
        check_shape(backend, UNNAMED)
        return _mapped(backend, UNNAMED, get_backend)
    if is_map(backend):
        return _from_spec(read_spec(backend), get_backend)
    return BackendMap.uniform(as_backend(backend))


def build_backend_map(spec: str, engine: str = "auto") -> BackendMap:
    """`build_backend` for a spec that may be a map. `engine` is for members that name none."""
    if is_map(spec):
        return _from_spec(read_spec(spec), functools.partial(build_backend, engine=engine))
    return BackendMap.uniform(build_backend(spec, engine))


def backend_names() -> list[str]:
    """Built-in names first. A plug-in cannot take one of them over."""
    return [*BUILT_IN, *sorted(entry_points(group=GROUP).names - BUILT_IN.keys())]


def _from_spec(spec: str, named: Callable[[str], Backend]) -> BackendMap:
    found = MapSpec.of(spec)
    outer = parse_spec(f"MAP{found.options}")[1]
    check_choice("engine", outer.get("engine", "auto"), ENGINE_NAMES)
    return _mapped(members_of(spec), found.source, named)


def _mapped(members: Mapping[str, Any], source: str, named: Callable[[str], Backend]) -> BackendMap:
    """Globs with the same member share one `Backend`, and so one choice of engine and one cast."""
    made: dict[str | int, Backend] = {}
    by_glob = {}
    for glob, member in members.items():
        key = member if isinstance(member, str) else id(member)
        if key not in made:
            if not hasattr(member, "pack"):
                check_member(glob, member, source)
            try:
                made[key] = named(member) if isinstance(member, str) else as_backend(member)
            except (InputError, UnavailableError) as error:
                raise type(error)(f"{source}, at {glob!r}: {error}") from error
        by_glob[glob] = made[key]
    return BackendMap(by_glob, source)


def _refuse_map(backend: Any) -> None:
    if is_map(backend) or isinstance(backend, BackendMap):
        raise InputError(
            "This takes one backend, such as 'int8', and not a map of them. A map is for a whole "
            "model: give it to rotate or load_rotary."
        )
