"""The runs that make one row of the summary, and how two rows compare."""

import dataclasses
import functools
import json
import statistics
from collections.abc import Sequence

import numpy as np

from qrotary_bench.reports.records import REFERENCE, Record, best_rate
from qrotary_bench.reports.statistics import Drift, Interval, paired_loss, pooled_drift, speed


@dataclasses.dataclass(eq=False)
class SummaryRow:
    """One backend or baseline, on one engine and one kind of hardware."""

    label: str
    records: list[Record]
    drift: Drift | None = None  # Of its hardware, pooled over all rows there.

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
    def speeds(self) -> list[float]:
        """A step is the same work at any rate, so every finished run counts."""
        values = (r["metrics"].get("tokens_per_s") for r in self.records if r["status"] == "ok")
        return [] if self.failure else [value for value in values if value]

    def metric(self, name: str) -> float | None:
        """Over seeds: the highest of a count of bytes, and the mean of anything else."""
        values = [record["metrics"].get(name) for record in self.chosen]
        if None in values:
            return None
        return max(values) if name.endswith("_bytes") else statistics.fmean(values)

    def loss_over(self, other: "SummaryRow") -> Interval | None:
        """`export_loss` minus the other's, paired by seed and by held-out sequence."""
        theirs = {record["seed"]: record["heldout"] for record in other.chosen}
        pairs = [(r["heldout"], theirs[r["seed"]]) for r in self.chosen if r["seed"] in theirs]
        if self.failure or other.failure or not pairs:
            return None
        gaps = [np.subtract(a["export_loss_sums"], b["export_loss_sums"]) for a, b in pairs]
        return paired_loss(gaps, pairs[0][0]["tokens"])

    def speed_over(self, other: "SummaryRow") -> Interval | None:
        if not self.speeds or not other.speeds or self.hardware != other.hardware:
            return None
        return (
            Interval(1.0, 1.0, 1.0)
            if self is other
            else speed(self.speeds, self.drift, other.speeds)
        )


def make_rows(records: Sequence[Record]) -> list[SummaryRow]:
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
    for hardware in {row.hardware for row in rows}:
        there = [row for row in rows if row.hardware == hardware]
        probes = [[time for r in row.records for time in r["probe_seconds"]] for row in there]
        # Whole runs show the drift directly, where a row has several; the probes stand in for them.
        drifts = filter(None, (pooled_drift(probes), pooled_drift([row.speeds for row in there])))
        drift = max(drifts, default=None)
        for row in there:
            row.drift = drift
    return rows


def reference_for(row: SummaryRow, rows: Sequence[SummaryRow]) -> SummaryRow | None:
    """`dense`, from the same hardware if it ran there."""
    found = [other for other in rows if other.label == REFERENCE and not other.failure]
    return min(found, key=lambda other: other.hardware != row.hardware, default=None)


def _hardware(record: Record) -> str:
    hardware = record["hardware"]
    return json.dumps(hardware, sort_keys=True) if hardware else ""
