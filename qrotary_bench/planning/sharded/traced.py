"""One rank of a sharded run, for a trace. The other ranks are imagined."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.machine.processes.ranks import Ranks
from qrotary_bench.planning.trace import (
    Nowhere,
    Shares,
    StandIns,
    Unread,
    note_gathered,
    stand_in_rotation,
)
from qrotary_bench.rotary.schedule import Group
from qrotary_bench.rotary.sharding.bundle import Bundle, TensorSpec
from qrotary_bench.rotary.sharding.model import ShardedModel
from qrotary_bench.rotary.weights.weight import RotaryWeight
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.methods.sharded import ShardedMethod
from qrotary_bench.training.settings import StepSettings


class RankAt(NamedTuple):
    """A rank, and the active sets to trace it at."""

    shares: Shares
    rank: int
    ranks: int
    sets: tuple[Group, ...]

    def traced(self, settings: StepSettings, model: Any, stand_in: StandIns) -> Method:
        backends, rotation = stand_in_rotation(settings, self.shares, stand_in)
        ranks = _ImaginedRanks(self.rank, self.ranks)
        rotary = _TracedModel(model, backends, rotation, ranks, Nowhere(settings.master))
        method = _TracedMethod(rotary, Unread(model), None)
        method.sets = list(self.sets)
        return method


class _ImaginedRanks(Ranks):
    """They agree with this one, and send nothing."""

    def __init__(self, rank: int, count: int) -> None:
        self.rank, self.count, self.device = rank, count, torch.device("cpu")

    def sum(self, *values: float) -> list[float]:
        return list(values)

    def highest(self, *values: float) -> list[float]:
        return list(values)

    def gathered(self, own: Any) -> list[Any]:
        return [own]

    def add_at(self, rank: int, values: Tensor) -> None:
        pass

    def start_broadcasts(self, by_source: Mapping[int, Tensor]) -> Callable[[], None]:
        return lambda: None


class _TracedModel(ShardedModel):
    def exchange(self, weights: Sequence[RotaryWeight]) -> dict[str, Any]:
        token = TensorSpec(torch.uint8, (), ())
        return {w.name: ([[token]] * len(w.shapes), w.survival) for w in weights}

    def buffer_for(self, bundle: Bundle) -> Tensor:
        buffer = super().buffer_for(bundle)
        note_gathered(buffer, [(entry.weight, entry.frozen) for entry in bundle.entries])
        return buffer


class _TracedMethod(ShardedMethod):
    sets: list[Group]

    def _heaviest(self, at_least: int) -> list[Group]:
        return self.sets
