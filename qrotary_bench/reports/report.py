"""`Report`: loading one from the records of some folders, and comparing it with an earlier one."""

import functools
import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from qrotary_bench.errors import InputError
from qrotary_bench.files import atomic_write, check_free_for_report
from qrotary_bench.reports.columns import metric_titles, speed_unit, with_task_figures
from qrotary_bench.reports.intervals import speed
from qrotary_bench.reports.records import (
    TOLERANCE,
    Record,
    checked_tolerance,
    differences,
    is_own_task,
    read_records,
    stored_tolerance,
    with_distinct_labels,
)
from qrotary_bench.reports.rows import SummaryRow, make_rows
from qrotary_bench.reports.sharing import bare_name, shareable_runs
from qrotary_bench.reports.tables import csv_bytes, record_table, summary_table
from qrotary_bench.reports.verdict import coverage, warnings
from qrotary_bench.reports.wording import Verdict, verdict
from qrotary_bench.units import printable

# `Report`, and loading one from the records of one or more folders.


class Report:
    """The results of a comparison. Get one from `compare` or `load_report`.

    Attributes:
        summary: A row per backend or baseline.
        steps: A row per optimizer step of every run.
        layers: A row per matrix of every run.
        verdict: What the runs support, in a paragraph. It ends with a command if more would.
        caveats: What limits the verdict, and what the intervals cover.
        directory: The folder that it was loaded from; the first, if several.
    """

    def __init__(
        self, records: Sequence[Record], directory: Path, tolerance: float | None = None
    ) -> None:
        self.directory, self._records, self._tolerance = directory, records, tolerance
        self._rows = make_rows(records, tolerance or TOLERANCE)
        # The first records have no digest of their code, and were made with no tolerance.
        judged = tolerance is not None or any("code" in record for record in records)
        self.summary = summary_table(self._rows, judged)
        self.steps, self.layers = (record_table(records, part) for part in ("steps", "layers"))
        self._unit = speed_unit(records[0])
        if is_own_task(records[0]):
            self.summary = with_task_figures(self.summary, [row.chosen for row in self._rows])
            self.steps = self.steps.rename(columns={"tokens": self._unit})
        self._verdict = Verdict(*map(printable, verdict(self._rows, directory)))
        self.verdict = " ".join(filter(None, self._verdict))
        self._warnings, self._coverage = warnings(self._rows), coverage(self._rows)
        self.caveats = [*map(printable, self._warnings), *self._coverage]

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the CSV files, the plots, `report.md` and `report.html`.

        The pages and the plots are for others to read, so they have no path of this machine.
        """
        check_free_for_report(Path(directory))
        files = {
            f"{name}.csv": csv_bytes(getattr(self, name)) for name in ("summary", "steps", "layers")
        }
        files.update({f"plots/{plot.name}.svg": plot.svg for plot in self._plots})
        files.update({name: self._page(name).encode() for name in ("report.md", "report.html")})
        try:
            for name, content in files.items():
                (Path(directory) / name).parent.mkdir(parents=True, exist_ok=True)
                atomic_write(Path(directory) / name, content)
        except OSError as error:
            raise InputError(
                f"Cannot write to {directory}: {error.strerror}. Give another --out."
            ) from error

    def __repr__(self) -> str:
        columns = [
            "backend",
            "engine",
            "status",
            "peak_device_bytes",
            f"{self._unit}_per_s",
            "export_loss",
            *metric_titles(self.summary.columns),
        ]
        return f"{self.verdict}\n{self.summary[columns].to_string(index=False)}"

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and script stay out of the notebook's.
        page = html.escape(self._page("report.html"))
        return f'<iframe srcdoc="{page}" style="width:100%;height:40rem;border:0"></iframe>'

    @functools.cached_property
    def _shared(self) -> "Report":
        folder = Path(bare_name(str(self.directory), "OUT", is_folder=True))
        return Report(shareable_runs(self._records), folder, self._tolerance)

    @functools.cached_property
    def _plots(self) -> list[Any]:
        from qrotary_bench.reports.plots import make_plots

        return make_plots(self._shared._rows)

    def _page(self, name: str) -> str:
        from qrotary_bench.reports.pages import render

        shared = self._shared
        parts = {"warnings": shared._warnings, "coverage": shared._coverage, "plots": self._plots}
        return render(name, shared.summary, shared._rows, verdict=shared._verdict, **parts)


def rows_of(report: Report) -> list[SummaryRow]:
    """For code that needs more of a report than we promise to keep."""
    return report._rows


def load_report(
    directory: str | os.PathLike[str],
    *more: str | os.PathLike[str],
    tolerance: float | None = None,
) -> Report:
    """The report of a results' folder. Several are merged, if their runs can be paired.

    `tolerance` is as for `compare`, and by default the one that the first folder was made with.
    """
    folders = list(dict.fromkeys(Path(path).expanduser() for path in (directory, *more)))
    records: list[Record] = []
    for folder in folders:
        found = read_records(folder)
        if not found:
            raise InputError(
                f"{folder} holds no runs/*.json. Give the --out folder of a comparison."
            )
        for record in found:
            if record not in records:
                records.append(record)
            paired = next(other for other in records if other["seed"] == record["seed"])
            if differing := differences(records[0], record) or differences(paired, record):
                raise InputError(
                    f"The runs in {folders[0]} and {folder} cannot be paired: they differ in "
                    f"{', '.join(differing)}. Run them with the same model, data and settings."
                )
    chosen = stored_tolerance(folders[0]) if tolerance is None else checked_tolerance(tolerance)
    try:
        return Report(with_distinct_labels(records), folders[0], chosen)
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(
            f"A record in {', '.join(map(str, folders))} is damaged ({error!r}). Remove it, and "
            "run the comparison again to replace it."
        ) from error


# One report against an earlier one.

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
