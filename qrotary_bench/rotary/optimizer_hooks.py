"""A rotation's tie to the user's optimizers: counting their real steps, and their state."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from torch import nn
from torch.optim import LBFGS, Adagrad, Optimizer

from qrotary_bench.errors import InputError
from qrotary_bench.rotary.paged_state import release_state, reuse_paged_state


class OptimizerHooks:
    def __init__(
        self,
        optimizers: Sequence[Any],
        parameters: Mapping[nn.Parameter, str],
        on_step: Callable[[], None],
    ) -> None:
        self.optimizers = list(dict.fromkeys(map(_innermost, optimizers)))
        held = {p for o in self.optimizers for group in o.param_groups for p in group["params"]}
        missing = [name for parameter, name in parameters.items() if parameter not in held]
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
            reuse_paged_state(optimizer)
            # Adagrad starts with state for every parameter.
            for parameter, state in list(optimizer.state.items()):
                if (
                    parameter in parameters
                    and not parameter.requires_grad
                    and state.get("step") == 0
                ):
                    del optimizer.state[parameter]

    def follow(self) -> None:
        """Drop the state of what is frozen. What becomes active starts afresh."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for parameter in filter(self._parameters.__contains__, group["params"]):
                    if not parameter.requires_grad:
                        release_state(optimizer, parameter)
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
        now = _scaler_round() if len(self.optimizers) > 1 else {}
        for other, then in list(self._stepped.items()):
            if then is not now and id(optimizer) in then:  # This one was skipped in that round.
                del self._stepped[other]
        self._stepped[optimizer] = now
        if len(self._stepped) == len(self.optimizers):
            self._stepped.clear()
            self._on_step()


def _innermost(optimizer: Any) -> Optimizer:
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
    """A subclass's `super().step()` runs the hooks too, before its own step has ended.

    The stack tells. A depth counter would stay wrong for good after a step that raised.
    """
    hooked = inspect.unwrap(type(optimizer).step, stop=lambda f: getattr(f, "hooked", False))
    steps = (frame for frame in _callers() if frame.f_code is hooked.__code__)
    return sum(frame.f_locals.get("self") is optimizer for frame in steps) > 1


def _scaler_round() -> Mapping[int, Any]:
    """Keyed by the optimizers that the calling GradScaler has seen. Its `update` starts a new one.

    It does not call an optimizer whose gradients overflowed, though it may call the others.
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
