"""The `Engine` interface, and `emulated`: the plain-torch engine that others are tested against."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.backends.fp8 import E4M3, AmaxWindow, DelayedScaling, Fp8Quantizer
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.backends.quantizers import Int8Quantizer, LlmInt8Quantizer, MicroQuantizer
from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.micro import Recast

if TYPE_CHECKING:
    from qrotary_bench.backends.base import Backend
    from qrotary_bench.backends.formats.integers import Int8

FP8_EMULATED = "FP8 arithmetic is emulated: the quantization is real, but not an FP8 GPU's speed."
PLAIN_TORCH = "This format is emulated in plain torch: a tuned kernel would take a different time."

B = TypeVar("B", bound="Backend")
_Ops = TypeVar("_Ops", bound="LinearOps", covariant=True)
_Stored = TypeVar("_Stored", covariant=True)


class Cast(NamedTuple):
    """A quantized activation or gradient. The engine chooses the layout of its two tensors."""

    codes: Tensor
    scales: Tensor
    tokens: int
    dtype: torch.dtype  # The matmul's output dtype.


class LinearOps(Protocol):
    """What a frozen layer's autograd node calls. `Backend` documents each method."""

    def cast(
        self, x: Tensor, dtype: torch.dtype, scaling: DelayedScaling | None
    ) -> Tensor | Cast: ...

    def linear(
        self,
        x: Tensor | Cast,
        packed: Packed,
        shape: Shape,
        bias: Tensor | None,
        scaling: DelayedScaling | None,
    ) -> Tensor: ...

    def input_grad(
        self, grad: Tensor, packed: Packed, shape: Shape, scaling: DelayedScaling | None
    ) -> Tensor: ...


class _Format(LinearOps, Protocol[_Stored]):
    """Lets the type checker see which backends store a `Coded`, and which a plain tensor."""

    def stored(self, packed: Packed, shape: Shape) -> _Stored: ...


