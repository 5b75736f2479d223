"""Whether a set-up fits every budget, and where its masters go."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from qrotary_bench.planning.budgets.limits import Limits, Need
from qrotary_bench.planning.planner import Planner
from qrotary_bench.planning.runtime import cuda_need
from qrotary_bench.planning.settings import PickSettings

_CLEARLY = 1.05  # In a small model, checkpointing or packing may add a little.


class Candidate(NamedTuple):
    backend: str
    settings: PickSettings


class Fitted(NamedTuple):
    settings: PickSettings  # With the masters' place.
    row: dict[str, Any]
    need: Need
    excess: dict[str, int]  # Empty if it fits.


class Fitter:
    def __init__(self, planner: Planner, limits: Limits) -> None:
        self.planner, self.limits, self.target = planner, limits, planner.target
        self.fitted = functools.cache(self._fit)

    def fits(self, candidate: Candidate, leaner: Candidate) -> bool:
        """A trace takes seconds. So the floor is asked first, and then a set-up that is leaner."""
        if self.floor(candidate) > self._budget():
            return False
        hopeless = self.fitted(leaner).need.device > _CLEARLY * self._budget()
        return not hopeless and not self.fitted(candidate).excess

    def floor(self, candidate: Candidate) -> int:
        """Of the device's need: the weights, and the gradients and state of what trains."""
        planner, settings = self.planner, candidate.settings
        inventory = planner.inventory(settings)
        packed = planner.packed_bytes(planner.shares(*candidate))
        active = sum(sorted(inventory.block_sizes)[: settings.rotation().most_blocks])
        extra = 12 if settings.optimizer == "adamw" else 3
        return self.seen(inventory.dense_bytes + (packed + extra * active) // self.target.ranks)

    def seen(self, tensors: int) -> int:
        """The device's need for so many bytes of tensors."""
        return self.planner.resident(tensors) if self.target.on_cpu else cuda_need(tensors)

    def nearest(self, candidates: Iterable[Candidate]) -> Candidate:
        """The one that lacks the least on the device, and then elsewhere."""

        def lack(candidate: Candidate) -> tuple[int, int, int]:
            _, _, need, excess = self.fitted(candidate)
            return excess.get("device", 0), sum(excess.values()), need.device

        best, *others = sorted(candidates, key=self.floor)
        for other in others:
            hopeless = self.floor(other) >= max(self.fitted(best).need.device, self._budget())
            best = best if hopeless else min(best, other, key=lack)
        return best

    def placed(self, candidate: Candidate, master: str) -> Fitted:
        settings = dataclasses.replace(candidate.settings, master=master)
        row = self.planner.row(candidate.backend, settings)
        need = Need.of(row, self.target)
        return Fitted(settings, row, need, self.limits.excess(need))

    def _fit(self, candidate: Candidate) -> Fitted:
        """The usual place for the masters if there is room, and otherwise the other one."""
        usual = self.placed(candidate, candidate.settings.master)
        if candidate.settings.master != "auto" or not usual.row["master_bytes"]:
            return usual
        other = self.placed(candidate, "host" if self.target.on_cpu else "disk")
        card = self.target.card
        # Of an unknown host, no more is expected than its cards have.
        doubtful = (
            card
            and self.limits.host is None
            and usual.need.host > card.memory_bytes * self.target.ranks
        )
        places = (other, usual) if doubtful else (usual, other)
        return min(places, key=lambda fitted: sum(fitted.excess.values()))

    def _budget(self) -> int:
        return self.limits.device or 0
