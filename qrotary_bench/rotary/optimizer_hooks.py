"""A rotation's hooks on the user's optimizers: counting their steps, and freeing their state."""

import collections
import dataclasses
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Adagrad, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from qrotary_bench.errors import InputError

_GUARDS: "weakref.WeakKeyDictionary[nn.Module, _UnattachedGuard]" = weakref.WeakKeyDictionary()


class _PagedBufferPool:
    """Replaces `get_state_buffer` in bitsandbytes' paged optimizers, which cannot free their state.

    The buffers of a block that is frozen go to the next block that needs one of that size.
    """

    def __init__(self, allocate: Callable[..., Tensor]) -> None:
        self._allocate = allocate
        self.spare: dict[tuple[Any, ...], list[Tensor]] = collections.defaultdict(list)

    def __call__(self, parameter: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        spare = self.spare[parameter.shape, parameter.device, dtype]
        if not spare:
            return self._allocate(parameter, dtype=dtype)
        if parameter.is_cuda:  # The host clears it, and the last update may still be running.
            torch.cuda.synchronize(parameter.device)
        return spare.pop().zero_()


def _reuse_paged_state(optimizer: Any) -> None:
    is_paged = getattr(optimizer, "is_paged", False)
    if is_paged and not isinstance(optimizer.get_state_buffer, _PagedBufferPool):
        optimizer.get_state_buffer = _PagedBufferPool(optimizer.get_state_buffer)


def _release_state(optimizer: Optimizer, parameter: nn.Parameter) -> None:
    pool = getattr(optimizer, "get_state_buffer", None)
    for values in optimizer.state.pop(parameter, {}).values():
        if isinstance(pool, _PagedBufferPool) and getattr(values, "is_paged", False):
            pool.spare[parameter.shape, parameter.device, values.dtype].append(values)


class OptimizerHooks:
    """Calls `on_step` whenever every attached optimizer has taken a step that was not skipped."""

    def __init__(
        self,
        optimizers: Sequence[Any],
        parameters: Mapping[nn.Parameter, str],
        on_step: Callable[[], None],
    ) -> None:
        self.optimizers = list(dict.fromkeys(map(_unwrap_optimizer, optimizers)))
        present = {p for o in self.optimizers for group in o.param_groups for p in group["params"]}
        missing = [name for parameter, name in parameters.items() if parameter not in present]
        if missing:
            raise InputError(
                f"The optimizer lacks {len(missing)} of the rotation's {len(parameters)} "
                f"parameters, such as {missing[0]}, so they would never train. Build it from "
                "rotation.parameters(), without filtering on requires_grad."
            )
        self._parameters, self._on_step = parameters, on_step
        self._stepped: dict[Optimizer, Mapping[int, Any]] = {}  # Each with its `_scaler_round`.
        self._hooks = [o.register_step_post_hook(self._after_step) for o in self.optimizers]
        for optimizer in self.optimizers:
            _reuse_paged_state(optimizer)
            # Adagrad starts with state for every parameter.
            for parameter, state in list(optimizer.state.items()):
                if (
                    parameter in parameters
                    and not parameter.requires_grad
                    and state.get("step") == 0
                ):
                    del optimizer.state[parameter]

    def sync_state(self) -> None:
        """Drop the optimizer state of frozen Parameters. Newly active ones start afresh."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for parameter in filter(self._parameters.__contains__, group["params"]):
                    if not parameter.requires_grad:
                        _release_state(optimizer, parameter)
                    elif isinstance(optimizer, Adagrad) and not optimizer.state.get(parameter):
                        fresh = Adagrad([parameter], **optimizer.defaults)
                        optimizer.state[parameter] = fresh.state[parameter]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # A fused optimizer is called even on a step that GradScaler skips.
        if _inside_another_step(optimizer) or getattr(optimizer, "found_inf", None):
            return
        current = _scaler_round() if len(self.optimizers) > 1 else {}
        for other, earlier in list(self._stepped.items()):
            if earlier is not current and id(optimizer) in earlier:  # The scaler skipped this one.
                del self._stepped[other]
        self._stepped[optimizer] = current
        if len(self._stepped) == len(self.optimizers):
            self._stepped.clear()
            self._on_step()


def _unwrap_optimizer(optimizer: Any) -> Optimizer:
    while hasattr(optimizer, "optimizer"):  # accelerate's wrapper takes no hooks.
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"attach() takes a torch optimizer, not {type(optimizer).__name__}.")
    if isinstance(optimizer, LBFGS):
        raise InputError(
            "LBFGS treats all parameters as one vector, so it cannot follow a rotation. Use an "
            "optimizer with state per parameter, such as AdamW."
        )
    return optimizer


def _inside_another_step(optimizer: Optimizer) -> bool:
    """Return whether a subclass's `super().step()` ran the hook, before its own step has ended.

    This reads the call stack, as a depth counter would stay wrong after a step that raised.
    """
    hooked = inspect.unwrap(type(optimizer).step, stop=lambda f: getattr(f, "hooked", False))
    steps = (frame for frame in _callers() if frame.f_code is hooked.__code__)
    return sum(frame.f_locals.get("self") is optimizer for frame in steps) > 1


def _scaler_round() -> Mapping[int, Any]:
    """Return the calling GradScaler's states by optimizer id, a dict that its `update` replaces.

    A scaler does not call an optimizer whose gradients overflowed, though it may call the others.
    """
    for frame in _callers():
        if frame.f_globals.get("__name__", "").endswith("amp.grad_scaler"):
            return getattr(frame.f_locals.get("self"), "_per_optimizer_states", {})
    return {}


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


@dataclasses.dataclass
class _UnattachedGuard:
    """Catches an optimizer that was never attached, and so would train only some of the blocks.

    We are never given that optimizer, so a global hook checks every one. A guard lives as long as
    its model, even if the user drops the rotation.
    """

    blocks: list[set[nn.Parameter]]
    patience: int | None  # Steps to wait for a first advance(); None once there is no need.
    rotates: bool  # If not, `blocks` has one entry: the LoRA adapters.
    allowed: "weakref.WeakSet[Optimizer]" = dataclasses.field(default_factory=weakref.WeakSet)

    def check(self, optimizer: Optimizer) -> None:
        present = {p for group in optimizer.param_groups for p in group["params"]}
        covered = sum(not block.isdisjoint(present) for block in self.blocks)
        if covered and _under_trainer():
            harm = "train only the blocks that are active now"
            harm = harm if self.rotates else "save checkpoints that it cannot load again"
            raise InputError(
                f"This Trainer would {harm}. Call qr.attach_trainer(trainer, rotation) before "
                "trainer.train()."
            )
        if 0 < covered < len(self.blocks):
            raise InputError(
                f"The optimizer holds {covered} of the rotation's {len(self.blocks)} blocks, so "
                "the rest would never train. Build it from rotation.parameters(), and call "
                "rotation.attach(optimizer)."
            )
        if not covered or self.patience is None:
            self.allowed.add(optimizer)
        elif not self.rotates:
            self.patience = None
            warnings.warn(
                "This optimizer is not attached, so adapter_lr is not applied and FP8 scale "
                "histories are not updated. Call rotation.attach(optimizer).",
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


def add_guard(
    model: nn.Module, blocks: Sequence[Sequence[nn.Parameter]], interval: int, rotates: bool
) -> None:
    _install_hook()
    _GUARDS[model] = _UnattachedGuard([set(block) for block in blocks], interval, rotates)


def mark_attached(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    if model in _GUARDS:
        _GUARDS[model].allowed.update(optimizers)


def mark_rotated(model: nn.Module) -> None:
    if model in _GUARDS:
        _GUARDS[model].patience = None


def remove_guard(model: nn.Module) -> None:
    _GUARDS.pop(model, None)


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    changed = None
    for model, guard in list(_GUARDS.items()):
        if optimizer not in guard.allowed:
            guard.check(optimizer)
        if sharded := vars(model).get("_sharded"):
            changed = sharded.before_step(optimizer, *(changed or (args, kwargs))) or changed
    return changed


def _under_trainer() -> bool:
    return any(frame.f_globals.get("__name__") == "transformers.trainer" for frame in _callers())
