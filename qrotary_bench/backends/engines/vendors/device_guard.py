"""The FP8 vendors launch on the current GPU, and put their own tensors there."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import Matrix

F = TypeVar("F", bound=Callable[..., Any])


def on_its_device(method: F) -> F:
    """Run an engine's method with the GPU of its weight as the current one."""

    @functools.wraps(method)
    def guarded(*args: Any) -> Any:
        tensors = (a.packed[0] if isinstance(a, Matrix) else a for a in args)
        with torch.cuda.device_of(next(t for t in tensors if isinstance(t, Tensor))):
            return method(*args)

    return cast(F, guarded)
