"""The runs that make one row of the summary, and how two rows compare."""

import dataclasses
import functools
import json
import math
import statistics
from collections.abc import Sequence

import numpy as np

from qrotary_bench.reports.intervals import (
    Drift,
    Interval,
    LossGap,
    drift_in_turns,
    loss_gap,
    mean_distance,
    outcome,
    pooled_drift,
    side_by_side,
    speed,
    speed_ratio,
    timed_together,
    twin_ratio,
)
from qrotary_bench.reports.records import (
    REFERENCE,
    TOLERANCE,
    Record,
    best_rate,
    padded,
    says_emulated,
)


@dataclasses.dataclass(eq=False)
class SummaryRow:
    """One backend or baseline, on one engine and one kind of hardware."""

    label: str
    records: list[Record]
    drift: Drift | None = None  # Of its hardware, pooled over all rows there.
    noise_ratio: float | None = None  # From the reference's twin.
    comparisons: int = 1  # How many rows are set against the reference.
    tolerance: float = TOLERANCE
    reference: "SummaryRow | None" = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def chosen(self) -> list[Record]:
        """One run per seed, at the best rate."""
        rate = best_rate(self.records)
        by_seed: dict[int, Record] = {}
        for record in sorted(self.records, key=lambda record: record["status"] != "ok"):
            if record["lr"] == rate:
                by_seed.setdefault(record["seed"], record)
        return list(by_seed.values())

    @property
    def failure(self) -> Record | None:
        """One failed seed fails the row: a mean over the lucky ones would flatter it."""
        return next((record for record in self.chosen if record["status"] != "ok"), None)

    @property
    def hardware(self) -> str:
        return _hardware(self.chosen[0])

    @property
    def compile_failed(self) -> bool:
        """Whether a run went on uncompiled, where the others were compiled."""
        return any(record.get("compile_failure") for record in self.records)

    def unlike(self, other: "SummaryRow") -> str | None:
        """Why their times say nothing about their methods, on one machine."""
        if self.compile_failed != other.compile_failed:
            return "only one ran compiled"
        if padded(self.chosen[0]) != padded(other.chosen[0]):
            return "only one padded its batches"
        return None

    @property
    def speeds(self) -> list[float]:
        """A step is the same work at any rate, so every finished run counts."""
        values = (r["metrics"].get("tokens_per_s") for r in self.records if r["status"] == "ok")
        return [] if self.failure else [value for value in values if value]

    @property
    def emulated(self) -> bool:
        return says_emulated(self.chosen[0]["engine"], " ".join(self.chosen[0]["notes"]))

    @property
    def steps_by_emulation(self) -> bool:
        """Whether a stand-in's time set how far it trained, and so its loss."""
        return self.emulated and bool(self.chosen[0]["settings"].get("time_budget"))

    @property
    def gain(self) -> float:
        """How far training lowered the original model's loss.

        Only the reference starts from that. Without it, exporting a packed model's exact weights
        would pass for learning, so the packed model must have gained as much.
        """
        ends = ["export_loss"] if self.reference else ["export_loss", "eval_loss"]
        start = (self.reference or self).metric("initial_loss") or 0
        return start - max(self.metric(name) or 0 for name in ends)

    @property
    def gradient_error(self) -> Interval | None:
        """Over the sequences, which are the same for every seed."""
        errors = [record.get("gradient_errors", []) for record in self.chosen]
        if self.failure or not all(errors):
            return None
        return mean_distance([statistics.fmean(each) for each in zip(*errors, strict=False)])

    def metric(self, name: str) -> float | None:
        """Over seeds: the highest of a count of bytes, and the mean of anything else."""
        values = [record["metrics"].get(name) for record in self.chosen]
        if None in values:
            return None
        return max(values) if name.endswith("_bytes") else statistics.fmean(values)

    def gap_over(self, other: "SummaryRow") -> LossGap | None:
        """`export_loss` minus the other's, paired by seed and by held-out sequence."""
        theirs = {record["seed"]: record["heldout"] for record in other.chosen}
        pairs = [(r["heldout"], theirs[r["seed"]]) for r in self.chosen if r["seed"] in theirs]
        if self.failure or other.failure or not pairs:
            return None
        gaps = [np.subtract(a["export_loss_sums"], b["export_loss_sums"]) for a, b in pairs]
        return loss_gap(*side_by_side(gaps, [a["tokens"] for a, _ in pairs]), self.noise_ratio)

    def loss_over(self, other: "SummaryRow") -> Interval | None:
        gap = self.gap_over(other)
        return gap.interval(self.comparisons) if gap else None

    @property
    def allowance(self) -> float:
        """How far from this row's loss another's may lie and be equivalent."""
        return self.tolerance * max(0.0, (self.reference or self).gain)

    def outcome_over(self, other: "SummaryRow") -> str | None:
        interval = self.loss_over(other)
        if interval and self is not other and (self.steps_by_emulation or other.steps_by_emulation):
            return "undecided"
        if interval and self.chosen[0]["settings"].get("time_budget") and self.unlike(other):
            return "undecided"  # That also set how far each trained.
        return outcome(interval, other.allowance) if interval else None

    def took_turns_with(self, other: "SummaryRow") -> bool:
        return bool(self.speeds and other.speeds and timed_together(self.records, other.records))

    def speed_over(self, other: "SummaryRow") -> Interval | None:
        if not self.speeds or not other.speeds or self.hardware != other.hardware:
            return None
        if self.unlike(other):
            return None
        if self is other:
            return Interval(1.0, 1.0, 1.0)
        if pairs := timed_together(self.records, other.records):
            return speed_ratio(pairs)
        return speed(self.speeds, self.drift, other.speeds)

    def speed_among(self, rows: Sequence["SummaryRow"]) -> Interval | None:
        """Tokens per second. If all took turns, the interval leaves out their shared drift."""
        others = [row for row in rows if row is not self and row.speeds]
        if not self.speeds or not others or not all(map(self.took_turns_with, others)):
            return speed(self.speeds, self.drift) if self.speeds else None
        value, ratios = speed(self.speeds, None).value, map(self.speed_over, others)
        margins = [math.log(ratio.high / ratio.value) for ratio in ratios if ratio and ratio.high]
        if not margins:
            return Interval(value)
        factor = math.exp(statistics.fmean(margins) / math.sqrt(2))  # A ratio has two rows' noise.
        return Interval(value, value / factor, value * factor)


