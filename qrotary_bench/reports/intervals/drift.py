"""Speeds of runs that were timed apart, between which the machine drifts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from qrotary_bench.reports.intervals.base import Interval, student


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
