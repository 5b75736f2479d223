"""Backends by name, built in or plugged in. Each is imported only when it is asked for."""

import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends import formats
from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines import ENGINE_NAMES
from qrotary_bench.backends.engines.base import PLAIN_TORCH, Engine
from qrotary_bench.backends.formats import BUILT_IN
from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.backends.packed import Packed, Shape, check_weight
from qrotary_bench.backends.spec import (
    UNNAMED,
    BackendSpec,
    Spec,
    check_globs,
    is_map,
    parse_member,
    read_spec,
)
from qrotary_bench.errors import InputError, UnavailableError, check_choice, one_line
from qrotary_bench.machine.devices import default_device
from qrotary_bench.machine.distributed import for_numpy

# Plug-ins register under this name, so it stays whatever the package's layout.
ENTRY_POINT_GROUP = "qrotary_bench.backends"


class _PluginEngine(Engine[Backend]):
    """Only a name for reports: a plug-in does its own work, and uses none of our engines."""

    def __init__(self, name: str) -> None:
        self.name = name

    def is_emulated(self, backend: Backend, device: torch.device) -> bool:
        return "emulated" in str(self.name).split("+")

    def caveat(self, backend: Backend, device: torch.device) -> str | None:
        return PLAIN_TORCH if self.name == "emulated" else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plugin(Backend):
    """Any object with `pack` and `unpack` as a `Backend`. See `docs/writing-a-backend.md`."""

    opaque = True

    inner: Any
    label: str

    def __post_init__(self) -> None:
        super().__post_init__()
        for method in ("pack", "unpack"):
            if not callable(getattr(self.inner, method, None)):
                raise InputError(
                    f"A backend must be a name, or an object with the methods pack and unpack. "
                    f"{type(self.inner).__name__} has no {method}."
                )
        vars(self).update(name=self.label, calibrates=hasattr(self.inner, "pack_calibrated"))

    @functools.cached_property
    def candidates(self) -> dict[str, Engine]:
        label = getattr(self.inner, "engine", "emulated")
        return {label: _PluginEngine(label)}

    @property
    def computes_by_token(self) -> bool:
        return not (hasattr(self.inner, "linear") or hasattr(self.inner, "input_grad"))

    def pack(self, weight: Tensor) -> Packed:
        return self._check_packed(self.inner.pack(check_weight(weight)))

    def pack_calibrated(self, weight: Tensor, hessian: Tensor | None) -> Packed:
        if hessian is None or not self.calibrates:
            return self.pack(weight)
        return self._check_packed(self.inner.pack_calibrated(check_weight(weight), hessian))

    def unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        return self.inner.unpack(tuple(map(for_numpy, packed)), torch.Size(shape), dtype)

    def linear(
        self, x: Any, packed: Packed, shape: Shape, bias: Tensor | None, scaling: Any = None
    ) -> Tensor:
        if hasattr(self.inner, "linear"):
            return self.inner.linear(x, tuple(map(for_numpy, packed)), torch.Size(shape), bias)
        return torch.nn.functional.linear(x, self.unpack(packed, shape, x.dtype), bias)

    def input_grad(self, grad: Tensor, packed: Packed, shape: Shape, scaling: Any = None) -> Tensor:
        if hasattr(self.inner, "input_grad"):
            return self.inner.input_grad(grad, tuple(map(for_numpy, packed)), torch.Size(shape))
        return grad @ self.unpack(packed, shape, grad.dtype)

    def _check_packed(self, packed: Any) -> Packed:
        if not isinstance(packed, tuple | list) or {type(t) for t in packed} != {Tensor}:
            raise InputError(
                f"{self.name}'s pack must return a tuple of plain tensors, so that their bytes can "
                f"be counted and moved. It returned {type(packed).__name__}."
            )
        return tuple(packed)


