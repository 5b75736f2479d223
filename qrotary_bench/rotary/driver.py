"""Moving a rotary model along its schedule. `Rotation` is the part of this that users see."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from qrotary_bench.backends.fp8.window import advance_together
from qrotary_bench.rotary import unattached
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.optimizer_hooks import OptimizerHooks
from qrotary_bench.rotary.reach import Reach
from qrotary_bench.rotary.schedule import Position
from qrotary_bench.rotary.state import load_state, save_state
from qrotary_bench.rotary.weights.masters import Source


class RotationDriver:
    def __init__(
        self, rotary: RotaryModel, calibration: Iterable[Any] | None, source: Source | None = None
    ) -> None:
        self.reach = Reach(rotary.blocks * rotary.settings.rotates, not rotary.settings.blocks)
        self.rotary, self.position = rotary, rotary.schedule.first(self.reach.idle(0))
        self.steps = 0  # Taken at this position.
        self._hooks: OptimizerHooks | None = None
        # What ends a visit. A caller may wrap it, to finish its step before a failure is raised.
        self.end_visit: Callable[[RotationDriver], None] = RotationDriver.advance
        rotary.install(self.position.active, calibration, source)
        self._watching = self.reach.watch(rotary.blocks)
        blocks, rotates = [block.parameters for block in rotary.blocks], rotary.settings.rotates
        watched = blocks if rotates else [rotary.adapters.parameters()]
        unattached.guard(rotary.model, watched, rotary.settings.interval, rotates)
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
            self.rotary.adapters.forget(optimizer)
            self.rotary.adapters.set_rate(optimizer)
        unattached.allow(self.rotary.model, hooks.optimizers)

    def advance(self) -> None:
        position = self._next()
        self.rotary.move(position.active)
        self.position, self.steps = position, 0
        unattached.note_move(self.rotary.model)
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
            self.rotary.adapters.forget(optimizer)
        self.reach.load(state.get("reached", {}))
        self._moved()

    def end(self) -> None:
        """Put the stock modules back, and let go of the optimizers."""
        self.rotary.restore()
        self._watching.close()
        unattached.release(self.rotary.model)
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
        if (self.steps >= interval or self._is_in_vain()) and self.rotary.settings.rotates:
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
