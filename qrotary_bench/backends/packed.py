"""What a packed matrix is, and which weights can become one."""

import contextlib
import contextvars
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from qrotary_bench.errors import InputError, NonFiniteError
from qrotary_bench.machine import compat

Packed = tuple[Tensor, ...]
Shape = tuple[int, int]

# The smallest magnitude that rounds to infinity in fp16.
FP16_OVERFLOW = 65520.0

_MEASURED = contextvars.ContextVar[float | None]("measured", default=None)


def amax(x: Tensor) -> Tensor:
    """The largest magnitude as an fp32 scalar, with no full-size temporary."""
    low, high = compat.aminmax(x.detach())
    return torch.maximum(-low.float(), high.float())


@contextlib.contextmanager
def measured(largest: float | None) -> Iterator[None]:
    """Pack a weight whose largest magnitude is known, so that no check waits for the device."""
    token = _MEASURED.set(largest)
    try:
        yield
    finally:
        _MEASURED.reset(token)


def magnitude(weight: Tensor) -> float:
    """The largest one in the weight that is being packed."""
    largest = _MEASURED.get()
    if largest is None:
        return 0.0 if weight.is_meta else amax(weight).item()
    return largest


def checked(weight: Tensor) -> Tensor:
    """`weight`, detached, once it is known to be a finite matrix.

    Quantizers hide faults: bitsandbytes turns NaN into a finite number.
    """
    if weight.dim() != 2 or not weight.is_floating_point() or not weight.numel():
        raise InputError(
            f"Only a floating-point (out, in) matrix can be packed, not {weight.dtype} of shape "
            f"{tuple(weight.shape)}."
        )
    if not math.isfinite(magnitude(weight)):
        raise NonFiniteError(
            "The weight holds NaN or infinity. Check the checkpoint, or if the weight has trained, "
            "lower the learning rate."
        )
    return weight.detach()
