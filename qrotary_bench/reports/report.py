"""`Report`, and loading one from the records of one or more folders."""

import functools
import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qrotary_bench.errors import InputError
from qrotary_bench.files import write_whole
from qrotary_bench.outputs import check_free_for_report
from qrotary_bench.reports.records import (
    TOLERANCE,
    Record,
    differences,
    read_records,
    with_distinct_labels,
)
from qrotary_bench.reports.results_folder import checked_tolerance, stored_tolerance
from qrotary_bench.reports.rows import SummaryRow, make_rows
from qrotary_bench.reports.sharing import bare_name, shareable_runs
from qrotary_bench.reports.sheets import csv_bytes
from qrotary_bench.reports.tables import record_table, summary_table
from qrotary_bench.reports.tasks.figures import metric_titles, speed_unit, with_task_figures
from qrotary_bench.reports.tasks.identity import is_own_task
from qrotary_bench.reports.verdict.caveats import coverage, warnings
from qrotary_bench.reports.verdict.wording import Verdict, verdict
from qrotary_bench.units import printable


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
                write_whole(Path(directory) / name, content)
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
