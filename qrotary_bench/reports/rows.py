"""The runs behind one row of the report, and how two rows compare."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from qrotary_bench.reports import intervals
from qrotary_bench.reports.intervals import Drift, Interval, LossGap
from qrotary_bench.reports.records import (
    REFERENCE,
    TOLERANCE,
    Hardware,
    RunRecord,
    best_learning_rate,
)


@dataclasses.dataclass(eq=False)
class SummaryRow:
    """The runs of one backend or baseline, on one engine and one kind of hardware."""

    label: str
    records: list[RunRecord]
    drift: Drift | None = None  # Of its hardware, pooled over all rows there.
    noise_ratio: float | None = None  # From the reference's noise-floor run.
    comparisons: int = 1  # How many rows are compared with the reference.
    tolerance: float = TOLERANCE
    reference: "SummaryRow | None" = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def best_runs(self) -> list[RunRecord]:
        """One run per seed, at the best learning rate."""
        lr, by_seed = best_learning_rate(self.records), dict[int, RunRecord]()
        for record in sorted(self.records, key=lambda record: not record.ok):
            if record.lr == lr:
                by_seed.setdefault(record.seed, record)
        return list(by_seed.values())

    @property
    def first(self) -> RunRecord:
        """The run that stands for the row in whatever does not depend on the seed."""
        return self.best_runs[0]

    @property
    def failure(self) -> RunRecord | None:
        """Any failed run. It fails the row, since a mean over the lucky seeds would flatter it."""
        return next((record for record in self.best_runs if not record.ok), None)

    @property
    def status(self) -> str:
        return (self.failure or self.first).status

    @property
    def hardware(self) -> Hardware:
        return self.first.hardware

    @property
    def compile_failed(self) -> bool:
        return any(record.compile_failure for record in self.records)

    def timing_mismatch(self, other: "SummaryRow") -> str | None:
        """Return why two rows' times cannot be compared even on one machine, or None."""
        if self.compile_failed != other.compile_failed:
            return "only one ran compiled"
        same_padding = self.first.is_padded == other.first.is_padded
        return None if same_padding else "only one padded its batches"

    @property
    def speeds(self) -> list[float]:
        """Every finished run's speed, since a step is the same work at any learning rate."""
        values = (record.metrics.get("tokens_per_s") for record in self.records if record.ok)
        return [] if self.failure else [value for value in values if value]

    @property
    def emulation_set_steps(self) -> bool:
        """Whether an emulated time decided how far it trained, and so its loss."""
        return self.first.emulated and bool(self.first.settings["time_budget"])

    @property
    def export_loss(self) -> float:
        return self.metric("export_loss") or 0.0

    @property
    def peak_bytes(self) -> float:
        return self.metric("peak_device_bytes") or 0.0

    @property
    def heaviest_run(self) -> RunRecord:
        return max(self.best_runs, key=lambda record: record.metrics["peak_device_bytes"] or 0)

    @property
    def gain(self) -> float:
        """How far training lowered the original model's loss.

        Only the reference starts from that loss. Without one, exporting a quantized model's exact
        weights would pass for learning, so the quantized model must have gained as much.
        """
        ends = ["export_loss"] if self.reference else ["export_loss", "eval_loss"]
        start = (self.reference or self).metric("initial_loss") or 0
        return start - max(self.metric(name) or 0 for name in ends)

    @property
    def gradient_error(self) -> Interval | None:
        """The mean over the held-out sequences, which are the same for every seed."""
        errors = [record.gradient_errors for record in self.best_runs]
        if self.failure or not all(errors):
            return None
        return intervals.mean_distance([*map(statistics.fmean, zip(*errors, strict=False))])

    def metric(self, name: str) -> float | None:
        """Combine a metric over seeds: the maximum of a byte count, and the mean of any other."""
        values = [value for r in self.best_runs if (value := r.metrics.get(name)) is not None]
        if len(values) < len(self.best_runs):
            return None
        return max(values) if name.endswith("_bytes") else statistics.fmean(values)

    def gap_over(self, other: "SummaryRow") -> LossGap | None:
        """Return `export_loss` minus the other row's, paired by seed and by held-out sequence."""
        theirs = {record.seed: record.heldout for record in other.best_runs}
        pairs = [(r.heldout, theirs[r.seed]) for r in self.best_runs if r.seed in theirs]
        if self.failure or other.failure or not pairs:
            return None
        gaps = [np.subtract(a.export_loss_sums, b.export_loss_sums) for a, b in pairs]
        sums, tokens = intervals.stack_seeds(gaps, [a.tokens for a, _ in pairs])
        return intervals.loss_gap(sums, tokens, self.noise_ratio)

    def loss_over(self, other: "SummaryRow") -> Interval | None:
        gap = self.gap_over(other)
        return gap.interval(self.comparisons) if gap else None

    @property
    def equivalence_margin(self) -> float:
        """How far another row's loss may lie from this one's and count as equivalent."""
        return self.tolerance * max(0.0, (self.reference or self).gain)

    def outcome_over(self, other: "SummaryRow") -> str | None:
        if not (interval := self.loss_over(other)):
            return None
        if self is not other and (self.emulation_set_steps or other.emulation_set_steps):
            return "undecided"
        if self.first.settings["time_budget"] and self.timing_mismatch(other):
            return "undecided"  # The mismatch also decided how far each trained.
        return intervals.outcome(interval, other.equivalence_margin)

    def interleaved_with(self, other: "SummaryRow") -> list[tuple[RunRecord, RunRecord]]:
        """Return the pairs of the two rows' runs that had interleaved timing with each other."""
        ours = [run for run in self.records if run.is_interleaved and self.speeds]
        theirs = [run for run in other.records if run.is_interleaved and other.speeds]
        return [(a, b) for a in ours for b in theirs if a is not b and a.turns == b.turns]

    def speed_over(self, other: "SummaryRow") -> Interval | None:
        comparable = self.hardware == other.hardware and not self.timing_mismatch(other)
        if not (self.speeds and other.speeds and comparable):
            return None
        if self is other:
            return Interval(1.0, 1.0, 1.0)
        if pairs := self.interleaved_with(other):
            return intervals.speed_ratio(pairs)
        return intervals.speed(self.speeds, self.drift, other.speeds)

    def speed_among(self, rows: Sequence["SummaryRow"]) -> Interval | None:
        """Return tokens per second. Among interleaved rows, the interval omits shared drift."""
        others = [row for row in rows if row is not self and row.speeds]
        if not self.speeds or not others or not all(map(self.interleaved_with, others)):
            return intervals.speed(self.speeds, self.drift) if self.speeds else None
        value, ratios = intervals.speed(self.speeds, None).value, map(self.speed_over, others)
        margins = [math.log(ratio.high / ratio.value) for ratio in ratios if ratio and ratio.high]
        if not margins:
            return Interval(value)
        factor = math.exp(statistics.fmean(margins) / math.sqrt(2))  # A ratio has two rows' noise.
        return Interval(value, value / factor, value * factor)


