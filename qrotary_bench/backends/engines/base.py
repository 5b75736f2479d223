"""The interface that every engine implements."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.backends.fp8.window import AmaxWindow, Scaling
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.kernels.coded import Coded

UNFUSED = "The GEMM is real, but its casts are plain torch: a fused kernel would be faster."
FP8_EMULATED = "FP8 arithmetic is emulated: the rounding is real, the time is not an FP8 GPU's."


class Cast(NamedTuple):
    """An input in 8 bits. The layout of its two tensors is the business of the engine."""

    codes: Tensor
    scales: Tensor
    tokens: int
    dtype: torch.dtype  # Of the product.


class Matrix(NamedTuple):
    """One packed weight, and its layer's amax windows if the format keeps any."""

    backend: Any
    packed: Packed
    shape: Shape
    scaling: Scaling | None = None

    def stored(self) -> Any:
        return self.backend.stored(self.packed, self.shape)

    @property
    def input_window(self) -> AmaxWindow | None:
        return self.scaling.input if self.scaling else None

    @property
    def grad_window(self) -> AmaxWindow | None:
        return self.scaling.grad if self.scaling else None


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which takes a microsecond even when it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


class Engine:
    """Stateless. As it stands, it unpacks the whole matrix and multiplies with torch.

    It is only ever given a `backend` that it `serves`, and may rely on that kind's members.
    """

    name: str
    # Whether a run on a CPU allocates about what it would on a GPU, for `estimate` to go by.
    stands_in_for_gpu = True
    capability = (0, 0)  # The oldest GPU that it runs on.
    decodes_whole = False  # Whether on a GPU its only working space is one decoded matrix.
    makes_casts = False  # Whether `cast` returns a `Cast`, or only changes the dtype.
    traces_casts = False  # Whether the compiler gets its casts in plain torch, to fuse them.
    scales_blocks = False  # Whether the hardware's own product applies microscaling's scales.

    def serves(self, backend: Any) -> bool:
        raise NotImplementedError

    def problem(self, backend: Any, device: torch.device) -> str | None:
        """Why it cannot run a format that it serves on `device`, with the remedy."""
        return None

    def runs_on(self, backend: Any, capability: tuple[int, int]) -> bool:
        """For planning: on a GPU that is not here, with only what our own install brings."""
        return capability >= self.capability

    def units(self, backend: Any) -> tuple[str, ...]:
        """A GPU's arithmetic for forward and then backward, as far as it is not the dtype's."""
        return ()

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        """What a reader of its timings must know."""
        return None

    def fallback_note(self, backend: Any, device: torch.device) -> str | None:
        """What that reader must know when `auto` has passed it over."""
        return None

    def pack(self, backend: Any, weight: Tensor) -> Packed | None:
        """None, unless a vendor's own quantizer makes the format's bytes."""
        return None

    def unpack(self, weight: Matrix, dtype: torch.dtype) -> Tensor:
        stored = weight.stored()
        return as_dtype(stored.decode() if isinstance(stored, Coded) else stored, dtype)

    def cast(
        self, backend: Any, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None
    ) -> Tensor | Cast:
        return as_dtype(x, dtype)

    def empty_cast(self, backend: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """Tensors like those of the `Cast` that it makes, for the compiler."""
        raise NotImplementedError

    def traced_cast(self, backend: Any, x: Tensor) -> Cast:
        """If it `traces_casts`: the same as `cast`, in plain torch."""
        raise NotImplementedError

    def traced_grad(self, grad: Tensor, weight: Matrix) -> Cast:
        """Likewise of a gradient, for `input_grad`."""
        raise NotImplementedError

    def linear(self, x: Any, weight: Matrix, bias: Tensor | None) -> Tensor:
        """`x` is a matrix, or what `cast` made of one."""
        return F.linear(x, self.unpack(weight, x.dtype), bias)

    def input_grad(self, grad: Tensor, weight: Matrix) -> Tensor:
        return grad @ self.unpack(weight, grad.dtype)
