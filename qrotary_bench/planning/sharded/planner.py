"""A planner whose figures are those of the fullest rank."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qrotary_bench.planning import runtime
from qrotary_bench.planning.costs import Costs
from qrotary_bench.planning.inventory import Inventory
from qrotary_bench.planning.planner import Planner, Request, Row
from qrotary_bench.planning.sharded.traced import RankAt
from qrotary_bench.planning.sharded.traffic import sent_per_step
from qrotary_bench.planning.trace import Shares
from qrotary_bench.rotary.plan.parameters import Plan, make_plan
from qrotary_bench.rotary.schedule import Schedule, make_schedule
from qrotary_bench.rotary.sharding.guards import check_shardable
from qrotary_bench.rotary.sharding.owners import heavy_places, share_out
from qrotary_bench.training.row_options import row_settings
from qrotary_bench.training.settings import StepSettings

UNSHARDED = "That is unsharded: FSDP may need less."
NEVER_RUN = "Sharding has never run on a GPU, and NCCL's own memory is an allowance."


def planner_for(request: Request, say: Callable[[str], None]) -> Planner:
    return (ShardedPlanner if request.target.ranks > 1 else Planner)(request, say)


class ShardedPlanner(Planner):
    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        super().__init__(request, say)
        check_shardable(self.skeleton)
        self._plan = functools.cache(functools.partial(make_plan, self.skeleton))

    def row(self, spec: str, settings: StepSettings) -> Row:
        row, settings = super().row(spec, settings), row_settings(spec, settings)
        if row["status"] != "ok":
            return row
        packed = {
            name: share.narrowed_to([name]).packed_bytes(self.target.costs(member))
            for member, share in self.shares(spec, settings).items()
            for name in share.packed
        }
        sent = sent_per_step(*self._laid_out(settings), settings, self.target.ranks, packed)
        detail = " ".join(filter(None, [row["detail"], NEVER_RUN * (not self.target.on_cpu)]))
        return {**row, "sent_bytes_per_step": sent, "detail": detail}

    def baseline_row(self, spec: str, settings: StepSettings) -> Row:
        row = super().baseline_row(spec, settings)
        row.update(evaluating=0, gathered_bytes=None)
        return {**row, "detail": f"{row['detail']} {UNSHARDED}".strip()}

    def _peak(self, settings: StepSettings, shares: Shares, costs: Sequence[Costs]) -> Any:
        count, sets = self.target.ranks, collections.defaultdict(list)
        for active, rank in heavy_places(*self._laid_out(settings), count):
            sets[rank].append(active)
        ranks = [RankAt(shares, rank, count, tuple(own)) for rank, own in sets.items()]
        peaks = [self._trace(settings, rank).peak(costs) for rank in ranks]
        return max(peaks, key=lambda parts: sum(parts.values()))

    def _kept(self, shares: Mapping[str, Inventory], settings: StepSettings) -> list[Any]:
        plan = self._plan(settings.rotation())
        owners = {plan.packed[p]: rank for p, rank in share_out(plan, self.target.ranks)[0].items()}
        return [
            {m: s.narrowed_to(n for n in s.packed if owners[n] == rank) for m, s in shares.items()}
            for rank in range(self.target.ranks)
        ]

    def _figures(self, parts: dict[str, int], inventory: Inventory, packed: int, held: int) -> Row:
        if not self.target.on_cpu:
            parts["other"] = parts.get("other", 0) + runtime.NCCL_BYTES
        figures = super()._figures(parts, inventory, packed, held)
        # Rank 0 evaluates between the steps, with a stock block that may be more than a step's.
        resting = ("packed_weights", "dense_weights", "active_weights", "optimizer_state")
        evaluating = sum(parts.get(name, 0) for name in resting) + inventory.evaluation_bytes
        evaluating += runtime.NCCL_BYTES
        return {**figures, "gathered_bytes": parts.get("gathered", 0), "evaluating": evaluating}

    def _laid_out(self, settings: StepSettings) -> tuple[Plan, Schedule]:
        rotation = settings.rotation()
        return self._plan(rotation), make_schedule(self.inventory(settings).block_sizes, rotation)

    def _maker(self, settings: StepSettings, method: Any) -> Any:
        if isinstance(method, RankAt):
            return functools.partial(method.traced, settings)
        return super()._maker(settings, method)
