"""Which backend packs which matrix."""

import fnmatch
from collections.abc import Iterator, Mapping

import torch

from qrotary_bench.backends.base import Backend
from qrotary_bench.errors import InputError


class BackendMap:
    """Globs over the matrices' names, each with its backend. The first that matches decides."""

    def __init__(self, by_glob: Mapping[str, Backend]) -> None:
        self._by_glob = dict(by_glob)

    @classmethod
    def uniform(cls, backend: Backend) -> "BackendMap":
        return cls({"*": backend})

    def __iter__(self) -> Iterator[Backend]:
        return iter(self._by_glob.values())

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(backend.name for backend in self))

    def for_matrix(self, name: str) -> Backend:
        for glob, backend in self._by_glob.items():
            if fnmatch.fnmatchcase(name, glob):
                return backend
        raise InputError(f"No backend is given for {name}. Add the glob '*' with one.")

    def engine_on(self, device: torch.device) -> str:
        return "+".join(dict.fromkeys(backend.engine_on(device) for backend in self))

    def calibrating(self) -> Backend | None:
        """The first that needs calibration data."""
        return next((backend for backend in self if backend.calibrates), None)
