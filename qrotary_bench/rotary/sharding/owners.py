"""Which rank owns each quantized Parameter, with its master weights, gradient and optimizer state.

The unit is a whole Parameter, because quantizing needs one (a per-tensor scale, GPTQ's solver), as
do some optimizers. So the results are those of one process, and a checkpoint suits any world size.
The price is that a rank may hold one Parameter more than an even share.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from qrotary_bench.rotary.plan import Plan
from qrotary_bench.rotary.schedule import Group, Schedule

_ACTIVE_BYTES = 15  # A weight, its gradient and AdamW's moments, beyond about one byte frozen.


class Ownership(NamedTuple):
    owners: dict[nn.Parameter, int]
    # The embedding and the head. They are in use all through a step, so every rank has a copy.
    mirrored: set[nn.Parameter]


def share_out(plan: Plan, count: int) -> Ownership:
    """Assign owners block by block: each Parameter, largest first, to the least loaded rank."""
    modules = [block.module for block in plan.blocks if block.module]
    inside = {inner for module in modules for inner in module.modules()}
    outside = (mount.module for mount in plan.mounts if mount.module not in inside)
    mirrored = {p for module in outside for p in module.parameters() if p in plan.quantized}
    groups = [[p for p in module.parameters() if p not in mirrored] for module in modules]
    owners, loads = dict[nn.Parameter, int](), [0] * count
    for number, group in enumerate([*groups, list(plan.quantized)]):
        # Ties go round-robin, so that a format for one kind of matrix does not load one rank.
        turn = [(number + step) % count for step in range(count)]
        waiting = [p for p in group if p in plan.quantized and p not in owners]
        for parameter in sorted(waiting, key=lambda parameter: -plan.sizes[parameter]):
            owners[parameter] = min(turn, key=loads.__getitem__)
            loads[owners[parameter]] += plan.sizes[parameter]
    return Ownership(owners, mirrored)


def heavy_places(
    plan: Plan, schedule: Schedule, count: int, at_least: int = 0
) -> list[tuple[Group, int]]:
    """Return the active sets that may need the most memory, each with its fullest rank."""
    owners, mirrored = share_out(plan, count)

    def loads(parameters: Iterable[nn.Parameter], factor: int) -> Counter[int]:
        found = Counter[int]()
        for parameter in set(parameters) & (owners.keys() - mirrored):
            found[owners[parameter]] += factor * plan.sizes[parameter]
        return found

    blocks, frozen = [b.parameters for b in plan.blocks if b.parameters], loads(owners, 1)

    def fullest(active: Group) -> tuple[int, int]:
        total = frozen + loads((p for index in active for p in blocks[index]), _ACTIVE_BYTES)
        return max(((nbytes, rank) for rank, nbytes in total.items()), default=(0, 0))

    sets = schedule.heaviest_sets(at_least)
    every = sorted({tuple(sorted(position.active)) for position in schedule.positions(at_least)})
    sets.append(max([*sets, *every], key=lambda active: fullest(active)[0]))
    return [(active, fullest(active)[1]) for active in dict.fromkeys(sets)]
