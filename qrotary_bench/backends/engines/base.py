"""The interface of an engine, and `emulated`, its reference implementation in plain torch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.backends.fp8 import E4M3, AmaxWindow, Scaling
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.backends.rounding import (
    Fp8Rounding,
    Int8Rounding,
    LlmInt8Rounding,
    MicroRounding,
)
from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.micro import Recast

# The interface that every engine implements.

UNFUSED = "The GEMM is real, but its casts are plain torch: a fused kernel would be faster."
FP8_EMULATED = "FP8 arithmetic is emulated: the rounding is real, the time is not an FP8 GPU's."


class Cast(NamedTuple):
    """An input in 8 bits. The layout of its two tensors is the business of the engine."""

    codes: Tensor
    scales: Tensor
    tokens: int
    dtype: torch.dtype  # Of the product.


class QuantizedWeight(NamedTuple):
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

    It is only ever given a `backend` that it `supports`, and may rely on that kind's members.
    """

    name: str
    # Whether a run on a CPU allocates about what it would on a GPU, for `estimate` to go by.
    stands_in_for_gpu = True
    capability = (0, 0)  # The oldest GPU that it runs on.
    decodes_whole = False  # Whether on a GPU its only working space is one decoded matrix.
    makes_casts = False  # Whether `cast` returns a `Cast`, or only changes the dtype.
    traces_casts = False  # Whether the compiler gets its casts in plain torch, to fuse them.
    scales_blocks = False  # Whether the hardware's own product applies microscaling's scales.

    def supports(self, backend: Any) -> bool:
        raise NotImplementedError

    def unavailable_reason(self, backend: Any, device: torch.device) -> str | None:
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

    def unpack(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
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

    def traced_grad(self, grad: Tensor, weight: QuantizedWeight) -> Cast:
        """Likewise of a gradient, for `input_grad`."""
        raise NotImplementedError

    def linear(self, x: Any, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        """`x` is a matrix, or what `cast` made of one."""
        return F.linear(x, self.unpack(weight, x.dtype), bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        return grad @ self.unpack(weight, grad.dtype)


# The `emulated` engine: plain torch on any device. The others are tested against it.

PLAIN_TORCH = "Emulated in plain torch: its time is not that of a tuned kernel."


class Emulated(Engine):
    """Rounds the operands and widens them again, then multiplies in floating point."""

    name = "emulated"

    def supports(self, backend: Any) -> bool:
        return not backend.lossless and not isinstance(backend.rounding, Int8Rounding)

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        return FP8_EMULATED if isinstance(backend.rounding, Fp8Rounding) else PLAIN_TORCH

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        return super().linear(self.rounded_input(x, weight), weight, bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        grad, recast = self.rounded_grad(grad, weight), recast_of(weight)
        return grad @ recast.decode().to(grad.dtype) if recast else super().input_grad(grad, weight)

    def rounded_input(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        rounding = weight.backend.rounding
        if isinstance(rounding, MicroRounding):
            return self.rounded_micro(rounding, x).to(x.dtype)
        if isinstance(rounding, Fp8Rounding):
            return self.rounded_fp8(rounding, x, E4M3, weight.input_window).to(x.dtype)
        return rounding.rounded(x) if isinstance(rounding, LlmInt8Rounding) else x

    def rounded_grad(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        rounding = weight.backend.rounding
        if isinstance(rounding, MicroRounding):
            return self.rounded_micro(rounding, grad).to(grad.dtype)
        if not isinstance(rounding, Fp8Rounding):
            return grad
        dtype = rounding.grad_dtype
        if rounding.span != "row":
            return self.rounded_fp8(rounding, grad, dtype, weight.grad_window).to(grad.dtype)
        scales = weight.packed[1]  # Powers of two, so taking them out again is exact.
        return self.rounded_fp8(rounding, grad * scales, dtype, None).div_(scales).to(grad.dtype)

    def rounded_fp8(
        self, rounding: Fp8Rounding, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None
    ) -> Tensor:
        return rounding.rounded(x, dtype, window)

    def rounded_micro(self, rounding: MicroRounding, x: Tensor) -> Tensor:
        return rounding.rounded(x)


class EmulatedInt8(Engine):
    """Multiplies the levels themselves, and scales afterwards."""

    name = "emulated"

    def supports(self, backend: Any) -> bool:
        return isinstance(backend.rounding, Int8Rounding)

    def caveat(self, backend: Any, device: torch.device) -> str | None:
        return "Integer arithmetic is emulated in floating point, so it is slower than dense."

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        (codes, scales), rounding = weight.packed, weight.backend.rounding
        out = self.product(rounding, x, scales.new_ones(weight.shape[1]), codes.t(), scales)
        return (out if bias is None else out.add_(bias)).to(x.dtype)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        (codes, scales), rounding = weight.packed, weight.backend.rounding
        ones = scales.new_ones(weight.shape[1])
        return self.product(rounding, grad, scales, codes, ones).to(grad.dtype)

    def product(
        self, rounding: Int8Rounding, x: Tensor, before: Tensor, codes: Tensor, after: Tensor
    ) -> Tensor:
        """`((x * before) @ codes) * after`, in fp32."""
        levels, steps, wide, outliers = rounding.split(x.float().contiguous(), before)
        out = (self.multiply(levels, codes) * steps).mul_(after)
        return out.addmm_(outliers, codes[wide] * after)

    def multiply(self, levels: Tensor, codes: Tensor) -> Tensor:
        return levels @ codes.float()


def recast_of(weight: QuantizedWeight) -> Recast | None:
    """What backward multiplies by, if that is not the stored matrix."""
    rounding = weight.backend.rounding
    return Recast(weight.stored(), rounding.micro) if isinstance(rounding, MicroRounding) else None