def _load_plugin(entry: EntryPoint, options: dict[str, Any]) -> Plugin:
    options = dict(options)
    engine = options.pop("engine")
    check_choice("engine", engine, ENGINE_NAMES)
    try:
        cls = entry.load()
        accepted = inspect.signature(cls).parameters
    except (Exception, SystemExit) as error:
        raise _load_error(entry, error) from error
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in accepted.values()):
        for key in options:
            check_choice(f"{entry.name} option", key, list(accepted))
    try:
        return Plugin(inner=cls(**options), label=entry.name, engine=engine)
    except Exception as error:
        if options and isinstance(error, ValueError):
            raise InputError(f"{entry.name} refused its options: {error}") from error
        raise _load_error(entry, error) from error


def _load_error(entry: EntryPoint, error: BaseException) -> UnavailableError:
    return UnavailableError(
        f"The plug-in {entry.name} ({entry.value}) failed to load: {one_line(error)}. "
        "Repair or uninstall its package."
    )


def get_backend(name: str, engine: str = "auto", **options: Any) -> Backend:
    """Return a backend: a quantization format, whose `pack` quantizes and `unpack` dequantizes.

    Give its options as keywords, or after the name, as in `"bnb-nf4:double_quant=true"`. `engine`
    names the code that runs it, and `auto` chooses one for each device. `qrotary-bench backends`
    lists all three. Raises `InputError` for an unknown name or option, and `UnavailableError` if
    no device of this machine can run the backend on `engine`.
    """
    return _require_available(build_backend(name, engine, **options))


def _require_available(backend: Backend) -> Backend:
    try:
        backend.require(default_device())
    except UnavailableError:
        if backend.unavailable_reason(backend.engine, torch.device("cpu")):
            raise
    return backend


def build_backend(spec: str | BackendSpec, engine: str = "auto", **options: Any) -> Backend:
    """Build a backend from its name and options, without checking that it can run here."""
    _refuse_map(spec)
    spec = BackendSpec.parse(spec) if isinstance(spec, str) else spec
    name, options = spec.name, {"engine": engine, **spec.options, **options}
    if name not in BUILT_IN:
        check_choice("backend", name, backend_names())
        return _load_plugin(entry_points(group=ENTRY_POINT_GROUP)[name], options)
    cls = pkgutil.resolve_name(f"{formats.__name__}.{BUILT_IN[name]}")
    for key in options:
        check_choice(f"{name} option", key, [field.name for field in dataclasses.fields(cls)])
    return cls(**options)


def as_backend(backend: Any) -> Backend:
    """Convert a name, or any object with `pack` and `unpack`, to a `Backend`."""
    _refuse_map(backend)
    if isinstance(backend, str):
        return get_backend(backend)
    if isinstance(backend, Backend):
        return backend
    if isinstance(backend, type):
        raise InputError(f"Give an instance of the backend, {backend.__name__}(), not its class.")
    return Plugin(inner=backend, label=getattr(backend, "name", type(backend).__name__))


def as_backend_map(backend: Any) -> BackendMap:
    """Convert whatever the user gave as `backend` to a map, which may have just one."""
    if isinstance(backend, BackendMap):
        return backend
    if isinstance(backend, Mapping):  # Only here can a member be an object.
        check_globs(backend, UNNAMED)
        members = {
            glob: member if hasattr(member, "pack") else parse_member(glob, member, UNNAMED)
            for glob, member in backend.items()
        }
        return _build_members(members, UNNAMED, "auto", must_run=True)
    if is_map(backend):
        return build_backend_map(read_spec(backend), must_run=True)
    return BackendMap.uniform(as_backend(backend))


def build_backend_map(spec: Spec, engine: str = "auto", must_run: bool = False) -> BackendMap:
    """Build a spec's backends, on `engine` unless they name one.

    With `must_run`, refuse a member of a map that no device of this machine can run.
    """
    if isinstance(spec, BackendSpec):
        return BackendMap.uniform(build_backend(spec, engine))
    check_choice("engine", spec.options.get("engine", "auto"), ENGINE_NAMES)
    return _build_members(spec.members, spec.source, engine, must_run)


