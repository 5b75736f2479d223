"""The memory and the traffic of one rank of a sharded run."""

import collections
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qrotary_bench.backends.spec import BackendSpec, RunSpec
from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.planning.costs import Costs, Inventory
from qrotary_bench.planning.planner import Planner, Request, Row
from qrotary_bench.planning.target import NCCL_BYTES
from qrotary_bench.planning.trace import (
    Nowhere,
    Shares,
    StandIns,
    Unread,
    note_gathered,
    stand_in_rotation,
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

# One rank of a sharded run, for a trace. The other ranks are imagined.


class RankAt(NamedTuple):
    """A rank, and the active sets to trace it at."""

    shares: Shares
    rank: int
    ranks: int
    sets: tuple[Group, ...]

    def traced(self, settings: StepSettings, model: Any, stand_in: StandIns) -> Method:
        backends, rotation = stand_in_rotation(settings, self.shares, stand_in)
        ranks = _ImaginedRanks(self.rank, self.ranks)
        rotary = _TracedModel(model, backends, rotation, ranks, Nowhere(settings.master))
        method = _TracedMethod(rotary, Unread(model), None)
        method.sets = list(self.sets)
        return method


class _ImaginedRanks(Ranks):
    """They agree with this one, and send nothing."""

    def __init__(self, rank: int, count: int) -> None:
        self.rank, self.world_size, self.device = rank, count, torch.device("cpu")

    def all_reduce_sum(self, *values: float) -> list[float]:
        return list(values)

    def all_reduce_max(self, *values: float) -> list[float]:
        return list(values)

    def all_gather_object(self, own: Any) -> list[Any]:
        return [own]

    def reduce_to(self, rank: int, values: Tensor) -> None:
        pass

    def start_broadcasts(self, by_source: Mapping[int, Tensor]) -> Callable[[], None]:
        return lambda: None


class _TracedModel(ShardedModel):
    def exchange(self, weights: Sequence[RotaryWeight]) -> dict[str, Any]:
        token = TensorSpec(torch.uint8, (), ())
        return {w.name: ([[token]] * len(w.shapes), w.survival) for w in weights}

    def buffer_for(self, bundle: Bundle) -> Tensor:
        buffer = super().buffer_for(bundle)
        note_gathered(buffer, [(entry.weight, entry.frozen) for entry in bundle.entries])
        return buffer


class _TracedMethod(ShardedMethod):
    sets: list[Group]

    def _heaviest(self, at_least: int) -> list[Group]:
        return self.sets


# The bytes that a step of a sharded run sends.


def sent_per_step(
    plan: Plan, schedule: Schedule, settings: StepSettings, count: int, packed: Mapping[str, int]
) -> int:
    """By one rank, as the mean over the ranks and a pass. `packed` has each Parameter's bytes.

    Gathering a tensor, or reducing it to its owner, sends it `count - 1` times in all. An
    all-reduce is both. What a rotation sends, once in an interval, is left out.
    """
    owners, mirrored = share_out(plan, count)
    spread = owners.keys() - mirrored
    stack = [set(block.module.parameters()) for block in plan.blocks if block.module]
    rotating = [block.parameters for block in plan.blocks if block.parameters]
    narrows = settings.compute_dtype != "fp32" and settings.active_precision == "full"
    linears = {m.module.weight for m in plan.mounts if issubclass(m.wrapper, RotaryLinear)}
    rank = settings.adapter_rank or 0
    adapted = {p for p, name in plan.packed.items() if rank and name not in plan.unadapted}
    adapters = rank * sum(p.shape[:-2].numel() * sum(p.shape[-2:]) for p in adapted)

    def sent(indices: Group) -> int:
        active = {*plan.throughout, *(p for index in indices for p in rotating[index])}

        def gathered(parameter: nn.Parameter) -> int:
            if parameter not in active:
                return packed[plan.packed[parameter]]
            return parameter.numel() * (2 if narrows and parameter in linears else 4)

        forward = [sum(map(gathered, block & spread)) for block in stack]
        reached = [i for i, block in enumerate(stack) if block & (active | adapted)]
        from_below = any(not plan.blocks[0].module and index == 0 for index in indices)
        backward = forward[0 if from_below else min(reached, default=len(stack)) :]
        reduced = 4 * sum(parameter.numel() for parameter in active & spread)
        shared = 4 * (sum(parameter.numel() for parameter in active - spread) + adapters)
        return settings.grad_accum * (sum(forward) + sum(backward) + reduced) + 2 * shared

    mean = statistics.fmean(sent(position.active) for position in schedule.positions())
    return round(mean * (count - 1) / count)


# A planner whose figures are those of the fullest rank.

UNSHARDED = "That is on one device. Under FSDP it may need less."
NEVER_RUN = "Sharding has never run on a GPU, and NCCL's own memory is an allowance."
_RESTING = ("packed_weights", "dense_weights", "active_weights", "optimizer_state")


def planner_for(request: Request, say: Callable[[str], None]) -> Planner:
    return (ShardedPlanner if request.target.ranks > 1 else Planner)(request, say)


class ShardedPlanner(Planner):
    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        super().__init__(request, say)
        check_shardable(self.empty_model)
        self._plan = functools.cache(functools.partial(make_plan, self.empty_model))

    def row(self, spec: RunSpec, settings: StepSettings) -> Row:
        row, settings = super().row(spec, settings), with_overrides(spec, settings)
        if row["status"] != "ok":
            return row
        packed = {
            name: share.narrowed_to([name]).packed_bytes(self.target.costs(member))
            for member, share in self.shares(spec, settings).items()
            for name in share.packed
        }
        sent = sent_per_step(*self._laid_out(settings), settings, self.target.ranks, packed)
        row.update(self._totals(row, spec, settings), sent_bytes_per_step=sent)
        return row if self.target.on_cpu else {**row, **self._on_gpus(row, settings)}

    def baseline_row(self, spec: RunSpec, settings: StepSettings) -> Row:
        row = super().baseline_row(spec, settings)
        return {**row, "detail": f"{row['detail']} {UNSHARDED}".strip()}

    def _totals(self, row: Row, spec: RunSpec, settings: StepSettings) -> Row:
        """Of all the ranks, some of which keep fewer masters than the fullest."""
        count, place = self.target.ranks, "disk" if row["disk_bytes"] else "host"
        kept = self._kept(self.shares(spec, settings), settings) if row["master_bytes"] else []
        masters = sum(self._master_bytes(each, place) for each in kept)
        fewer = count * row["master_bytes"] - masters
        return {
            "all_ranks_host_bytes": count * row["peak_rss_bytes"] - fewer * (place == "host"),
            "all_ranks_disk_bytes": masters * (place == "disk"),
            "all_ranks_master_bytes": masters,
        }

    def _on_gpus(self, row: Row, settings: StepSettings) -> Row:
        # Rank 0 evaluates between the steps, with a stock block that may take more than a step.
        resting = sum(row[f"{name}_bytes"] for name in _RESTING)
        evaluating = resting + self.inventory(settings).evaluation_bytes
        return {
            **{name: row[name] + NCCL_BYTES for name in ("peak_device_bytes", "other_bytes")},
            "evaluating": evaluating + NCCL_BYTES,
            "detail": f"{row['detail']} {NEVER_RUN}",
        }

    def _figures(self, parts: dict[str, int], inventory: Inventory, packed: int, held: int) -> Row:
        figures = super()._figures(parts, inventory, packed, held)
        return {**figures, "gathered_bytes": parts.get("gathered", 0)}

    def _peak(self, settings: StepSettings, shares: Shares, costs: Sequence[Costs]) -> Any:
        count, sets = self.target.ranks, collections.defaultdict(list)
        for active, rank in heavy_places(*self._laid_out(settings), count):
            sets[rank].append(active)
        ranks = [RankAt(shares, rank, count, tuple(own)) for rank, own in sets.items()]
        peaks = [self._trace(settings, rank).peak(costs) for rank in ranks]
        return max(peaks, key=lambda parts: sum(parts.values()))

    def _kept(self, shares: Mapping[BackendSpec, Inventory], settings: StepSettings) -> list[Any]:
        plan = self._plan(settings.rotation())
        owners = {plan.packed[p]: rank for p, rank in share_out(plan, self.target.ranks)[0].items()}
        return [
            {m: s.narrowed_to(n for n in s.packed if owners[n] == rank) for m, s in shares.items()}
            for rank in range(self.target.ranks)
        ]

    def _laid_out(self, settings: StepSettings) -> tuple[Plan, Schedule]:
        rotation = settings.rotation()
        return self._plan(rotation), make_schedule(self.inventory(settings).block_sizes, rotation)

    def _maker(self, settings: StepSettings, method: Any) -> Any:
        if isinstance(method, RankAt):
            return functools.partial(method.traced, settings)
        return super()._maker(settings, method)
