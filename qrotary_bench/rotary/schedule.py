"""The options of a rotation, and the order of active blocks that they give. Imports no torch."""

import dataclasses
import enum
import math
import os
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qrotary_bench.errors import InputError, check_choice, check_count
from qrotary_bench.options import option

ORDERS = ("shuffled", "ascending", "descending", "random")
MASTERS = ("auto", "host", "disk", "none")
EMBEDDINGS = ("dense", "packed", "rotate")
ACTIVE_PRECISIONS = ("full", "fp8")
ADAPTER_LR = 5e-4  # LoRA's usual learning rate.
ADAPTER_SCALE = 2.0  # The default of LoRA's alpha over its rank.
# The options that mean nothing without LoRA adapters.
ADAPTER_OPTIONS = ("adapter_lr", "adapter_alpha", "adapter_dropout", "adapter_targets")

Globs = str | Sequence[str]
Group = tuple[int, ...]  # Indices of blocks. The lowest block is 0.
Idle = frozenset[int]  # Blocks that the inputs do not reach. Never all of them.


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


def default_adapter_lr(block_lr: float) -> float:
    """Return the adapters' default learning rate, given that of the blocks."""
    # Ten is the ratio of the two defaults.
    return min(float(f"{10 * block_lr:.12g}"), max(ADAPTER_LR, block_lr))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotationOptions:
    """The options of `rotate` that are flags too. A command resolves those that are None."""

    active_blocks: int | None = option(
        None, "Blocks that train at once; 0 for LoRA alone. Default: a tenth of them.", minimum=0
    )
    active_params: int | None = option(
        None, "In place of --active-blocks, the most parameters that train at once, such as 300M."
    )
    interval: int | None = option(
        None, "Optimizer steps between rotations. Default: chosen so that every block trains."
    )
    order: str = option("shuffled", "The order in which blocks become active.", choices=ORDERS)
    churn: float = option(1.0, "The fraction of the active blocks that each rotation replaces.")
    master: str = option(
        "auto", "Where to keep master weights, the exact copies of frozen blocks.", choices=MASTERS
    )
    embeddings: str = option(
        "dense",
        "Keep the embedding and LM head frozen (dense), also quantize them (packed), or train them "
        "as a block (rotate).",
        choices=EMBEDDINGS,
    )
    active_precision: str = option(
        "full", "The precision of the active blocks' matmuls.", choices=ACTIVE_PRECISIONS
    )
    skip: tuple[str, ...] = option((), "Globs of modules or parameters to leave unquantized.")
    adapter_rank: int | None = option(
        None, "The rank of LoRA adapters on the quantized layers.", minimum=0, maximum=2**14
    )
    adapter_lr: float | None = option(
        None,
        f"The LoRA adapters' learning rate. Default: ten times --lr, capped at {ADAPTER_LR:g}; "
        "for LoRA alone, --lr.",
    )
    adapter_alpha: float | None = option(
        None, "LoRA's alpha: an adapter is scaled by alpha / rank. Default: twice the rank."
    )
    adapter_dropout: float | None = option(
        None, "The dropout on the input of each LoRA adapter. Default: 0.", minimum=0
    )
    adapter_targets: tuple[str, ...] = option(
        (),
        "The layers that get LoRA adapters, as names (q_proj,v_proj) or globs ('*.mlp.*'). "
        "Default: all linear layers and experts of the blocks.",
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
    """All the options of a rotation, validated. `rotate` documents each field."""

    interval: int = 50
    seed: int = 0
    master_dir: str | os.PathLike[str] | None = None
    blocks: Globs = ()
    train: Globs = ()

    @property
    def max_active_blocks(self) -> int:
        """The limit on active blocks, which applies unless `active_params` is set."""
        return 1 if self.active_blocks is None else self.active_blocks

    def __post_init__(self) -> None:
        if self.active_blocks is not None and self.active_params is not None:
            raise InputError("Give active_blocks or active_params, not both.")
        if isinstance(self.active_params, float) and self.active_params.is_integer():
            object.__setattr__(self, "active_params", int(self.active_params))
        for name, minimum in (("active_blocks", 0), ("active_params", 1), ("adapter_rank", 0)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), minimum=minimum)
        self._check_adapters()
        check_count("interval", self.interval)
        check_count("seed", self.seed, minimum=0)
        check_choice("order", self.order, ORDERS)
        check_choice("master", self.master, MASTERS)
        check_choice("embeddings", self.embeddings, EMBEDDINGS)
        check_choice("active_precision", self.active_precision, ACTIVE_PRECISIONS)
        if not isinstance(self.churn, int | float) or not 0 < self.churn <= 1:
            raise InputError(
                "churn, the fraction of the active blocks that a rotation replaces, must be above "
                f"0 and at most 1, not {self.churn!r}."
            )
        for name in ("blocks", "skip", "train", "adapter_targets"):
            globs = getattr(self, name) or ()
            object.__setattr__(self, name, (globs,) if isinstance(globs, str) else tuple(globs))

    def _check_adapters(self) -> None:
        for name in ("adapter_lr", "adapter_alpha"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"{name} must be a number above 0, not {value!r}.")
        dropout = self.adapter_dropout
        if dropout is not None and not (isinstance(dropout, int | float) and 0 <= dropout < 1):
            raise InputError(f"adapter_dropout must be at least 0 and below 1, not {dropout!r}.")
        for name in () if self.adapter_rank else ADAPTER_OPTIONS:
            if getattr(self, name):
                raise InputError(f"{name} is a setting of LoRA. Give an adapter_rank too.")
        if self.mode.rotates:
            return
        if not self.adapter_rank:
            raise InputError(
                "With active_blocks=0 only LoRA adapters train. Give an adapter_rank, such as 16, "
                "or active_blocks of at least 1."
            )
        if self.embeddings == "rotate" or self.active_precision != "full":
            asked = "embeddings=rotate" if self.embeddings == "rotate" else "active_precision=fp8"
            raise InputError(f"{asked} needs an active block. Drop either it or active_blocks=0.")


