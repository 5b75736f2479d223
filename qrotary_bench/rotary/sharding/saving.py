"""Saved-tensor hooks that keep, for a view of a block's gathered buffer, only its position.

Backward finds the view in the buffer that was gathered anew. FSDP frees the storage under the
saved tensors instead, which torch forbids once NumPy has seen one, as our CPU kernels make it.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.machine import compat


class _Place(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def saving_places(
    buffer: Tensor, regather: Callable[[], Tensor]
) -> contextlib.AbstractContextManager[Any]:
    """Save views of `buffer` by position. Other tensors go to any outer hooks, as `save_on_cpu`."""
    pack, unpack = compat.saved_tensor_hooks() or (_with_version, _unchanged)
    # A checkpoint keeps nothing, and must see its second forward save what its first did.
    if not torch.is_grad_enabled() or pack.__module__ == "torch.utils.checkpoint":
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        functools.partial(_packed, buffer.data_ptr(), pack),
        functools.partial(_unpacked, regather, unpack),
    )


def _packed(address: int, pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    with contextlib.suppress(RuntimeError):  # A sparse tensor, or a wrapper, has no storage.
        if tensor.untyped_storage().data_ptr() == address:
            return _Place(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
    return pack(tensor)


def _unpacked(
    regather: Callable[[], Tensor], unpack: Callable[[Any], Tensor], saved: Any
) -> Tensor:
    if not isinstance(saved, _Place):
        return unpack(saved)
    return regather().view(saved.dtype).as_strided(saved.shape, saved.stride, saved.offset)


def _with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version


def _unchanged(saved: tuple[Tensor, int]) -> Tensor:
    """Check for in-place changes, which autograd does not do under saved-tensor hooks."""
    tensor, version = saved
    if tensor._version != version:
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} that backward needs has been modified by an "
            "inplace operation. Change a copy, and step the optimizer after the last backward."
        )
    return tensor
