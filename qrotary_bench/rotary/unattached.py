"""Catches an optimizer that steps a rotary model without being attached, and would train a part.

Such an optimizer is one that we were never shown, so this is a hook on the steps of all of them.
"""

import dataclasses
import functools
import inspect
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from qrotary_bench.errors import InputError

_GUARDS: "weakref.WeakKeyDictionary[nn.Module, UnattachedGuard]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class UnattachedGuard:
    """Lives as long as the model, even if the user lets go of the rotation."""

    blocks: list[set[nn.Parameter]]
    patience: int | None  # Steps to wait for a first advance(); None once there is no need.
    rotates: bool  # If not, the adapters are the one block.
    allowed: "weakref.WeakSet[Optimizer]" = dataclasses.field(default_factory=weakref.WeakSet)

    def check(self, optimizer: Optimizer) -> None:
        held = {p for group in optimizer.param_groups for p in group["params"]}
        reached = sum(not block.isdisjoint(held) for block in self.blocks)
        if reached and _under_trainer():
            harm = "train only the blocks that are active now"
            harm = harm if self.rotates else "save checkpoints that it cannot load again"
            raise InputError(
                f"This Trainer would {harm}. Call qr.attach_trainer(trainer, rotation) before "
                "trainer.train()."
            )
        if 0 < reached < len(self.blocks):
            raise InputError(
                f"The optimizer holds {reached} of the rotation's {len(self.blocks)} blocks, so "
                "the rest would never train. Build it from rotation.parameters(), and call "
                "rotation.attach(optimizer)."
            )
        if not reached or self.patience is None:
            self.allowed.add(optimizer)
        elif not self.rotates:
            self.patience = None
            warnings.warn(
                "This optimizer is not attached, so adapter_lr is not applied and FP8 scale "
                "histories stand still. Call rotation.attach(optimizer).",
                stacklevel=4,
            )
        elif self.patience:
            self.patience -= 1
        else:
            self.patience = None
            warnings.warn(
                "The rotation has not moved in a whole interval, so only its first blocks train. "
                "Call rotation.attach(optimizer), or rotation.advance() yourself.",
                stacklevel=4,
            )


def guard(
    model: nn.Module, blocks: Sequence[Sequence[nn.Parameter]], interval: int, rotates: bool
) -> None:
    _install_hook()
    _GUARDS[model] = UnattachedGuard([set(block) for block in blocks], interval, rotates)


def allow(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """These are attached, so they may step."""
    if model in _GUARDS:
        _GUARDS[model].allowed.update(optimizers)


def note_move(model: nn.Module) -> None:
    if model in _GUARDS:
        _GUARDS[model].patience = None


def release(model: nn.Module) -> None:
    _GUARDS.pop(model, None)


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for each in list(_GUARDS.values()):
        if optimizer not in each.allowed:
            each.check(optimizer)


def _under_trainer() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "transformers.trainer":
        frame = frame.f_back
    return frame is not None
