"""Confidence intervals for differences in loss and in speed."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from qrotary_bench.reports.records import Record

# An estimate with its interval.


class Interval(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None

    def covers(self, point: float) -> bool | None:
        """None when there was too little to make an interval."""
        if self.low is None or self.high is None:
            return None
        return self.low <= point <= self.high


def student(freedom: int, comparisons: int = 1) -> float:
    """The quantile at which so many intervals all hold, 95 times in 100 (Bonferroni)."""
    return float(stats.t.ppf(1 - 0.025 / comparisons, freedom))


def mean_distance(values: Sequence[float]) -> Interval:
    """The mean of a sample that cannot be negative."""
    mean, count = statistics.fmean(values), len(values)
    if count < 2:
        return Interval(mean)
    margin = student(count - 1) * statistics.stdev(values) / math.sqrt(count)
    return Interval(mean, max(0.0, mean - margin), mean + margin)


# Speeds of runs that were timed apart, between which the machine drifts.


class Drift(NamedTuple):
    """The standard deviation of log time between processes, and its degrees of freedom."""

    deviation: float
    freedom: int


def pooled_drift(groups: Sequence[Sequence[float]]) -> Drift | None:
    """From groups of timings, each of one piece of work in different processes."""
    logs = [np.log(group) for group in groups if len(group) > 1]
    freedom = sum(len(group) - 1 for group in logs)
    if not freedom:
        return None
    return Drift(math.sqrt(sum(group.var() * len(group) for group in logs) / freedom), freedom)


def speed(own: Sequence[float], drift: Drift | None, over: Sequence[float] = ()) -> Interval:
    """The geometric mean of runs' speeds, or its ratio to that of the runs in `over`."""
    value = float(stats.gmean(own) / (stats.gmean(over) if over else 1))
    if drift is None:
        return Interval(value)
    spread = drift.deviation * math.sqrt(1 / len(own) + (1 / len(over) if over else 0))
    factor = math.exp(student(drift.freedom) * spread)
    return Interval(value, value / factor, value * factor)


# A difference in held-out loss, with the noise of training in its interval.

# One twin can stay close by luck. Over many seeds at calm rates, the ratio was about this.
_LEAST_NOISE_RATIO = 0.5


class LossGap(NamedTuple):
    """The mean difference per token, and what its variance is made of."""

    value: float
    seeds: int
    sequences: int
    by_sequence: float = 0.0  # The variance that more sequences would shrink.
    by_seed: float | None = None  # Training noise, which more seeds would; None if not measured.
    from_twin: bool = False

    def interval(self, comparisons: int = 1) -> Interval:
        if self.by_seed is None:
            return Interval(self.value)
        variance = self.by_sequence + self.by_seed
        if variance == 0:
            return Interval(self.value, self.value, self.value)
        sequences = student(self.sequences - 1, comparisons)
        seeds = sequences if self.from_twin else student(self.seeds - 1, comparisons)
        # Each part at its own t, combined (Cochran and Cox). Satterthwaite's pooled degrees of
        # freedom cover too seldom with two or three seeds.
        margin = (self.by_sequence * sequences + self.by_seed * seeds) / math.sqrt(variance)
        return Interval(self.value, self.value - margin, self.value + margin)

    def with_more(self, seeds: int, sequences: int) -> "LossGap":
        """As it would be with so many in all, if the estimates held."""
        return self._replace(
            seeds=seeds,
            sequences=sequences,
            by_sequence=self.by_sequence * self.sequences / sequences,
            by_seed=self.by_seed and self.by_seed * self.seeds / seeds,
        )


