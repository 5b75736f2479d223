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
from qrotary_bench.rotary.model import RotaryModel, hook_save_pretrained
from qrotary_bench.rotary.optimizer_hooks import OptimizerHooks
from qrotary_bench.rotary.plan import DenseTensor, ReachTracker
from qrotary_bench.rotary.schedule import Globs, Position, RotationSettings
from qrotary_bench.rotary.state import load_state, save_state
from qrotary_bench.rotary.weights.masters import WeightSource


class RotationDriver:
    """Installs a `RotaryModel` and rotates it on schedule. `Rotation` is its public face."""

    def __init__(
        self,
        rotary: RotaryModel,
        calibration: Iterable[Any] | None,
        source: WeightSource | None = None,
    ) -> None:
        settings, rotates = rotary.settings, rotary.settings.mode.rotates
        self.reach = ReachTracker(rotary.blocks * rotates, guess_by_name=not settings.blocks)
        self.rotary, self.position = rotary, rotary.schedule.first(self.reach.idle_blocks(0))
        self.steps = 0  # Taken in this active period.
        self._hooks: OptimizerHooks | None = None
        # A caller may replace this, to finish its step before a failed rotation raises.
        self.end_active_period: Callable[[RotationDriver], None] = RotationDriver.advance
        rotary.install(self.position.active, calibration, source)
        self._reach_hooks = self.reach.watch(rotary.blocks)
        blocks = [block.parameters for block in rotary.blocks]
        guarded = blocks if rotates else [rotary.adapters.parameters()]
        optimizer_hooks.add_guard(rotary.model, guarded, settings.interval, rotates)
        if any(p.element_size() == 2 for p in rotary.trainable_parameters().values()):
            warnings.warn(
                "The model's weights are 16-bit, so small updates will be rounded away. Load it "
                "in float32 and train under autocast: the frozen blocks are quantized anyway.",
                stacklevel=3,
            )

    def active(self) -> list[str]:
        return [self.rotary.blocks[index].name for index in sorted(self.position.active)]

    def passes(self) -> int:
        return self.rotary.schedule.passes(self.position)

    def update_survival(self) -> float | None:
        weights = self.rotary.weights.values()
        survived, total = (sum(weight.survival[i] for weight in weights) for i in (0, 1))
        return survived / total if total else None

    def attach(self, optimizers: Sequence[Any]) -> None:
        names = {parameter: name for name, parameter in self.rotary.trainable_parameters().items()}
        hooks = OptimizerHooks(optimizers, names, self._after_step)
        if self._hooks is not None:
            self._hooks.remove()
        self._hooks = hooks
        for optimizer in hooks.optimizers:
            self.rotary.adapters.drop_removed(optimizer)
            self.rotary.adapters.set_learning_rate(optimizer)
        optimizer_hooks.mark_attached(self.rotary.model, hooks.optimizers)

    def advance(self) -> None:
        position = self._next_position()
        self.rotary.set_active(position.active)
        self.position, self.steps = position, 0
        optimizer_hooks.mark_rotated(self.rotary.model)
        self._sync_optimizer_state()

    def jump(self, active: tuple[int, ...], steps_left: int) -> None:
        """Leave the schedule, and make these blocks active for `steps_left` steps."""
        self.rotary.set_active(active)
        self.position = self.position._replace(active=active, waiting=())
        self.steps = self.rotary.settings.interval - steps_left
        self._sync_optimizer_state()

    def freeze_all(self) -> None:
        """Freeze every block until `resume`. This keeps the position, but drops optimizer state."""
        self.rotary.set_active(())
        self._sync_optimizer_state()

    def resume(self) -> None:
        self.rotary.set_active(self.position.active)

    def state(self) -> dict[str, Any]:
        state = save_state(self.rotary, self.position, self.steps)
        reached = self.reach.state(self.position.laps)
        return {**state, "reached": reached} if reached else state

    def load(self, state: dict[str, Any]) -> None:
        self.position, self.steps = load_state(self.rotary, state)
        for optimizer in self._hooks.optimizers if self._hooks else ():
            self.rotary.adapters.drop_removed(optimizer)
        self.reach.load(state.get("reached", {}))
        self._sync_optimizer_state()

    def end(self) -> None:
        """Put the original modules back, and remove our hooks from the optimizers."""
        self.rotary.restore()
        self._reach_hooks.close()
        optimizer_hooks.remove_guard(self.rotary.model)
        if self._hooks is not None:
            self._hooks.remove()
        self._hooks = None

    def _after_step(self) -> None:
        if not self.steps:
            self.rotary.trainable_parameters()  # Raises if one has been replaced since.
        weights = self.rotary.weights.values()
        advance_together(window for weight in weights for window in weight.windows())
        self.steps += 1
        interval, mode = self.rotary.settings.interval, self.rotary.settings.mode
        if (self.steps >= interval or self._all_active_are_idle()) and mode.rotates:
            self.end_active_period(self)
        if self.steps == interval - 1:
            self.rotary.prefetch(self._next_position().active)

    def _all_active_are_idle(self) -> bool:
        return self.reach.idle_blocks(self.position.laps).issuperset(self.position.active)

    def _next_position(self) -> Position:
        position = self.position
        if position.active and self._all_active_are_idle():  # Requeue: inputs may yet reach them.
            position = position._replace(active=(), waiting=(position.active, *position.waiting))
        return self.rotary.schedule.after(position, self.reach.idle_blocks(position.laps))

    def _sync_optimizer_state(self) -> None:
        if self._hooks is not None:
            self._hooks.sync_state()


