"""A backend's options as plain values, for built-in formats and plug-ins alike."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.plugin import Plugin


def plain_options(backend: Backend) -> dict[str, Any]:
    """All that may change what it packs. The engine never does."""
    values = vars(_configured(backend)).items()
    return {k: v for k, v in values if k != "engine" and isinstance(v, int | float | str)}


def default_options(backend: Backend) -> dict[str, Any]:
    """What each of those is when it is not given."""
    parameters = inspect.signature(type(_configured(backend)).__init__).parameters
    return {name: parameters[name].default for name in plain_options(backend) if name in parameters}


def as_saved(backend: Backend, saved: Mapping[str, Any]) -> Backend:
    """With the saved value of each option that the user left to a default which has changed."""
    names = vars(backend).get("unchosen", ()) if saved["backend"] == backend.name else ()
    changes = {name: saved[name] for name in names if saved[name] != getattr(backend, name)}
    return dataclasses.replace(backend, **changes) if changes else backend


def _configured(backend: Backend) -> Any:
    return backend.inner if isinstance(backend, Plugin) else backend
