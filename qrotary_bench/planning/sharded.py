"""Predicting the memory and the traffic of a sharded run, by tracing one rank at a time."""

import collections
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.planning.planner import Inventories, Planner, Prediction, Request
from qrotary_bench.planning.settings import EstimateSettings
from qrotary_bench.planning.trace import (
    Assignments,
    MethodFactory,
    StubFactory,
    StubMasterStore,
    StubWeightSource,
    Trace,
    record_gathered,
    stub_rotation,
)
from qrotary_bench.rotary.linear import RotaryLinear
from qrotary_bench.rotary.plan import Plan, make_plan
from qrotary_bench.rotary.schedule import Group, Schedule, make_schedule
from qrotary_bench.rotary.sharding.bundle import Bundle, TensorSpec
from qrotary_bench.rotary.sharding.guards import check_shardable
from qrotary_bench.rotary.sharding.model import ShardedModel
from qrotary_bench.rotary.sharding.owners import heavy_places, share_out
from qrotary_bench.rotary.weights.weight import RotaryWeight
from qrotary_bench.training.inputs import with_overrides
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.methods.rotary import ShardedMethod
from qrotary_bench.training.settings import StepSettings

UNSHARDED_NOTE = "It is predicted on one device, and may need less under FSDP."
_UNTESTED_NOTE = "Sharding has never run on several GPUs, and NCCL's own memory is a guess."
_NCCL_BYTES = 2**30  # For a communicator's buffers. A guess: nothing has run over NCCL.
_KEPT_BETWEEN_STEPS = ("packed_weights", "dense_weights", "active_weights", "optimizer_state")


class _TracedRank(NamedTuple):
    """A rank, and the sets of active blocks to trace it with."""

    assignments: Assignments
    rank: int
    world_size: int
    active_sets: tuple[Group, ...]

    def build_method(self, settings: StepSettings, model: Any, make_stub: StubFactory) -> Method:
        backends, rotation = stub_rotation(settings, self.assignments, make_stub)
        ranks = _FakeRanks(self.rank, self.world_size)
        rotary = _TracedModel(model, backends, rotation, ranks, StubMasterStore(settings.master))
        method = _TracedMethod(rotary, StubWeightSource(model), None)
        method.active_sets = list(self.active_sets)
        return method


