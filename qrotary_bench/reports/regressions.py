"""One report against an earlier one."""

from typing import Any

import pandas as pd

from qrotary_bench.errors import InputError
from qrotary_bench.reports.intervals.drift import speed
from qrotary_bench.reports.records import differences
from qrotary_bench.reports.report import Report, rows_of
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.tasks.figures import speed_unit

# A change counts when it is both larger than this and, where it has an interval, no tie.
MEMORY_TOLERANCE = 0.02
SPEED_TOLERANCE = 0.05
LOSS_TOLERANCE = 0.002


def changes(new: Report, old: Report) -> pd.DataFrame:
    """A row per backend and figure, whose `result` may be `regression`."""
    new_rows, old_rows = rows_of(new), rows_of(old)
    if differing := differences(new_rows[0].records[0], old_rows[0].records[0]):
        raise InputError(
            f"{new.directory} and {old.directory} cannot be compared: they differ in "
            f"{', '.join(differing)}. Run them with the same model, data and settings."
        )
    rows = []
    for before in old_rows:
        alike = [row for row in new_rows if row.label == before.label]
        after = min(alike, key=lambda row: row.hardware != before.hardware, default=None)
        rows += [(before.label, *change) for change in _changes(before, after)]
    return pd.DataFrame(rows, columns=["backend", "figure", "old", "new", "result"])


def _changes(old: SummaryRow, new: SummaryRow | None) -> list[tuple[str, Any, Any, str]]:
    if new is None:
        return [("status", _status(old), "not run", "not compared")]
    if old.failure or new.failure:
        result = (
            "same" if old.failure and new.failure else "regression" if new.failure else "better"
        )
        return [("status", _status(old), _status(new), result)]
    before, after = (row.metric("peak_device_bytes") or 0 for row in (old, new))
    found = [
        ("peak_device_bytes", before, after, _judge(after / before - 1, MEMORY_TOLERANCE, False))
    ]
    result = "not compared: other seeds"
    if gap := new.gap_over(old):
        if gap.by_seed is None:  # With no measure of training noise, the sequences' still counts.
            gap = gap._replace(by_seed=0.0, from_twin=True)
        result = _judge(gap.value, LOSS_TOLERANCE, gap.interval(new.comparisons).covers(0))
    found.append(
        ("export_loss", old.metric("export_loss") or 0, new.metric("export_loss") or 0, result)
    )
    if old.speeds and new.speeds and not old.unlike(new):
        drift = max(filter(None, (old.drift, new.drift)), default=None)
        ratio = speed(new.speeds, drift, old.speeds)
        result = _judge(1 - ratio.value, SPEED_TOLERANCE, ratio.covers(1))
        if old.hardware != new.hardware or drift is None:
            cause = "drift not measured" if old.hardware == new.hardware else "other hardware"
            result = f"not compared: {cause}"
        figure = f"{speed_unit(new.chosen[0])}_per_s"
        found.append((figure, speed(old.speeds, None).value, speed(new.speeds, None).value, result))
    return found


def _judge(worse_by: float, tolerance: float, tied: bool | None) -> str:
    if tied or abs(worse_by) <= tolerance:
        return "same"
    return "regression" if worse_by > 0 else "better"


def _status(row: SummaryRow) -> str:
    return row.failure["status"] if row.failure else "ok"
