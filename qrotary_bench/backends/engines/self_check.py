"""An engine that may meet a device on which it has never run tries itself there first."""

import dataclasses
import functools
import re
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import Engine, Matrix
from qrotary_bench.kernels.trial import trial_problem

# In sixteens, as models are, but with a partial block each way.
_TOKENS, _SHAPE = 37, (272, 528)
# A format's own error is several times this, so a wrong scale or rounding shows.
_TOLERANCE = {torch.bfloat16: 1e-2, torch.float32: 3e-3}


class SelfChecked(Engine):
    """Also for those that only call a GEMM of torch's: it may be what failed the engine before."""

    def obstacle(self, backend: Any, device: torch.device) -> str | None:
        """A `problem` that is known without trying."""
        raise NotImplementedError

    def is_expected(self, backend: Any, device: torch.device) -> bool:
        """Whether a user would be surprised if `auto` passed it over."""
        return self.obstacle(backend, device) is None

    def problem(self, backend: Any, device: torch.device) -> str | None:
        return self.obstacle(backend, device) or disagreement(self, backend, device)

    def fallback_note(self, backend: Any, device: torch.device) -> str | None:
        if not self.is_expected(backend, device):
            return None
        # This reader is on `auto` already.
        problem = re.sub(r", or (use )?engine auto[^.]*", "", backend.problem(self.name, device))
        return f"This fell back from the {self.name} engine: {problem}"


@functools.cache
def disagreement(engine: Engine, backend: Any, device: torch.device) -> str | None:
    """Why `engine` cannot be trusted with that format on `device`. It is asked once."""
    return trial_problem(functools.partial(_compare, engine, backend, device), "emulated")


def _compare(engine: Engine, backend: Any, device: torch.device) -> list[tuple[float, float]]:
    reference, generator = dataclasses.replace(backend, engine="emulated"), torch.Generator()

    def gaussian(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(device)

    packed, errors = reference.pack_calibrated(gaussian(*_SHAPE) * 0.02, None), []
    for dtype, tolerance in _TOLERANCE.items():
        x, grad = gaussian(_TOKENS, _SHAPE[1]), gaussian(_TOKENS, _SHAPE[0]).to(dtype)
        bias, results = gaussian(_SHAPE[0]).to(dtype) * 0.1, []
        for runner in (engine, reference.runner(device)):
            weight = Matrix(backend, packed, _SHAPE, backend.new_scaling())
            cast = runner.cast(backend, x, dtype, weight.input_window)
            results.append((runner.linear(cast, weight, bias), runner.input_grad(grad, weight)))
        for ours, exact in zip(*results, strict=True):
            error = (ours.float() - exact.float()).norm() / exact.float().norm()
            errors.append((error.item(), tolerance))
    return errors
