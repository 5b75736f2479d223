"""The state of bitsandbytes' paged optimizers, which the library has no way to free.

So what a frozen block leaves is handed to the next block that needs a buffer of its size.
"""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class _Pool:
    """Stands in for the optimizer's `get_state_buffer`."""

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


def reuse_paged_state(optimizer: Any) -> None:
    if getattr(optimizer, "is_paged", False) and not isinstance(optimizer.get_state_buffer, _Pool):
        optimizer.get_state_buffer = _Pool(optimizer.get_state_buffer)


def release_state(optimizer: Any, parameter: nn.Parameter) -> None:
    """Drop that Parameter's state, of any optimizer."""
    pool = getattr(optimizer, "get_state_buffer", None)
    for values in optimizer.state.pop(parameter, {}).values():
        if isinstance(pool, _Pool) and getattr(values, "is_paged", False):
            pool.spare[parameter.shape, parameter.device, values.dtype].append(values)
