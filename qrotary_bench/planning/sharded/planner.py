"""A planner whose figures are those of the fullest rank."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qrotary_bench.planning.costs import Costs
from qrotary_bench.planning.inventory import Inventory
from qrotary_bench.planning.planner import Planner, Request, Row
from qrotary_bench.planning.runtime import NCCL_BYTES
from qrotary_bench.planning.sharded.traced import RankAt
from qrotary_bench.planning.sharded.traffic import sent_per_step
from qrotary_bench.planning.trace import Shares
from qrotary_bench.rotary.plan.parameters import Plan, make_plan
from qrotary_bench.rotary.schedule import Schedule, make_schedule
from qrotary_bench.rotary.sharding.guards import check_shardable
from qrotary_bench.rotary.sharding.owners import heavy_places, share_out
from qrotary_bench.training.row_options import row_settings
from qrotary_bench.training.settings import StepSettings

UNSHARDED = "That is on one device. Under FSDP it may need less."
NEVER_RUN = "Sharding has never run on a GPU, and NCCL's own memory is an allowance."
_RESTING = ("packed_weights", "dense_weights", "active_weights", "optimizer_state")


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
        row.update(self._totals(row, spec, settings), sent_bytes_per_step=sent)
        return row if self.target.on_cpu else {**row, **self._on_gpus(row, settings)}

    def baseline_row(self, spec: str, settings: StepSettings) -> Row:
        row = super().baseline_row(spec, settings)
        return {**row, "detail": f"{row['detail']} {UNSHARDED}".strip()}

    def _totals(self, row: Row, spec: str, settings: StepSettings) -> Row:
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

    def _kept(self, shares: Mapping[str, Inventory], settings: StepSettings) -> list[Any]:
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