def backend_names() -> list[str]:
    """Return the built-in names, and then the plug-ins', which cannot override those."""
    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - BUILT_IN.keys())]


def _build_members(
    members: Mapping[str, Any], source: str, engine: str, must_run: bool
) -> BackendMap:
    """Build one `Backend` for all globs with the same member, so that they share their casts."""
    built: dict[BackendSpec | int, Backend] = {}
    by_glob = {}
    for glob, member in members.items():
        key = member if isinstance(member, BackendSpec) else id(member)
        if key not in built:
            try:
                if isinstance(member, BackendSpec):
                    backend = build_backend(member, engine)
                    built[key] = _require_available(backend) if must_run else backend
                else:
                    built[key] = as_backend(member)
            except (InputError, UnavailableError) as error:
                raise type(error)(f"{source}, at {glob!r}: {error}") from error
        by_glob[glob] = built[key]
    return BackendMap(by_glob, source)


def _refuse_map(backend: Any) -> None:
    if is_map(backend) or isinstance(backend, BackendMap):
        raise InputError(
            "This takes one backend, such as 'int8', and not a map of them. A map is for a whole "
            "model: give it to rotate or load_rotary."
        )


def plain_options(backend: Backend) -> dict[str, Any]:
    """Return the scalar options that may affect the quantized tensors. The engine never does."""
    values = vars(_unwrap_plugin(backend)).items()
    return {k: v for k, v in values if k != "engine" and isinstance(v, int | float | str)}


def default_options(backend: Backend) -> dict[str, Any]:
    """Return the default of each of the backend's `plain_options`."""
    parameters = inspect.signature(type(_unwrap_plugin(backend)).__init__).parameters
    return {name: parameters[name].default for name in plain_options(backend) if name in parameters}


def with_saved_options(backend: Backend, saved: Mapping[str, Any]) -> Backend:
    """Restore the saved value of each option that the user left to a default which has changed."""
    names = vars(backend).get("unchosen", ()) if saved["backend"] == backend.name else ()
    changes = {name: saved[name] for name in names if saved[name] != getattr(backend, name)}
    return dataclasses.replace(backend, **changes) if changes else backend


def _unwrap_plugin(backend: Backend) -> Any:
    return backend.inner if isinstance(backend, Plugin) else backend


def survey_backends() -> list[dict[str, Any]]:
    """Describe each backend: whether it runs on this machine, and on which engines."""
    return [_survey_backend(name) for name in backend_names()]


def runnable_backends(
    names: Sequence[str], engine: str, device: torch.device, log: Callable[[str], None]
) -> list[str]:
    """Return the backends that can run on `device`, and log why each of the others cannot."""
    available = []
    for name in names:
        try:
            build_backend(name, engine).require(device)
            available.append(name)
        except UnavailableError as error:
            log(f"Leaving out {name}. {error}")
    return available


def _survey_backend(name: str) -> dict[str, Any]:
    device = default_device()
    row = {"backend": name, "engine": None, "status": "unavailable", "detail": ""}
    extras: dict[str, Any] = {"engines": [], "unavailable": {}, "options": {}}
    try:
        backend = build_backend(name)
        reasons = {engine: backend.unavailable_reason(engine, device) for engine in backend.engines}
        extras["engines"] = [engine for engine, reason in reasons.items() if not reason]
        extras["unavailable"] = {engine: reason for engine, reason in reasons.items() if reason}
        if not isinstance(backend, Plugin):
            extras["options"] = plain_options(backend)
        row.update(
            engine=backend.engine_on(device), status="ok", detail=backend.caveat(device) or ""
        )
    except UnavailableError as error:
        row["detail"] = str(error)
    return {**row, **extras}
