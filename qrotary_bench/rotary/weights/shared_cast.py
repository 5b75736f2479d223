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


_latest: _Entry | None = None


def cast_input(
    x: Tensor, dtype: torch.dtype, backend: Any, scaling: Scaling | None, reader: Tensor
) -> Any:
    """`backend.cast` of `x` as a matrix. `reader` is any tensor that is this layer's own.

    A layer never takes a cast twice. Its second call is a new use of the buffer, which may have
    been refilled unseen, or a benchmark's loop, which must pay for every cast.
    """
    global _latest
    # Each amax window must see the input itself, and an inference tensor does not count changes.
    shareable = scaling is None and not x.is_inference()
    kind = (backend, dtype, x._version, compat.stream_of(x.device)) if shareable else ()
    entry = _latest
    if entry and entry.source() is x and entry.kind == kind and id(reader) not in entry.readers:
        entry.readers.add(id(reader))
        return entry.cast
    entry = _latest = None
    rows = as_matrix(x)
    cast = backend.cast(rows, dtype, scaling)
    if shareable and cast is not rows:
        _latest = _Entry(weakref.ref(x, forget), kind, cast, {id(reader)})
    return cast


def as_matrix(x: Tensor) -> Tensor:
    """Its last axis as columns, outside autograd."""
    x = x.detach() if x.requires_grad else x
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def forget(source: Any = None) -> None:
    global _latest
    _latest = None
