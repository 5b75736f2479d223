"""The bytes that a backend allocates for a matrix, and an inventory of a model's matrices."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.mapping import ModelNames
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.memory import AllocationLog, storage_bytes
from qrotary_bench.rotary.plan import make_plan, model_names
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.weights.masters import MasterStore
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.spec import baseline_class

# "stored" is a quantized matrix itself. Each of the others is the workspace of an operation on it.
CostKind = Literal["stored", "quantize", "calibrate", "dequantize", "gather", "forward", "backward"]

# Sizes to sample at, per axis. They are past the size of a tile and of every format's blocks.
_ROWS, _COLUMNS, _TOKENS = (1280, 2560), (512, 1024), (256, 512)
_CALIBRATION_SIZES = (256, 512), (256, 512, 768)  # A Hessian grows with the columns squared.
_PROCESS_BYTES = {"cpu": 768 * 2**20, "cuda": 2**31}


class MemoryCosts:
    """A backend's allocations, as `nbytes(kind, rows, columns, tokens)`.

    They are measured on small matrices and extrapolated, so a backend needs no formula.
    """

    def __init__(self, backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
        self._backend, self._device, self._dtype = backend, device, dtype
        self._sample = functools.cache(self._measure)
        self._quantized = functools.cache(self._quantize)
        self.nbytes = functools.cache(self._extrapolate)

    def _extrapolate(self, kind: CostKind, rows: int, columns: int, tokens: int) -> int:
        heights, widths = _CALIBRATION_SIZES if kind == "calibrate" else (_ROWS, _COLUMNS)
        axes = _lagrange(rows, heights), _lagrange(columns, widths), _lagrange(tokens, _TOKENS)
        self._sample(kind, 256, 256, 32)  # A first call also builds tables and checks kernels.
        grid = list(itertools.product(*axes))
        coefficients = np.array([math.prod(factor for _, factor in point) for point in grid])
        samples = [self._sample(kind, *(size for size, _ in point)) for point in grid]
        # Which event is the peak changes with the shape, so each is extrapolated by itself. A loop
        # over tiles has more events at a larger size, and there only the peaks can be matched.
        if len(set(map(len, samples))) > 1:
            samples = [[max(sample)] for sample in samples]
        return max(0, round((coefficients @ np.array(samples)).max()))

    def _measure(self, kind: CostKind, rows: int, columns: int, tokens: int) -> list[int]:
        """Return the stored bytes, or an operation's workspace after each allocation or release."""
        backend, shape = self._backend, (rows, columns)
        packed, workspace = self._quantized(rows, columns, kind == "calibrate")
        if kind == "stored":
            amaxes = [t for window in backend.new_scaling() or () for t in window.tensors()]
            return [storage_bytes(packed, self._device) + sum(tensor.nbytes for tensor in amaxes)]
        if kind in ("quantize", "calibrate"):
            return workspace
        if kind == "dequantize" or (kind == "gather" and backend.opaque):
            return self._track(lambda: (backend.unpack(packed, shape, torch.float32),))[1]
        if kind == "gather":
            ids = torch.zeros(tokens, dtype=torch.long, device=self._device)
            return self._track(lambda: (backend.gather_rows(packed, shape, ids, torch.float32),))[1]
        x = self._random(tokens, columns if kind == "forward" else rows).to(self._dtype)
        if kind == "forward":
            return self._track(lambda: (backend.linear(x, packed, shape, None),))[1]
        return self._track(lambda: (backend.input_grad(x, packed, shape),))[1]

    def _quantize(self, rows: int, columns: int, calibrated: bool) -> tuple[Packed, list[int]]:
        weight = self._random(rows, columns)
        hessian = torch.eye(columns, device=self._device) if calibrated else None
        return self._track(lambda: self._backend.pack_calibrated(weight, hessian))

    def _track(self, operation: Callable[[], Packed]) -> tuple[Packed, list[int]]:
        """Run an operation. Return its result, and the bytes in use beyond that at each event."""
        with _MatmulSkippingLog(self._device) as log:
            result = operation()
        changes = (sign * allocation.nbytes for allocation, sign in log.events)
        start = -storage_bytes(result, self._device)
        return result, list(itertools.accumulate(changes, initial=start))

    def _random(self, rows: int, columns: int) -> torch.Tensor:
        values = torch.rand(rows, columns, generator=torch.Generator().manual_seed(0))
        return values.to(self._device)


class DequantizingCosts(MemoryCosts):
    """The costs of a GPU engine that `dequantizes_whole_matrix`. The CPU's would take more."""

    def _extrapolate(self, kind: CostKind, rows: int, columns: int, tokens: int) -> int:
        if kind in ("forward", "backward"):
            return rows * columns * self._dtype.itemsize
        return super()._extrapolate(kind, rows, columns, tokens)


class _MatmulSkippingLog(AllocationLog):
    """A log that skips 16-bit matmuls, each of which takes seconds on a CPU without native bf16."""

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        plain = func is torch.ops.aten.mm.default and all(type(a) is torch.Tensor for a in args)
        if plain and args[0].element_size() == 2:
            return args[0].new_zeros(len(args[0]), args[1].shape[1])
        return super().execute(func, args, kwargs)


