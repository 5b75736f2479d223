"""Tracing the allocations of a training step, on a model without weights.

The steps are those that `memory` measures in a real run. One trace serves every backend: a stub
records where a format would quantize or multiply, and each backend's costs are filled in later.
"""

import contextlib
import copy
import dataclasses
import glob
import warnings
import weakref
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
from qrotary_bench.planning.costs import CostKind, MemoryCosts
from qrotary_bench.planning.target import Target
from qrotary_bench.rotary.discovery import find_blocks, mark_blocks, match_adapter_targets
from qrotary_bench.rotary.layers import expert_tensor_names
from qrotary_bench.rotary.linear import plain_layout
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.weights.masters import Master, MasterStore
from qrotary_bench.training.loop import TrainingStep
from qrotary_bench.training.loss import is_plain_cross_entropy
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.methods.rotary import RotaryMethod
from qrotary_bench.training.offloading import Offloaded, Offloader, offloaded_bytes
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.settings import StepSettings
from qrotary_bench.training.tasks.causal_lm import CausalLm


class BackendTraits(NamedTuple):
    """What decides the calls that a backend gets. Backends with equal traits share a trace."""

    calibrates: bool = False
    merges_chunks: bool = False
    computes_by_token: bool = True


# For each backend of a run, the names of the Parameters that it quantizes, and its traits.
Assignments = tuple[tuple[tuple[str, ...], BackendTraits], ...]
# Builds the stub for the backend at that index, with those traits.
StubFactory = Callable[[int, BackendTraits], Backend]
MethodFactory = Callable[[nn.Module, StubFactory], Method]
# A call to a stub: (the backend's index, kind, rows, columns, tokens).
_Call = tuple[int, CostKind, int, int, int]
_SHARDED = ("packed_weights", "active_weights", "gradients", "optimizer_state")


class Trace:
    """The allocations of a method's heaviest steps. An `earlier` trace of the model saves time."""

    def __init__(
        self,
        config: Any,
        target: Target,
        settings: StepSettings,
        build_method: MethodFactory,
        earlier: "Trace | None" = None,
    ) -> None:
        log, self._calls = DryRunLog(), dict[Allocation, list[_Call]]()
        self._shapes: dict[Any, Any] = earlier._shapes if earlier else {}
        log.shapes = self._shapes

        def make_stub(index: int, traits: BackendTraits) -> Backend:
            return _StubBackend(log=log, calls=self._calls, index=index, **traits._asdict())

        trust, precision = settings.trust_remote_code, target.placement.precision
        model = build_empty_model(copy.deepcopy(config), trust_remote_code=trust)
        weights = StubWeightSource(model, trust)
        layout: Layout = "joined" if target.has_flash_attention else "gathered"
        unfused = target.has_unfused_attention(config)
        attention = sdpa_kernel(SDPBackend.MATH) if unfused else contextlib.nullcontext()
        with log, attention, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.filterwarnings("ignore", ".*no calibration data")
            method = build_method(model, make_stub)
            # Testing the model's loss takes the real logits of a few tokens.
            limit, log.real_floats = log.real_floats, 8 * config.get_text_config().vocab_size
            chunked = earlier._chunked if earlier else is_plain_cross_entropy(model)
            self._chunked: bool = chunked
            log.real_floats = limit
            task = CausalLm(
                weights, settings.seq_len, precision, None, chunked, target.device.type, layout
            )
            update = UpdateSettings(optimizer=settings.optimizer, lr=1e-4)
            offloader = (
                _TracedOffloader(not target.on_cpu) if settings.offload_activations else None
            )
            step = TrainingStep(method, task, update, settings.checkpointing, offloader=offloader)
            meter = StepMeter(step, log)
            log.tag(model.buffers(), "other")
            meter.tag_weights()
            self._first_step_event = len(log.events)
            batches = worst_case_batches(task, settings.batch_size, settings.grad_accum)
            # A first step only creates the optimizer's state. But E4M3 gradients need a backward.
            warmup_batches = batches if settings.optimizer == "adamw-fp8" else []
            for num_steps in method.activate_worst_cases(0):
                meter.run_steps(warmup_batches, num_steps - 1, lambda: None)
                meter.run_steps(batches, 1, lambda: None)
            self._events, self.num_frozen_weights = list(log.events), method.frozen_tensors()[1]
            self.offloaded_bytes = offloader.peak_bytes if offloader else 0
            self._shard_size: int = getattr(method, "shard_size", 1)

    def peak(self, costs: Sequence[MemoryCosts]) -> dict[str, int]:
        """Return the bytes by component at the peak, given the costs of each stub's backend."""
        sizes = {
            allocation: sum(costs[call[0]].nbytes(*call[1:]) for call in calls)
            for allocation, calls in self._calls.items()
        }

        def size(item: Allocation) -> int:
            is_sharded = item.component in _SHARDED and not item.is_replicated
            return (item.nbytes + sizes.get(item, 0)) // (self._shard_size if is_sharded else 1)

        return peak_by_component(self._events, size, self._first_step_event)