def make_rows(records: Sequence[RunRecord], tolerance: float = TOLERANCE) -> list[SummaryRow]:
    groups: dict[tuple[str, str | None, Hardware], list[RunRecord]] = {}
    # A run that died early knows neither its engine nor its hardware, and joins its label's row.
    for record in sorted(records, key=lambda record: record.engine is None):
        key = record.label, record.engine, record.hardware
        if record.engine is None:
            engine = record.settings["engine"]
            alike = (k for k, runs in groups.items() if runs[0].settings["engine"] == engine)
            key = next((k for k in alike if k[0] == record.label), key)
        groups.setdefault(key, []).append(record)
    order = {id(record): index for index, record in enumerate(records)}
    rows = [
        SummaryRow(k[0], sorted(runs, key=lambda r: order[id(r)])) for k, runs in groups.items()
    ]
    rows.sort(key=lambda row: order[id(row.records[0])])
    comparisons = max(1, sum(not row.failure for row in rows) - 1)
    references = [row for row in rows if row.label == REFERENCE and not row.failure]
    for row in rows:
        row.reference = min(references, key=lambda r: r.hardware != row.hardware, default=None)
        row.drift = _drift([other for other in rows if other.hardware == row.hardware])
        row.noise_ratio = _noise_ratio(row.reference) if row.reference else None
        row.comparisons, row.tolerance = comparisons, tolerance
    return rows


def _drift(rows: Sequence[SummaryRow]) -> Drift | None:
    """Return the largest estimate: from a row's several runs, from probes, or from the rounds."""
    probes = [[time for r in row.records for time in r.probe_seconds] for row in rows]
    rounds = intervals.interleaved_drift([record for row in rows for record in row.records])
    pooled = map(intervals.pooled_drift, (probes, [row.speeds for row in rows]))
    return max(filter(None, (*pooled, rounds)), default=None)


def _noise_ratio(reference: SummaryRow) -> float | None:
    ratios = []
    for record in reference.best_runs:
        if record.twin:
            gaps = np.subtract(record.twin.export_loss_sums, record.heldout.export_loss_sums)
            pairs = zip(record.twin.losses, (step.loss for step in record.steps), strict=True)
            step_gaps = [a - b for a, b in pairs if a is not None and b is not None]
            ratios.append(intervals.noise_floor_ratio(gaps, record.heldout.tokens, step_gaps))
    return max(filter(None, ratios), default=None)
