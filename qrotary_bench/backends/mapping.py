"""Which backend of a map quantizes which matrix."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, KeysView, Mapping, Sequence
from typing import NamedTuple

import torch

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.spec import (
    UNNAMED,
)
from qrotary_bench.errors import InputError

# Which glob decides each matrix, and why a map does not fit a model.

_ESCAPED = re.compile(r"\[([*?[])\]")
_WILD = re.compile(r"[*?[]")


class ModelNames(NamedTuple):
    """A model's Parameters, each under the first of its names."""

    aliases: Mapping[str, Sequence[str]]  # All the names of each: a tied one has several.
    unpacked: Mapping[str, str]  # Why each of these is not packed.


class GlobList:
    """Exact names are looked up and not matched, because a plan may list thousands."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._globs = list(globs)
        self._exact: dict[str, int] = {}
        self._wild: list[tuple[int, re.Pattern[str]]] = []
        for place, glob in enumerate(self._globs):
            if _WILD.search(_ESCAPED.sub("", glob)):
                self._wild.append((place, re.compile(fnmatch.translate(glob))))
            else:
                self._exact.setdefault(_ESCAPED.sub(r"\1", glob), place)

    def first(self, aliases: Sequence[str]) -> str | None:
        """The first glob that matches one of a Parameter's names, or the module that holds it."""
        names, none = _with_modules(aliases), len(self._globs)
        best = min(self._exact.get(name, none) for name in names)
        for place, pattern in self._wild:
            if place > best or any(map(pattern.match, names)):
                best = min(best, place)
                break
        return self._globs[best] if best < none else None

    def decide(self, model: ModelNames, source: str, dense: Collection[str]) -> dict[str, str]:
        """The glob of each packed matrix. Every glob must count, but for a last `*`.

        One in `dense` asks for no packing, so it may match only what is never packed.
        """
        found = {name: self.first(aliases) for name, aliases in model.aliases.items()}
        decided = {name: g for name, g in found.items() if g and name not in model.unpacked}
        used = set(decided.values())
        idle = {glob for glob in found.values() if glob and glob in dense} - used
        used |= {glob for glob in idle if _matched(glob, model) <= model.unpacked.keys()}
        for glob in self._globs[: -1 if self._globs[-1] == "*" else None]:
            if glob not in used:
                raise InputError(f"{source} has the glob {glob!r}, {_why(glob, model, found)}")
        if left := [name for name in found if name not in decided and name not in model.unpacked]:
            more = f" and {len(left) - 1:,} more" * (len(left) > 1)
            raise InputError(
                f"{source} gives no backend for {left[0]}{more}. End it with the glob '*', for "
                "all that are left."
            )
        return decided


def _with_modules(aliases: Sequence[str]) -> list[str]:
    return [*aliases, *(name.rpartition(".")[0] for name in aliases if "." in name)]


def _matched(glob: str, model: ModelNames) -> KeysView[str]:
    alone = GlobList([glob])
    return {name: None for name, aliases in model.aliases.items() if alone.first(aliases)}.keys()


def _why(glob: str, model: ModelNames, found: Mapping[str, str | None]) -> str:
    matched = list(_matched(glob, model))
    if packed := [name for name in matched if name not in model.unpacked]:
        return (
            f"which never decides: earlier globs take all that it matches, as {found[packed[0]]!r} "
            f"takes {', tied to '.join(model.aliases[packed[0]][:2])}. Move it up, or remove it."
        )
    if matched:
        reason = model.unpacked[matched[0]]
        packable = ", or set embeddings to packed if that is the embedding or the head"
        return (
            f"which matches nothing that is packed: {matched[0]} stays dense ({reason}). Remove "
            f"the glob{packable * (reason == 'outside the blocks')}."
        )
    return f"which matches no matrix. {_hint(glob, model)}"


def _hint(glob: str, model: ModelNames) -> str:
    packed = [name for name in model.aliases if name not in model.unpacked] or list(model.aliases)
    for wider in (glob.strip(), f"*.{glob}", f"{glob}.*", f"*.{glob}.*"):
        if _matched(wider, model):
            return f"Did you mean {wider!r}?"
    endings = [f"*.{name.removesuffix('.weight').rpartition('.')[2]}" for name in packed]
    if nearest := difflib.get_close_matches(glob, [*dict.fromkeys(endings), *packed], 1):
        return f"Did you mean {nearest[0]!r}?"
    return f"A glob matches a whole name, such as {packed[0]}."


# Which backend packs which matrix.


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