def build_rotary_method(
    settings: StepSettings,
    assignments: Assignments,
    model: nn.Module,
    make_stub: StubFactory,
    method: Callable[..., Method] = RotaryMethod,
) -> Method:
    """Build the method on stubs, with active periods of at most two steps."""
    backends = {}
    for index, (names, traits) in enumerate(assignments):
        globs = [glob.escape(name) for name in names] or ["*"]
        backends.update(dict.fromkeys(globs, make_stub(index, traits)))
    rotation = dataclasses.replace(settings.rotation(), interval=min(settings.interval or 2, 2))
    rotary = RotaryModel(model, BackendMap(backends), rotation, StubMasterStore(settings.master))
    return method(rotary, StubWeightSource(model), None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _StubBackend(Backend):
    """A backend that returns zeros, and logs an empty allocation wherever a real one takes room."""

    name = "stub"
    engine: str = "emulated"
    log: DryRunLog = dataclasses.field(repr=False, compare=False)
    calls: dict[Allocation, list[_Call]] = dataclasses.field(repr=False, compare=False)
    index: int  # It keeps stubs unequal: layers share a cast only if their backends are equal.
    calibrates: bool  # type: ignore[misc]
    merges_chunks: bool
    computes_by_token: bool = True

    def merges_chunks_on(self, device: torch.device) -> bool:
        return self.merges_chunks

    def gather_rows(self, chunks: Packed, shape: Shape, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return self._result(torch.zeros(len(ids), shape[1], dtype=dtype), "gather", shape, len(ids))

    def pack_calibrated(self, weight: Tensor, hessian: Tensor | None) -> Packed:
        placeholder, shape = torch.empty((), dtype=torch.uint8), (weight.shape[0], weight.shape[1])
        allocation = self.log.allocation(placeholder)
        allocation.nbytes, self.calls[allocation] = 0, [(self.index, "stored", *shape, 0)]
        kind: CostKind = "quantize" if hessian is None else "calibrate"
        return (self._result(placeholder, kind, shape, 0),)

    def pack(self, weight: Tensor) -> Packed:
        return self.pack_calibrated(weight, None)

    def unpack(self, packed: Packed, shape: Shape, dtype: torch.dtype) -> Tensor:
        return self._result(torch.zeros(shape, dtype=dtype), "dequantize", shape, 0)

    def linear(
        self, x: Any, packed: Packed, shape: Shape, bias: Any, scaling: Any = None
    ) -> Tensor:
        return self._result(x.new_zeros(len(x), shape[0]), "forward", shape, len(x))

    def input_grad(self, grad: Tensor, packed: Packed, shape: Shape, scaling: Any = None) -> Tensor:
        return self._result(grad.new_zeros(len(grad), shape[1]), "backward", shape, len(grad))

    def _result(self, result: Tensor, kind: CostKind, shape: Shape, tokens: int) -> Tensor:
        """Log a workspace that is allocated and freed while `result` exists, and return that."""
        workspace = Allocation(0, "other")
        self.calls[workspace] = [(self.index, kind, *shape, tokens)]
        self.log.events += [Event(workspace, sign) for sign in (1, -1)]
        return result


class StubWeightSource:
    """A source of pretrained weights that reads no file, and gives zeros."""

    def __init__(self, model: nn.Module, trust_remote_code: bool = False) -> None:
        self.config, self.trust_remote_code = model.config, trust_remote_code
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def read(self, name: str) -> Tensor:
        return torch.zeros(self._shapes[name])

    def prefetch(self, name: str) -> None:
        pass


class _StubMaster(Master):
    def __init__(self, values: Tensor) -> None:
        self._zero, self._shape = values.new_zeros(()), values.shape

    def load(self) -> Tensor:
        return self._zero.expand(self._shape)


class StubMasterStore(MasterStore):
    """A store whose master weights take no room. The planner adds them where they would be."""

    def kind_for(self, device: torch.device) -> str:
        return "none" if self.kind == "none" else "host"

    def save(self, values: Tensor) -> Master | None:
        return None if self.kind == "none" else _StubMaster(values)


class _TracedOffloader(Offloader):
    """An offloader that keeps no values, and counts what the host or the disk would hold."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._on_gpu, self.peak_bytes = on_gpu, 0
        self._stored: weakref.WeakSet[Offloaded] = weakref.WeakSet()

    def store(self, data: Tensor) -> Offloaded:
        self._stored.add(stored := Offloaded(data, allocates_ahead=self._on_gpu))
        sizes = (offloaded_bytes(each.nbytes, self._on_gpu) for each in self._stored)
        self.peak_bytes = max(self.peak_bytes, sum(sizes))
        return stored

    def check_room(self, nbytes: int, on_gpu: bool) -> None:
        pass


class TracedFull(Method):
    """The full fine-tuning baseline, on weights that are all zero."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        for parameter in model.parameters():
            parameter.data = torch.zeros(parameter.shape)


class LoraShape(NamedTuple):
    """The settings of a LoRA baseline that decide its memory."""

    rank: int
    dropout: float
    targets: tuple[str, ...]


class TracedLora(Method):
    """The LoRA baseline, or with a `backend` QLoRA. It allocates as PEFT does, without PEFT."""

    def __init__(
        self,
        model: nn.Module,
        lora: LoraShape,
        dtype: torch.dtype,
        backend: Backend | None,
        on_gpu: bool,
    ) -> None:
        self.model, self._layers = model.requires_grad_(False), []
        # PEFT's 4-bit layer asks only CUDA whether autocast is on.
        upcasts = backend is None or not on_gpu or dtype == torch.float32
        blocks = find_blocks(model).items()
        mark_blocks(model, [glob.escape(name) for name, _ in blocks])  # Their layers are replaced.
        modules = {path: m for prefix, b in blocks for path, m in b.named_modules(prefix=prefix)}
        own = {
            p: ["weight"] if plain_layout(m) else expert_tensor_names(m) for p, m in modules.items()
        }
        targeted = match_adapter_targets(lora.targets, [f"{p}.{n}" for p in own for n in own[p]])
        for path, module in modules.items():
            adapted = [name for name in own[path] if f"{path}.{name}" in targeted]
            if plain_layout(module):
                shape = lora if adapted else lora._replace(rank=0)
                self._layers.append(_LoraLayer(module, shape, dtype, backend, upcasts))
                model.set_submodule(path, self._layers[-1])
            elif adapted:
                model.set_submodule(path, _LoraExperts(module, adapted, lora.rank))
        for parameter in model.parameters():
            if parameter.untyped_storage().nbytes() < parameter.nbytes:  # It has no values yet.
                parameter.data = torch.zeros(parameter.shape)

    def frozen_tensors(self) -> tuple[list[Tensor], int]:
        tensors = [tensor for layer in self._layers for tensor in layer.base]
        return tensors, sum(layer.shape[0] * layer.shape[1] for layer in self._layers)


class _LoraLayer(nn.Module):
    computes_by_token = True

    def __init__(
        self,
        linear: Any,
        lora: LoraShape,
        dtype: torch.dtype,
        backend: Backend | None,
        upcasts: bool,
    ) -> None:
        super().__init__()
        self._dtype, self._backend, self._upcasts, self.bias = dtype, backend, upcasts, linear.bias
        rows, columns = linear.weight.shape[:: 1 if isinstance(linear, nn.Linear) else -1]
        self.shape, self.weight = (rows, columns), linear.weight.detach()  # Some models look at it.
        self.out_features, self.in_features = self.shape
        matrix = torch.zeros(()).expand(self.shape)
        self.base = backend.pack(matrix) if backend else (torch.zeros(self.shape, dtype=dtype),)
        self.dropout = nn.Dropout(lora.dropout)
        self.down = nn.Parameter(torch.zeros(lora.rank, columns), bool(lora.rank))
        self.up = nn.Parameter(torch.zeros(rows, lora.rank), bool(lora.rank))

    def forward(self, x: Tensor) -> Tensor:
        if self._backend is None:
            result = F.linear(x, self.base[0], self.bias)
        else:
            output = _QuantizedMatmul.apply(x.to(self._dtype), self._backend, self.base, self.shape)
            result = output.to(x.dtype).clone()
            del output
        if not len(self.down):
            return result
        x = x.float() if self._upcasts else x
        update = F.linear(F.linear(self.dropout(x), self.down), self.up) * 2
        return result + (update.to(result.dtype) if self._upcasts else update)


class _LoraExperts(nn.Module):
    """Experts under PEFT, which merges the adapters into copies that are saved for backward."""

    def __init__(self, experts: nn.Module, names: list[str], rank: int) -> None:
        super().__init__()
        self.experts, self._names = experts, names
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


class _QuantizedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, backend: Backend, packed: Packed, shape: Shape) -> Tensor:
        ctx.operands = backend, packed, shape
        return backend.linear(x.flatten(0, -2), packed, shape, None).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, packed, shape = ctx.operands
        result = backend.input_grad(grad.flatten(0, -2), packed, shape)
        return result.view(*grad.shape[:-1], -1), None, None, None
