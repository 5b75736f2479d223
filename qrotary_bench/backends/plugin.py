"""A third party's class, seen through the interface."""

import dataclasses
import functools
import inspect
from importlib.metadata import EntryPoint
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines.base import Engine
from qrotary_bench.backends.engines.emulated import PLAIN_TORCH
from qrotary_bench.backends.engines.order import ENGINE_NAMES
from qrotary_bench.backends.packed import Packed, Shape, checked
from qrotary_bench.errors import InputError, UnavailableError, check_choice, one_line


class _Label(Engine):
    """A plug-in does its own work. Its `engine` is a name for reports, and selects none of ours."""

    def __init__(self, name: str) -> None:
        self.name = name

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        return PLAIN_TORCH if self.name == "emulated" else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plugin(Backend):
    """Wraps any object with `pack` and `unpack`; `docs/writing-a-backend.md` has the rest."""

    opaque = True

    inner: Any
    label: str

    def __post_init__(self) -> None:
        super().__post_init__()
        for method in ("pack", "unpack"):
            if not callable(getattr(self.inner, method, None)):
                raise InputError(
                    f"A backend is a name or an object with pack and unpack, and "
                    f"{type(self.inner).__name__} has no {method}."
                )
        vars(self).update(name=self.label, calibrates=hasattr(self.inner, "pack_calibrated"))

    @functools.cached_property
    def candidates(self) -> dict[str, Engine]:
        label = getattr(self.inner, "engine", "emulated")
        return {label: _Label(label)}

    def pack(self, weight: Tensor) -> Packed:
        return self._plain(self.inner.pack(checked(weight)))

    def pack_calibrated(self, weight: Tensor, hessian: Tensor | None) -> Packed:
        if hessian is None or not self.calibrates:
            return self.pack(weight)
        return self._plain(self.inner.pack_calibrated(checked(weight), hessian))

    def unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        return self.inner.unpack(packed, torch.Size(shape), dtype)

    def linear(
        self, x: Any, packed: Packed, shape: Shape, bias: Tensor | None, scaling: Any = None
    ) -> Tensor:
        if hasattr(self.inner, "linear"):
            return self.inner.linear(x, packed, torch.Size(shape), bias)
        return torch.nn.functional.linear(x, self.unpack(packed, shape, x.dtype), bias)

    def input_grad(self, grad: Tensor, packed: Packed, shape: Shape, scaling: Any = None) -> Tensor:
        if hasattr(self.inner, "input_grad"):
            return self.inner.input_grad(grad, packed, torch.Size(shape))
        return grad @ self.unpack(packed, shape, grad.dtype)

    def _plain(self, packed: Any) -> Packed:
        if not isinstance(packed, tuple | list) or {type(t) for t in packed} != {Tensor}:
            raise InputError(
                f"{self.name}'s pack must return a tuple of plain tensors, so that their bytes can "
                f"be counted and moved. It returned {type(packed).__name__}."
            )
        return tuple(packed)


def load_plugin(entry: EntryPoint, options: dict[str, Any]) -> Plugin:
    options = dict(options)
    engine = options.pop("engine")
    check_choice("engine", engine, ENGINE_NAMES)
    try:
        cls = entry.load()
        accepted = inspect.signature(cls).parameters
    except (Exception, SystemExit) as error:
        raise _broken(entry, error) from error
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in accepted.values()):
        for key in options:
            check_choice(f"{entry.name} option", key, list(accepted))
    try:
        return Plugin(inner=cls(**options), label=entry.name, engine=engine)
    except Exception as error:
        if options and isinstance(error, ValueError):
            raise InputError(f"{entry.name} refused its options: {error}") from error
        raise _broken(entry, error) from error


def _broken(entry: EntryPoint, error: BaseException) -> UnavailableError:
    return UnavailableError(
        f"The plug-in {entry.name} ({entry.value}) failed to load: {one_line(error)}. "
        "Repair or uninstall its package."
    )
