"""Which blocks are active, rotation by rotation. Blocks are indices, lowest first."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qrotary_bench.errors import InputError
from qrotary_bench.rotary.settings import RotationSettings

Group = tuple[int, ...]
Idle = frozenset[int]  # Blocks that the inputs do not reach. Never all of them.


class Position(NamedTuple):
    active: Group  # Oldest first.
    waiting: tuple[Group, ...]  # What has yet to enter in this lap.
    laps: int  # Orders drawn so far.
    visits: int  # Visits that have ended. A pass is one per block.


class Schedule:
    """Full churn swaps whole groups. Less slides a window around the blocks, as on a ring.

    It has its own random generator, so the order never depends on what the model draws.
    """

    def __init__(self, sizes: Sequence[int], settings: RotationSettings) -> None:
        self.sizes, self.settings = list(sizes), settings
        self._costs = self.sizes if settings.active_params else [1] * len(sizes)
        self._budget = settings.active_params or settings.most_blocks
        if max(self._costs) > self._budget:
            raise InputError(
                f"active_params={self._budget:,} is less than the largest block, which has "
                f"{max(self._costs):,} parameters. Raise it to at least that."
            )
        if not settings.active_params and self._budget > len(sizes):
            raise InputError(
                f"active_blocks={self._budget} is more than the model's {len(sizes)} blocks. "
                f"Use {len(sizes)} or fewer."
            )
        self._sliding: dict[Idle, bool] = {}

    def first(self, idle: Idle = frozenset()) -> Position:
        return self.after(Position((), (), 0, 0), idle)

    def after(self, position: Position, idle: Idle = frozenset()) -> Position:
        """`idle` blocks wait at the end of the lap, and are passed over if they still are then."""
        before, waiting, laps, visits = position
        slides, waiting = self._slides(idle), self._idle_last(waiting, idle)
        active = before[self._leaving(len(before)) :] if slides else ()
        active, entered = tuple(block for block in active if block not in idle), 0
        while not entered or slides:
            if not waiting or waiting[0][0] in idle:
                visits += sum(map(len, waiting))
                waiting, laps = self._lap(laps, active or before, idle), laps + 1
            if not self._fits(active + waiting[0]) or not set(active).isdisjoint(waiting[0]):
                if entered:
                    break
                active = active[1:]
                continue
            active, entered, waiting = active + waiting[0], entered + len(waiting[0]), waiting[1:]
        return Position(active, waiting, laps, visits + len(before) + entered - len(active))

    def passes(self, position: Position) -> int:
        """Whole passes behind this position."""
        return position.visits // len(self.sizes)

    def positions(self, at_least: int = 0) -> Iterator[Position]:
        """The positions of the first pass, and more if need be."""
        position, count = self.first(), 0
        while count < at_least or not self.passes(position):
            yield position
            position, count = self.after(position), count + 1

    def too_short(self, steps: int) -> str | None:
        """Why some blocks would not train in a run of so many steps, and the remedy."""
        position, visits, interval = self.first(), 1, self.settings.interval
        seen = set(position.active)
        while len(seen) < len(self.sizes):
            position, visits = self.after(position), visits + 1
            seen.update(position.active)
        if steps > (visits - 1) * interval:
            return None
        remedy = f"an interval of {steps // visits}" if steps >= visits else "more steps"
        return (
            f"In {steps} steps some blocks would never train: reaching all takes {visits} visits "
            f"of {interval} steps. Use {remedy}, or more active blocks."
        )

    def heaviest(self, at_least: int = 0) -> list[Group]:
        """The active sets that may need the most memory: the deepest, and the largest."""
        sets = {tuple(sorted(position.active)) for position in self.positions(at_least)}
        size = {group: sum(self.sizes[block] for block in group) for group in sets}
        deepest = min(sets, key=lambda group: (group[0], -size[group], group))
        largest = min(sets, key=lambda group: (-size[group], group))
        return sorted({deepest, largest})

    def _slides(self, idle: Idle) -> bool:
        if idle not in self._sliding:
            groups = self._groups([block for block in range(len(self.sizes)) if block not in idle])
            widest = max(map(len, groups))
            self._sliding[idle] = len(groups) > 1 and self._leaving(widest) < widest
        return self._sliding[idle]

    def _idle_last(self, waiting: tuple[Group, ...], idle: Idle) -> tuple[Group, ...]:
        live = (tuple(block for block in group if block not in idle) for group in waiting)
        rest = (tuple(block for block in group if block in idle) for group in waiting)
        return tuple(filter(None, (*live, *rest))) if idle else waiting

    def _lap(self, lap: int, recent: Group, idle: Idle) -> tuple[Group, ...]:
        order, slides = self.settings.order, self._slides(idle)
        blocks, rest = [b for b in range(len(self.sizes)) if b not in idle], sorted(idle)
        recent = tuple(block for block in recent if block not in idle)
        generator = random.Random(f"{self.settings.seed}:{lap}")
        if order == "descending":
            blocks.reverse()
        elif order == "random":
            generator.shuffle(blocks)
            # What is active now goes last, oldest first, so that a rotation always moves on.
            blocks = [block for block in blocks if block not in recent] + list(recent)
        elif order == "shuffled" and slides:
            generator = random.Random(self.settings.seed)
            start, direction = generator.randrange(len(blocks)), generator.choice((1, -1))
            blocks = [blocks[(start + direction * i) % len(blocks)] for i in range(len(blocks))]
        if slides:
            return tuple((block,) for block in blocks + rest)
        groups = self._groups(blocks)
        if order == "shuffled":
            generator.shuffle(groups)
            if groups[0] == recent:
                groups.reverse()
        return (*groups, *filter(None, self._groups(rest)))

    def _groups(self, blocks: Sequence[int]) -> list[Group]:
        groups: list[Group] = [()]
        for block in blocks:
            if not self._fits((*groups[-1], block)):
                groups.append(())
            groups[-1] += (block,)
        return groups

    def _fits(self, blocks: Group) -> bool:
        return sum(self._costs[block] for block in blocks) <= self._budget

    def _leaving(self, active: int) -> int:
        return max(1, int(self.settings.churn * active + 0.5))


class _NoRotation(Schedule):
    """One position, at which no block is active."""

    def __init__(self, sizes: Sequence[int], settings: RotationSettings) -> None:
        self.sizes, self.settings = list(sizes), settings

    def after(self, position: Position, idle: Idle = frozenset()) -> Position:
        return position

    def positions(self, at_least: int = 0) -> Iterator[Position]:
        return iter([self.first()] * max(1, at_least))

    def too_short(self, steps: int) -> str | None:
        return None

    def heaviest(self, at_least: int = 0) -> list[Group]:
        return [()]


def make_schedule(sizes: Sequence[int], settings: RotationSettings) -> Schedule:
    return (Schedule if settings.rotates else _NoRotation)(sizes, settings)
