"""The allocations of the harness's own memory measurement, on a model that has no weights.

One trace serves every backend: a stand-in notes where a format would pack or multiply, and each
backend's `Costs` are filled in afterwards.
"""

import contextlib
import copy
import dataclasses
import glob
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.data.sequences import Layout
from qrotary_bench.memory.allocations import Allocation, Event, highest
from qrotary_bench.memory.dry_run import DryRunLog
from qrotary_bench.memory.meter import StepMeter
from qrotary_bench.memory.peak import full_batches
from qrotary_bench.models.skeleton import build_skeleton
from qrotary_bench.planning.costs import Costs
from qrotary_bench.planning.target import Target
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.settings import RotationSettings
from qrotary_bench.rotary.weights.masters import Master, MasterStore
from qrotary_bench.training.loss import is_plain_cross_entropy
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.methods.rotary import RotaryMethod
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.settings import StepSettings
from qrotary_bench.training.step import TrainingStep
from qrotary_bench.training.tasks.causal_lm import CausalLm

# What a stand-in was asked for: (its place among the backends, kind, rows, columns, tokens).
Call = tuple[int, str, int, int, int]
# Makes the stand-in for the backend in that place, with those habits.
StandIns = Callable[[int, "Habits"], Backend]
# For each backend, the matrices that it packs and its habits.
Shares = tuple[tuple[tuple[str, ...], "Habits"], ...]


class Habits(NamedTuple):
    """What decides the calls that a backend gets. Backends that are alike in it share a trace."""

    calibrates: bool = False
    joins_bands: bool = False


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
                notes=notes, place=place, calibrates=habits.calibrates, joins=habits.joins_bands
            )

        model = build_skeleton(copy.deepcopy(config), trust_remote_code=settings.trust_remote_code)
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
            batches = full_batches(task, settings.batch_size, settings.grad_accum)
            # A first step only makes the optimizer's state. But E4M3 gradients need a backward.
            opening = batches if settings.optimizer == "adamw-fp8" else []
            for count in method.heavy_positions(0):
                meter.steps(opening, count - 1, lambda: None)
                meter.steps(batches, 1, lambda: None)
            self._events, self.frozen_weights = list(log.events), method.frozen_tensors()[1]

    def peak(self, costs: Sequence[Costs]) -> dict[str, int]:
        """Bytes by component at the highest point, with those costs for each backend."""
        sizes = {
            item: sum(costs[call[0]].bytes(*call[1:]) for call in calls)
            for item, calls in self._calls.items()
        }
        return highest(self._events, lambda item: item.nbytes + sizes.get(item, 0), self._since)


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

    def joins_bands_on(self, device: torch.device) -> bool:
        return self.joins

    def rows(self, bands: Packed, band: Shape, ids: Tensor, dtype: torch.dtype) -> Tensor:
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
