"""`Report`: loading one from the records of some folders, and comparing it with an earlier one."""

import functools
import html
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from qrotary_bench.errors import InputError
from qrotary_bench.files import atomic_write, check_free_for_report
from qrotary_bench.reports import columns, tables
from qrotary_bench.reports.caveats import interval_notes, list_warnings
from qrotary_bench.reports.intervals import speed
from qrotary_bench.reports.pairing import pairing_differences
from qrotary_bench.reports.records import TOLERANCE, RunRecord, read_records, with_distinct_labels
from qrotary_bench.reports.results_folder import read_tolerance, validate_tolerance
from qrotary_bench.reports.rows import SummaryRow, make_rows
from qrotary_bench.reports.serving import serving_advice
from qrotary_bench.reports.sharing import bare_name, redact_runs
from qrotary_bench.reports.verdict import Verdict, losses_are_meaningful, make_verdict
from qrotary_bench.units import printable

# A change since an earlier report counts if it exceeds these and any interval excludes a tie.
_MEMORY_TOLERANCE, _SPEED_TOLERANCE, _LOSS_TOLERANCE = 0.02, 0.05, 0.002


class Report:
    """The results of a comparison. Get one from `compare` or `load_report`.

    Attributes:
        summary: A row per backend or baseline.
        steps: A row per optimizer step of every run.
        layers: A row per matrix of every run.
        verdict: A line each on what to use, what it costs and how sure that is, and then the
            `train` command. If more runs would decide something, it ends with their command.
        caveats: What limits the verdict, and what the intervals cover.
        directory: The folder that it was loaded from; the first, if several.
    """

    def __init__(
        self, records: Sequence[RunRecord], directory: Path, tolerance: float | None = None
    ) -> None:
        self.directory, self._records, self._tolerance = directory, records, tolerance
        self._rows = make_rows(records, tolerance or TOLERANCE)
        # Tolerances came with the digest of the code, so runs without one were given none.
        has_tolerance = tolerance is not None or any(record.code for record in records)
        self.summary = tables.summary_table(self._rows, has_tolerance)
        self.steps, self.layers = tables.step_table(records), tables.layer_table(records)
        self._unit = columns.speed_unit(records[0])
        if records[0].is_custom_task:
            columns.add_task_figures(self.summary, [row.best_runs for row in self._rows])
            self.steps = self.steps.rename(columns={"tokens": self._unit})
        self._verdict = Verdict(*map(printable, make_verdict(self._rows, directory)))
        self.verdict = "\n".join(filter(None, self._verdict))
        references = [row for row in self._rows if row.reference is row]
        self._serving = serving_advice(self._rows, any(map(losses_are_meaningful, references)))
        self._warnings, self._coverage = list_warnings(self._rows), interval_notes(self._rows)
        self.caveats = [*map(printable, self._warnings), *self._coverage]

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the CSV files, the plots, `report.md` and `report.html`.

        The pages and the plots are for others to read, so they have no path of this machine.
        """
        check_free_for_report(Path(directory))
        names = ("summary", "steps", "layers")
        files = {f"{name}.csv": columns.csv_bytes(getattr(self, name)) for name in names}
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
        names = ["backend", "engine", "status", "peak_device_bytes", f"{self._unit}_per_s"]
        names += ["export_loss", *columns.task_metric_titles(self.summary.columns)]
        return f"{self.verdict}\n{self.summary[names].to_string(index=False)}"

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and script stay out of the notebook's.
        page = html.escape(self._page("report.html"))
        return f'<iframe srcdoc="{page}" style="width:100%;height:40rem;border:0"></iframe>'

    @functools.cached_property
    def _redacted(self) -> "Report":
        folder = Path(bare_name(str(self.directory), "OUT", is_folder=True))
        return Report(redact_runs(self._records), folder, self._tolerance)

    @functools.cached_property
    def _plots(self) -> list[Any]:
        from qrotary_bench.reports.plots import make_plots

        return make_plots(self._redacted._rows)

    def _page(self, name: str) -> str:
        from qrotary_bench.reports.pages import render

        report = self._redacted
        parts = {"warnings": report._warnings, "coverage": report._coverage, "plots": self._plots}
        parts["serving"] = [*map(printable, report._serving)]
        return render(name, report.summary, report._rows, verdict=report._verdict, **parts)


def summary_rows(report: Report) -> list[SummaryRow]:
    """Return the runs behind each row of the summary. This is not public API."""
    return report._rows


def verdict_parts(report: Report) -> Verdict:
    """Return the verdict line by line. This is not public API."""
    return report._verdict


def serving_sentences(report: Report) -> list[str]:
    """Return the advice on training in a format or quantizing after. This is not public API."""
    return report._serving


def load_report(
    directory: str | os.PathLike[str],
    *more: str | os.PathLike[str],
    tolerance: float | None = None,
) -> Report:
    """Load the report of a results folder. Several are merged, if their runs can be paired.

    `tolerance` is as for `compare`, and by default the one that the first folder was made with.
    """
    folders = list(dict.fromkeys(Path(path).expanduser() for path in (directory, *more)))
    records: list[RunRecord] = []
    for folder in folders:
        if not (stored := read_records(folder)):
            raise InputError(f"{folder} holds no runs/*.json. Give the --out of a comparison.")
        for record in map(_without_surrogates, stored):
            if record not in records:
                records.append(record)
            _check_paired(records[0], record, folders[0], folder)
            same_seed = next(other for other in records if other.seed == record.seed)
            _check_paired(same_seed, record, folders[0], folder)
    _check_heldout(records, folders)
    tolerance = read_tolerance(folders[0]) if tolerance is None else validate_tolerance(tolerance)
    return Report(with_distinct_labels(records), folders[0], tolerance)


def _without_surrogates(record: RunRecord) -> RunRecord:
    """Replace what stands for the bytes of a path that is not UTF-8, since pandas refuses it."""
    text = json.dumps(record.to_json(), ensure_ascii=False)
    return RunRecord.from_json(json.loads(text.encode(errors="replace")))


def _check_paired(a: RunRecord, b: RunRecord, *folders: Path) -> None:
    if parts := pairing_differences(a, b):
        raise InputError(
            f"The runs in {folders[0]} and {folders[1]} cannot be paired: they differ in "
            f"{', '.join(parts)}. Run them with the same model, data and settings."
        )


def _check_heldout(records: Sequence[RunRecord], folders: Sequence[Path]) -> None:
    """Refuse runs on the same held-out data that have losses for different amounts of it."""
    counts = {(r.seed * r.is_custom_task, len(r.heldout.tokens)) for r in records if r.ok}
    if len(counts) > len(dict(counts)):
        raise InputError(
            f"A record in {', '.join(map(str, folders))} is damaged: the runs' heldout.tokens "
            "differ in length. Run the comparison again in another --out."
        )


def compare_reports(new: Report, old: Report) -> pd.DataFrame:
    """Compare two reports: a row per backend and figure, whose `result` may be `regression`."""
    _check_paired(new._records[0], old._records[0], new.directory, old.directory)
    _check_heldout([*new._records, *old._records], [new.directory, old.directory])
    rows = []
    for before in old._rows:
        same_label = [row for row in new._rows if row.label == before.label]
        after = min(same_label, key=lambda row: row.hardware != before.hardware, default=None)
        rows += [(before.label, *change) for change in _row_changes(before, after)]
    return pd.DataFrame(rows, columns=["backend", "figure", "old", "new", "result"])


def _row_changes(old: SummaryRow, new: SummaryRow | None) -> list[tuple[str, Any, Any, str]]:
    if new is None:
        return [("status", old.status, "not run", "not compared")]
    if old.failure or new.failure:
        result = "better" if not new.failure else "same" if old.failure else "regression"
        return [("status", old.status, new.status, result)]
    result = _judge(new.peak_bytes / old.peak_bytes - 1, _MEMORY_TOLERANCE, False)
    figures = [("peak_device_bytes", old.peak_bytes, new.peak_bytes, result)]
    result = "not compared: other seeds"
    if gap := new.gap_over(old):
        if gap.by_seed is None:  # With no measure of training noise, the sequences' still counts.
            gap = gap._replace(by_seed=0.0, from_noise_floor=True)
        result = _judge(gap.value, _LOSS_TOLERANCE, gap.interval(new.comparisons).covers(0))
    apart = old.ran_apart_from(new)
    if gap and apart and new.first.settings["time_budget"]:  # Each machine's speed set its steps.
        result = "not compared: other Slurm jobs"
    figures.append(("export_loss", old.export_loss, new.export_loss, result))
    if old.speeds and new.speeds and (apart or not old.timing_mismatch(new)):
        drift = max(filter(None, (old.drift, new.drift)), default=None)
        ratio = speed(new.speeds, drift, old.speeds)
        result = _judge(1 - ratio.value, _SPEED_TOLERANCE, ratio.covers(1))
        if old.hardware != new.hardware or drift is None:
            cause = "drift not measured" if old.hardware == new.hardware else "other hardware"
            result = f"not compared: {cause}"
        if apart:
            result = "not compared: other Slurm jobs"
        before, after = (speed(row.speeds, None).value for row in (old, new))
        figures.append((f"{columns.speed_unit(new.first)}_per_s", before, after, result))
    return figures


def _judge(worse_by: float, tolerance: float, tied: bool | None) -> str:
    if tied or abs(worse_by) <= tolerance:
        return "same"
    return "regression" if worse_by > 0 else "better"
