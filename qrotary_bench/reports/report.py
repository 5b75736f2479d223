"""`Report`, and loading one from the records of one or more folders."""

import functools
import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qrotary_bench.errors import InputError
from qrotary_bench.files import write_whole
from qrotary_bench.reports.records import Record, differences, read_records
from qrotary_bench.reports.rows import SummaryRow, make_rows
from qrotary_bench.reports.sheets import csv_bytes
from qrotary_bench.reports.tables import record_table, summary_table
from qrotary_bench.reports.verdict import caveats, verdict
from qrotary_bench.units import printable


class Report:
    """The results of a comparison. Get one from `compare` or `load_report`.

    Attributes:
        summary: A row per backend or baseline.
        steps: A row per optimizer step of every run.
        layers: A row per matrix of every run.
        verdict: What the numbers say, in a sentence or two.
        caveats: What the intervals cover, and what limits the verdict.
        directory: The folder that it was loaded from; the first, if several.
    """

    def __init__(self, records: Sequence[Record], directory: Path) -> None:
        self._records, self._rows, self.directory = list(records), make_rows(records), directory
        self.summary = summary_table(self._rows)
        self.steps, self.layers = (record_table(records, part) for part in ("steps", "layers"))
        self.verdict, self.caveats = printable(verdict(self._rows)), caveats(self._rows)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the CSV files, the plots, `report.md` and `report.html`."""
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
            "tokens_per_s",
            "export_loss",
        ]
        return f"{self.verdict}\n{self.summary[columns].to_string(index=False)}"

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and script stay out of the notebook's.
        page = html.escape(self._page("report.html"))
        return f'<iframe srcdoc="{page}" style="width:100%;height:40rem;border:0"></iframe>'

    @functools.cached_property
    def _plots(self) -> list[Any]:
        from qrotary_bench.reports.plots import make_plots

        return make_plots(self._rows)

    def _page(self, name: str) -> str:
        from qrotary_bench.reports.pages import render

        parts = {"verdict": self.verdict, "caveats": self.caveats, "plots": self._plots}
        return render(name, self.summary, self._records, **parts)


def rows_of(report: Report) -> list[SummaryRow]:
    """For code that needs more of a report than we promise to keep."""
    return report._rows


def load_report(directory: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Report:
    """The report of a results' folder. Several are merged, if their runs can be paired."""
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
            if differing := differences(records[0], record):
                raise InputError(
                    f"The runs in {folders[0]} and {folder} cannot be paired: they differ in "
                    f"{', '.join(differing)}. Run them with the same model, data and settings."
                )
    try:
        return Report(records, folders[0])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"A record in {', '.join(map(str, folders))} is damaged ({error!r}). Remove it, and "
            "run the comparison again to replace it."
        ) from error
