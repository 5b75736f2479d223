"""Gathering each block before it runs, forward and backward, and dropping it afterwards.

Autograd would keep whatever a block multiplied by. So where it saves a piece of the block's buffer,
it is given the piece's place, and in backward the same piece of the buffer that was gathered anew.
FSDP frees the storage under the saved tensors instead, which NumPy's views of ours forbid.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_leaves

from qrotary_bench.backends.packed import Packed
from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.rotary.sharding.blocks import ShardedBlock
from qrotary_bench.rotary.sharding.bundle import Bundle
from qrotary_bench.rotary.sharding.reducing import Reducer
from qrotary_bench.rotary.sharding.window import Window


@dataclasses.dataclass(eq=False)
class _Call:
    block: ShardedBlock
    bundle: Bundle
    era: int
    below: "_Call | None"  # The one that backward reaches next.
    reached_in: int | None = None


class _Place(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class Lender:
    def __init__(self, blocks: Sequence[ShardedBlock], window: Window, reducer: Reducer) -> None:
        self._blocks, self._window, self._reducer = blocks, window, reducer
        self._forward: _Call | None = None
        self._backward: _Call | None = None
        self._last: _Call | None = None
        self._era, self._ending = 0, set[int]()
        for block in blocks:
            block.module.register_forward_pre_hook(functools.partial(self._enter, block))
            block.module.register_forward_hook(self._leave, always_call=True)

    def reset(self) -> None:
        """The weights have changed their state."""
        self._window.clear()
        self._era += 1
        for block in self._blocks:
            block.forget_bundles()

    def _enter(self, block: ShardedBlock, *_: Any) -> None:
        recomputing = compat.in_backward()
        if recomputing and self._backward and self._backward.block is block:
            return
        autocast = compat.autocast_dtype(block.weights[0].parameter.device)
        below = self._last if self._last and self._last.block.following is block else None
        call = self._forward = _Call(block, block.bundle(autocast), self._era, below)
        ahead = block.following.bundle(autocast) if block.following and not recomputing else None
        buffer = self._window.take(call.bundle, ahead)
        self._fill(call, buffer, functools.partial(self._tracked, call))
        # Other hooks, such as a checkpoint's, decide for themselves what is kept.
        if torch.is_grad_enabled() and not compat.has_saved_tensor_hooks():
            pack = functools.partial(_place_of, buffer.data_ptr())
            unpack = functools.partial(self._saved, call)
            self._window.in_use.enter_context(
                torch.autograd.graph.saved_tensors_hooks(pack, unpack)
            )

    def _leave(self, module: Any, args: Any, output: Any) -> None:
        call, self._forward = self._forward, None
        if call is None:
            return
        self._window.drop()
        tracked = [t for t in tree_leaves(output) if isinstance(t, Tensor) and t.grad_fn]
        for tensor in tracked:
            tensor.register_hook(functools.partial(self._reach, call))
        self._last = call if tracked else None

    def _fill(self, call: _Call, buffer: Tensor, track: Callable[[list[Any]], Any]) -> None:
        """`track` is given the active matrices, and returns what stands for them."""
        tensors: list[list[Packed]] = call.bundle.views(buffer)
        active = [i for i, entry in enumerate(call.bundle.entries) if not entry.frozen]
        for index, values in zip(active, track([tensors[i][0][0] for i in active]), strict=True):
            tensors[index] = [(values,)]
        self._window.in_use.enter_context(call.block.filled(call.bundle, tensors))

    def _tracked(self, call: _Call, views: list[Tensor]) -> Sequence[Tensor]:
        weights = [entry.weight for entry in call.bundle.entries if not entry.frozen]
        if not weights or not torch.is_grad_enabled():
            return views

        def reduce(grads: Sequence[Tensor | None]) -> list[Tensor | None]:
            self._window.drop()
            return list(map(self._reducer.to_owner, weights, grads))

        return _Lent.apply(views, reduce, *(weight.parameter for weight in weights))

    def _reach(self, call: _Call, grad: Tensor) -> None:
        """A block may have several outputs, and hand on one of a lower block."""
        if call.reached_in != compat.backward_id():
            call.reached_in = compat.backward_id()
            self._again(call)

    def _again(self, call: _Call) -> Tensor:
        """Backward comes to that call. The layers are filled for a checkpoint's second forward."""
        if self._backward is call and self._window.buffer is not None:
            return self._window.buffer
        if call.era != self._era:
            raise InputError("The rotation moved between this loss and its backward. Swap the two.")
        if (task := compat.backward_id()) not in self._ending:
            self._ending.add(task)
            compat.after_backward(functools.partial(self._end, task))
        buffer = self._window.take(call.bundle, call.below.bundle if call.below else None)
        flags = [e.weight.parameter.requires_grad for e in call.bundle.entries if not e.frozen]
        self._fill(call, buffer, lambda views: list(map(_leaf, views, flags)))
        self._backward = call
        self._window.in_use.callback(setattr, self, "_backward", None)
        return buffer

    def _saved(self, call: _Call, saved: Tensor | _Place) -> Tensor:
        if not isinstance(saved, _Place):
            return saved
        values = self._again(call).view(saved.dtype)
        return values.as_strided(saved.shape, saved.stride, saved.offset)

    def _end(self, task: int) -> None:
        self._ending.discard(task)
        self._window.clear()
        self._reducer.after_backward()


class _Lent(torch.autograd.Function):
    """One node for a block's active matrices, so that every rank reduces them all at one point,
    whichever experts its own tokens reached."""

    @staticmethod
    def forward(ctx: Any, views: list[Tensor], reduce: Any, *parameters: Tensor) -> Any:
        ctx.reduce = reduce
        ctx.set_materialize_grads(False)
        lent = [view.detach() for view in views]
        pairs = zip(lent, parameters, strict=True)
        ctx.mark_non_differentiable(*(values for values, p in pairs if not p.requires_grad))
        return tuple(lent)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *ctx.reduce(grads)


def _leaf(view: Tensor, requires_grad: bool) -> Tensor:
    return view.detach().requires_grad_(requires_grad)


def _place_of(address: int, tensor: Tensor) -> Tensor | _Place:
    with contextlib.suppress(RuntimeError):  # A sparse tensor, or a wrapper, has no storage.
        if tensor.untyped_storage().data_ptr() == address:
            return _Place(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
    return tensor.detach()
