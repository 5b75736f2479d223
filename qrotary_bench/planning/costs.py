"""What a model's weights take in bytes under a backend."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.mapping import ModelNames
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.memory import AllocationLog, storage_bytes
from qrotary_bench.rotary.plan import make_plan, model_names
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.weights.masters import MasterStore, pinned_bytes
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.spec import baseline_class

# What a backend takes in bytes, found by running it on small matrices. It needs no formula.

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
            return self._scratch(lambda: (backend.gather_rows(packed, shape, ids, torch.float32),))[
                1
            ]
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
    """For an engine that `dequantizes_whole_matrix` on a GPU, where this CPU's would take more."""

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


# A model's weights, counted by what a rotation does with them.


class _Packed(NamedTuple):
    shapes: list[Shape]  # Of the matrices that its backend is given.
    pinned_master_bytes: int
    in_block: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inventory:
    packed: dict[str, _Packed]
    names: ModelNames
    block_sizes: list[int]
    dense_bytes: int
    evaluation_bytes: int  # Beside the packed weights, while the masters are evaluated.
    loading_bytes: int

    def narrowed_to(self, names: Iterable[str]) -> "Inventory":
        """With only these of the packed Parameters."""
        return dataclasses.replace(self, packed={name: self.packed[name] for name in names})

    @property
    def shapes(self) -> collections.Counter[Shape]:
        return collections.Counter(shape for each in self.packed.values() for shape in each.shapes)

    @property
    def block_matrices(self) -> list[list[Shape]]:
        return [each.shapes for each in self.packed.values() if each.in_block]

    @property
    def pinned_master_bytes(self) -> int:
        return sum(each.pinned_master_bytes for each in self.packed.values())

    @property
    def packed_weights(self) -> int:
        return sum(rows * columns * count for (rows, columns), count in self.shapes.items())

    def packed_bytes(self, costs: Costs) -> int:
        return sum(costs.bytes("packed", *shape, 0) * count for shape, count in self.shapes.items())


def take_inventory(skeleton: Any, settings: RotationSettings) -> Inventory:
    plan = make_plan(skeleton, settings)
    layouts = {p: m.layout for m in plan.mounts for p in m.module.parameters() if p in plan.packed}
    modules = [block.module for block in plan.blocks if block.module]
    inside = {parameter for module in modules for parameter in module.parameters()}
    packed = {
        plan.packed[parameter]: _Packed(
            [(part.shape[0], part.shape[1]) for part in layout.split(parameter.data)],
            pinned_bytes(parameter.nbytes),
            parameter in inside,
        )
        for parameter, layout in layouts.items()
    }
    dense = sum(tensor.nbytes for tensor in plan.dense)
    unpacked = sum(parameter.nbytes for parameter in layouts if parameter not in inside)
    largest = max(parameter.nbytes for parameter in skeleton.parameters())
    block = max(sum(parameter.nbytes for parameter in module.parameters()) for module in modules)
    return Inventory(
        packed=packed,
        names=model_names(skeleton, plan),
        block_sizes=[sum(p.numel() for p in b.parameters) for b in plan.blocks if b.parameters],
        dense_bytes=dense,
        evaluation_bytes=dense + max(unpacked + block + largest, 2 * largest),
        loading_bytes=2 * largest,
    )


# A run's memory from its shapes alone. It errs high.

_PROCESS_BYTES = {"cpu": 768 * 2**20, "cuda": 2**31}


class Bytes(NamedTuple):
    device: float  # On a CPU, all of it is in `host` too.
    host: float
    disk: float


def rough_need(method: RunSpec, inputs: PreparedInputs[Any]) -> Bytes:
    """From the shapes alone, as if nothing were packed. `estimate` is closer, but takes seconds."""
    settings, schedule, device = inputs.settings, inputs.schedule, inputs.placement.device
    shapes = [parameter.shape for parameter in inputs.source.empty_model.parameters()]
    weights = sum(shape.numel() for shape in shapes)
    trained = max(sum(schedule.sizes[i] for i in p.active) for p in schedule.positions())
    rank = (
        inputs.schedule if method.is_baseline else inputs.schedule_of(method)
    ).settings.adapter_rank
    trained += (rank or 0) * sum(sum(shape) for shape in shapes if len(shape) == 2)
    if method.is_baseline and baseline_class(method).trains_everything:
        trained = weights
    # A token leaves about each matrix's input and output behind for backward.
    widths = sum(sum(shape[-2:]) for shape in shapes if len(shape) > 1)
    if settings.checkpointing:
        widths *= min(1, 0.1 + 2 / len(schedule.sizes))
    tensors = 4 * weights + 12 * trained + 5 * widths * settings.batch_size * settings.seq_len
    place = "none" if method.is_baseline else MasterStore(settings.master).kind_for(device)
    # Pinned masters are rounded up to a power of two.
    host = _PROCESS_BYTES[device.type] + (place == "host") * 4 * weights * (
        1 + (device.type == "cuda")
    )
    return Bytes(tensors, host + tensors * (device.type == "cpu"), (place == "disk") * 4 * weights)
