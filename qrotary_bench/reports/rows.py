"""The runs behind one row of the report, and how two rows compare."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from qrotary_bench.reports import intervals
from qrotary_bench.reports.intervals import Drift, Interval, LossGap
from qrotary_bench.reports.records import (
    INTERRUPTED,
    REFERENCE,
    TOLERANCE,
    Hardware,
    HeldOutSums,
    NoiseFloorRun,
    RunRecord,
    best_learning_rate,
)

_MIN_GAIN = 1e-3


@dataclasses.dataclass(eq=False)
class SummaryRow:
    """The runs of one backend or baseline, on one engine and one kind of hardware."""

    label: str
    records: list[RunRecord]
    drift: Drift | None = None  # Of its hardware, pooled over all rows there.
    noise_ratio: float | None = None  # From the reference's noise-floor run.
    comparisons: int = 1  # How many rows are compared with the reference.
    tolerance: float = TOLERANCE
    unfinished: int = 0  # Interrupted runs, which `records` leaves out.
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
        """Any failed run. It fails the row, since a mean over the lucky seeds would flatter it.

        So does a sweep that lost a Slurm job, since the best learning rate is then unknown.
        """
        lost = [r for r in self.records if r.lost_job and r.seed == self.records[0].seed]
        return next((record for record in (*self.best_runs, *lost) if not record.ok), None)

    @property
    def status(self) -> str:
        return (self.failure or self.first).status

    @property
    def hardware(self) -> Hardware:
        return self.first.hardware

    @property
    def compile_failed(self) -> bool:
        return any(record.compile_failure for record in self.records)

    @property
    def sweep(self) -> list[RunRecord]:
        """Its finished runs of a learning rate sweep, which is made on the first seed."""
        swept = (r for r in self.records if r.ok and r.metrics.get("validation_loss") is not None)
        return [record for record in swept if record.seed == self.records[0].seed]

    @property
    def jobs(self) -> set[str | None]:
        """The Slurm jobs that its finished runs were timed in. None stands for any other run."""
        return {record.job for record in self.records if record.ok}

    def ran_apart_from(self, other: "SummaryRow") -> bool:
        """Return whether the rows share no Slurm job. Under a time budget, each seed must."""
        if self.first.settings["time_budget"]:
            theirs = {run.seed: run.job for run in other.best_runs}
            if any(run.job != theirs.get(run.seed, run.job) for run in self.best_runs):
                return True
        return bool(self.jobs and other.jobs) and self.jobs.isdisjoint(other.jobs)

    def timing_mismatch(self, other: "SummaryRow") -> str | None:
        """Return why two rows' times cannot be compared even on one machine, or None."""
        if self.compile_failed != other.compile_failed:
            return "only one ran compiled"
        if self.first.onednn != other.first.onednn:
            return "only one multiplied with oneDNN"
        if self.ran_apart_from(other):
            return "the runs were in different Slurm jobs"
        same_padding = self.first.is_padded == other.first.is_padded
        return None if same_padding else "only one padded its batches"

    @property
    def speeds(self) -> list[float]:
        """Every finished run's speed, since a step is the same work at any learning rate."""
        return self._speeds_in(self.jobs)

    def _speeds_in(self, jobs: set[str | None]) -> list[float]:
        values = (r.metrics.get("tokens_per_s") for r in self.records if r.ok and r.job in jobs)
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

    @functools.cached_property
    def clear_gain(self) -> Interval | None:
        """The gain with its interval, if it is more than the choice of sequences explains."""
        start = (self.reference or self).first.heldout
        ends, is_custom = [run.heldout for run in self.best_runs], self.first.is_custom_task
        # A custom task may have another model and other data for each seed, and a loss in any unit.
        starts, margin = ends if is_custom else [start] * len(ends), 0.0
        unit = min(1, abs(self.metric("initial_loss") or 0)) if is_custom else 1
        if all(each.initial_loss_sums for each in starts):
            pairs = zip(ends, starts, strict=True)
            falls = [np.subtract(a.export_loss_sums, b.initial_loss_sums) for a, b in pairs]
            sums, counts = intervals.stack_seeds(falls, [end.tokens for end in ends])
            change = intervals.loss_gap([np.asarray(sums).mean(axis=0)], counts, 0.0).interval()
            margin = 0.0 if change.high is None else change.high - change.value
        is_clear = self.gain > max(_MIN_GAIN * unit, margin)
        return Interval(self.gain, self.gain - margin, self.gain + margin) if is_clear else None

    def gain_kept_of(self, other: "SummaryRow") -> Interval | None:
        """Return this row's fall in held-out loss, as a share of the other's."""
        gap = self.loss_over(other)
        return gap and other.clear_gain and intervals.gain_kept(gap, other.clear_gain)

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
        """Return `export_loss` minus the other row's, paired by seed and by held-out sequence.

        If that is undecided, the extra sequences count too, provided that all the runs have them.
        """
        theirs = {record.seed: record.heldout for record in other.best_runs}
        pairs = [(r.heldout, theirs[r.seed]) for r in self.best_runs if r.seed in theirs]
        if self.failure or other.failure or not pairs:
            return None
        looks = 2 if self.reference and self.reference.first.heldout.extra_tokens else 1

        def estimate(extra: bool) -> LossGap:
            gaps = [_differences(a, b, extra) for a, b in pairs]
            counts = [a.tokens + a.extra_tokens * extra for a, _ in pairs]
            gap = intervals.loss_gap(*intervals.stack_seeds(gaps, counts), self.noise_ratio)
            return gap._replace(looks=looks)

        first = estimate(extra=False)
        outcome = other.judge(first.interval(self.comparisons))
        has_extra = all(each.extra_tokens for pair in pairs for each in pair)
        return estimate(extra=True) if has_extra and outcome == "undecided" else first

    @property
    def compared_sequences(self) -> int | None:
        """The number of held-out sequences on which its loss is compared with the reference's."""
        gap = self.reference and self.gap_over(self.reference)
        return gap.sequences if gap else None

    def loss_over(self, other: "SummaryRow") -> Interval | None:
        gap = self.gap_over(other)
        return gap.interval(self.comparisons) if gap else None

    @property
    def equivalence_margin(self) -> float:
        """How far another row's loss may lie from this one's and count as equivalent."""
        return self.tolerance * max(0.0, (self.reference or self).gain)

    def judge(self, gap: Interval) -> str:
        """Classify another row's loss minus this one's."""
        gain = (self.reference or self).clear_gain
        doubt = self.tolerance * (gain.high - gain.value) if gain and gain.high else 0.0
        return intervals.outcome(gap, self.equivalence_margin, doubt)

    def outcome_over(self, other: "SummaryRow") -> str | None:
        if not (interval := self.loss_over(other)):
            return None
        if self is not other and (self.emulation_set_steps or other.emulation_set_steps):
            return "undecided"
        if self.first.settings["time_budget"] and self.timing_mismatch(other):
            return "undecided"  # The mismatch also decided how far each trained.
        return other.judge(interval)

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
        ours, theirs = list[float](), list[float]()
        # Each job's level is divided out, or a fast one would favour the row with more runs in it.
        for job in sorted(self.jobs & other.jobs, key=str):
            if (mine := self._speeds_in({job})) and (others := other._speeds_in({job})):
                level = statistics.geometric_mean(others) if job else 1.0
                ours += [speed / level for speed in mine]
                theirs += [speed / level for speed in others]
        return intervals.speed(ours, self.drift, theirs) if ours and theirs else None

    def speed_among(self, rows: Sequence["SummaryRow"]) -> Interval | None:
        """Return tokens per second. Among interleaved rows, the interval omits shared drift."""
        others = [row for row in rows if row is not self and row.speeds]
        together = all(row.jobs == self.jobs and self.interleaved_with(row) for row in others)
        if not self.speeds or not others or not together:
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
    for row in rows:  # An interrupt, unlike a failure, says nothing about a seed's luck.
        if finished := [record for record in row.records if record.status != INTERRUPTED]:
            row.records, row.unfinished = finished, len(row.records) - len(finished)
    comparisons = max(1, sum(not row.failure for row in rows) - 1)
    references = [row for row in rows if row.label == REFERENCE and not row.failure]
    for row in rows:
        row.reference = min(references, key=lambda r: r.hardware != row.hardware, default=None)
        row.drift = _drift([other for other in rows if other.hardware == row.hardware])
        row.noise_ratio = _noise_ratio(row.reference) if row.reference else None
        row.comparisons, row.tolerance = comparisons, tolerance
    return rows


