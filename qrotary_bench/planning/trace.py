"""The allocations of the harness's own memory measurement, on a model that has no weights.

One trace serves every backend: a stand-in notes where a format would pack or multiply, and each
backend's `Costs` are filled in afterwards.
"""

import copy
import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.bench.learner import Learner
from qrotary_bench.bench.ledger import Allocation, Event, highest
from qrotary_bench.bench.memory import Meter, full_batches
from qrotary_bench.bench.rotary_method import RotaryMethod
from qrotary_bench.bench.settings import StepSettings
from qrotary_bench.loss import is_plain_cross_entropy
from qrotary_bench.planning.costs import Costs
from qrotary_bench.planning.hollow import HollowLedger
from qrotary_bench.rotary.assembly import Assembly
from qrotary_bench.rotary.masters import Master, MasterStore
from qrotary_bench.workload.skeleton import build_skeleton

Spec = tuple[str, int, int, int]  # (kind, rows, columns, tokens)


class Trace:
    def __init__(self, config: Any, settings: StepSettings, calibrates: bool) -> None:
        ledger = HollowLedger()
        backend = _StandIn(notes=_Notes(ledger), calibrates=calibrates)
        model = build_skeleton(copy.deepcopy(config), trust_remote_code=settings.trust_remote_code)
        size = config.get_text_config().vocab_size
        rotation = dataclasses.replace(settings.rotation(), interval=min(settings.interval or 2, 2))
        with ledger, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.filterwarnings("ignore", ".*no calibration data")
            assembly = Assembly(model, backend, rotation, Nowhere(settings.master))
            method = RotaryMethod(assembly, Unread(model), None)
            usual, ledger.real_floats = ledger.real_floats, 8 * size
            chunked = is_plain_cross_entropy(model)
            ledger.real_floats = usual
            meter = Meter(Learner(method, settings, 1e-4, chunked), ledger)
            ledger.tag(model.buffers(), "other")
            self._since, batches = len(ledger.events), full_batches(settings, size)
            for count in method.heavy_positions(0):
                meter.steps(batches, count, lambda: None)
            self._events, self._specs = list(ledger.events), backend.notes.specs

    def peak(self, costs: Costs) -> dict[str, int]:
        """Bytes by component at the highest point, under that backend."""
        sizes = {allocation: costs.bytes(*spec) for allocation, spec in self._specs.items()}
        return highest(self._events, lambda item: sizes.get(item, item.nbytes), self._since)


class _Notes:
    def __init__(self, ledger: HollowLedger) -> None:
        self.ledger = ledger
        self.specs: dict[Allocation, Spec] = {}

    def scratch(self, *spec: Any) -> None:
        """Space that a backend takes and gives back within one call."""
        allocation = Allocation(0, "other")
        self.specs[allocation] = spec
        self.ledger.events += [Event(allocation, sign) for sign in (1, -1)]

    def packed(self, shape: Shape) -> Packed:
        token = torch.empty(1, dtype=torch.uint8)
        self.specs[self.ledger.allocation(token)] = ("packed", *shape, 0)
        return (token,)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _StandIn(Backend):
    name = "stand-in"

    engine: str = "emulated"
    notes: _Notes = dataclasses.field(repr=False, compare=False)
    calibrates: bool  # type: ignore[misc]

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
    """Stands for the checkpoint."""

    def __init__(self, model: Any) -> None:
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
