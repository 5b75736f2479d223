"""Predicting the memory and the traffic of a sharded run.

FSDP2 needs a process group, so it is not traced. The trace is that of one process, in which each
sharded tensor counts for its share, and FSDP2's buffers are logged where it would allocate them.
"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.machine import compat
from qrotary_bench.memory import Allocation, Event
from qrotary_bench.planning.planner import Planner, Prediction, Request
from qrotary_bench.planning.settings import EstimateSettings
from qrotary_bench.planning.trace import MethodFactory, build_rotary_method
from qrotary_bench.rotary.linear import RotaryLinear
from qrotary_bench.rotary.plan import Plan, make_plan
from qrotary_bench.rotary.schedule import Group, Schedule, make_schedule
from qrotary_bench.rotary.sharding.layout import check_shardable, streamed
from qrotary_bench.training.inputs import with_overrides
from qrotary_bench.training.methods.rotary import RotaryMethod
from qrotary_bench.training.settings import StepSettings

UNSHARDED_NOTE = "It is predicted on one device, and may need less under FSDP."
_UNTESTED_NOTE = "Sharding has never run on several GPUs, and NCCL's own memory is a guess."
_NCCL_BYTES = 2**30  # For a communicator's buffers. A guess: nothing has run over NCCL.
_KEPT_BETWEEN_STEPS = ("packed_weights", "dense_weights", "active_weights", "optimizer_state")


class _TracedRank(RotaryMethod):
    """Logs all of FSDP2's buffers as one allocation, which is replaced as each block is reached."""

    def __init__(self, shard_size: int, *args: Any) -> None:
        super().__init__(*args)
        weights, names = self.rotary.weights, streamed(self.rotary.plan)
        self.shard_size, self._held, self._sending = shard_size, list[Event](), 0
        self._stub: Any = next(iter(weights.values())).backend
        self._streams = {p: weight for p, weight in weights.items() if weight.name in names}
        self._parameters, self._narrowed = self.parameters(), dict[Any, Any]()
        self._in_backward: list[Any] = []  # The matrices of the block that backward is in.
        self._dtype: torch.dtype | None = None  # Autocast's.
        below: list[Any] = []
        for block in (block.module for block in self.rotary.plan.blocks if block.module):
            own = [self._streams[p] for p in block.parameters() if p in self._streams]
            block.register_forward_pre_hook(functools.partial(self._enter, own))
            block.register_forward_hook(
                functools.partial(self._leave, own, below), always_call=True
            )
            below = own

    def attach(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        optimizer.register_step_pre_hook(self._before_update)
        return super().attach(optimizer)

    def _resident(self) -> list[nn.Parameter]:
        return [p for p in self._parameters if p.requires_grad and p not in self._streams]

    def _hold(self, gathered: list[Any], nbytes: int = 0) -> None:
        nbytes += sum(parameter.nbytes for parameter in self._resident())
        allocation = Allocation(nbytes + self._active_bytes(gathered, self._dtype), "gathered")
        frozen = [(w.backend.index, shape) for w in gathered if w.frozen for shape in w.shapes]
        self._stub.calls[allocation] = [(index, "stored", *shape, 0) for index, shape in frozen]
        self._stub.log.events += [*self._held, Event(allocation, 1)]
        self._held = [Event(allocation, -1)]

    def _active_bytes(self, weights: list[Any], dtype: torch.dtype | None = None) -> int:
        shapes = [weight.shape for weight in weights if not weight.frozen]
        return sum(shape.numel() * (2 if dtype and len(shape) == 2 else 4) for shape in shapes)

    def _enter(self, own: list[Any], block: nn.Module, args: Any) -> None:
        self._dtype = compat.autocast_dtype(torch.device("cpu"))
        if not compat.in_backward():
            self._in_backward, self._sending = [], 0
            self._hold(2 * own)  # As it is received, and as it is copied out.
        for layer in block.modules() if self._dtype else ():
            if (
                isinstance(layer, RotaryLinear)
                and layer.weight in self._streams
                and not layer.frozen
            ):
                self._narrowed[layer] = layer.weight  # It arrives so, and autocast makes no copy.
                layer._parameters["weight"] = layer.weight.to(self._dtype)  # type: ignore[assignment]
                self._stub.log.allocation(layer.weight).nbytes = 0
                layer.weight.register_hook(lambda grad: self._stub.log.tag([grad], "gradients"))

    def _leave(self, own: list[Any], below: list[Any], block: Any, args: Any, output: Any) -> None:
        while self._narrowed:
            layer, parameter = self._narrowed.popitem()
            layer._parameters["weight"] = parameter
        hidden = output[0] if isinstance(output, tuple) else output
        if not compat.in_backward() and hidden.requires_grad:
            hidden.register_hook(lambda _: self._reach(own, below))

    def _reach(self, own: list[Any], below: list[Any]) -> None:
        """The block above is reduced in fp32, while this one arrives. Then the next is fetched."""
        above, self._in_backward = self._in_backward, own
        grads, sent = self._active_bytes(above, self._dtype), self._active_bytes(above)
        self._hold([*above, *own], grads + self._sending)
        self._hold(own, grads + sent)
        self._hold([*own, *own], sent)
        self._hold([*own, *below], sent)
        self._sending = sent

    def _before_update(self, *_: Any) -> None:
        """A rotation may follow, which gathers each matrix whole to freeze it."""
        self._reach([], [])
        self._hold([], sum(parameter.nbytes for parameter in self._resident()))
        weights, self._sending = self.rotary.weights.values(), 0
        self._hold([], max(self._active_bytes([weight]) for weight in weights))
        whole = [t for w in weights if w.parameter not in self._streams for t in w.all_chunks]
        for tensor in (*whole, *(p.grad for p in self._resident() if p.grad is not None)):
            self._stub.log.allocation(tensor).is_replicated = True


def _sent_bytes_per_step(
    plan: Plan, schedule: Schedule, settings: StepSettings, world_size: int, sizes: dict[str, int]
) -> int:
    """Average what a rank sends over a pass. `sizes` has the quantized bytes by name.

    A gather or a reduce-scatter sends a tensor `world_size - 1` times over all the ranks. What a
    rotation sends, once in an active period, is left out.
    """
    names = streamed(plan)
    sharded = {parameter for parameter, name in plan.quantized.items() if name in names}
    stack = [set(block.module.parameters()) for block in plan.blocks if block.module]
    rotating = [block.parameters for block in plan.blocks if block.parameters]
    lora_rank = settings.adapter_rank or 0
    adapted = {p for p, name in plan.quantized.items() if lora_rank and name not in plan.unadapted}
    lora_weights = lora_rank * sum(p.shape[:-2].numel() * sum(p.shape[-2:]) for p in adapted)

    def step_bytes(indices: Group) -> int:
        active = {*plan.always_trained, *(p for index in indices for p in rotating[index])}

        def gathered_bytes(parameter: nn.Parameter) -> int:
            if parameter not in active:
                return sizes[plan.quantized[parameter]]
            narrows = settings.compute_dtype != "fp32" and parameter.dim() == 2
            return parameter.numel() * (2 if narrows else 4)

        forward = [sum(map(gathered_bytes, block & sharded)) for block in stack]
        trainable = [i for i, block in enumerate(stack) if block & (active | adapted)]
        embedding_trains = any(not plan.blocks[0].module and index == 0 for index in indices)
        backward = forward[0 if embedding_trains else min(trainable, default=len(stack)) :]
        reduced = 4 * sum(parameter.numel() for parameter in active & sharded)
        resident = 4 * (sum(parameter.numel() for parameter in active - sharded) + lora_weights)
        return settings.grad_accum * (sum(forward) + sum(backward) + reduced) + 2 * resident

    mean = statistics.fmean(step_bytes(position.active) for position in schedule.positions())
    return round(mean * (world_size - 1) / world_size)


def make_planner(request: Request[EstimateSettings], log: Callable[[str], None]) -> Planner:
    return (_ShardedPlanner if request.target.world_size > 1 else Planner)(request, log)


class _ShardedPlanner(Planner):
    """A planner whose figures are those of one rank."""

    def __init__(self, request: Request[EstimateSettings], log: Callable[[str], None]) -> None:
        super().__init__(request, log)
        check_shardable(self.empty_model, self.target.world_size)
        self._plan = functools.cache(functools.partial(make_plan, self.empty_model))

    def predict(self, spec: RunSpec, settings: StepSettings) -> Prediction:
        row, settings = super().predict(spec, settings), with_overrides(spec, settings)
        if row["status"] != "ok":
            return row
        sizes = {
            name: part.subset([name]).quantized_bytes(self.target.costs(member))
            for member, part in self.inventories(spec, settings).items()
            for name in part.quantized
        }
        rotation, count = settings.rotation(), self.target.world_size
        schedule = make_schedule(self.inventory(settings).block_sizes, rotation)
        sent = _sent_bytes_per_step(self._plan(rotation), schedule, settings, count, sizes)
        row.update(sent_bytes_per_step=sent, all_ranks_host_bytes=count * row["peak_rss_bytes"])
        row.update({f"all_ranks_{n}_bytes": count * row[f"{n}_bytes"] for n in ("disk", "master")})
        return row if self.target.on_cpu else {**row, **self._gpu_columns(row, settings)}

    def predict_baseline(self, spec: RunSpec, settings: StepSettings) -> Prediction:
        row = super().predict_baseline(spec, settings)
        return {**row, "detail": f"{row['detail']} {UNSHARDED_NOTE}".strip()}

    def _gpu_columns(self, row: Prediction, settings: StepSettings) -> Prediction:
        # Rank 0 evaluates between steps, with an unquantized block that may take more than a step.
        kept = sum(row[f"{name}_bytes"] for name in _KEPT_BETWEEN_STEPS)
        return {
            **{name: row[name] + _NCCL_BYTES for name in ("peak_device_bytes", "other_bytes")},
            "evaluation_peak_bytes": kept + self.inventory(settings).evaluation_bytes + _NCCL_BYTES,
            "detail": f"{row['detail']} {_UNTESTED_NOTE}",
        }

    def _memory_columns(self, peak: dict[str, int], *sizes: Any) -> Prediction:
        columns = super()._memory_columns(peak, *sizes)
        return {**columns, "gathered_bytes": peak.get("gathered", 0)}

    def _rotary_factory(self, settings: StepSettings, assignments: Any) -> MethodFactory:
        method = functools.partial(_TracedRank, self.target.world_size)
        return functools.partial(build_rotary_method, settings, assignments, method=method)
