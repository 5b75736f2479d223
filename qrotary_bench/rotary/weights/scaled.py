"""Tensors held in FP8 or fp16 beside a scale: an active layer's gradient and optimizer state."""

from typing import NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.fp8 import cast
from qrotary_bench.backends.fp8.cast import E4M3, msamp_scale
from qrotary_bench.backends.fp8.window import current_scale
from qrotary_bench.kernels.coded import byte_table


class Scaled(NamedTuple):
    """A narrow tensor and the factor that restores its values."""

    codes: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, x: Tensor, dtype: torch.dtype) -> "Scaled":
        scale = current_scale(x, msamp_scale, dtype)
        return cls(cast.encode(x, scale, dtype), scale.reciprocal())

    def values(self) -> Tensor:
        if self.codes.element_size() > 1 or self.codes.is_cuda:
            return self.codes.float().mul_(self.inverse)
        # On a CPU a look-up is several times faster than torch's own cast from FP8.
        table = byte_table(self.codes.dtype, self.codes.device) * self.inverse
        return table[self.codes.view(torch.uint8).int()]


class PackedGrad:
    """A weight gradient held in E4M3, for an optimizer that sets one as `parameter.packed_grad`.

    Every other optimizer, and clipping, read `.grad`, which must have the Parameter's dtype.
    """

    def __init__(self) -> None:
        self.total: Scaled | None = None

    def add(self, grad: Tensor) -> None:
        self.total = Scaled.of(grad if self.total is None else self.total.values() + grad, E4M3)

    def take(self, dense: Tensor | None) -> Tensor | None:
        """The gradient so far, plus any that reached `.grad` by another path. It is then spent."""
        total, self.total = self.total, None
        if total is None:
            return dense
        return total.values() if dense is None else total.values().add_(dense)


def pack_gradients_of(parameter: Tensor) -> None:
    """If it has a `packed_grad`, each gradient moves there as soon as backward has made it."""
    if _pack not in (parameter._post_accumulate_grad_hooks or {}).values():
        parameter.register_post_accumulate_grad_hook(_pack)


def _pack(parameter: Tensor) -> None:
    packed = getattr(parameter, "packed_grad", None)
    if packed and parameter.grad is not None:
        packed.add(parameter.grad)
        parameter.grad = None
