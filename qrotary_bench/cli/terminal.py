"""Tables and notes. Users' text is shown as text, never as markup."""

import contextlib
import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click
from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.table import Table

from qrotary_bench.units import printable, size

if TYPE_CHECKING:
    from qrotary_bench.reports.report import Report

_ONLY_ON_THE_PAGE = (
    "Bytes per weight",
    "Peak RSS",
    "Masters",
    "Speed over dense",
    "Loss before",
    "Export loss",
    "KL",
)
_PREDICTED = {
    "Peak tensors": "peak_device_bytes",
    "Peak RSS": "peak_rss_bytes",
    "On disk": "disk_bytes",
}


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str, style: str | None = None) -> None:
    console().print(printable(text), style=style, soft_wrap=True)


def output_kept_clean() -> contextlib.AbstractContextManager[Any]:
    """Whatever a library or a plug-in prints meanwhile goes to standard error."""
    return contextlib.redirect_stdout(sys.stderr)


def show_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def plain_rows(table: Any) -> list[dict[str, Any]]:
    """Plain values: null for what is missing, and counts as integers."""
    return [
        {
            k: int(v)
            if k.endswith(("_bytes", "_blocks", "seeds", "steps")) and v is not None
            else v
            for k, v in row.items()
        }
        for row in json.loads(table.to_json(orient="records", double_precision=15))
    ]


def show_table(titles: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> None:
    """The first `text_columns` are text, and the rest figures. No figure is ever cut short."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, title in enumerate(titles):
        figure = index >= text_columns
        stacked = "\n".join(title.rsplit(" ", 1)) if figure else title
        table.add_column(stacked, justify="right" if figure else "left", overflow="fold")
    for row in rows:
        table.add_row(*("\n".join(map(printable, cell.split("\n"))) for cell in row))
    screen = console()
    if text_columns < len(titles):
        needed = Measurement.get(screen, screen.options.update_width(10_000), table).maximum
        screen.width = max(screen.width, needed)
    screen.print(table)


def show_remarks(table: Any, more: Sequence[str] = ()) -> None:
    from qrotary_bench.reports.display import remarks

    for index, note in enumerate((*remarks(table), *more)):
        console().line(index == 0)
        say(f"- {note}", "dim")


def show_runs(table: Any, as_json: bool) -> int:
    """The table of `--dry-run`. Returns the exit status."""
    rows = plain_rows(table)
    if as_json:
        show_json({"runs": rows})
    else:
        cells = [
            [
                row["backend"],
                row["engine"] or ("" if row["status"] == "ok" else row["status"].upper()),
                str(row["seed"]),
                f"{row['lr']:g}" if row["lr"] else "best",
                str(row["steps"] or ""),
                *("" if row[name] is None else size(row[name]) for name in _PREDICTED.values()),
            ]
            for row in rows
        ]
        show_table(["Backend", "Engine", "Seed", "Rate", "Steps", *_PREDICTED], cells, 2)
        show_remarks(table, ["These are predictions. No run was started."])
    return int(any(row["status"] != "ok" for row in rows))


def show_report(report: "Report") -> None:
    from qrotary_bench.reports import display

    titles, rows = display.headline(report.summary)
    shown = [i for i, title in enumerate(titles) if title not in _ONLY_ON_THE_PAGE]
    cells = [[f"{row[i].text}\n{row[i].interval}".strip() for i in shown] for row in rows]
    # An interval's ends go on two lines, so that the table fits 80 columns.
    show_table(
        [titles[i] for i in shown], [[c.replace(" to ", "\nto ") for c in r] for r in cells], 2
    )
    show_remarks(report.summary, report.caveats)
    say("")
    say(report.verdict, "bold")
