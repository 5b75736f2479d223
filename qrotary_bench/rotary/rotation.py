"""`rotate`, and the `Rotation` that moves a model along its schedule."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from qrotary_bench.backends.fp8 import advance_together
from qrotary_bench.backends.registry import as_backend_map
from qrotary_bench.errors import InputError
from qrotary_bench.rotary import optimizer_hooks
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.optimizer_hooks import OptimizerHooks
from qrotary_bench.rotary.plan import DenseTensor, Reach
from qrotary_bench.rotary.schedule import Globs, Position, RotationSettings
from qrotary_bench.rotary.state import guard_saving, load_state, save_state
from qrotary_bench.rotary.weights.masters import WeightSource

# Moving a rotary model along its schedule. `Rotation` is the part of this that users see.


class RotationDriver:
    def __init__(
        self,
        rotary: RotaryModel,
        calibration: Iterable[Any] | None,
        source: WeightSource | None = None,
    ) -> None:
        self.reach = Reach(rotary.blocks * rotary.settings.mode.rotates, not rotary.settings.blocks)
        self.rotary, self.position = rotary, rotary.schedule.first(self.reach.idle(0))
        self.steps = 0  # Taken at this position.
        self._hooks: OptimizerHooks | None = None
        # What ends a visit. A caller may wrap it, to finish its step before a failure is raised.
        self.end_visit: Callable[[RotationDriver], None] = RotationDriver.advance
        rotary.install(self.position.active, calibration, source)
        self._watching = self.reach.watch(rotary.blocks)
        blocks, rotates = (
            [block.parameters for block in rotary.blocks],
            rotary.settings.mode.rotates,
        )
        watched = blocks if rotates else [rotary.adapters.parameters()]
        optimizer_hooks.guard(rotary.model, watched, rotary.settings.interval, rotates)
        if any(p.element_size() == 2 for p in rotary.trained().values()):
            warnings.warn(
                "The model's weights are 16-bit, so small updates will be rounded away. Load it "
                "in float32 and train under autocast: only the active blocks stay dense.",
                stacklevel=3,
            )

    def active(self) -> list[str]:
        return [self.rotary.blocks[index].name for index in sorted(self.position.active)]

    def passes(self) -> int:
        return self.rotary.schedule.passes(self.position)

    def update_survival(self) -> float | None:
        weights = self.rotary.weights.values()
        kept, made = (sum(weight.survival[i] for weight in weights) for i in (0, 1))
        return kept / made if made else None

    def attach(self, optimizers: Sequence[Any]) -> None:
        names = {parameter: name for name, parameter in self.rotary.trained().items()}
        hooks = OptimizerHooks(optimizers, names, self._after_step)
        if self._hooks is not None:
            self._hooks.remove()
        self._hooks = hooks
        for optimizer in hooks.optimizers:
            self.rotary.adapters.drop_removed(optimizer)
            self.rotary.adapters.set_learning_rate(optimizer)
        optimizer_hooks.allow(self.rotary.model, hooks.optimizers)

    def advance(self) -> None:
        position = self._next()
        self.rotary.move(position.active)
        self.position, self.steps = position, 0
        optimizer_hooks.note_move(self.rotary.model)
        self._moved()

    def jump(self, active: tuple[int, ...], steps_left: int) -> None:
        """Leave the schedule for a chosen active set."""
        self.rotary.move(active)
        self.position = self.position._replace(active=active, waiting=())
        self.steps = self.rotary.settings.interval - steps_left
        self._moved()

    def freeze_all(self) -> None:
        """Until `resume`. The position stays, and the optimizer's state goes."""
        self.rotary.move(())
        self._moved()

    def resume(self) -> None:
        self.rotary.move(self.position.active)

    def state(self) -> dict[str, Any]:
        state = save_state(self.rotary, self.position, self.steps)
        reached = self.reach.state(self.position.laps)
        return {**state, "reached": reached} if reached else state

    def load(self, state: dict[str, Any]) -> None:
        self.position, self.steps = load_state(self.rotary, state)
        for optimizer in self._hooks.optimizers if self._hooks else ():
            self.rotary.adapters.drop_removed(optimizer)
        self.reach.load(state.get("reached", {}))
        self._moved()

    def end(self) -> None:
        """Put the stock modules back, and let go of the optimizers."""
        self.rotary.restore()
        self._watching.close()
        optimizer_hooks.release(self.rotary.model)
        if self._hooks is not None:
            self._hooks.remove()
        self._hooks = None

    def _after_step(self) -> None:
        if not self.steps:
            self.rotary.trained()  # Raises if one has been replaced since.
        weights = self.rotary.weights.values()
        advance_together(window for weight in weights for window in weight.windows())
        self.steps += 1
        interval = self.rotary.settings.interval
        if (self.steps >= interval or self._is_in_vain()) and self.rotary.settings.mode.rotates:
            self.end_visit(self)
        if self.steps == interval - 1:
            self.rotary.prefetch(self._next().active)

    def _is_in_vain(self) -> bool:
        """Whether the inputs reach no active block."""
        return self.reach.idle(self.position.laps).issuperset(self.position.active)

    def _next(self) -> Position:
        """Blocks that were active in vain keep their turn, in case the inputs come to them."""
        position = self.position
        if position.active and self._is_in_vain():
            position = position._replace(active=(), waiting=(position.active, *position.waiting))
        return self.rotary.schedule.after(position, self.reach.idle(position.laps))

    def _moved(self) -> None:
        if self._hooks is not None:
            self._hooks.follow()


