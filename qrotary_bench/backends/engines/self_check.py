"""The self-check: before an engine is used on a device, it is compared with `emulated` there."""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import B, Engine, QuantizedWeight
from qrotary_bench.backends.packed import Shape
from qrotary_bench.backends.quantizers import Int8Quantizer
from qrotary_bench.kernels.trial import self_check_failure, unobserved
from qrotary_bench.machine.devices import gpu_unavailable_reason, timed

if TYPE_CHECKING:
    from qrotary_bench.backends.base import Backend

_Weight = QuantizedWeight["Backend"]

# Multiples of 16, as in models, but with a partial block each way.
_TOKENS, _SHAPE = 37, (272, 528)
# A format's own error is several times this, so a wrong scale or rounding shows.
_TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 3e-3, torch.float32: 3e-3}
# Matmuls of this size outlast their launch on the fastest GPUs, and take about 100 MB.
_TIMED_SIDE = 4096
_SLOW_INT8 = (
    "On this GPU torch's int8 matmul takes over twice as long as its bf16 matmul. For speed, "
    "use an FP8 or weight-only backend."
)


class SelfChecked(Engine[B]):
    """An engine that must pass the self-check. That includes those that only call a GEMM of
    torch's, because that GEMM may be why the engine before them failed."""

    def unmet_requirement(self, backend: B, device: torch.device) -> str | None:
        """Return a reason why it is unavailable that is known without running anything."""
        raise NotImplementedError

    def is_expected(self, backend: B, device: torch.device) -> bool:
        """Return whether a user would be surprised if `auto` skipped it."""
        return self.unmet_requirement(backend, device) is None

    def unavailable_reason(self, backend: B, device: torch.device) -> str | None:
        reason = self.unmet_requirement(backend, device) or run_self_check(self, backend, device)
        if reason is None and "int8" in self.gemm_dtypes(backend):
            slow_int8_note(device)  # So that it warns before any training.
        return reason

    def fallback_note(self, backend: B, device: torch.device) -> str | None:
        if not self.is_expected(backend, device):
            return None
        reason = backend.unavailable_reason(self.name, device) or ""
        reason = re.sub(r", or (use )?engine auto[^.]*", "", reason)  # The user is on `auto`.
        return f"This fell back from the {self.name} engine: {reason}"


@functools.cache
def run_self_check(engine: Engine, backend: Backend, device: torch.device) -> str | None:
    """Return why `engine` cannot be trusted with that format on `device`, or None."""
    return self_check_failure(functools.partial(_compare, engine, backend, device), "emulated")


@functools.cache
def slow_int8_note(device: torch.device) -> str | None:
    """Time `torch._int_mm` on a GPU, once, and warn if it is far slower than bf16.

    No engine is skipped for it. Ranks and workers could then choose differently, and the one
    that is left, `emulated`, multiplies in fp32.
    """
    if gpu_unavailable_reason(device):
        return None

    def seconds(matmul: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype) -> float:
        x = torch.ones(_TIMED_SIDE, _TIMED_SIDE, dtype=dtype, device=device)
        # The best of several, as the first loads a kernel and another process may share the GPU.
        return min(timed(device, lambda: matmul(x, x.t()))[1] for _ in range(8))

    with unobserved():
        ratio = seconds(torch._int_mm, torch.int8) / seconds(torch.mm, torch.bfloat16)
    if ratio <= 2:
        return None
    warnings.warn(f"{_SLOW_INT8} It took {ratio:.1f} times as long.", stacklevel=2)
    return _SLOW_INT8


def _compare(engine: Engine, backend: Backend, device: torch.device) -> list[tuple[float, float]]:
    trial = _Comparison(engine, backend, device)
    weight, errors = trial.weight(_SHAPE), []
    for dtype in _TOLERANCE:
        errors.append(trial.forward(weight, trial.gaussian(_TOKENS, _SHAPE[1]), dtype))
        errors.append(trial.backward(weight, trial.gaussian(_TOKENS, _SHAPE[0]), dtype))
    return errors + _compare_wide_rows(engine, backend, device) if engine.makes_casts else errors


def _compare_wide_rows(
    engine: Engine, backend: Backend, device: torch.device
) -> list[tuple[float, float]]:
    """Check the extra loops that a cast kernel takes for columns beyond its first block."""
    from qrotary_bench.kernels.gpu.launch import WIDEST_BLOCK

    if isinstance(backend.quantizer, Int8Quantizer):
        # The outliers would be taken from those columns, and so bypass the loops.
        backend = dataclasses.replace(backend, outliers=0)  # type: ignore[call-arg]
    trial, width = _Comparison(engine, backend, device), WIDEST_BLOCK + _SHAPE[0]
    rows = trial.gaussian(3, width)
    rows[:, WIDEST_BLOCK:] *= 16  # They then set the scale, and make up most of each sum.
    return [
        trial.forward(trial.weight((16, width)), rows, torch.bfloat16),
        trial.backward(trial.weight((width, 16)), rows, torch.bfloat16),
    ]


class _Comparison:
    """Runs an engine beside `emulated`. Each direction returns (relative error, tolerance)."""

    def __init__(self, engine: Engine, backend: Backend, device: torch.device) -> None:
        self.backend, self.device, self.generator = backend, device, torch.Generator()
        self.reference = dataclasses.replace(backend, engine="emulated")
        self.engines = engine, self.reference.resolve_engine(device)

    def gaussian(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return values.to(self.device)

    def weight(self, shape: Shape) -> _Weight:
        packed = self.reference.pack_calibrated(self.gaussian(*shape) * 0.02, None)
        return QuantizedWeight(self.backend, packed, shape)

    def forward(self, weight: _Weight, x: Tensor, dtype: torch.dtype) -> tuple[float, float]:
        bias = self.gaussian(weight.shape[0]).to(dtype) * 0.1

        def linear(engine: Engine, copy: _Weight) -> Tensor:
            return engine.linear(engine.cast(self.backend, x, dtype, copy.input_window), copy, bias)

        return self._error(linear, weight), _TOLERANCE[dtype]

    def backward(self, weight: _Weight, grad: Tensor, dtype: torch.dtype) -> tuple[float, float]:
        error = self._error(lambda engine, copy: engine.input_grad(grad.to(dtype), copy), weight)
        return error, _TOLERANCE[dtype]

    def _error(self, compute: Callable[[Engine, _Weight], Tensor], weight: _Weight) -> float:
        ours, exact = (
            compute(engine, dataclasses.replace(weight, scaling=self.backend.new_scaling())).float()
            for engine in self.engines
        )
        return ((ours - exact).norm() / exact.norm()).item()