def _lagrange(size: int, nodes: Sequence[int]) -> list[tuple[int, float]]:
    """Return the sizes to sample, each with its Lagrange coefficient to extrapolate to `size`."""
    if size <= nodes[-1]:
        return [(size, 1.0)]
    return [(n, math.prod((size - m) / (n - m) for m in nodes if m != n)) for n in nodes]


class _QuantizedParameter(NamedTuple):
    shapes: list[Shape]  # One for each matrix that it is split into, such as an expert.
    shape: torch.Size
    in_block: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inventory:
    """A model's weights, counted by what a rotation does with them."""

    quantized: dict[str, _QuantizedParameter]
    names: ModelNames
    block_sizes: list[int]
    dense_bytes: int
    evaluation_bytes: int  # Beside the quantized weights, while the master weights are evaluated.
    loading_bytes: int

    def subset(self, names: Iterable[str]) -> "Inventory":
        """Return a copy that has only these of the quantized Parameters."""
        return dataclasses.replace(self, quantized={name: self.quantized[name] for name in names})

    @property
    def shapes(self) -> collections.Counter[Shape]:
        return collections.Counter(shape for p in self.quantized.values() for shape in p.shapes)

    @property
    def block_matrices(self) -> list[list[Shape]]:
        return [p.shapes for p in self.quantized.values() if p.in_block]

    def master_sizes(self, ranks: int) -> list[int]:
        """Return the bytes of each Parameter's master weights on the first of that many ranks."""
        return [4 * -(-p.shape[0] // ranks) * p.shape[1:].numel() for p in self.quantized.values()]

    @property
    def num_quantized_weights(self) -> int:
        return sum(rows * columns * count for (rows, columns), count in self.shapes.items())

    def quantized_bytes(self, costs: MemoryCosts) -> int:
        return sum(costs.nbytes("stored", *shape, 0) * n for shape, n in self.shapes.items())


def take_inventory(model: nn.Module, settings: RotationSettings) -> Inventory:
    plan = make_plan(model, settings)
    layouts = {
        p: m.layout for m in plan.mounts for p in m.module.parameters() if p in plan.quantized
    }
    modules = [block.module for block in plan.blocks if block.module]
    in_blocks = {parameter for module in modules for parameter in module.parameters()}
    quantized = {
        plan.quantized[parameter]: _QuantizedParameter(
            [(part.shape[0], part.shape[1]) for part in layout.split(parameter.data)],
            parameter.shape,
            parameter in in_blocks,
        )
        for parameter, layout in layouts.items()
    }
    dense = sum(tensor.nbytes for tensor in plan.dense)
    outside_blocks = sum(parameter.nbytes for parameter in layouts if parameter not in in_blocks)
    largest = max(parameter.nbytes for parameter in model.parameters())
    largest_block = max(sum(p.nbytes for p in module.parameters()) for module in modules)
    return Inventory(
        quantized=quantized,
        names=model_names(model, plan),
        block_sizes=[sum(p.numel() for p in b.parameters) for b in plan.blocks if b.parameters],
        dense_bytes=dense,
        evaluation_bytes=dense + max(outside_blocks + largest_block + largest, 2 * largest),
        loading_bytes=2 * largest,
    )


class RoughFootprint(NamedTuple):
    device: float  # On a CPU, all of it is in `host` too.
    host: float
    disk: float


def rough_footprint(spec: RunSpec, inputs: PreparedInputs[Any]) -> RoughFootprint:
    """Overestimate a run's memory from its shapes, as if nothing were quantized. Needs no trace."""
    settings, schedule, device = inputs.settings, inputs.schedule, inputs.placement.device
    shapes = [parameter.shape for parameter in inputs.source.empty_model.parameters()]
    weights = sum(shape.numel() for shape in shapes)
    trainable = max(sum(schedule.sizes[i] for i in p.active) for p in schedule.positions())
    rank = (schedule if spec.is_baseline else inputs.schedule_of(spec)).settings.adapter_rank
    trainable += (rank or 0) * sum(sum(shape) for shape in shapes if len(shape) == 2)
    if spec.is_baseline and baseline_class(spec).trains_everything:
        trainable = weights
    # For each token, backward saves about every matrix's input and output.
    widths = sum(sum(shape[-2:]) for shape in shapes if len(shape) > 1)
    if settings.checkpointing:
        widths *= min(1, 0.1 + 2 / len(schedule.sizes))
    tensors = 4 * weights + 12 * trainable + 5 * widths * settings.batch_size * settings.seq_len
    store = "none" if spec.is_baseline else MasterStore(settings.master).kind_for(device)
    pinning = 2 if device.type == "cuda" else 1  # Pinned memory is rounded up to a power of two.
    host = _PROCESS_BYTES[device.type] + (store == "host") * 4 * weights * pinning
    disk, offloaded = (store == "disk") * 4 * weights, 0
    if settings.offload_activations:  # No block's input is wider than the widest norm.
        width = max((shape[0] for shape in shapes if len(shape) == 1), default=0)
        offloaded = 4 * width * len(schedule.sizes) * settings.batch_size * settings.seq_len
    if device.type == "cpu":
        return RoughFootprint(tensors, host + tensors, disk + offloaded)
    return RoughFootprint(tensors, host + offloaded, disk)
