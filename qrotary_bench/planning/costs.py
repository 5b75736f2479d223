"""What a backend takes in bytes, found by running it on small matrices. It needs no formula."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed
from qrotary_bench.memory.allocations import AllocationLog, storage_bytes

# Sizes to sample at, per axis. They are past the size of a tile and of every format's blocks.
_ROWS, _COLUMNS, _TOKENS = (1280, 2560), (512, 1024), (256, 512)
_CALIBRATED = (256, 512), (256, 512, 768)  # A Hessian grows with the square of the columns.


class Costs:
    """`bytes(kind, rows, columns, tokens)`, for the kinds that `trace` records."""

    def __init__(self, backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
        self._backend, self._device, self._dtype = backend, device, dtype
        self._sample = functools.cache(self._measure)
        self._packed = functools.cache(self._pack)
        self.bytes = functools.cache(self._extend)

    def _extend(self, kind: str, rows: int, columns: int, tokens: int) -> int:
        down, across = _CALIBRATED if kind == "calibrate" else (_ROWS, _COLUMNS)
        axes = _weights(rows, down), _weights(columns, across), _weights(tokens, _TOKENS)
        self._sample(kind, 256, 256, 32)  # A first call also makes tables and checks kernels.
        corners = list(itertools.product(*axes))
        weights = np.array([math.prod(weight for _, weight in corner) for corner in corners])
        samples = [self._sample(kind, *(n for n, _ in corner)) for corner in corners]
        # Which moment is the highest changes with the shape, so each is extended by itself. A loop
        # over tiles has more moments at a larger size, and there only the peaks can be matched.
        if len(set(map(len, samples))) > 1:
            samples = [[max(sample)] for sample in samples]
        return max(0, round((weights @ np.array(samples)).max()))

    def _measure(self, kind: str, rows: int, columns: int, tokens: int) -> list[int]:
        """What is kept, for `packed`. Otherwise the bytes beyond the result, moment by moment."""
        backend, shape = self._backend, (rows, columns)
        packed, scratch = self._packed(rows, columns, kind == "calibrate")
        if kind == "packed":
            windows = [
                tensor for window in backend.new_scaling() or () for tensor in window.tensors()
            ]
            return [storage_bytes(packed, self._device) + sum(tensor.nbytes for tensor in windows)]
        if kind in ("pack", "calibrate"):
            return scratch
        if kind == "unpack" or (kind == "rows" and backend.opaque):
            return self._scratch(lambda: (backend.unpack(packed, shape, torch.float32),))[1]
        if kind == "rows":
            ids = torch.zeros(tokens, dtype=torch.long, device=self._device)
            return self._scratch(lambda: (backend.rows(packed, shape, ids, torch.float32),))[1]
        x = self._random(tokens, columns if kind == "forward" else rows).to(self._dtype)
        if kind == "forward":
            return self._scratch(lambda: (backend.linear(x, packed, shape, None),))[1]
        return self._scratch(lambda: (backend.input_grad(x, packed, shape),))[1]

    def _pack(self, rows: int, columns: int, calibrated: bool) -> tuple[Packed, list[int]]:
        weight = self._random(rows, columns)
        hessian = torch.eye(columns, device=self._device) if calibrated else None
        return self._scratch(lambda: self._backend.pack_calibrated(weight, hessian))

    def _scratch(self, work: Callable[[], Packed]) -> tuple[Packed, list[int]]:
        with _SkipsMatmuls(self._device) as log:
            result = work()
        changes = (sign * allocation.nbytes for allocation, sign in log.events)
        start = -storage_bytes(result, self._device)
        return result, list(itertools.accumulate(changes, initial=start))

    def _random(self, rows: int, columns: int) -> torch.Tensor:
        values = torch.rand(rows, columns, generator=torch.Generator().manual_seed(0))
        return values.to(self._device)


class DecoderCosts(Costs):
    """For an engine that `decodes_whole` on a GPU, where this CPU's would take more."""

    def _extend(self, kind: str, rows: int, columns: int, tokens: int) -> int:
        if kind in ("forward", "backward"):
            return rows * columns * self._dtype.itemsize
        return super()._extend(kind, rows, columns, tokens)


class _SkipsMatmuls(AllocationLog):
    """Only sizes count here, and on a CPU without native bf16 one such product takes seconds."""

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        plain = func is torch.ops.aten.mm.default and all(type(a) is torch.Tensor for a in args)
        if plain and args[0].element_size() == 2:
            return args[0].new_zeros(len(args[0]), args[1].shape[1])
        return super().execute(func, args, kwargs)


def _weights(size: int, nodes: Sequence[int]) -> list[tuple[int, float]]:
    """Sizes to sample, with Lagrange's weights for extending them to `size`."""
    if size <= nodes[-1]:
        return [(size, 1.0)]
    return [(n, math.prod((size - m) / (n - m) for m in nodes if m != n)) for n in nodes]