@dataclasses.dataclass(slots=True, eq=False)  # Every call builds one, which `frozen` would slow.
class QuantizedWeight(Generic[_Ops]):
    """One quantized matrix, what multiplies by it, and its layer's amax windows if it has any."""

    backend: _Ops
    packed: Packed
    shape: Shape
    scaling: DelayedScaling | None = None

    def stored(self: QuantizedWeight[_Format[_Stored]]) -> _Stored:
        return self.backend.stored(self.packed, self.shape)

    @property
    def input_window(self) -> AmaxWindow | None:
        return self.scaling.input if self.scaling else None

    @property
    def grad_window(self) -> AmaxWindow | None:
        return self.scaling.grad if self.scaling else None


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x.to(dtype)`, without the microsecond that it takes when there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def join_notes(*notes: str | None) -> str | None:
    return " ".join(filter(None, notes)) or None


class Engine(Generic[B]):
    """Stateless code that runs some formats. This base dequantizes, and multiplies with torch.

    It is only ever given a backend that it `supports`, and `B` is the type of those.
    """

    name: str
    # Whether a run on a CPU allocates about what it would on a GPU, for `estimate` to go by.
    allocates_like_gpu = True
    capability = (0, 0)  # The compute capability of the oldest GPU that it runs on.
    dequantizes_whole_matrix = False  # Whether that is its only workspace on a GPU.
    makes_casts = False  # Whether `cast` returns a `Cast`, or only changes the dtype.
    traces_casts = False  # Whether the compiler gets its casts in plain torch, to fuse them.
    has_block_scaled_gemm = False  # Whether the hardware applies microscaling's scales.

    def supports(self, backend: Backend) -> bool:
        raise NotImplementedError

    def unavailable_reason(self, backend: B, device: torch.device) -> str | None:
        """Return why it cannot run on `device`, with the remedy, or None if it can."""
        return None

    def runs_on(self, backend: B, capability: tuple[int, int]) -> bool:
        """Predict whether it would run on such a GPU, with only what our own install brings."""
        return capability >= self.capability

    def gemm_dtypes(self, backend: B) -> tuple[str, ...]:
        """Name a GPU's GEMM dtypes in forward and backward, unless they are the compute dtype."""
        return ()

    def is_emulated(self, backend: B, device: torch.device) -> bool:
        """Return whether its time on `device` is an emulation's, and not the format's own."""
        return self.name == "emulated" or (backend.microscaled and not self.has_block_scaled_gemm)

    def caveat(self, backend: B, device: torch.device) -> str | None:
        """Return what a reader of its timings must know."""
        return None

    def fallback_note(self, backend: B, device: torch.device) -> str | None:
        """Return what that reader must know when `auto` has skipped this engine."""
        return None

    def pack(self, backend: B, weight: Tensor) -> Packed | None:
        """Quantize with a vendor's own code, or return None to leave that to the format."""
        return None

    def check_foreign(self, packed: Packed) -> None:
        """Raise if it would misread a checkpoint's own tensors, whose scales follow no rule."""

    def unpack(self, weight: QuantizedWeight[B], dtype: torch.dtype) -> Tensor:
        stored = weight.stored()
        return as_dtype(stored.decode() if isinstance(stored, Coded) else stored, dtype)

    def cast(
        self, backend: B, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None
    ) -> Tensor | Cast:
        return as_dtype(x, dtype)

    def empty_cast(self, backend: B, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return empty tensors like those of its `Cast`, for the compiler."""
        raise NotImplementedError

    def traced_cast(self, backend: B, x: Tensor) -> Cast:
        """Quantize an activation in plain torch, if it `traces_casts`."""
        raise NotImplementedError

    def traced_grad(self, grad: Tensor, weight: QuantizedWeight[B]) -> Cast:
        """Quantize a gradient for `input_grad` in plain torch, if it `traces_casts`."""
        raise NotImplementedError

    def linear(self, x: Any, weight: QuantizedWeight[B], bias: Tensor | None) -> Tensor:
        """Compute the output. `x` is a matrix, or whatever this engine's `cast` made of one."""
        return F.linear(x, self.unpack(weight, x.dtype), bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight[B]) -> Tensor:
        return grad @ self.unpack(weight, grad.dtype)


class Emulated(Engine["Backend"]):
    """Quantizes the operands and dequantizes them again, then multiplies in floating point."""

    name = "emulated"

    def supports(self, backend: Backend) -> bool:
        return not backend.lossless and not isinstance(backend.quantizer, Int8Quantizer)

    def caveat(self, backend: Backend, device: torch.device) -> str | None:
        return FP8_EMULATED if isinstance(backend.quantizer, Fp8Quantizer) else PLAIN_TORCH

    def linear(self, x: Tensor, weight: QuantizedWeight[Backend], bias: Tensor | None) -> Tensor:
        return super().linear(self.quantize_input(x, weight), weight, bias)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight[Backend]) -> Tensor:
        grad, recast = self.quantize_grad(grad, weight), backward_recast(weight)
        return grad @ recast.decode().to(grad.dtype) if recast else super().input_grad(grad, weight)

    def quantize_input(self, x: Tensor, weight: QuantizedWeight[Backend]) -> Tensor:
        """Return the values that `x` has once it is quantized, in its own dtype."""
        quantizer = weight.backend.quantizer
        if isinstance(quantizer, MicroQuantizer):
            return self._fake_micro(quantizer, x).to(x.dtype)
        if isinstance(quantizer, Fp8Quantizer):
            return self._fake_fp8(quantizer, x, E4M3, weight.input_window).to(x.dtype)
        return quantizer.fake_quantize(x) if isinstance(quantizer, LlmInt8Quantizer) else x

    def quantize_grad(self, grad: Tensor, weight: QuantizedWeight[Backend]) -> Tensor:
        quantizer = weight.backend.quantizer
        if isinstance(quantizer, MicroQuantizer):
            return self._fake_micro(quantizer, grad).to(grad.dtype)
        if not isinstance(quantizer, Fp8Quantizer):
            return grad
        dtype = quantizer.grad_dtype
        if quantizer.granularity != "row":
            return self._fake_fp8(quantizer, grad, dtype, weight.grad_window).to(grad.dtype)
        scales = weight.packed[1]  # Powers of two, so dividing them out again is exact.
        return self._fake_fp8(quantizer, grad * scales, dtype, None).div_(scales).to(grad.dtype)

    def _fake_fp8(
        self, quantizer: Fp8Quantizer, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None
    ) -> Tensor:
        return quantizer.fake_quantize(x, dtype, window)

    def _fake_micro(self, quantizer: MicroQuantizer, x: Tensor) -> Tensor:
        return quantizer.fake_quantize(x)


class EmulatedInt8(Engine["Int8"]):
    """Multiplies the integer codes in floating point, and scales afterwards."""

    name = "emulated"

    def supports(self, backend: Backend) -> bool:
        return isinstance(backend.quantizer, Int8Quantizer)

    def caveat(self, backend: Int8, device: torch.device) -> str | None:
        return "Integer arithmetic is emulated in floating point, so it is slower than dense."

    def linear(self, x: Tensor, weight: QuantizedWeight[Int8], bias: Tensor | None) -> Tensor:
        (codes, scales), quantizer = weight.packed, weight.backend.quantizer
        out = self.matmul(quantizer, x, scales.new_ones(weight.shape[1]), codes.t(), scales)
        return (out if bias is None else out.add_(bias)).to(x.dtype)

    def input_grad(self, grad: Tensor, weight: QuantizedWeight[Int8]) -> Tensor:
        (codes, scales), quantizer = weight.packed, weight.backend.quantizer
        ones = scales.new_ones(weight.shape[1])
        return self.matmul(quantizer, grad, scales, codes, ones).to(grad.dtype)

    def matmul(
        self, quantizer: Int8Quantizer, x: Tensor, before: Tensor, codes: Tensor, after: Tensor
    ) -> Tensor:
        """Compute `((x * before) @ codes) * after` in fp32, quantizing `x * before`."""
        x_codes, x_scales, channels, outliers = quantizer.quantize(x.float().contiguous(), before)
        out = (self.integer_matmul(x_codes, codes) * x_scales).mul_(after)
        return out.addmm_(outliers, codes[channels] * after)

    def integer_matmul(self, x_codes: Tensor, codes: Tensor) -> Tensor:
        return x_codes @ codes.float()


def backward_recast(weight: QuantizedWeight[Backend]) -> Recast | None:
    """Return what backward multiplies by, if that is not the stored matrix."""
    quantizer = weight.backend.quantizer
    if isinstance(quantizer, MicroQuantizer) and isinstance(stored := weight.stored(), Coded):
        return Recast(stored, quantizer.micro)
    return None
