"""95% intervals for a difference in loss and for speed. `docs/measuring.md` has the reasoning."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Interval(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None

    def covers(self, point: float) -> bool | None:
        """None when there was too little to make an interval."""
        if self.low is None or self.high is None:
            return None
        return self.low <= point <= self.high


class Drift(NamedTuple):
    """The standard deviation of log time between processes, and its degrees of freedom."""

    deviation: float
    freedom: int


def paired_loss(differences: ArrayLike, tokens: ArrayLike) -> Interval:
    """The mean difference per token, from differences of summed loss as (seeds, sequences).

    Seeds and sequences are crossed random effects. With one seed only the sequences vary, so the
    interval leaves training noise out.
    """
    sums, counts = np.asarray(differences, dtype=float), np.asarray(tokens, dtype=float)
    seeds, sequences = sums.shape
    value = float(sums.sum() / (seeds * counts.sum()))
    if sequences < 2:
        return Interval(value)
    scores = (sums - value * counts) / counts.mean()  # The ratio's linearization; the mean is 0.
    by_sequence, by_seed = scores.mean(axis=0), scores.mean(axis=1)
    terms = [(by_sequence.var(ddof=1) / sequences, sequences - 1)]
    variance = terms[0][0]
    if seeds > 1:
        terms.append((by_seed.var(ddof=1) / seeds, seeds - 1))
        freedom = (seeds - 1) * (sequences - 1)
        residual = np.square(scores - by_sequence - by_seed[:, None]).sum() / freedom / scores.size
        # Both terms hold the residual's share, so it is taken off once.
        variance = max(variance + terms[1][0] - residual, variance, terms[1][0])
    if variance == 0:
        return Interval(value, value, value)
    # Each term at its own t, combined (Cochran and Cox). Satterthwaite's pooled degrees of
    # freedom cover too seldom with two or three seeds.
    quantile = sum(part * _t(freedom) for part, freedom in terms) / sum(part for part, _ in terms)
    margin = float(quantile * math.sqrt(variance))
    return Interval(value, value - margin, value + margin)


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
    factor = math.exp(_t(drift.freedom) * spread)
    return Interval(value, value / factor, value * factor)


def _t(freedom: int) -> float:
    return float(stats.t.ppf(0.975, freedom))
