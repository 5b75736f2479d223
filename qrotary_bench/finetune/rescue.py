"""Saving the steps so far when an error ends the run."""

import contextlib
import traceback
from collections.abc import Callable, Iterator

from qrotary_bench.finetune.stops import StoppedError
from qrotary_bench.machine.generators import generator_states, restore_generators
from qrotary_bench.rotary.driver import RotationDriver
from qrotary_bench.training.step import TrainingStep


class Rescue:
    def __init__(self, step: TrainingStep, driver: RotationDriver) -> None:
        self._step = step
        self._mark()
        self._failed_rotation: Exception | None = None
        driver.end_visit = self._end_visit
        step.inner_optimizer.register_step_post_hook(self._after_update)

    def after_step(self) -> None:
        self._mark()
        if self._failed_rotation:
            raise self._failed_rotation

    @contextlib.contextmanager
    def saving(self, save: Callable[[Exception, bool], None]) -> Iterator[None]:
        """A step that fails is taken back, so that a resumed run takes it again.

        `save` is told whether this rank holds what its recorded steps led to. It does not if it
        has made an update that another rank's error kept off the record.
        """
        self._mark()
        try:
            yield
        except StoppedError:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the step's memory.
            with contextlib.suppress(Exception):  # The first error is the one to show.
                self._take_back()
                save(error, not self._updated)
            raise

    def _take_back(self) -> None:
        self._step.discard_gradients()
        state = self._step.inner_optimizer.state
        for parameter in state.keys() - self._with_state:  # It may be half made.
            del state[parameter]
        restore_generators(self._generators, self._step.device)

    def _after_update(self, *arguments: object) -> None:
        self._updated = True

    def _mark(self) -> None:
        """The point to go back to."""
        self._generators = generator_states(self._step.device)
        self._with_state, self._updated = set(self._step.inner_optimizer.state), False

    def _end_visit(self, driver: RotationDriver) -> None:
        """The update is made by then, so the step counts, and the error waits for its record."""
        try:
            driver.advance()
        except Exception as error:
            self._failed_rotation = error
