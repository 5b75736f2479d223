"""An estimate with its interval."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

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