class Rotation:
    """Controls which blocks of a model are active. `rotate` and `load_rotary` return one.

    Build the optimizer from `parameters()`, `attach` it, and then train as usual.
    """

    def __init__(self, driver: RotationDriver) -> None:
        self._driver: RotationDriver | None = driver

    @property
    def active(self) -> list[str]:
        """The module names of the active blocks, lowest first."""
        return driver_of(self).active()

    @property
    def passes(self) -> int:
        """The number of completed passes. In a pass, every block is active once."""
        return driver_of(self).passes()

    @property
    def dense_tensors(self) -> list[DenseTensor]:
        """The Parameters that are never quantized, each as (name, nbytes, reason)."""
        return list(driver_of(self).rotary.plan.dense)

    @property
    def update_survival(self) -> float | None:
        """With `master="none"`, the fraction of the updates so far that survived quantization."""
        return driver_of(self).update_survival()

    def parameters(self) -> list[nn.Parameter]:
        """Return every Parameter that will ever train, frozen now or not, and any LoRA adapters."""
        return list(driver_of(self).rotary.trainable_parameters().values())

    def attach(self, optimizer: Any, *more: Any) -> None:
        """Rotate after every `interval` steps of `optimizer`, and drop frozen blocks' state.

        Steps that a `GradScaler` skips do not count. With several optimizers, a step counts once
        all have stepped. LoRA adapters get a parameter group with their own learning rate, so
        attach before you create a scheduler or load the optimizer's state.
        """
        driver_of(self).attach((optimizer, *more))

    def advance(self) -> None:
        """Rotate immediately: freeze the active blocks, and activate the next ones."""
        driver_of(self).advance()

    def state_dict(self) -> dict[str, Any]:
        """Return the schedule's position, FP8 scale histories and calibration.

        The weights are in the model's `state_dict()`, so save that too.
        """
        return driver_of(self).state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a `state_dict()`. Load the model's state before, the optimizer's after."""
        driver_of(self).load(state)

    def unwrap(self) -> nn.Module:
        """End the rotation, and return the plain, unquantized model with any adapters merged."""
        driver = driver_of(self)
        driver.end()
        self._driver = None
        return driver.rotary.model

    def __repr__(self) -> str:
        if self._driver is None:
            return "Rotation(unwrapped)"
        return f"Rotation(backend={self._driver.rotary.backends.name!r}, active={self.active})"


def driver_of(rotation: Rotation) -> RotationDriver:
    """Return a rotation's driver, for our own code that needs more than the public API."""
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
    adapter_alpha: float | None = None,
    adapter_dropout: float | None = None,
    adapter_targets: Globs = (),
) -> Rotation:
    """Convert `model` in place, so that a few blocks train at a time and the rest are quantized.

    The blocks that train are *active*, and the others *frozen*. Each frozen matrix has an exact
    copy off the GPU, its *master weights*, which it trains from when its block is next active.
    Build the optimizer from the returned rotation's `parameters()`, and `attach` it.

    Args:
        backend: The quantization format of frozen blocks, as a name with any options or as an
            object. Or a `{glob: backend}` dict or `.json` file: a matrix takes the first match.
        active_blocks: The most blocks that are active at once, by default 1. With 0 nothing
            rotates, and only the LoRA adapters train.
        active_params: In place of `active_blocks`, the most parameters in the active blocks.
        interval: Optimizer steps between rotations.
        order: The order in which blocks become active. `shuffled`, `ascending` and `descending`
            keep the active blocks adjacent; `random` does not.
        churn: The fraction of the active blocks that each rotation replaces.
        seed: The seed of the order, and of the adapters' initial values.
        master: Where master weights are kept: `host` (memory), `disk` or `none`. `auto` is `host`
            when training on a GPU, and `disk` on a CPU.
        master_dir: The folder for master weights on disk, by default the system's temporary one.
        embeddings: The embedding and the language-model head are frozen and unquantized (`dense`),
            are frozen and quantized (`packed`), or train as the lowest block (`rotate`).
        active_precision: `fp8` runs the active linear layers in FP8, by torchao's rowwise recipe.
        blocks: Globs that name the blocks, if they are not detected.
        skip: Globs of modules or parameters to leave unquantized. They train with their block.
        train: Globs of modules or parameters to train at every step, as a task head is.
        calibration: A few model inputs, for a backend that calibrates, such as `gptq-int4`.
        adapter_rank: Add a LoRA adapter of this rank to each quantized linear layer and expert of
            the blocks. The adapters train at every step.
        adapter_lr: The adapters' learning rate, which `attach` sets. The default is ten times the
            optimizer's, capped at 5e-4 but never below the optimizer's. With `active_blocks=0`, or
            if you give the adapters their own parameter group, it is the optimizer's.
        adapter_alpha: PEFT's `lora_alpha`, by default twice the rank.
        adapter_dropout: PEFT's `lora_dropout`, by default 0. As there, experts take none.
        adapter_targets: Names or globs of the only layers to adapt, as PEFT's `target_modules`.
    """
    options = {name: value for name, value in locals().items() if hasattr(RotationSettings, name)}
    settings = RotationSettings(**options)
    rotary = RotaryModel(model, as_backend_map(backend), settings)
    driver = RotationDriver(rotary, calibration)
    hook_save_pretrained(rotary)
    return Rotation(driver)
