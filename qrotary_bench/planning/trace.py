"""The allocations of a training step, traced on a model that has no weights."""

import contextlib
import copy
import dataclasses
import glob
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.data.corpus import Layout
from qrotary_bench.machine import compat
from qrotary_bench.memory import (
    Allocation,
    DryRunLog,
    Event,
    StepMeter,
    peak_by_component,
    worst_case_batches,
)
from qrotary_bench.models.empty import build_empty_model
from qrotary_bench.planning.costs import Costs
from qrotary_bench.planning.target import Target
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.rotary.layers import expert_tensor_names
from qrotary_bench.rotary.linear import plain_layout
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.weights.masters import Master, MasterStore
from qrotary_bench.training.loop import TrainingStep
from qrotary_bench.training.loss import is_plain_cross_entropy
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.methods.rotary import RotaryMethod
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.settings import StepSettings
from qrotary_bench.training.tasks.causal_lm import CausalLm

# The allocations of the harness's own memory measurement, on a model that has no weights.
#
# One trace serves every backend: a stand-in notes where a format would pack or multiply, and each
# backend's `Costs` are filled in afterwards.

# What a stand-in was asked for: (its place among the backends, kind, rows, columns, tokens).
Call = tuple[int, str, int, int, int]
# Makes the stand-in for the backend in that place, with those habits.
StandIns = Callable[[int, "Habits"], Backend]
# For each backend, the matrices that it packs and its habits.
Shares = tuple[tuple[tuple[str, ...], "Habits"], ...]


class Habits(NamedTuple):
    """What decides the calls that a backend gets. Backends that are alike in it share a trace."""

    calibrates: bool = False
    can_merge_chunks: bool = False


class Trace:
    """Of the method that `make` builds on a skeleton. An `earlier` one of that model saves time."""

    def __init__(
        self,
        config: Any,
        target: Target,
        settings: StepSettings,
        make: Callable[[Any, StandIns], Method],
        earlier: "Trace | None" = None,
    ) -> None:
        log, self._calls = DryRunLog(), dict[Allocation, list[Call]]()
        self._shapes: dict[Any, Any] = earlier._shapes if earlier else {}
        log.shapes = self._shapes

        def stand_in(place: int, habits: Habits) -> Backend:
            notes = _Notes(log, self._calls, place)
            return _StandIn(
                notes=notes,
                place=place,
                calibrates=habits.calibrates,
                joins=habits.can_merge_chunks,
            )

        model = build_empty_model(
            copy.deepcopy(config), trust_remote_code=settings.trust_remote_code
        )
        weights, precision = Unread(model, settings.trust_remote_code), target.placement.precision
        joined: Layout = "joined" if target.has_flash_attention else "gathered"
        unfused = target.unfused_attention(config)
        attention = sdpa_kernel(SDPBackend.MATH) if unfused else contextlib.nullcontext()
        with log, attention, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.filterwarnings("ignore", ".*no calibration data")
            method = make(model, stand_in)
            usual, log.real_floats = log.real_floats, 8 * config.get_text_config().vocab_size
            chunked = earlier._chunked if earlier else is_plain_cross_entropy(model)
            self._chunked: bool = chunked
            log.real_floats = usual
            task = CausalLm(
                weights, settings.seq_len, precision, None, chunked, target.device.type, joined
            )
            update = UpdateSettings(optimizer=settings.optimizer, lr=1e-4)
            meter = StepMeter(TrainingStep(method, task, update, settings.checkpointing), log)
            log.tag(model.buffers(), "other")
            self._since = len(log.events)
            batches = worst_case_batches(task, settings.batch_size, settings.grad_accum)
            # A first step only makes the optimizer's state. But E4M3 gradients need a backward.
            opening = batches if settings.optimizer == "adamw-fp8" else []
            for count in method.heavy_positions(0):
                meter.run_steps(opening, count - 1, lambda: None)
                meter.run_steps(batches, 1, lambda: None)
            self._events, self.frozen_weights = list(log.events), method.frozen_tensors()[1]

    def peak(self, costs: Sequence[Costs]) -> dict[str, int]:
        """Bytes by component at the highest point, with those costs for each backend."""
        sizes = {
            item: sum(costs[call[0]].bytes(*call[1:]) for call in calls)
            for item, calls in self._calls.items()
        }
        return peak_by_component(
            self._events, lambda item: item.nbytes + sizes.get(item, 0), self._since
        )