def loss_gap(differences: ArrayLike, tokens: ArrayLike, noise_ratio: float | None) -> LossGap:
    """From differences of summed loss as (seeds, sequences), which are crossed random effects.

    `noise_ratio` is that of `twin_ratio`, if there is a twin.
    """
    value, scores = _scores(differences, tokens)
    seeds, sequences = scores.shape
    if sequences < 2:
        return LossGap(value, seeds, sequences)
    by_sequence, by_seed = scores.mean(axis=0), scores.mean(axis=1)
    spread = float(by_sequence.var(ddof=1))
    gap = LossGap(value, seeds, sequences, spread / sequences)
    if seeds == 1:
        if noise_ratio is None and (spread or value):  # Equal runs need no twin.
            return gap
        return gap._replace(by_seed=(noise_ratio or 0) ** 2 * spread, from_twin=True)
    residual = float(np.square(scores - by_sequence - by_seed[:, None]).sum())
    residual /= (seeds - 1) * (sequences - 1)
    seen, expected = float(by_seed.var(ddof=1)), (noise_ratio or 0) ** 2 * residual
    # Two or three seeds alone give a very wide interval, so the twin counts unless they belie it.
    if seen < expected * stats.f.ppf(0.9, seeds - 1, sequences - 1):
        return gap._replace(by_seed=max(seen, expected) / seeds, from_twin=True)
    # Both parts hold the residual's share, so it is taken off once.
    shared = min(residual / scores.size, gap.by_sequence, seen / seeds)
    kept = 1 - shared / (gap.by_sequence + seen / seeds) if shared else 1
    return gap._replace(by_sequence=gap.by_sequence * kept, by_seed=seen / seeds * kept)


def side_by_side(
    differences: Sequence[ArrayLike], tokens: Sequence[Sequence[int]]
) -> tuple[ArrayLike, ArrayLike]:
    """The arguments of `loss_gap`, from each seed's own. A user's task may hold out other data
    for each seed: then each seed's are gathered into as many groups as the shortest has, so that
    its mean stays as it is."""
    if all(counts == tokens[0] for counts in tokens):
        return np.asarray(differences), tokens[0]
    groups, rows = min(map(len, tokens)), []
    for sums, counts in zip(differences, tokens, strict=True):
        value, scores = _scores(np.atleast_2d(sums), counts)
        parts = np.array_split(scores[0] * groups / len(counts), groups)
        rows.append([value + part.sum() for part in parts])
    return np.asarray(rows), np.ones(groups)


