"""`rotate`, and the `Rotation` that it returns."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from qrotary_bench.backends.registry import as_backend
from qrotary_bench.errors import InputError
from qrotary_bench.rotary import watch
from qrotary_bench.rotary.assembly import Assembly
from qrotary_bench.rotary.attachment import Attachment
from qrotary_bench.rotary.masters import Source
from qrotary_bench.rotary.plan import DenseTensor
from qrotary_bench.rotary.settings import Globs, RotationSettings
from qrotary_bench.rotary.state import load_state, save_state


class Rotation:
    """The moving active set of one model. Get one from `rotate` or `load_rotary`."""

    def __init__(
        self, assembly: Assembly, calibration: Iterable[Any] | None, source: Source | None = None
    ) -> None:
        self._live: Assembly | None = assembly
        self._position, self._steps = assembly.schedule.first(), 0
        self._attachment: Attachment | None = None
        assembly.install(self._position.active, calibration, source)
        blocks = [block.parameters for block in assembly.blocks]
        watch.watch(assembly.model, blocks, assembly.settings.interval)
        if any(p.element_size() == 2 for p in self.parameters()):
            warnings.warn(
                "The model's weights are 16-bit, so small updates will be rounded away. Load it "
                "in float32 and train under autocast: only the active blocks stay dense.",
                stacklevel=3,
            )

    @property
    def active(self) -> list[str]:
        """The module names of the active blocks, lowest first."""
        return [self._assembly.blocks[index].name for index in sorted(self._position.active)]

    @property
    def passes(self) -> int:
        """How many whole passes have ended."""
        return self._assembly.schedule.passes(self._position)

    @property
    def dense_tensors(self) -> list[DenseTensor]:
        """Every Parameter that is never packed, as (name, nbytes, reason)."""
        return list(self._assembly.plan.dense)

    @property
    def update_survival(self) -> float | None:
        """With `master="none"`, the share of the updates so far that outlived packing."""
        weights = self._assembly.weights.values()
        kept, made = (sum(weight.survival[i] for weight in weights) for i in (0, 1))
        return kept / made if made else None

    def parameters(self) -> list[nn.Parameter]:
        """All that will ever train, active now or not. Give these to the optimizer."""
        return list(self._named_parameters())

    def attach(self, optimizer: Any, *more: Any) -> None:
        """Rotate after every `interval` real steps, and drop the state of what is frozen.

        Several optimizers may share the parameters; a step is then one step of each.
        """
        attachment = Attachment((optimizer, *more), self._named_parameters(), self._after_step)
        if self._attachment is not None:
            self._attachment.remove()
        self._attachment = attachment
        watch.clear(self._assembly.model, attachment.optimizers)

    def advance(self) -> None:
        """Move on to the next active set now."""
        position = self._assembly.schedule.after(self._position)
        self._assembly.move(position.active)
        self._position, self._steps = position, 0
        watch.note_move(self._assembly.model)
        self._moved()

    def state_dict(self) -> dict[str, Any]:
        """The position and scale histories. The weights are in the model's `state_dict()`."""
        return save_state(self._assembly, self._position, self._steps)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position. Load the model's weights first."""
        self._position, self._steps = load_state(self._assembly, state)
        self._moved()

    def unwrap(self) -> nn.Module:
        """End the rotation, and return the plain model, dense and holding the masters."""
        assembly = self._assembly
        assembly.restore()
        watch.end_watch(assembly.model)
        if self._attachment is not None:
            self._attachment.remove()
        self._live = self._attachment = None
        return assembly.model

    def __repr__(self) -> str:
        if self._live is None:
            return "Rotation(unwrapped)"
        return f"Rotation(backend={self._live.backend.name!r}, active={self.active})"

    @property
    def _assembly(self) -> Assembly:
        if self._live is None:
            raise InputError("This rotation has been unwrapped. Call rotate() for a new one.")
        return self._live

    def _named_parameters(self) -> dict[nn.Parameter, str]:
        assembly = self._assembly
        trained = {*assembly.plan.throughout, *(p for b in assembly.blocks for p in b.parameters)}
        return {p: name for name, p in assembly.model.named_parameters() if p in trained}

    def _after_step(self) -> None:
        for weight in self._assembly.weights.values():
            for window in weight.windows():
                window.advance()
        self._steps += 1
        interval = self._assembly.settings.interval
        if self._steps >= interval:
            self.advance()
        if self._steps == interval - 1:
            self._assembly.prefetch(self._assembly.schedule.after(self._position).active)

    def _jump(self, active: tuple[int, ...], steps_left: int) -> None:
        """Leave the schedule for a chosen active set. The harness measures memory this way."""
        self._assembly.move(active)
        self._position = self._position._replace(active=active, waiting=())
        self._steps = self._assembly.settings.interval - steps_left
        self._moved()

    def _moved(self) -> None:
        if self._attachment is not None:
            self._attachment.follow()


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
) -> Rotation:
    """Make `model` train a few blocks at a time, in place, with the rest packed.

    Args:
        backend: A name, which may carry options, or a backend instance.
        active_blocks: At most this many blocks are active. The default is 1.
        active_params: Instead, at most this many of the blocks' parameters.
        interval: Optimizer steps between rotations.
        order: `shuffled`, `ascending` and `descending` keep active blocks next to each other;
            `random` does not.
        churn: The share of the active blocks that each rotation replaces.
        seed: Of the order alone.
        master: Where the exact weights are kept: `host`, `disk`, `none`, or `auto` for host memory
            beside a GPU and the disk on a CPU.
        master_dir: The folder for disk masters. The default is the system's temporary one.
        embeddings: The embedding and the head stay `dense` and frozen, are frozen and `packed`, or
            `rotate` as the lowest block.
        active_precision: `fp8` runs the active linears as MS-AMP's FP8Linear does.
        blocks: Globs that name the blocks, for a model in which they are not found.
        skip: Globs of modules or parameters to leave unpacked. They still train with their block.
        train: Globs of modules or parameters to train throughout, as a task head is.
        calibration: A few inputs of the model, for a backend that calibrates.
    """
    options = {name: value for name, value in locals().items() if hasattr(RotationSettings, name)}
    settings = RotationSettings(**options)
    return Rotation(Assembly(model, as_backend(backend), settings), calibration)