def rotation_of(settings: StepSettings, shares: Shares, model: Any, stand_in: StandIns) -> Method:
    backends, rotation = stand_in_rotation(settings, shares, stand_in)
    rotary = RotaryModel(model, backends, rotation, Nowhere(settings.master))
    return RotaryMethod(rotary, Unread(model), None)


def stand_in_rotation(
    settings: StepSettings, shares: Shares, stand_in: StandIns
) -> tuple[BackendMap, RotationSettings]:
    backends = {}
    for place, (names, habits) in enumerate(shares):
        globs = [glob.escape(name) for name in names] or ["*"]
        backends.update(dict.fromkeys(globs, stand_in(place, habits)))
    rotation = dataclasses.replace(settings.rotation(), interval=min(settings.interval or 2, 2))
    return BackendMap(backends), rotation


def note_gathered(buffer: Tensor, weights: Sequence[tuple[Any, bool]]) -> None:
    """It also holds the packed tensors of each weight that is frozen, under its stand-in."""
    notes = weights[0][0].backend.notes
    allocation = notes.log.allocation(buffer)
    allocation.component = "gathered"
    notes.calls[allocation] = [
        (weight.backend.place, "packed", *shape, 0)
        for weight, frozen in weights
        for shape in weight.shapes * frozen
    ]


class _Notes(NamedTuple):
    log: DryRunLog
    calls: dict[Allocation, Any]
    place: int

    def scratch(self, *call: Any) -> None:
        """Space that a backend takes and gives back within one call."""
        allocation = Allocation(0, "other")
        self.calls[allocation] = [(self.place, *call)]
        self.log.events += [Event(allocation, sign) for sign in (1, -1)]

    def packed(self, shape: Shape) -> Packed:
        token = torch.empty((), dtype=torch.uint8)
        allocation = self.log.allocation(token)
        allocation.nbytes, self.calls[allocation] = 0, [(self.place, "packed", *shape, 0)]
        return (token,)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _StandIn(Backend):
    name = "stand-in"
    engine: str = "emulated"
    notes: _Notes = dataclasses.field(repr=False, compare=False)
    place: int  # Layers share a cast only if their backends are equal.
    calibrates: bool  # type: ignore[misc]
    joins: bool

    def merges_chunks_on(self, device: torch.device) -> bool:
        return self.joins

    def gather_rows(self, bands: Packed, band: Shape, ids: Tensor, dtype: torch.dtype) -> Tensor:
        shape = len(ids), band[1]
        return self._result(torch.zeros(shape, dtype=dtype), "rows", band, len(ids))

    def pack_calibrated(self, weight: Tensor, hessian: Tensor | None) -> Packed:
        packed = self.notes.packed((weight.shape[0], weight.shape[1]))
        self.notes.scratch("pack" if hessian is None else "calibrate", *weight.shape, 0)
        return packed

    def pack(self, weight: Tensor) -> Packed:
        return self.pack_calibrated(weight, None)

    def unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        return self._result(torch.zeros(shape, dtype=dtype), "unpack", shape, 0)

    def linear(
        self, x: Any, packed: Packed, shape: Shape, bias: Any, scaling: Any = None
    ) -> Tensor:
        return self._result(x.new_zeros(len(x), shape[0]), "forward", shape, len(x))

    def input_grad(self, grad: Tensor, packed: Packed, shape: Shape, scaling: Any = None) -> Tensor:
        return self._result(grad.new_zeros(len(grad), shape[1]), "backward", shape, len(grad))

    def _result(self, result: Tensor, kind: str, shape: Shape, tokens: int) -> Tensor:
        self.notes.scratch(kind, *shape, tokens)
        return result


class Unread:
    """Stands for the pretrained weights."""

    def __init__(self, model: Any, trust_remote_code: bool = False) -> None:
        self.config, self.trust_remote_code = model.config, trust_remote_code
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def read(self, name: str) -> Tensor:
        return torch.zeros(self._shapes[name])

    def prefetch(self, name: str) -> None:
        pass


class _Unwritten(Master):
    def __init__(self, values: Tensor) -> None:
        self._value, self._shape = values.new_zeros(()), values.shape

    def load(self) -> Tensor:
        return self._value.expand(self._shape)