def is_undecided(
    trained: RunRecord, reference: Sequence[RunRecord], comparisons: int, tolerance: float
) -> bool:
    """Return whether a run that has only just been evaluated lacks an outcome over the reference.

    `reference` are that row's records so far. Until it has finished, nothing is decided.
    """
    dense = SummaryRow(REFERENCE, [*reference], tolerance=tolerance)
    if not reference or dense.failure:
        return not reference or dense.status == INTERRUPTED
    row = SummaryRow(trained.label, [dataclasses.replace(trained, status="ok")], reference=dense)
    row.noise_ratio, row.comparisons, dense.reference = _noise_ratio(dense), comparisons, dense
    return row.outcome_over(dense) in ("undecided", None)


def _differences(a: HeldOutSums | NoiseFloorRun, b: HeldOutSums, extra: bool) -> ArrayLike:
    """Subtract two runs' summed losses by sequence, with or without the `extra` sequences."""
    ours, theirs = (run.export_loss_sums + run.extra_loss_sums * extra for run in (a, b))
    return np.subtract(ours, theirs)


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
            heldout, extra = record.heldout, bool(record.twin.extra_loss_sums)
            gaps, tokens = _differences(record.twin, heldout, extra), heldout.tokens
            pairs = zip(record.twin.losses, (step.loss for step in record.steps), strict=True)
            step_gaps = [a - b for a, b in pairs if a is not None and b is not None]
            ratios.append(
                intervals.noise_floor_ratio(gaps, tokens + heldout.extra_tokens * extra, step_gaps)
            )
    return max(filter(None, ratios), default=None)
