"""Saving the steps so far when an error ends the run."""

import contextlib
import traceback
from collections.abc import Callable, Iterator

from qrotary_bench.errors import NonFiniteError
from qrotary_bench.machine.generators import generator_states, restore_generators
from qrotary_bench.rotary.driver import RotationDriver
from qrotary_bench.training.step import TrainingStep


class Rescue:
    """For one process. Among several, the others wait in a step, and cannot save their parts."""

    def __init__(self, step: TrainingStep, driver: RotationDriver) -> None:
        self._step, self._driver, self._alone = step, driver, step.ranks.count == 1
        self._mark()
        self._failed_rotation: Exception | None = None
        if self._alone:
            driver.end_visit = self._end_visit

    def after_step(self) -> None:
        self._mark()
        if self._failed_rotation:
            raise self._failed_rotation

    @contextlib.contextmanager
    def saving(self, save: Callable[[], None]) -> Iterator[None]:
        """A step that fails is taken back, so that a resumed run takes it again."""
        self._mark()
        try:
            yield
        except Exception as error:
            if self._alone and not isinstance(error, NonFiniteError):
                traceback.clear_frames(error.__traceback__)  # They hold the step's memory.
                self._step.discard_gradients()
                state = self._step.inner_optimizer.state
                for parameter in state.keys() - self._with_state:  # It may be half made.
                    del state[parameter]
                restore_generators(self._generators, self._step.device)
                with contextlib.suppress(Exception):  # The first error is the one to show.
                    save()
            raise

    def _mark(self) -> None:
        """The point to go back to."""
        self._generators = generator_states(self._step.device)
        self._with_state = set(self._step.inner_optimizer.state)

    def _end_visit(self, driver: RotationDriver) -> None:
        """The update is made by then, so the step counts, and the error waits for its record."""
        try:
            driver.advance()
        except Exception as error:
            self._failed_rotation = error
