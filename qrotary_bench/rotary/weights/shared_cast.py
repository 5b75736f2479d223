"""Layers that read the same input, such as q, k and v, cast it once.

Only the latest cast is kept, and only until its input is freed, a frozen layer reads something
else, or backward begins.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.fp8.window import Scaling
from qrotary_bench.machine import compat


class _Entry(NamedTuple):
    source: "weakref.ref[Tensor]"
    kind: tuple[Any, ...]
    cast: Any
    readers: set[int]


_latest: dict[str, _Entry] = {}


def cast_input(
    x: Tensor, dtype: torch.dtype, backend: Any, scaling: Scaling | None, reader: Tensor
) -> Any:
    """`backend.cast` of `x` as a matrix. `reader` is any tensor that is this layer's own."""
    if scaling is not None:  # Each amax window must see the input itself.
        return backend.cast(as_matrix(x), dtype, scaling)
    kind = backend, dtype
    if (cast := _take("cast", x, kind, reader)) is None:
        rows = as_matrix(x)
        if (cast := backend.cast(rows, dtype, None)) is not rows:
            _keep("cast", x, kind, reader, cast)
    return cast


def narrowed(x: Tensor, dtype: torch.dtype, reader: Tensor) -> Tensor:
    """`x.to(dtype)`, outside autograd, for the adapters of those layers."""
    if x.dtype == dtype:
        return x
    if (narrow := _take("narrow", x, (dtype,), reader)) is None:
        _keep("narrow", x, (dtype,), reader, narrow := x.detach().to(dtype))
    return narrow


def _take(slot: str, x: Tensor, kind: tuple[Any, ...], reader: Tensor) -> Any:
    """A layer never takes a cast twice. Its second call is a new use of the buffer, which may have
    been refilled unseen, or a benchmark's loop, which must pay for every cast."""
    entry = _latest.get(slot)
    same = entry and entry.source() is x and entry.kind == _stamped(kind, x)
    if entry and same and id(reader) not in entry.readers:
        entry.readers.add(id(reader))
        return entry.cast
    _latest.pop(slot, None)
    return None


def _keep(slot: str, x: Tensor, kind: tuple[Any, ...], reader: Tensor, cast: Any) -> None:
    if not x.is_inference():  # An inference tensor does not count changes.
        source = weakref.ref(x, lambda _: _latest.pop(slot, None))
        _latest[slot] = _Entry(source, _stamped(kind, x), cast, {id(reader)})


def _stamped(kind: tuple[Any, ...], x: Tensor) -> tuple[Any, ...]:
    return *kind, x._version, compat.stream_of(x.device)


def as_matrix(x: Tensor) -> Tensor:
    """Its last axis as columns, outside autograd."""
    x = x.detach() if x.requires_grad else x
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def forget() -> None:
    _latest.clear()
