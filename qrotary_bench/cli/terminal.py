"""Tables, notes and the progress bar. Users' text is shown as text, never as markup."""

import json
import math
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click
from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from qrotary_bench.units import printable

if TYPE_CHECKING:
    from qrotary_bench.reports.report import Report


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str, style: str | None = None) -> None:
    console().print(printable(text), style=style, soft_wrap=True)


def show_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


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


def show_report(report: "Report") -> None:
    from qrotary_bench.reports import display

    titles, rows = display.headline(report.summary)
    shown = [i for i, title in enumerate(titles) if title not in ("Peak RSS", "KL")]
    cells = [[f"{row[i].text}\n{row[i].interval}".strip() for i in shown] for row in rows]
    # An interval's ends go on two lines, so that the table fits 80 columns.
    show_table(
        [titles[i] for i in shown], [[c.replace(" to ", "\nto ") for c in r] for r in cells], 2
    )
    show_remarks(report.summary, report.caveats)
    say("")
    say(report.verdict, "bold")


class ProgressBar:
    """A bar on a terminal, and in a log a line for each run or every `log_seconds`."""

    def __init__(self, log_seconds: float = math.inf) -> None:
        self._log_seconds, self._logged_at = log_seconds, time.monotonic()
        self._console = console(stderr=True)
        columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        description = TextColumn("{task.description}", markup=False)
        # Drawn only on news, so that no thread of ours runs while a worker is timed.
        self._bar = Progress(
            *columns, description, console=self._console, auto_refresh=False, transient=True
        )
        self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, message: str) -> None:
        self._console.print(printable(message), soft_wrap=True)

    def progress(self, done: float, total: int, description: str) -> None:
        if self._console.is_terminal:
            self._bar.start()
            text = printable(description)
            self._bar.update(
                self._task, completed=done, total=total, description=text, refresh=True
            )
        elif description.endswith(": starting"):
            self.say(f"[{int(done) + 1}/{total}] {description}")
        elif time.monotonic() - self._logged_at > self._log_seconds:
            self._logged_at = time.monotonic()
            self.say(f"[{done / total:.0%}] {description}")