class Nowhere(MasterStore):
    """Masters take no room in a trace; `estimate` adds them where they would be."""

    def kind_for(self, device: torch.device) -> str:
        return "none" if self.kind == "none" else "host"

    def save(self, values: Tensor) -> Master | None:
        return None if self.kind == "none" else _Unwritten(values)


# The baselines for a trace. LoRA's layers allocate as PEFT's do, so it need not be installed.


class TracedFull(Method):
    def __init__(self, model: Any) -> None:
        self.model = model
        for parameter in model.parameters():
            parameter.data = torch.zeros(parameter.shape)


class TracedLora(Method):
    """With a `backend`, QLoRA. `on_gpu` is where the run will be."""

    def __init__(
        self, model: Any, rank: int, dtype: torch.dtype, backend: Backend | None, on_gpu: bool
    ) -> None:
        self.model, self._layers = model.requires_grad_(False), []
        # PEFT's 4-bit layer asks only CUDA whether autocast is on.
        widens = backend is None or not on_gpu or dtype == torch.float32
        for prefix, block in find_blocks(model).items():
            for path, module in list(block.named_modules(prefix=prefix)):
                if plain_layout(module):
                    self._layers.append(_LoraLayer(module, rank, dtype, backend, widens))
                    model.set_submodule(path, self._layers[-1])
                elif expert_tensor_names(module):
                    model.set_submodule(path, _LoraExperts(module, rank))
        for parameter in model.parameters():
            if parameter.untyped_storage().nbytes() < parameter.nbytes:  # It has no values yet.
                parameter.data = torch.zeros(parameter.shape)

    def frozen_tensors(self) -> tuple[list[Tensor], int]:
        tensors = [tensor for layer in self._layers for tensor in layer.packed]
        return tensors, sum(layer.shape[0] * layer.shape[1] for layer in self._layers)


class _LoraLayer(nn.Module):
    def __init__(
        self, linear: Any, rank: int, dtype: torch.dtype, backend: Backend | None, widens: bool
    ) -> None:
        super().__init__()
        self._dtype, self._backend, self._widens, self.bias = dtype, backend, widens, linear.bias
        rows, columns = linear.weight.shape[:: 1 if isinstance(linear, nn.Linear) else -1]
        self.shape, self.weight = (rows, columns), linear.weight.detach()  # Some models look at it.
        matrix = torch.zeros(()).expand(self.shape)
        self.packed = backend.pack(matrix) if backend else (torch.zeros(self.shape, dtype=dtype),)
        self.down = nn.Parameter(torch.zeros(rank, columns))
        self.up = nn.Parameter(torch.zeros(rows, rank))

    def forward(self, x: Tensor) -> Tensor:
        if self._backend is None:
            result = F.linear(x, self.packed[0], self.bias)
        else:
            product = _Product.apply(x.to(self._dtype), self._backend, self.packed, self.shape)
            result = product.to(x.dtype).clone()
            del product
        x = x.float() if self._widens else x
        update = F.linear(F.linear(x, self.down), self.up) * 2
        return result + (update.to(result.dtype) if self._widens else update)


class _LoraExperts(nn.Module):
    """PEFT merges the adapters into a copy of each tensor, which the stock module then saves."""

    def __init__(self, experts: nn.Module, rank: int) -> None:
        super().__init__()
        self.experts, self._names = experts, expert_tensor_names(experts)
        shapes = [experts.get_parameter(name).shape for name in self._names]
        self.lefts = nn.ParameterList(torch.zeros(count, rows, rank) for count, rows, _ in shapes)
        self.rights = nn.ParameterList(torch.zeros(count, rank, last) for count, _, last in shapes)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        with compat.without_autocast():
            merged = {
                name: torch.baddbmm(self.experts.get_parameter(name), left, right)
                for name, left, right in zip(self._names, self.lefts, self.rights, strict=True)
            }
        return torch.func.functional_call(self.experts, merged, args, kwargs)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, backend: Backend, packed: Packed, shape: Any) -> Tensor:
        ctx.operands = backend, packed, shape
        return backend.linear(x.flatten(0, -2), packed, shape, None).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, packed, shape = ctx.operands
        result = backend.input_grad(grad.flatten(0, -2), packed, shape)
        return result.view(*grad.shape[:-1], -1), None, None, None
