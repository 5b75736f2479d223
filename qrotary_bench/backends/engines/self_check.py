"""An engine that may meet a device on which it has never run tries itself there first."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import Engine, QuantizedWeight
from qrotary_bench.backends.packed import Shape
from qrotary_bench.backends.rounding import Int8Rounding
from qrotary_bench.kernels.trial import trial_problem, unobserved
from qrotary_bench.machine.devices import gpu_problem, timed

# In sixteens, as models are, but with a partial block each way.
_TOKENS, _SHAPE = 37, (272, 528)
# A format's own error is several times this, so a wrong scale or rounding shows.
_TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 3e-3, torch.float32: 3e-3}
# Products of this size outlast their launch on the fastest GPUs, and take about 100 MB.
_TIMED_SIDE = 4096
_SLOW_INT8 = (
    "On this GPU torch's int8 product takes over twice as long as its bf16 product. For speed, "
    "use an FP8 or weight-only backend."
)


class SelfChecked(Engine):
    """Also for those that only call a GEMM of torch's: it may be what failed the engine before."""

    def obstacle(self, backend: Any, device: torch.device) -> str | None:
        """A `unavailable_reason` that is known without trying."""
        raise NotImplementedError

    def is_expected(self, backend: Any, device: torch.device) -> bool:
        """Whether a user would be surprised if `auto` passed it over."""
        return self.obstacle(backend, device) is None

    def unavailable_reason(self, backend: Any, device: torch.device) -> str | None:
        problem = self.obstacle(backend, device) or disagreement(self, backend, device)
        if problem is None and "int8" in self.units(backend):
            slow_int8_note(device)  # It warns now, before any training.
        return problem

    def fallback_note(self, backend: Any, device: torch.device) -> str | None:
        if not self.is_expected(backend, device):
            return None
        # This reader is on `auto` already.
        problem = re.sub(
            r", or (use )?engine auto[^.]*", "", backend.unavailable_reason(self.name, device)
        )
        return f"This fell back from the {self.name} engine: {problem}"


@functools.cache
def disagreement(engine: Engine, backend: Any, device: torch.device) -> str | None:
    """Why `engine` cannot be trusted with that format on `device`. It is asked once."""
    return trial_problem(functools.partial(_compare, engine, backend, device), "emulated")


@functools.cache
def slow_int8_note(device: torch.device) -> str | None:
    """Time `torch._int_mm` on a GPU, once, and warn if it is far slower than bf16.

    No engine is passed over for it. Ranks and workers could then choose differently, and the one
    that is left, `emulated`, multiplies in fp32.
    """
    if gpu_problem(device):
        return None

    def seconds(product: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype) -> float:
        x = torch.ones(_TIMED_SIDE, _TIMED_SIDE, dtype=dtype, device=device)
        # The best of several, as the first loads a kernel and another process may share the GPU.
        return min(timed(device, lambda: product(x, x.t()))[1] for _ in range(8))

    with unobserved():
        ratio = seconds(torch._int_mm, torch.int8) / seconds(torch.mm, torch.bfloat16)
    if ratio <= 2:
        return None
    warnings.warn(f"{_SLOW_INT8} It took {ratio:.1f} times as long.", stacklevel=2)
    return _SLOW_INT8


def _compare(engine: Engine, backend: Any, device: torch.device) -> list[tuple[float, float]]:
    trial = _Trial(engine, backend, device)
    weight, errors = trial.weight(_SHAPE), []
    for dtype in _TOLERANCE:
        errors.append(trial.forward(weight, trial.gaussian(_TOKENS, _SHAPE[1]), dtype))
        errors.append(trial.backward(weight, trial.gaussian(_TOKENS, _SHAPE[0]), dtype))
    return errors + _compare_wide_rows(engine, backend, device) if engine.makes_casts else errors


def _compare_wide_rows(
    engine: Engine, backend: Any, device: torch.device
) -> list[tuple[float, float]]:
    """A cast kernel takes further loops for the columns that its first block cannot hold."""
    from qrotary_bench.kernels.gpu.launch import WIDEST_BLOCK

    if isinstance(backend.rounding, Int8Rounding):
        # The outliers would be taken from those columns, and so bypass the loops.
        backend = dataclasses.replace(backend, outliers=0)
    trial, width = _Trial(engine, backend, device), WIDEST_BLOCK + _SHAPE[0]
    rows = trial.gaussian(3, width)
    rows[:, WIDEST_BLOCK:] *= 16  # They then set the scale, and make up most of each sum.
    return [
        trial.forward(trial.weight((16, width)), rows, torch.bfloat16),
        trial.backward(trial.weight((width, 16)), rows, torch.bfloat16),
    ]


class _Trial:
    """An engine beside `emulated`. Each direction gives its relative error and the tolerance."""

    def __init__(self, engine: Engine, backend: Any, device: torch.device) -> None:
        self.backend, self.device, self.generator = backend, device, torch.Generator()
        self.reference = dataclasses.replace(backend, engine="emulated")
        self.runners = engine, self.reference.runner(device)

    def gaussian(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return values.to(self.device)

    def weight(self, shape: Shape) -> QuantizedWeight:
        packed = self.reference.pack_calibrated(self.gaussian(*shape) * 0.02, None)
        return QuantizedWeight(self.backend, packed, shape)

    def forward(
        self, weight: QuantizedWeight, x: Tensor, dtype: torch.dtype
    ) -> tuple[float, float]:
        bias = self.gaussian(weight.shape[0]).to(dtype) * 0.1

        def product(runner: Engine, own: QuantizedWeight) -> Tensor:
            return runner.linear(runner.cast(self.backend, x, dtype, own.input_window), own, bias)

        return self._error(product, weight), _TOLERANCE[dtype]

    def backward(
        self, weight: QuantizedWeight, grad: Tensor, dtype: torch.dtype
    ) -> tuple[float, float]:
        error = self._error(lambda runner, own: runner.input_grad(grad.to(dtype), own), weight)
        return error, _TOLERANCE[dtype]

    def _error(
        self, product: Callable[[Engine, QuantizedWeight], Tensor], weight: QuantizedWeight
    ) -> float:
        ours, exact = (
            product(runner, weight._replace(scaling=self.backend.new_scaling())).float()
            for runner in self.runners
        )
        return ((ours - exact).norm() / exact.norm()).item()