# `rotate`, and the `Rotation` that it returns.


class Rotation:
    """The moving active set of one model. Get one from `rotate` or `load_rotary`."""

    def __init__(self, driver: RotationDriver) -> None:
        self._driver: RotationDriver | None = driver

    @property
    def active(self) -> list[str]:
        """The module names of the active blocks, lowest first."""
        return driver_of(self).active()

    @property
    def passes(self) -> int:
        """How many whole passes have ended."""
        return driver_of(self).passes()

    @property
    def dense_tensors(self) -> list[DenseTensor]:
        """Every Parameter that is never packed, as (name, nbytes, reason)."""
        return list(driver_of(self).rotary.plan.dense)

    @property
    def update_survival(self) -> float | None:
        """With `master="none"`, the share of the updates so far that outlived packing."""
        return driver_of(self).update_survival()

    def parameters(self) -> list[nn.Parameter]:
        """All that will ever train, with any adapters. Give these to the optimizer."""
        return list(driver_of(self).rotary.trained().values())

    def attach(self, optimizer: Any, *more: Any) -> None:
        """Rotate after every `interval` real steps, and drop the state of what is frozen.

        Several optimizers may share the parameters; a step is then one step of each. Adapters get a
        parameter group with their own rate, so attach before making a scheduler or loading a state.
        """
        driver_of(self).attach((optimizer, *more))

    def advance(self) -> None:
        """Move on to the next active set now."""
        driver_of(self).advance()

    def state_dict(self) -> dict[str, Any]:
        """The position and scale histories. The weights are in the model's `state_dict()`."""
        return driver_of(self).state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position. Load the model's weights first."""
        driver_of(self).load(state)

    def unwrap(self) -> nn.Module:
        """End the rotation, and return the plain model, dense, with any adapters merged."""
        driver = driver_of(self)
        driver.end()
        self._driver = None
        return driver.rotary.model

    def __repr__(self) -> str:
        if self._driver is None:
            return "Rotation(unwrapped)"
        return f"Rotation(backend={self._driver.rotary.backends.name!r}, active={self.active})"


def driver_of(rotation: Rotation) -> RotationDriver:
    """For the layers above, which need more of a user's rotation than we promise to keep."""
    if rotation._driver is None:
        raise InputError("This rotation has been unwrapped. Call rotate() for a new one.")
    return rotation._driver


def rotate(
    model: nn.Module,
    backend: Any = "bnb-blockwise",
    *,
    active_blocks: int | None = None,
    active_params: int | None = None,
    interval: int = RotationSettings.interval,
    order: str = RotationSettings.order,
    churn: float = RotationSettings.churn,
    seed: int = RotationSettings.seed,
    master: str = RotationSettings.master,
    master_dir: str | os.PathLike[str] | None = None,
    embeddings: str = RotationSettings.embeddings,
    active_precision: str = RotationSettings.active_precision,
    blocks: Globs = (),
    skip: Globs = (),
    train: Globs = (),
    calibration: Iterable[Any] | None = None,
    adapter_rank: int | None = None,
    adapter_lr: float | None = None,
) -> Rotation:
    """Make `model` train a few blocks at a time, in place, with the rest packed.

    Args:
        backend: A name, which may carry options, or a backend instance. Or one for each matrix:
            `{glob: backend}`, or a `.json` file of that. The first glob that matches decides.
        active_blocks: At most this many blocks are active. The default is 1. With 0 nothing
            rotates, and the adapters alone train.
        active_params: Instead, at most this many of the blocks' parameters.
        interval: Optimizer steps between rotations.
        order: `shuffled`, `ascending` and `descending` keep active blocks next to each other;
            `random` does not.
        churn: The share of the active blocks that each rotation replaces.
        seed: Of the order and of the adapters' start.
        master: Where the exact weights are kept: `host`, `disk`, `none`, or `auto` for host memory
            beside a GPU and the disk on a CPU.
        master_dir: The folder for disk masters. The default is the system's temporary one.
        embeddings: The embedding and the head stay `dense` and frozen, are frozen and `packed`, or
            `rotate` as the lowest block.
        active_precision: `fp8` runs the active linears in FP8, by torchao's rowwise recipe.
        blocks: Globs that name the blocks, for a model in which they are not found.
        skip: Globs of modules or parameters to leave unpacked. They still train with their block.
        train: Globs of modules or parameters to train throughout, as a task head is.
        calibration: A few inputs of the model, for a backend that calibrates.
        adapter_rank: Put a low-rank adapter on each packed linear and each expert of the blocks,
            with alpha twice the rank. They train throughout.
        adapter_lr: Their rate, which `attach` sets. The default is ten times the optimizer's, up to
            5e-4 and never below the optimizer's. With no active block, or if they are in a
            parameter group of their own, it is the optimizer's.
    """
    options = {name: value for name, value in locals().items() if hasattr(RotationSettings, name)}
    settings = RotationSettings(**options)
    rotary = RotaryModel(model, as_backend_map(backend), settings)
    driver = RotationDriver(rotary, calibration)
    guard_saving(rotary)
    return Rotation(driver)
