"""Which backend packs which matrix."""

from collections.abc import Iterable, Iterator, Mapping

import torch

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.maps.entries import UNNAMED
from qrotary_bench.backends.maps.globs import GlobList, ModelNames
from qrotary_bench.errors import InputError


class BackendMap:
    """Globs over the matrices' names, each with its backend. The first that matches decides.

    `source` is what a message calls it.
    """

    def __init__(self, by_glob: Mapping[str, Backend], source: str = UNNAMED) -> None:
        self._by_glob, self._source = dict(by_glob), source
        self._globs = GlobList(self._by_glob)

    @classmethod
    def uniform(cls, backend: Backend) -> "BackendMap":
        return cls({"*": backend})

    def __iter__(self) -> Iterator[Backend]:
        """Each backend once, however many globs have it."""
        return iter({id(backend): backend for backend in self._by_glob.values()}.values())

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(backend.name for backend in self))

    def for_matrix(self, name: str, *tied_to: str) -> Backend:
        glob = self._globs.first([name, *tied_to])
        if glob is None:
            raise InputError(f"No backend is given for {name}. Add the glob '*' with one.")
        return self._by_glob[glob]

    def deciding_globs(self, model: ModelNames) -> dict[str, str]:
        """By the name of each packed matrix. Raises if a matrix has none, or a glob is idle."""
        dense = {glob for glob, backend in self._by_glob.items() if backend.lossless}
        return self._globs.decide(model, self._source, dense)

    def narrowed_to(self, globs: Iterable[str]) -> "BackendMap":
        """So that a backend that packs nothing is not reported, nor asked to calibrate."""
        kept = set(globs)
        by_glob = {glob: backend for glob, backend in self._by_glob.items() if glob in kept}
        return BackendMap(by_glob, self._source) if by_glob else self

    def engine_on(self, device: torch.device) -> str:
        return "+".join(sorted({backend.engine_on(device) for backend in self}))

    def calibrating(self) -> Backend | None:
        """The first that needs calibration data."""
        return next((backend for backend in self if backend.calibrates), None)