class Position(NamedTuple):
    """A point in the schedule. The fields are named as in `Rotation.state_dict()`."""

    active: Group  # Oldest first.
    waiting: tuple[Group, ...]  # The rest of this lap. A lap is one ordering of all the blocks.
    laps: int  # Laps drawn so far.
    visits: int  # Active periods that have ended, summed over the blocks.


class Schedule:
    """Orders the blocks. `churn=1` swaps whole groups, and less slides a window that wraps around.

    It has its own random generator, so the order never depends on what the model draws.
    """

    def __init__(self, sizes: Sequence[int], settings: RotationSettings) -> None:
        self.sizes, self.settings = list(sizes), settings
        self._costs = self.sizes if settings.active_params else [1] * len(sizes)
        self._budget = settings.active_params or settings.max_active_blocks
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
        """Return the next position. `idle` blocks go last, and are skipped if still idle then."""
        before, waiting, laps, visits = position
        slides, waiting = self._slides(idle), self._idle_last(waiting, idle)
        active = before[self._num_leaving(len(before)) :] if slides else ()
        active, entered = tuple(block for block in active if block not in idle), 0
        while not entered or slides:
            if not waiting or waiting[0][0] in idle:
                visits += sum(map(len, waiting))
                waiting, laps = self._draw_lap(laps, active or before, idle), laps + 1
            if not self._fits(active + waiting[0]) or not set(active).isdisjoint(waiting[0]):
                if entered:
                    break
                active = active[1:]
                continue
            active, entered, waiting = active + waiting[0], entered + len(waiting[0]), waiting[1:]
        return Position(active, waiting, laps, visits + len(before) + entered - len(active))

    def passes(self, position: Position) -> int:
        return position.visits // len(self.sizes)

    def positions(self, at_least: int = 0) -> Iterator[Position]:
        """Yield the positions of the first pass, and more until there are `at_least`."""
        position, count = self.first(), 0
        while count < at_least or not self.passes(position):
            yield position
            position, count = self.after(position), count + 1

    def too_short_reason(self, steps: int) -> str | None:
        """Return why some blocks would not train in `steps` steps, with the remedy, or None."""
        position, periods, interval = self.first(), 1, self.settings.interval
        seen = set(position.active)
        while len(seen) < len(self.sizes):
            position, periods = self.after(position), periods + 1
            seen.update(position.active)
        if steps > (periods - 1) * interval:
            return None
        remedy = f"an interval of {steps // periods}" if steps >= periods else "more steps"
        return (
            f"In {steps} steps some blocks would never train: reaching all takes {periods} active "
            f"periods of {interval} steps. Use {remedy}, or more active blocks."
        )

    def heaviest_sets(self, at_least: int = 0) -> list[Group]:
        """Return the active sets that may need the most memory: the lowest, and the largest."""
        sets = {tuple(sorted(position.active)) for position in self.positions(at_least)}
        size = {group: sum(self.sizes[block] for block in group) for group in sets}
        lowest = min(sets, key=lambda group: (group[0], -size[group], group))
        largest = min(sets, key=lambda group: (-size[group], group))
        return sorted({lowest, largest})

    def _slides(self, idle: Idle) -> bool:
        if idle not in self._sliding:
            groups = self._split_into_groups([b for b in range(len(self.sizes)) if b not in idle])
            widest = max(map(len, groups))
            self._sliding[idle] = len(groups) > 1 and self._num_leaving(widest) < widest
        return self._sliding[idle]

    def _idle_last(self, waiting: tuple[Group, ...], idle: Idle) -> tuple[Group, ...]:
        live = (tuple(block for block in group if block not in idle) for group in waiting)
        rest = (tuple(block for block in group if block in idle) for group in waiting)
        return tuple(filter(None, (*live, *rest))) if idle else waiting

    def _draw_lap(self, lap: int, recent: Group, idle: Idle) -> tuple[Group, ...]:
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
        groups = self._split_into_groups(blocks)
        if order == "shuffled":
            generator.shuffle(groups)
            if groups[0] == recent:
                groups.reverse()
        return (*groups, *filter(None, self._split_into_groups(rest)))

    def _split_into_groups(self, blocks: Sequence[int]) -> list[Group]:
        groups: list[Group] = [()]
        for block in blocks:
            if not self._fits((*groups[-1], block)):
                groups.append(())
            groups[-1] += (block,)
        return groups

    def _fits(self, blocks: Group) -> bool:
        return sum(self._costs[block] for block in blocks) <= self._budget

    def _num_leaving(self, num_active: int) -> int:
        return max(1, int(self.settings.churn * num_active + 0.5))


class _NoRotation(Schedule):
    """The schedule of LoRA alone: one position, at which no block is active."""

    def __init__(self, sizes: Sequence[int], settings: RotationSettings) -> None:
        self.sizes, self.settings = list(sizes), settings

    def after(self, position: Position, idle: Idle = frozenset()) -> Position:
        return position

    def positions(self, at_least: int = 0) -> Iterator[Position]:
        return iter([self.first()] * max(1, at_least))

    def too_short_reason(self, steps: int) -> str | None:
        return None

    def heaviest_sets(self, at_least: int = 0) -> list[Group]:
        return [()]


def make_schedule(sizes: Sequence[int], settings: RotationSettings) -> Schedule:
    return (Schedule if settings.mode.rotates else _NoRotation)(sizes, settings)