class _FakeRanks(Ranks):
    """A process group whose collectives send nothing, and return this rank's own values."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size, self.device = rank, world_size, torch.device("cpu")

    def all_reduce_sum(self, *values: float) -> list[float]:
        return list(values)

    def all_reduce_max(self, *values: float) -> list[float]:
        return list(values)

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value]

    def reduce_to(self, rank: int, values: Tensor) -> None:
        pass

    def start_broadcasts(self, by_source: Mapping[int, Tensor]) -> Callable[[], None]:
        return lambda: None


class _TracedModel(ShardedModel):
    def exchange(self, weights: Sequence[RotaryWeight]) -> dict[str, Any]:
        placeholder = TensorSpec(torch.uint8, (), ())
        return {w.name: ([[placeholder]] * len(w.shapes), w.survival) for w in weights}

    def buffer_for(self, bundle: Bundle) -> Tensor:
        buffer = super().buffer_for(bundle)
        record_gathered(buffer, [(entry.weight, entry.frozen) for entry in bundle.entries])
        return buffer


class _TracedMethod(ShardedMethod):
    active_sets: list[Group]

    def _worst_case_groups(self, at_least: int) -> list[Group]:
        return self.active_sets


def _sent_bytes_per_step(
    plan: Plan, schedule: Schedule, settings: StepSettings, world_size: int, sizes: dict[str, int]
) -> int:
    """Average what a rank sends over the ranks and a pass. `sizes` has the quantized bytes by name.

    Gathering a tensor, or reducing it to its owner, sends it `world_size - 1` times in all. An
    all-reduce is both. What a rotation sends, once in an active period, is left out.
    """
    owners, mirrored = share_out(plan, world_size)
    sharded = owners.keys() - mirrored
    stack = [set(block.module.parameters()) for block in plan.blocks if block.module]
    rotating = [block.parameters for block in plan.blocks if block.parameters]
    downcasts = settings.compute_dtype != "fp32" and settings.active_precision == "full"
    linears = {m.module.weight for m in plan.mounts if issubclass(m.wrapper, RotaryLinear)}
    lora_rank = settings.adapter_rank or 0
    adapted = {p for p, name in plan.quantized.items() if lora_rank and name not in plan.unadapted}
    lora_weights = lora_rank * sum(p.shape[:-2].numel() * sum(p.shape[-2:]) for p in adapted)

    def step_bytes(indices: Group) -> int:
        active = {*plan.always_trained, *(p for index in indices for p in rotating[index])}

        def gathered_bytes(parameter: nn.Parameter) -> int:
            if parameter not in active:
                return sizes[plan.quantized[parameter]]
            return parameter.numel() * (2 if downcasts and parameter in linears else 4)

        forward = [sum(map(gathered_bytes, block & sharded)) for block in stack]
        trainable = [i for i, block in enumerate(stack) if block & (active | adapted)]
        embedding_trains = any(not plan.blocks[0].module and index == 0 for index in indices)
        backward = forward[0 if embedding_trains else min(trainable, default=len(stack)) :]
        reduced = 4 * sum(parameter.numel() for parameter in active & sharded)
        all_reduced = 4 * (sum(parameter.numel() for parameter in active - sharded) + lora_weights)
        return settings.grad_accum * (sum(forward) + sum(backward) + reduced) + 2 * all_reduced

    mean = statistics.fmean(step_bytes(position.active) for position in schedule.positions())
    return round(mean * (world_size - 1) / world_size)


def make_planner(request: Request[EstimateSettings], log: Callable[[str], None]) -> Planner:
    return (_ShardedPlanner if request.target.world_size > 1 else Planner)(request, log)


class _ShardedPlanner(Planner):
    """A planner whose figures are those of the rank that needs the most memory."""

    def __init__(self, request: Request[EstimateSettings], log: Callable[[str], None]) -> None:
        super().__init__(request, log)
        check_shardable(self.empty_model)
        self._plan = functools.cache(functools.partial(make_plan, self.empty_model))
        self._world_size = self.target.world_size

    def predict(self, spec: RunSpec, settings: StepSettings) -> Prediction:
        row, settings = super().predict(spec, settings), with_overrides(spec, settings)
        if row["status"] != "ok":
            return row
        parts = self.inventories(spec, settings)
        sizes = {
            name: part.subset([name]).quantized_bytes(self.target.costs(member))
            for member, part in parts.items()
            for name in part.quantized
        }
        plan, schedule = self._plan_and_schedule(settings)
        sent = _sent_bytes_per_step(plan, schedule, settings, self._world_size, sizes)
        row.update(self._totals(row, parts, settings), sent_bytes_per_step=sent)
        return row if self.target.on_cpu else {**row, **self._gpu_columns(row, settings)}

    def predict_baseline(self, spec: RunSpec, settings: StepSettings) -> Prediction:
        row = super().predict_baseline(spec, settings)
        return {**row, "detail": f"{row['detail']} {UNSHARDED_NOTE}".strip()}

    def _totals(self, row: Prediction, parts: Inventories, settings: StepSettings) -> Prediction:
        """Sum over the ranks, some of which keep fewer master weights than `row` says."""
        offloaded = row["offloaded_bytes"] * self.target.on_cpu
        size, store = self._world_size, "disk" if row["disk_bytes"] > offloaded else "host"
        by_rank = self._split_by_rank(parts, settings) if row["master_bytes"] else []
        masters = sum(self._master_bytes(owned, store) for owned in by_rank)
        overcount = size * row["master_bytes"] - masters
        return {
            "all_ranks_host_bytes": size * row["peak_rss_bytes"] - overcount * (store == "host"),
            "all_ranks_disk_bytes": masters * (store == "disk") + size * offloaded,
            "all_ranks_master_bytes": masters,
        }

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

    def _traces(self, settings: StepSettings, assignments: Assignments) -> list[Trace]:
        size, active_sets = self._world_size, collections.defaultdict(list)
        for active, rank in heavy_places(*self._plan_and_schedule(settings), size):
            active_sets[rank].append(active)
        ranks = [_TracedRank(assignments, r, size, tuple(sets)) for r, sets in active_sets.items()]
        return [self._trace(settings, rank) for rank in ranks]

    def _split_by_rank(self, parts: Inventories, settings: StepSettings) -> list[Inventories]:
        plan = self._plan(settings.rotation())
        owners = {
            plan.quantized[p]: rank for p, rank in share_out(plan, self._world_size)[0].items()
        }
        return [
            {m: p.subset(n for n in p.quantized if owners[n] == rank) for m, p in parts.items()}
            for rank in range(self._world_size)
        ]

    def _plan_and_schedule(self, settings: StepSettings) -> tuple[Plan, Schedule]:
        rotation = settings.rotation()
        return self._plan(rotation), make_schedule(self.inventory(settings).block_sizes, rotation)

    def _method_factory(self, settings: StepSettings, subject: Any) -> MethodFactory:
        if isinstance(subject, _TracedRank):
            return functools.partial(subject.build_method, settings)
        return super()._method_factory(settings, subject)
