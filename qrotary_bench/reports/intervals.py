"""Confidence intervals for differences in loss and in speed."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from qrotary_bench.reports.records import RunRecord

# One noise-floor run can stay close by luck. Over many seeds at stable learning rates, the ratio
# was about this.
_MIN_NOISE_RATIO = 0.5
# A process keeps its own speed throughout, which its rounds cannot show. This is the standard
# deviation of that in the log of a ratio.
_BETWEEN_PROCESSES = 0.01
_MIN_FREEDOM = 8  # If fewer degrees of freedom would remain, the rounds' workloads are not fitted.


class Interval(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None

    def covers(self, point: float) -> bool | None:
        """Return whether the point lies inside, or None if there is no interval."""
        if self.low is None or self.high is None:
            return None
        return self.low <= point <= self.high


def _t_quantile(freedom: int, comparisons: int = 1) -> float:
    """Return the quantile at which that many intervals all hold with 95% (Bonferroni)."""
    return float(stats.t.ppf(1 - 0.025 / comparisons, freedom))


def mean_distance(values: Sequence[float]) -> Interval:
    """Return the mean of values that cannot be negative, with its t interval."""
    mean, count = statistics.fmean(values), len(values)
    if count < 2:
        return Interval(mean)
    margin = _t_quantile(count - 1) * statistics.stdev(values) / math.sqrt(count)
    return Interval(mean, max(0.0, mean - margin), mean + margin)


class Drift(NamedTuple):
    """The standard deviation of log time between processes, and its degrees of freedom."""

    deviation: float
    freedom: int


def pooled_drift(groups: Sequence[Sequence[float]]) -> Drift | None:
    """Estimate the drift from groups of timings, each of the same work in different processes."""
    logs = [np.log(group) for group in groups if len(group) > 1]
    freedom = sum(len(group) - 1 for group in logs)
    if not freedom:
        return None
    return Drift(math.sqrt(sum(group.var() * len(group) for group in logs) / freedom), freedom)


def speed(runs: Sequence[float], drift: Drift | None, over: Sequence[float] = ()) -> Interval:
    """Return the geometric mean of separately timed speeds, or its ratio to that of `over`."""
    value = float(stats.gmean(runs) / (stats.gmean(over) if over else 1))
    if drift is None:
        return Interval(value)
    spread = drift.deviation * math.sqrt(1 / len(runs) + (1 / len(over) if over else 0))
    factor = math.exp(_t_quantile(drift.freedom) * spread)
    return Interval(value, value / factor, value * factor)


class LossGap(NamedTuple):
    """The mean difference in held-out loss per token, and the components of its variance."""

    value: float
    seeds: int
    sequences: int
    by_sequence: float = 0.0  # The variance that more sequences would shrink.
    by_seed: float | None = None  # Training noise, which more seeds would; None if not measured.
    from_noise_floor: bool = False
    # 2 if an undecided gap gets more sequences. Either interval may end up as the one that is
    # shown, so each takes half of the chance to be wrong.
    looks: int = 1

    def interval(self, comparisons: int = 1) -> Interval:
        comparisons *= self.looks
        if self.by_seed is None:
            return Interval(self.value)
        variance = self.by_sequence + self.by_seed
        if variance == 0:
            return Interval(self.value, self.value, self.value)
        sequences = _t_quantile(self.sequences - 1, comparisons)
        seeds = sequences if self.from_noise_floor else _t_quantile(self.seeds - 1, comparisons)
        # Each part at its own t, combined (Cochran and Cox). Satterthwaite's pooled degrees of
        # freedom cover too seldom with two or three seeds.
        margin = (self.by_sequence * sequences + self.by_seed * seeds) / math.sqrt(variance)
        return Interval(self.value, self.value - margin, self.value + margin)

    def with_more(self, seeds: int, sequences: int) -> "LossGap":
        """Return the gap as it would be with those totals, if the estimates held."""
        return self._replace(
            seeds=seeds,
            sequences=sequences,
            by_sequence=self.by_sequence * self.sequences / sequences,
            by_seed=self.by_seed and self.by_seed * self.seeds / seeds,
        )


def loss_gap(differences: ArrayLike, tokens: ArrayLike, noise_ratio: float | None) -> LossGap:
    """Estimate the gap from differences of summed loss, shaped (seeds, sequences).

    The two are crossed random effects. `noise_ratio` is that of `noise_floor_ratio`, if any.
    """
    value, scores = _scores(differences, tokens)
    seeds, sequences = scores.shape
    if sequences < 2:
        return LossGap(value, seeds, sequences)
    by_sequence, by_seed = scores.mean(axis=0), scores.mean(axis=1)
    spread = float(by_sequence.var(ddof=1))
    gap = LossGap(value, seeds, sequences, spread / sequences)
    if seeds == 1:
        if noise_ratio is None and (spread or value):  # Equal runs need no noise floor.
            return gap
        return gap._replace(by_seed=(noise_ratio or 0) ** 2 * spread, from_noise_floor=True)
    residual = float(np.square(scores - by_sequence - by_seed[:, None]).sum())
    residual /= (seeds - 1) * (sequences - 1)
    seen, expected = float(by_seed.var(ddof=1)), (noise_ratio or 0) ** 2 * residual
    # Two or three seeds give a very wide interval, so the noise floor counts unless they refute it.
    if seen < expected * stats.f.ppf(0.9, seeds - 1, sequences - 1):
        return gap._replace(by_seed=max(seen, expected) / seeds, from_noise_floor=True)
    # Both parts hold the residual's share, so it is taken off once.
    shared = min(residual / scores.size, gap.by_sequence, seen / seeds)
    kept = 1 - shared / (gap.by_sequence + seen / seeds) if shared else 1
    return gap._replace(by_sequence=gap.by_sequence * kept, by_seed=seen / seeds * kept)


def stack_seeds(
    differences: Sequence[ArrayLike], tokens: Sequence[Sequence[int]]
) -> tuple[ArrayLike, ArrayLike]:
    """Stack each seed's values into the arguments of `loss_gap`.

    A custom task may hold out other data for each seed. Each seed's values are then summed into as
    many groups as the shortest has, which keeps its mean.
    """
    if all(counts == tokens[0] for counts in tokens):
        return np.asarray(differences), tokens[0]
    groups, rows = min(map(len, tokens)), []
    for sums, counts in zip(differences, tokens, strict=True):
        value, scores = _scores(np.atleast_2d(sums), counts)
        parts = np.array_split(scores[0] * groups / len(counts), groups)
        rows.append([value + part.sum() for part in parts])
    return np.asarray(rows), np.ones(groups)


def noise_floor_ratio(
    differences: ArrayLike, tokens: ArrayLike, step_differences: ArrayLike
) -> float | None:
    """Return training noise over the spread of held-out differences, from the noise-floor run.

    Two runs that drift further apart differ more in both, so the ratio carries over to other pairs.
    The final difference from the reference is one draw of the noise, and the later steps' are more.
    """
    value, scores = _scores(np.atleast_2d(differences), tokens)
    spread = float(scores.std(ddof=1)) if scores.size > 1 else 0.0
    if not spread:
        return None
    squares = np.square(step_differences)
    late = math.sqrt(squares[len(squares) // 2 :].mean())
    return max(_MIN_NOISE_RATIO, abs(value) / spread, late / spread)


def outcome(interval: Interval, tolerance: float, tolerance_margin: float = 0.0) -> str:
    """Classify a loss gap, with `tolerance` in loss. Merely covering zero decides nothing.

    The tolerance is a share of a measured gain, so it has a margin too. With that, `equivalent`
    means just that the interval of `gain_kept` lies within the share.
    """
    if interval.low is None or interval.high is None:
        return "undecided"
    centre, margin = (interval.high + interval.low) / 2, (interval.high - interval.low) / 2
    if abs(centre) + math.hypot(margin, tolerance_margin) <= tolerance:
        return "equivalent"
    return "better" if interval.high < 0 else "worse" if interval.low > 0 else "undecided"


def gain_kept(gap: Interval, gain: Interval) -> Interval | None:
    """Return 1 - gap / gain with Fieller's interval, or None unless the gain is clearly positive.

    The interval has every ratio at which `gap - ratio * gain` could be zero, given both margins.
    So it leaves out 1 exactly when the gap's interval leaves out 0.
    """
    gain_margin = 0.0 if gain.high is None else gain.high - gain.value
    if gain.value <= gain_margin:
        return None
    value = 1 - gap.value / gain.value
    if gap.high is None:
        return Interval(value)
    scale = gain.value**2 - gain_margin**2
    centre = 1 - gap.value * gain.value / scale
    margin = math.sqrt((gap.value * gain_margin) ** 2 + scale * (gap.high - gap.value) ** 2) / scale
    return Interval(value, centre - margin, centre + margin)


def _scores(differences: ArrayLike, tokens: ArrayLike) -> tuple[float, NDArray[np.float64]]:
    """Return the ratio of the sums, and its linearization, whose mean is 0."""
    sums, counts = np.asarray(differences, dtype=float), np.asarray(tokens, dtype=float)
    value = float(sums.sum() / (len(sums) * counts.sum()))
    return value, (sums - value * counts) / counts.mean()


def speed_ratio(pairs: Sequence[tuple[RunRecord, RunRecord]]) -> Interval:
    """Return the geometric mean of the first run's speed over the second's, for interleaved pairs.

    They are compared round by round, so that the machine's drift cancels.
    """
    speeds = [[run.metrics["tokens_per_s"] or 0 for run in pair] for pair in pairs]
    value = statistics.geometric_mean([ours / theirs for ours, theirs in speeds])
    variances, freedoms = zip(*(_scatter(pair, (1, -1)) for pair in pairs), strict=True)
    if not all(freedoms):
        return Interval(value)
    variance = sum(each + _BETWEEN_PROCESSES**2 for each in variances) / len(pairs) ** 2
    factor = math.exp(_t_quantile(sum(freedoms)) * math.sqrt(variance))
    return Interval(value, value / factor, value * factor)


def interleaved_drift(records: Sequence[RunRecord]) -> Drift | None:
    """Estimate the drift from how the speed of interleaved runs varied between rounds."""
    drifts = []
    for group in {record.turns for record in records if record.is_interleaved}:
        runs = [record for record in records if record.is_interleaved and record.turns == group]
        variance, freedom = _scatter(runs, [1 / len(runs)] * len(runs))
        if freedom:
            drifts.append(Drift(math.sqrt(variance * _num_rounds(runs)), freedom))
    return max(drifts, default=None)


def _num_rounds(runs: Sequence[RunRecord]) -> int:
    return max(run.steps[run.timed_steps - 1].round for run in runs)


def _scatter(runs: Sequence[RunRecord], weights: Sequence[float]) -> tuple[float, int]:
    """Return the variance of the weighted sum of the runs' log speeds, and its degrees of freedom.

    A round takes longer if it rotates or its blocks lie deep. That is the same in every repeat, so
    it is fitted, and only the rest is noise.
    """
    count = _num_rounds(runs)
    tables = [_by_round(run, count) for run in runs]
    excess = np.zeros(count)
    for weight, (seconds, tokens, *_) in zip(weights, tables, strict=True):
        excess += weight * (seconds / seconds.sum() - tokens / tokens.sum())
    known = np.vstack([np.ones(count), *(table[1:] for table in tables)]).T
    timed = np.any([table[0] > 0 for table in tables], axis=0)
    excess, known = excess[timed], known[timed]
    if len(known) - np.linalg.matrix_rank(known) < _MIN_FREEDOM:
        known = known[:, :1]
    fit, _, rank, _ = np.linalg.lstsq(known, excess, rcond=None)
    freedom = len(excess) - int(rank)
    squares = float(np.square(excess - known @ fit).sum())
    return squares * len(excess) / freedom if freedom else 0.0, freedom


def _by_round(run: RunRecord, count: int) -> NDArray[np.float64]:
    """Sum the seconds, tokens, rotations and depth of the timed steps in each round."""
    depths: dict[str, int] = {}
    for index, layer in enumerate(run.layers):
        parts = layer.layer.split(".")
        for end in range(len(parts)):
            depths.setdefault(".".join(parts[: end + 1]), index)
    table = np.zeros((4, count))
    for step in run.steps[: run.timed_steps]:
        if not step.compiled:
            rotates = step.step % run.settings["interval"] == 0
            depth = min((depths.get(block, 0) for block in step.active), default=0)
            table[:, step.round - 1] += step.seconds, step.tokens, rotates, depth
    return table
