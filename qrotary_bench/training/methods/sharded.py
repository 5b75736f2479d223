"""A rotation that is sharded over the ranks, as a `Method`."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from qrotary_bench.machine.processes.ranks import Ranks
from qrotary_bench.rotary.schedule import Group
from qrotary_bench.rotary.sharding.model import ShardedModel
from qrotary_bench.rotary.sharding.owners import heavy_places
from qrotary_bench.training.methods.rotary import RotaryMethod


class ShardedMethod(RotaryMethod):
    rotary: ShardedModel

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.rotary.reducer.sum_on_demand()

    def add_gradients(self, parameters: Sequence[nn.Parameter], ranks: Ranks) -> None:
        self.rotary.reducer.finish()

    def _heaviest(self, at_least: int) -> list[Group]:
        rotary = self.rotary
        places = heavy_places(rotary.plan, rotary.schedule, rotary.ranks.count, at_least)
        return [active for active, _ in places]
