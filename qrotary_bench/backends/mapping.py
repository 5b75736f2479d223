"""Matching a backend map's globs to a model's matrices, and explaining one that does not fit."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, KeysView, Mapping, Sequence
from typing import NamedTuple

import torch

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.spec import UNNAMED
from qrotary_bench.errors import InputError

_ESCAPED = re.compile(r"\[([*?[])\]")
_WILDCARD = re.compile(r"[*?[]")


class ModelNames(NamedTuple):
    """A model's Parameters, each under the first of its names."""

    aliases: Mapping[str, Sequence[str]]  # All the names of each: a tied one has several.
    dense_reasons: Mapping[str, str]  # Why each of these is never quantized.


class GlobList:
    """Globs in order. Those with no wildcard go into a dict, because a map may list thousands."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._globs = list(globs)
        self._exact: dict[str, int] = {}
        self._patterns: list[tuple[int, re.Pattern[str]]] = []
        for index, glob in enumerate(self._globs):
            if _WILDCARD.search(_ESCAPED.sub("", glob)):
                self._patterns.append((index, re.compile(fnmatch.translate(glob))))
            else:
                self._exact.setdefault(_ESCAPED.sub(r"\1", glob), index)

    def first_match(self, aliases: Sequence[str]) -> str | None:
        """Return the first glob that matches a name of a Parameter, or of its module."""
        names, no_match = _with_modules(aliases), len(self._globs)
        best = min(self._exact.get(name, no_match) for name in names)
        for index, pattern in self._patterns:
            if index > best or any(map(pattern.match, names)):
                best = min(best, index)
                break
        return self._globs[best] if best < no_match else None

    def assign(self, model: ModelNames, source: str, dense: Collection[str]) -> dict[str, str]:
        """Return the glob of each quantized matrix. Every glob but a final `*` must be used.

        The globs in `dense` quantize nothing, so they may match only tensors that stay unquantized.
        """
        first = {name: self.first_match(aliases) for name, aliases in model.aliases.items()}
        quantized = [name for name in first if name not in model.dense_reasons]
        assigned = {name: glob for name in quantized if (glob := first[name])}
        used = set(assigned.values())
        spare = {glob for glob in first.values() if glob and glob in dense} - used
        used |= {g for g in spare if _matched_names(g, model) <= model.dense_reasons.keys()}
        for glob in self._globs[: -1 if self._globs[-1] == "*" else None]:
            if glob not in used:
                reason = _explain_unused(glob, model, first)
                raise InputError(f"{source} has the glob {glob!r}, {reason}")
        if left := [name for name in quantized if name not in assigned]:
            more = f" and {len(left) - 1:,} more" * (len(left) > 1)
            raise InputError(
                f"{source} gives no backend for {left[0]}{more}. End it with the glob '*', which "
                "matches all the rest."
            )
        return assigned


def _with_modules(aliases: Sequence[str]) -> list[str]:
    return [*aliases, *(name.rpartition(".")[0] for name in aliases if "." in name)]


def _matched_names(glob: str, model: ModelNames) -> KeysView[str]:
    globs = GlobList([glob])
    return {name: None for name, names in model.aliases.items() if globs.first_match(names)}.keys()


def _explain_unused(glob: str, model: ModelNames, first: Mapping[str, str | None]) -> str:
    matched = list(_matched_names(glob, model))
    if name := next((name for name in matched if name not in model.dense_reasons), None):
        return (
            f"which never applies: earlier globs take all that it matches, as {first[name]!r} "
            f"takes {', tied to '.join(model.aliases[name][:2])}. Move it up, or remove it."
        )
    if matched:
        reason = model.dense_reasons[matched[0]]
        remedy = ", or set embeddings to packed if that is the embedding or the head"
        return (
            f"which matches nothing that is quantized: {matched[0]} stays dense ({reason}). "
            f"Remove the glob{remedy * (reason == 'outside the blocks')}."
        )
    return f"which matches no matrix. {_suggest_glob(glob, model)}"


def _suggest_glob(glob: str, model: ModelNames) -> str:
    names = [name for name in model.aliases if name not in model.dense_reasons] or [*model.aliases]
    for wider in (glob.strip(), f"*.{glob}", f"{glob}.*", f"*.{glob}.*"):
        if _matched_names(wider, model):
            return f"Did you mean {wider!r}?"
    endings = [f"*.{name.removesuffix('.weight').rpartition('.')[2]}" for name in names]
    if nearest := difflib.get_close_matches(glob, [*dict.fromkeys(endings), *names], 1):
        return f"Did you mean {nearest[0]!r}?"
    return f"A glob matches a whole name, such as {names[0]}."


class BackendMap:
    """Backends by glob, of which a matrix takes the first match. `source` names it in errors."""

    def __init__(self, by_glob: Mapping[str, Backend], source: str = UNNAMED) -> None:
        self._by_glob, self._source = dict(by_glob), source
        self._globs = GlobList(self._by_glob)

    @classmethod
    def uniform(cls, backend: Backend) -> "BackendMap":
        return cls({"*": backend})

    def __iter__(self) -> Iterator[Backend]:
        """Yield each backend once, however many globs have it."""
        return iter({id(backend): backend for backend in self._by_glob.values()}.values())

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(backend.name for backend in self))

    def for_matrix(self, name: str, *tied_to: str) -> Backend:
        glob = self._globs.first_match([name, *tied_to])
        if glob is None:
            raise InputError(f"No backend is given for {name}. Add the glob '*' with one.")
        return self._by_glob[glob]

    def assign_globs(self, model: ModelNames) -> dict[str, str]:
        """Return each quantized matrix's glob. Raise if a matrix has none, or a glob is unused."""
        dense = {glob for glob, backend in self._by_glob.items() if backend.lossless}
        return self._globs.assign(model, self._source, dense)

    def restricted_to(self, globs: Iterable[str]) -> "BackendMap":
        """Keep only `globs`, so that an unused backend is neither reported nor calibrated."""
        kept = set(globs)
        by_glob = {glob: backend for glob, backend in self._by_glob.items() if glob in kept}
        return BackendMap(by_glob, self._source) if by_glob else self

    def engine_on(self, device: torch.device) -> str:
        return "+".join(sorted({backend.engine_on(device) for backend in self}))

    def first_calibrating(self) -> Backend | None:
        """Return the first backend that needs calibration data, if any."""
        return next((backend for backend in self if backend.calibrates), None)
