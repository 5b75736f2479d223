"""`rotate`, and the `Rotation` that it returns."""

import os
from collections.abc import Iterable
from typing import Any

from torch import nn

from qrotary_bench.backends.registry import as_backend_map
from qrotary_bench.errors import InputError
from qrotary_bench.rotary.driver import RotationDriver
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.plan.parameters import DenseTensor
from qrotary_bench.rotary.saving import guard_saving
from qrotary_bench.rotary.settings import Globs, RotationSettings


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
