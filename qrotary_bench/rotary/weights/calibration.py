"""Calibration for GPTQ: the Hessian of each layer's inputs, gathered a block at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.machine import compat

# Stands for the output of the previous block, so that a batch keeps only one hidden state.
_PREVIOUS = object()


class InputMoments:
    """Accumulates `x.T @ x` of an active layer: each training forward once, and no evaluation."""

    def __init__(self) -> None:
        self.hessian: Tensor | None = None
        # Under checkpointing a forward runs twice, and only the first or only the second of them
        # may have gradients on. Whichever comes first is the one that counts.
        self._in_backward: bool | None = None

    def observe(self, x: Tensor) -> None:
        if not torch.is_grad_enabled():
            return
        if self._in_backward is None:
            self._in_backward = compat.in_backward()
        if self._in_backward != compat.in_backward():
            return
        rows = x.detach().reshape(-1, x.shape[-1]).float()
        if compat.autocast_dtype(x.device) == torch.float16:  # A step that overflows is skipped.
            rows = rows.nan_to_num(0.0, 0.0, 0.0)
        if self.hessian is None:
            self.hessian = rows.new_zeros(rows.shape[1], rows.shape[1])
        with compat.without_autocast():
            self.hessian = self.hessian.to(x.device).addmm_(rows.t(), rows)


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _AllBlocksSeen(Exception):
    pass


def as_batches(calibration: Iterable[Any]) -> list[Any]:
    """List the user's calibration data, which may also be a single batch."""
    is_single = isinstance(calibration, Tensor) or hasattr(calibration, "keys")
    if not (batches := [calibration] if is_single else list(calibration)):
        raise InputError("calibration is empty. Give a few training batches, or None.")
    return batches


def calibrate(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    batches: Sequence[Any],
    activated: Callable[[nn.Module], contextlib.AbstractContextManager[None]],
) -> None:
    """Run each block on its inputs while `activated(block)` holds it active.

    The block is then frozen, so the next one is calibrated on its quantized outputs.
    """
    with evaluating(model):
        calls = [_trace(model, blocks, batch) for batch in batches]
        hidden: list[Any] = [None] * len(batches)
        for block in calls[0]:
            with activated(block), torch.enable_grad():  # Layers observe only training forwards.
                for call, previous in zip(calls, hidden, strict=True):
                    _run(block, call.get(block), previous)
            with torch.no_grad():
                hidden = [_run(block, c.get(block), h) for c, h in zip(calls, hidden, strict=True)]


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _trace(model: nn.Module, blocks: Sequence[nn.Module], batch: Any) -> dict[nn.Module, _Call]:
    """Record the arguments of each block's first call, in the order that the blocks run."""
    calls: dict[nn.Module, _Call] = {}
    last = _PREVIOUS

    def record(block: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        nonlocal last
        if block in calls or block not in blocks:  # A streamed block's copy has its hooks too.
            return
        calls[block] = _substitute(_Call(args, kwargs), last, _PREVIOUS)
        last = _hidden_state(output)
        if len(calls) == len(blocks):
            raise _AllBlocksSeen

    hooks = [block.register_forward_hook(record, with_kwargs=True) for block in blocks]
    try:
        with torch.no_grad(), contextlib.suppress(_AllBlocksSeen):
            _call_model(model, batch)
    except TypeError as error:
        raise InputError(
            f"The model refused a calibration batch ({one_line(error)}). Each must be its input: "
            "a tensor, a tuple of arguments or a dict of keyword arguments."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def _call_model(model: nn.Module, batch: Any) -> None:
    if callable(batch):  # Such a batch calls the model itself.
        batch(model)
    else:
        args, kwargs = _arguments(model, batch)
        model(*args, **kwargs)


def _arguments(model: nn.Module, batch: Any) -> _Call:
    device = next(model.parameters()).device

    def to_device(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    # A key-value cache would grow each time a block is replayed.
    kwargs = {"use_cache": False} if hasattr(getattr(model, "config", None), "use_cache") else {}
    if isinstance(batch, Mapping):
        return _Call((), {**{key: to_device(value) for key, value in batch.items()}, **kwargs})
    args = batch if isinstance(batch, tuple | list) else [batch]
    return _Call(tuple(map(to_device, args)), kwargs)


def _run(block: nn.Module, call: _Call | None, previous: Tensor | None) -> Any:
    if call is None:
        return previous
    # A block may add to its input in place, and it runs twice.
    args, kwargs = _substitute(call, _PREVIOUS, None if previous is None else previous.clone())
    return _hidden_state(block(*args, **kwargs))


def _substitute(call: _Call, old: Any, new: Any) -> _Call:
    args = tuple(new if value is old else value for value in call.args)
    return _Call(args, {key: new if value is old else value for key, value in call.kwargs.items()})


def _hidden_state(output: Any) -> Any:
    first = output[0] if isinstance(output, tuple | list) else output
    return first if isinstance(first, Tensor) else torch.empty(0)