def make_rows(records: Sequence[Record], tolerance: float = TOLERANCE) -> list[SummaryRow]:
    groups: dict[tuple[str, str | None, str], list[Record]] = {}
    # A run that died early knows neither its engine nor its hardware, and joins its label's row.
    for record in sorted(records, key=lambda record: record["engine"] is None):
        key = record["label"], record["engine"], _hardware(record)
        if record["engine"] is None:
            engine = record["settings"].get("engine")
            alike = (
                k
                for k, g in groups.items()
                if k[0] == key[0] and g[0]["settings"].get("engine") == engine
            )
            key = next(alike, key)
        groups.setdefault(key, []).append(record)
    order = {id(record): index for index, record in enumerate(records)}
    rows = [
        SummaryRow(key[0], sorted(group, key=lambda r: order[id(r)]))
        for key, group in groups.items()
    ]
    rows.sort(key=lambda row: order[id(row.records[0])])
    comparisons = max(1, sum(not row.failure for row in rows) - 1)
    for row in rows:
        row.reference = reference = _reference_for(row, rows)
        row.drift = _drift([other for other in rows if other.hardware == row.hardware])
        row.noise_ratio = _noise_ratio(reference) if reference else None
        row.comparisons, row.tolerance = comparisons, tolerance
    return rows


def _reference_for(row: SummaryRow, rows: Sequence[SummaryRow]) -> SummaryRow | None:
    """`dense`, from the same hardware if it ran there."""
    found = [other for other in rows if other.label == REFERENCE and not other.failure]
    return min(found, key=lambda other: other.hardware != row.hardware, default=None)


def _hardware(record: Record) -> str:
    hardware = record["hardware"]
    return json.dumps(hardware, sort_keys=True) if hardware else ""


def _drift(rows: Sequence[SummaryRow]) -> Drift | None:
    """Whole runs show it directly, where a row has several. Probes and rounds stand in for them."""
    probes = [[time for r in row.records for time in r["probe_seconds"]] for row in rows]
    rounds = drift_in_turns([record for row in rows for record in row.records])
    drifts = pooled_drift(probes), pooled_drift([row.speeds for row in rows]), rounds
    return max(filter(None, drifts), default=None)


def _noise_ratio(reference: SummaryRow) -> float | None:
    ratios = []
    for record in reference.chosen:
        if twin := record.get("twin"):
            heldout, losses = record["heldout"], [step["loss"] for step in record["steps"]]
            gaps = np.subtract(twin["export_loss_sums"], heldout["export_loss_sums"])
            pairs = zip(twin["losses"], losses, strict=True)  # A skipped step may have no loss.
            parted = [pair[0] - pair[1] for pair in pairs if None not in pair]
            ratios.append(twin_ratio(gaps, heldout["tokens"], parted))
    return max(filter(None, ratios), default=None)
