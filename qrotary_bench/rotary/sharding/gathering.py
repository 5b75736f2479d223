"""Gathering each block before it runs, forward and backward, and dropping it afterwards."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten

from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.rotary.sharding.blocks import ShardedBlock
from qrotary_bench.rotary.sharding.bundle import Bundle
from qrotary_bench.rotary.sharding.in_flight import InFlight
from qrotary_bench.rotary.sharding.reducing import Reducer
from qrotary_bench.rotary.sharding.saving import saving_places


@dataclasses.dataclass(eq=False)
class _Call:
    """One forward of one block."""

    block: ShardedBlock
    bundle: Bundle
    versions: list[int]  # Of the weights that it ran with.
    below: "_Call | None"  # The one that backward reaches next.
    reached_in: int | None = None


class Gatherer:
    def __init__(self, blocks: Sequence[ShardedBlock], flight: InFlight, reducer: Reducer) -> None:
        self._blocks, self._flight, self._reducer = blocks, flight, reducer
        self._forward: _Call | None = None
        self._backward: _Call | None = None
        self._last: _Call | None = None
        self._watched: set[nn.Parameter] = set()
        self._awaited: object | None = None  # Stands for the backward whose end is queued.
        self._resets, self._went_back = 0, False
        for block in blocks:
            block.module.register_forward_pre_hook(functools.partial(self._enter, block))
            block.module.register_forward_hook(self._leave, always_call=True)

    def reset(self) -> None:
        """Drop all gathered buffers. Call it before and after weights freeze or activate."""
        self._flight.clear()
        self._resets += 1
        for block in self._blocks:
            block.forget_bundles()

    def put_back(self) -> None:
        """Take the gathered tensors out of the layers, where Ctrl-C may have left them."""
        if not compat.in_backward():
            self._flight.drop()

    def watch(self, parameters: Iterable[nn.Parameter]) -> None:
        """Hook replicated Parameters, which backward may reach without passing a sharded block."""
        # The garbage collector cannot see through such a hook, which would keep the model alive.
        gatherer = weakref.ref(self)
        for parameter in set(parameters) - self._watched:
            parameter.register_post_accumulate_grad_hook(functools.partial(_notify, gatherer))
            self._watched.add(parameter)

    def await_end(self) -> None:
        """Queue `_end` to run after the outermost backward. If that fails, autograd drops `end`."""
        if self._awaited is None:
            self._awaited, self._went_back = object(), True
            end = functools.partial(self._end)
            weakref.finalize(end, self._after_failure, self._awaited).atexit = False
            compat.after_backward(end)

    def _end(self) -> None:
        self._awaited = None
        self._flight.clear()
        self._reducer.after_backward()

    def _after_failure(self, awaited: object) -> None:
        if awaited is self._awaited:  # A GPU's thread may let go late, when another has begun.
            self._awaited = None
            self._flight.drop()

    def _enter(self, block: ShardedBlock, *_: Any) -> None:
        recomputing = compat.in_backward()
        if recomputing and self._backward and self._backward.block is block:
            return
        if self._went_back and not recomputing:  # A backward that failed may have fetched ahead.
            self._flight.clear()
            self._awaited, self._went_back = None, False
        autocast = compat.autocast_dtype(block.weights[0].parameter.device)
        below = self._last if self._last and self._last.block.following is block else None
        bundle = block.bundle(autocast)
        call = self._forward = _Call(block, bundle, self._versions(bundle), below)
        ahead = block.following.bundle(autocast) if block.following and not recomputing else None
        buffer = self._flight.take(bundle, ahead)
        self._fill(call, buffer, functools.partial(self._tracked, call))
        regather = functools.partial(self._regather, call)
        self._flight.in_use.enter_context(saving_places(buffer, regather))

    def _leave(self, module: Any, args: Any, output: Any) -> None:
        call, self._forward = self._forward, None
        if call is None:
            return
        self._flight.drop()
        tracked = [t for t in tree_flatten(output)[0] if isinstance(t, Tensor) and t.grad_fn]
        for tensor in tracked:
            tensor.register_hook(functools.partial(self._on_output_gradient, call))
        self._last = call if tracked else None

    def _fill(self, call: _Call, buffer: Tensor, track: Callable[[list[Any]], Any]) -> None:
        """Put the buffer's views into the block's layers, the active ones through `track`."""
        tensors = call.bundle.views(buffer)
        active = [i for i, entry in enumerate(call.bundle.entries) if not entry.frozen]
        for index, values in zip(active, track([tensors[i][0][0] for i in active]), strict=True):
            tensors[index] = [(values,)]
        self._flight.in_use.enter_context(call.block.filled(call.bundle, tensors))

    def _tracked(self, call: _Call, views: list[Tensor]) -> Sequence[Tensor]:
        weights = call.bundle.active
        if not weights or not torch.is_grad_enabled():
            return views

        def reduce(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
            self._flight.drop()
            return list(map(self._reducer.to_owner, weights, grads))

        return _Gathered.apply(views, reduce, *(weight.parameter for weight in weights))

    def _on_output_gradient(self, call: _Call, grad: Tensor) -> None:
        """Regather once per backward: a block may have several outputs, or a lower block's."""
        if call.reached_in != compat.backward_id():
            call.reached_in = compat.backward_id()
            self._regather(call)

    def _regather(self, call: _Call) -> Tensor:
        """Gather a block for backward, and fill its layers for checkpointing's second forward."""
        if self._backward is call and self._flight.buffer is not None:
            return self._flight.buffer
        if call.versions != self._versions(call.bundle):
            raise InputError(
                "The weights changed between this loss and its backward. Step the optimizer, or "
                "rotate, after the last backward."
            )
        self.await_end()
        buffer = self._flight.take(call.bundle, call.below.bundle if call.below else None)
        trains = [weight.parameter.requires_grad for weight in call.bundle.active]
        self._fill(call, buffer, lambda views: list(map(_for_recomputing, views, trains)))
        self._backward = call
        self._flight.in_use.callback(setattr, self, "_backward", None)
        return buffer

    def _versions(self, bundle: Bundle) -> list[int]:
        return [self._resets, *(weight.parameter._version for weight in bundle.active)]


class _Gathered(torch.autograd.Function):
    """One node for a block's active matrices, so that every rank reduces them all at one point,
    whichever experts its own tokens reached."""

    @staticmethod
    def forward(ctx: Any, views: list[Tensor], reduce: Any, *parameters: Tensor) -> Any:
        ctx.reduce = reduce
        ctx.set_materialize_grads(False)
        outputs = [view.detach() for view in views]
        pairs = zip(outputs, parameters, strict=True)
        ctx.mark_non_differentiable(*(values for values, p in pairs if not p.requires_grad))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *ctx.reduce(grads)


def _notify(reference: "weakref.ref[Gatherer]", parameter: Tensor) -> None:
    if gatherer := reference():
        gatherer.await_end()


def _for_recomputing(view: Tensor, trains: bool) -> Tensor:
    """Make the second forward save what the first did. Backward takes the first one's graph."""
    values = view.detach().requires_grad_(trains)
    if trains:
        values.register_hook(_refuse_reentrant)
    return values


def _refuse_reentrant(grad: Tensor) -> NoReturn:
    raise InputError(
        "Reentrant checkpointing inside a sharded block would lose its gradients. Use "
        "use_reentrant=False."
    )
