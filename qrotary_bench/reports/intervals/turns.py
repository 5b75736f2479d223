"""Speeds of runs that took turns, paired round by round so that the machine's drift cancels."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qrotary_bench.reports.intervals.base import Interval, student
from qrotary_bench.reports.intervals.drift import Drift
from qrotary_bench.reports.records import Record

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