def twin_ratio(
    differences: ArrayLike, tokens: ArrayLike, step_differences: ArrayLike
) -> float | None:
    """Training noise, over the spread of the held-out differences, for the reference and its twin.

    Two runs that have parted further differ more in both, so the ratio carries over to other pairs.
    The twin's final difference is one draw of the noise, and its later steps' losses are others.
    """
    value, scores = _scores(np.atleast_2d(differences), tokens)
    spread = float(scores.std(ddof=1)) if scores.size > 1 else 0.0
    if not spread:
        return None
    squares = np.square(step_differences)
    late = math.sqrt(squares[len(squares) // 2 :].mean())
    return max(_LEAST_NOISE_RATIO, abs(value) / spread, late / spread)


def outcome(interval: Interval, tolerance: float) -> str:
    """`tolerance` is in loss. An interval that merely covers zero decides nothing."""
    if interval.low is None or interval.high is None:
        return "undecided"
    if -tolerance <= interval.low and interval.high <= tolerance:
        return "equivalent"
    return "better" if interval.high < 0 else "worse" if interval.low > 0 else "undecided"


def _scores(differences: ArrayLike, tokens: ArrayLike) -> tuple[float, NDArray[np.float64]]:
    """The ratio of the sums, and its linearization, whose mean is 0."""
    sums, counts = np.asarray(differences, dtype=float), np.asarray(tokens, dtype=float)
    value = float(sums.sum() / (len(sums) * counts.sum()))
    return value, (sums - value * counts) / counts.mean()


# Speeds of runs that took turns, paired round by round so that the machine's drift cancels.

# A process keeps a pace of its own throughout, which its rounds cannot show. This is the standard
# deviation of that in the log of a ratio.
_BETWEEN_PROCESSES = 0.01
_LEAST_FREEDOM = 8  # With fewer left, the rounds' known differences are not taken out.


class _Scatter(NamedTuple):
    variance: float  # Of the sum over the rounds.
    freedom: int


def timed_together(ours: Sequence[Record], theirs: Sequence[Record]) -> list[tuple[Record, Record]]:
    """The pairs of runs that took turns with each other, and have a speed."""
    ours, theirs = ([r for r in runs if _took_turns(r)] for runs in (ours, theirs))
    return [(a, b) for a in ours for b in theirs if a is not b and a["turns"] == b["turns"]]


def speed_ratio(pairs: Sequence[tuple[Record, Record]]) -> Interval:
    """The geometric mean over the pairs of the first run's speed over the second's."""
    speeds = [[run["metrics"]["tokens_per_s"] for run in pair] for pair in pairs]
    value = statistics.geometric_mean([ours / theirs for ours, theirs in speeds])
    scatters = [_scatter(pair, (1, -1)) for pair in pairs]
    freedom = sum(scatter.freedom for scatter in scatters)
    if not all(scatter.freedom for scatter in scatters):
        return Interval(value)
    variance = sum(s.variance + _BETWEEN_PROCESSES**2 for s in scatters) / len(pairs) ** 2
    factor = math.exp(student(freedom) * math.sqrt(variance))
    return Interval(value, value / factor, value * factor)


def drift_in_turns(records: Sequence[Record]) -> Drift | None:
    """How the pace of a round varied, for comparing these runs with others."""
    groups: dict[str, list[Record]] = {}
    for record in filter(_took_turns, records):
        groups.setdefault(record["turns"], []).append(record)
    found = []
    for runs in groups.values():
        scatter = _scatter(runs, [1 / len(runs)] * len(runs))
        if scatter.freedom:
            found.append(Drift(math.sqrt(scatter.variance * _rounds(runs)), scatter.freedom))
    return max(found, default=None)


def _took_turns(record: Record) -> bool:
    return record["status"] == "ok" and bool(record.get("turns") and record.get("timed_steps"))


def _rounds(runs: Sequence[Record]) -> int:
    return max(run["steps"][run["timed_steps"] - 1]["round"] for run in runs)


def _scatter(runs: Sequence[Record], weights: Sequence[float]) -> _Scatter:
    """Of the weighted sum of the logs of the runs' speeds.

    A round takes longer if it rotates or its blocks lie deep. That is the same in every repeat, so
    it is fitted, and only the rest is noise.
    """
    count = _rounds(runs)
    tables = [_by_round(run, count) for run in runs]
    excess = np.zeros(count)
    for weight, (seconds, tokens, *_) in zip(weights, tables, strict=True):
        excess += weight * (seconds / seconds.sum() - tokens / tokens.sum())
    known = np.vstack([np.ones(count), *(table[1:] for table in tables)]).T
    timed = np.any([table[0] > 0 for table in tables], axis=0)
    excess, known = excess[timed], known[timed]
    if len(known) - np.linalg.matrix_rank(known) < _LEAST_FREEDOM:
        known = known[:, :1]
    fit, _, rank, _ = np.linalg.lstsq(known, excess, rcond=None)
    freedom = len(excess) - int(rank)
    squares = float(np.square(excess - known @ fit).sum())
    return _Scatter(squares * len(excess) / freedom if freedom else 0.0, freedom)


def _by_round(run: Record, count: int) -> NDArray[np.float64]:
    """The seconds, tokens, rotations and depth of the steps that count in its speed."""
    places: dict[str, int] = {}
    for place, layer in enumerate(run["layers"]):
        parts = layer["layer"].split(".")
        for end in range(len(parts)):
            places.setdefault(".".join(parts[: end + 1]), place)
    table = np.zeros((4, count))
    for step in run["steps"][: run["timed_steps"]]:
        if not step["compiled"]:
            rotates = step["step"] % run["settings"]["interval"] == 0
            depth = min((places.get(block, 0) for block in step["active"]), default=0)
            table[:, step["round"] - 1] += step["seconds"], step["tokens"], rotates, depth
    return table
