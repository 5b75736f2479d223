"""`Backend`, the interface that every quantization format implements."""

import dataclasses
import functools
from typing import Any, ClassVar

import torch
from torch import Tensor

from qrotary_bench.backends.engines import ENGINE_NAMES, engines_for
from qrotary_bench.backends.engines.base import Cast, Engine, QuantizedWeight, join_notes
from qrotary_bench.backends.fp8 import DelayedScaling
from qrotary_bench.backends.packed import Packed, Shape, dequantize_rows
from qrotary_bench.backends.quantizers import ActivationQuantizer
from qrotary_bench.errors import UnavailableError, check_choice
from qrotary_bench.kernels.coded import Coded
from qrotary_bench.machine.devices import import_unavailable_reason


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """A stateless quantization format for an (out, in) matrix. Its fields are its options.

    A format says what is stored (`pack`, `stored`) and how activations and gradients are quantized
    (`quantizer`). An engine does the rest. The quantized tensors are the same under every engine,
    so `auto` is resolved per device, and a frozen layer can move between devices.
    """

    name: ClassVar[str]
    library: ClassVar[str | None] = None  # What `pack` imports, under every engine.
    coded: ClassVar[bool] = True  # Whether `stored` gives a `Coded`, and not plain floats.
    opaque: ClassVar[bool] = False  # Whether it has no `stored`, so that only `unpack` can read it.
    lossless: ClassVar[bool] = False
    calibrates: ClassVar[bool] = False  # Whether `pack_calibrated` uses its Hessian.
    microscaled: ClassVar[bool] = False  # Whether running it natively takes a block-scaled GEMM.
    shares_scale: ClassVar[bool] = False  # Whether `pack_fused` uses its amax.

    engine: str = "auto"

    @property
    def peak_code(self) -> int:
        """The magnitude that a block's largest weight must keep, if its scale is found from it."""
        return 0

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ENGINE_NAMES)

    def pack(self, weight: Tensor) -> Packed:
        """Quantize a matrix into a tuple of plain tensors."""
        raise NotImplementedError

    def pack_calibrated(self, weight: Tensor, hessian: Tensor | None) -> Packed:
        """Quantize for inputs whose second moments, `x.T @ x`, are `hessian`."""
        return self.pack(weight)

    def pack_fused(self, weight: Tensor, largest: float) -> Packed:
        """Quantize one part of a matrix that a server fuses, and whose amax is `largest`."""
        return self.pack(weight)

    def grid_for(self, weight: Tensor, nearest: Packed) -> Packed:
        """Return the tensors under whose scales to round a weight that lies near its levels.

        `nearest` is the weight as `pack` quantized it.
        """
        return nearest

    def pack_beside(self, weight: Tensor, earlier: Packed) -> Packed | None:
        """Quantize with the tensor scale of `earlier`, if it `shares_scale` and that still fits."""
        return None

    def stored(self, packed: Packed, shape: Shape) -> Coded | Tensor:
        """Describe the quantized tensors in the form that the engines read."""
        raise NotImplementedError

    @functools.cached_property
    def quantizer(self) -> ActivationQuantizer | None:
        """The quantizer of activations and gradients, or None for a weight-only format."""
        return None

    @property
    def computes_by_token(self) -> bool:
        """Whether a token's result is independent of the others, so that a batch can be tiled."""
        return self.quantizer is None or self.quantizer.is_per_token

    def new_scaling(self) -> DelayedScaling | None:
        """Create one layer's amax history, if this format uses delayed scaling."""
        return None

    def unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Dequantize the whole matrix."""
        weight = QuantizedWeight(self, packed, (shape[0], shape[1]))
        return self.resolve_engine(packed[0].device).unpack(weight, dtype)

    def gather_rows(
        self, chunks: Packed, chunk_shape: Shape, ids: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """Dequantize some rows of a vocabulary, given its chunks as `merge_chunks` returns them."""
        stored = self.stored(chunks, chunk_shape)
        if isinstance(stored, Coded):
            return dequantize_rows(stored, ids).to(dtype)
        return stored.index_select(0, ids).to(dtype)

    @property
    def can_merge_chunks(self) -> bool:
        """Whether merged chunks are a valid matrix too, which per-tensor scales rule out."""
        return not self.opaque

    def merges_chunks_on(self, device: torch.device) -> bool:
        """Return whether to merge a head's chunks: a GPU outruns the host that launches them."""
        return device.type == "cuda" and self.can_merge_chunks

    def cast(
        self, x: Tensor, dtype: torch.dtype, scaling: DelayedScaling | None = None
    ) -> Tensor | Cast:
        """Do the part of `linear` in `dtype` that needs no weight, so that layers can share it."""
        return self.resolve_engine(x.device).cast(
            self, x, dtype, scaling.input if scaling else None
        )

    def linear(
        self,
        x: Tensor | Cast,
        packed: Packed,
        shape: Shape,
        bias: Tensor | None,
        scaling: DelayedScaling | None = None,
    ) -> Tensor:
        """Compute `x @ weight.T + bias` for a 2-D `x` or its `cast`, in its dtype."""
        weight = QuantizedWeight(self, packed, shape, scaling)
        return self.resolve_engine(packed[0].device).linear(x, weight, bias)

    def input_grad(
        self, grad: Any, packed: Packed, shape: Shape, scaling: DelayedScaling | None = None
    ) -> Tensor:
        """Compute `grad @ weight` for a 2-D `grad`, or for the engine's `traced_grad` of one."""
        weight = QuantizedWeight(self, packed, shape, scaling)
        return self.resolve_engine(packed[0].device).input_grad(grad, weight)

    @functools.cached_property
    def candidates(self) -> dict[str, Engine]:
        """The engines that support this format, by name, in the order that `auto` tries them."""
        return engines_for(self)

    @property
    def engines(self) -> tuple[str, ...]:
        return tuple(self.candidates)

    def engine_on(self, device: torch.device) -> str:
        return self.resolve_engine(device).name

    def resolve_engine(self, device: torch.device) -> Engine:
        """Return the engine that runs on `device`. One that the user named never falls back."""
        if device not in self._resolved:
            self._resolved[device] = self._first_available(self._allowed_engines(), device)
        return self._resolved[device]

    def planned_engine(self, capability: tuple[int, int]) -> Engine:
        """Return the engine that would run on a GPU of that compute capability."""
        for engine in map(self.candidates.get, self._allowed_engines()):
            if engine and engine.runs_on(self, capability):
                return engine
        raise UnavailableError(
            f"{self.name} cannot run on the {self.engine} engine at compute capability "
            f"{capability[0]}.{capability[1]}. Use engine auto."
        )

    def require(self, device: torch.device) -> None:
        """Raise unless some engine runs on `device`. The plainest is tried first, so that under
        `auto` a process that only checks compiles nothing and takes no GPU memory."""
        self._first_available(self._allowed_engines()[::-1], device)

    def unavailable_reason(self, engine: str, device: torch.device) -> str | None:
        """Return why `engine` cannot run on `device`, with the remedy, or None if it can."""
        if engine not in self.candidates:
            return f"it has no such engine. Use auto, {', '.join(self.engines)}."
        if self.library and (reason := import_unavailable_reason(self.library)):
            return reason
        return self.candidates[engine].unavailable_reason(self, device)

    def is_emulated(self, device: torch.device) -> bool:
        """Return whether a time measured on `device` is that of an emulation of this format."""
        return self.resolve_engine(device).is_emulated(self, device)

    def caveat(self, device: torch.device) -> str | None:
        """Return what a reader of this backend's timings on `device` must know."""
        chosen, allowed = self.resolve_engine(device), self._allowed_engines()
        skipped = allowed[: allowed.index(chosen.name)]
        notes = [self.candidates[name].fallback_note(self, device) for name in skipped]
        return join_notes(*notes, chosen.caveat(self, device))

    def _allowed_engines(self) -> tuple[str, ...]:
        return self.engines if self.engine == "auto" else (self.engine,)

    def _first_available(self, engines: tuple[str, ...], device: torch.device) -> Engine:
        for engine in engines:
            if self.unavailable_reason(engine, device) is None:
                return self.candidates[engine]
        plainest = self._allowed_engines()[-1]
        reason = self.unavailable_reason(plainest, device)
        raise UnavailableError(f"{self.name} cannot run on the {plainest} engine: {reason}")

    @functools.cached_property
    def _resolved(self) -> dict[torch.device, Engine]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        # A copy may be loaded on another machine, so it resolves its engines anew.
        return {k: v for k, v in vars(self).items() if k not in ("_resolved", "candidates")}
