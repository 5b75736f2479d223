"""The options of a rotation, and the order of active blocks that they give. It needs no torch."""

import dataclasses
import enum
import math
import os
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qrotary_bench.errors import InputError, check_choice, check_count
from qrotary_bench.options import option

# The options of a rotation, checked. This module does not import torch.

ORDERS = ("shuffled", "ascending", "descending", "random")
MASTERS = ("auto", "host", "disk", "none")
EMBEDDINGS = ("dense", "packed", "rotate")
ACTIVE_PRECISIONS = ("full", "fp8")

ADAPTER_LR = 5e-4


Globs = str | Sequence[str]


class TrainingMode(enum.Enum):
    """What trains: the blocks in rotation, LoRA adapters, or both."""

    ROTATION = enum.auto()
    LORA = enum.auto()
    BOTH = enum.auto()

    @property
    def rotates(self) -> bool:
        return self is not TrainingMode.LORA

    @property
    def needs_masters(self) -> bool:
        """Whether the base weights change. If not, the original checkpoint keeps them exact."""
        return self.rotates

    @property
    def lr_is_for_adapters(self) -> bool:
        """Whether `lr` is the adapters' learning rate, and not the blocks'."""
        return self is TrainingMode.LORA

    @property
    def has_two_lrs(self) -> bool:
        """Whether the blocks train at `lr`, and the adapters at `adapter_lr`."""
        return self is TrainingMode.BOTH


def adapter_rate(block_rate: float) -> float:
    """The adapters' learning rate beside blocks that train at `block_rate`, unless one is given.

    It is ten times that, as between the two defaults, up to LoRA's usual rate. It is never lower
    than the blocks'.
    """
    return min(float(f"{10 * block_rate:.12g}"), max(ADAPTER_LR, block_rate))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotationOptions:
    """Those that the commands have too. They choose a missing budget or interval for the run."""

    active_blocks: int | None = option(
        None, "Blocks that train at once; 0 for adapters alone. Default: a tenth.", minimum=0
    )
    active_params: int | None = option(
        None, "Instead, a ceiling on their parameters, such as 300M."
    )
    interval: int | None = option(None, "Steps between rotations. Default: --steps makes a pass.")
    order: str = option("shuffled", "The order of the visits.", choices=ORDERS)
    churn: float = option(1.0, "The share of the active blocks that a rotation replaces.")
    master: str = option("auto", "Where the exact weights are kept.", choices=MASTERS)
    embeddings: str = option(
        "dense", "How the embedding and the head are held.", choices=EMBEDDINGS
    )
    active_precision: str = option(
        "full", "The active layers' arithmetic.", choices=ACTIVE_PRECISIONS
    )
    skip: tuple[str, ...] = option((), "Globs of modules to leave unpacked.")
    adapter_rank: int | None = option(
        None, "Put adapters of this rank on the packed linears.", minimum=0, maximum=2**14
    )
    adapter_lr: float | None = option(
        None,
        f"The adapters' rate. Default: ten times --lr, up to {ADAPTER_LR:g}; or with no active "
        "block, --lr.",
    )

    @property
    def mode(self) -> TrainingMode:
        if self.active_blocks == 0:
            return TrainingMode.LORA
        return TrainingMode.BOTH if self.adapter_rank else TrainingMode.ROTATION

    @property
    def copies_masters(self) -> bool:
        """Whether a model that is loaded from a checkpoint gets master weights of its own."""
        return self.mode.needs_masters or self.master == "host"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotationSettings(RotationOptions):
    """`rotate` documents each field."""

    interval: int = 50
    seed: int = 0
    master_dir: str | os.PathLike[str] | None = None
    blocks: Globs = ()
    train: Globs = ()

    @property
    def most_blocks(self) -> int:
        """The budget, unless it is `active_params`."""
        return 1 if self.active_blocks is None else self.active_blocks

    def __post_init__(self) -> None:
        if self.active_blocks is not None and self.active_params is not None:
            raise InputError("Give a budget as active_blocks or as active_params, not both.")
        if isinstance(self.active_params, float) and self.active_params.is_integer():
            object.__setattr__(self, "active_params", int(self.active_params))
        for name, least in (("active_blocks", 0), ("active_params", 1), ("adapter_rank", 0)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), minimum=least)
        self._check_adapters()
        check_count("interval", self.interval)
        check_count("seed", self.seed, minimum=0)
        check_choice("order", self.order, ORDERS)
        check_choice("master", self.master, MASTERS)
        check_choice("embeddings", self.embeddings, EMBEDDINGS)
        check_choice("active_precision", self.active_precision, ACTIVE_PRECISIONS)
        if not isinstance(self.churn, int | float) or not 0 < self.churn <= 1:
            raise InputError(
                "churn is the share of the active blocks replaced at each rotation: above 0 and "
                f"at most 1, not {self.churn!r}."
            )
        for name in ("blocks", "skip", "train"):
            globs = getattr(self, name) or ()
            object.__setattr__(self, name, (globs,) if isinstance(globs, str) else tuple(globs))

    def _check_adapters(self) -> None:
        rate = self.adapter_lr
        if rate is not None and not (isinstance(rate, int | float) and 0 < rate < math.inf):
            raise InputError(f"adapter_lr must be a number above 0, not {rate!r}.")
        if rate and not self.adapter_rank:
            raise InputError("adapter_lr is the rate of adapters. Give an adapter_rank too.")
        if not self.mode.rotates and not self.adapter_rank:
            raise InputError(
                "With active_blocks=0 only adapters train. Give an adapter_rank, such as 16, or "
                "active_blocks of at least 1."
            )
        if not self.mode.rotates and (
            self.embeddings == "rotate" or self.active_precision != "full"
        ):
            asked = "embeddings=rotate" if self.embeddings == "rotate" else "active_precision=fp8"
            raise InputError(f"{asked} needs an active block. Drop it, or active_blocks=0.")


# Which blocks are active, rotation by rotation. Blocks are indices, lowest first.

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
    return (Schedule if settings.mode.rotates else _NoRotation)(sizes, settings)
