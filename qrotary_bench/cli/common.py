"""What the commands share: flags from a settings class, tables, notes and the progress bar."""

import contextlib
import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.finetune.settings import ExportSettings, TrainSettings
from qrotary_bench.options import build_settings, flag_name, is_list, is_switch_or_string, item_type
from qrotary_bench.planning.settings import MixSettings, PickSettings
from qrotary_bench.units import format_size, printable

if TYPE_CHECKING:
    import pandas as pd

    from qrotary_bench.reports.report import Report

T = TypeVar("T")
Command = Callable[..., Any]

# One config file may serve every command.
CONFIG_KEYS = [
    field.name
    for cls in (CompareSettings, MixSettings, PickSettings, TrainSettings, ExportSettings)
    for field in dataclasses.fields(cls)
]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
quiet_flag = click.option("--quiet", is_flag=True, help="Hide the progress, but not the notes.")


class SettingsCommand(click.Command):
    """A command in which a flag with an optional value gets an empty one if it is given none.

    click's own optional values cannot begin with a dash, as a regular expression for numbers does.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        bare = [name for p in self.params if str(p.metavar).startswith("[") for name in p.opts]
        words = []
        for word, following in zip(args, [*args[1:], "--"], strict=False):
            alone = following.startswith("--") or following in ctx.help_option_names
            words += [word, ""] if word in bare and alone else [word]
        return super().parse_args(ctx, words)


def settings_flags(cls: type) -> Callable[[Command], Command]:
    """Add a flag for each field. Values stay text or None, for `build_settings` to convert."""

    def decorate(command: Command) -> Command:
        help = "A TOML file of these options. Flags override it."
        command = click.option("--config", metavar="FILE", help=help)(command)
        for field in reversed(dataclasses.fields(cls)):
            names = [flag_name(field.name), *["--seed"] * (field.name == "seeds"), field.name]
            command = click.option(*names, **_click_arguments(field))(command)
        return command

    return decorate


def given_flags(values: dict[str, Any]) -> dict[str, Any]:
    """Drop the list flags that were not given, which click passes as empty tuples."""
    return {name: value for name, value in values.items() if value != ()}


def settings_from_flags(cls: type[T], values: dict[str, Any]) -> T:
    return build_settings(cls, given_flags(values), CONFIG_KEYS)


def _click_arguments(field: dataclasses.Field[Any]) -> dict[str, Any]:
    kind, help, default = item_type(field), field.metadata["help"], field.default
    if kind is bool:
        return {"is_flag": True, "default": None, "help": help}
    if is_switch_or_string(field):
        return {"metavar": "[REGEX]", "help": help}
    if default not in (None, ()) and "Default:" not in help:
        text = ",".join(map(str, default)) if isinstance(default, tuple) else default
        help += f" Default: {text}."
    metavar = "|".join(field.metadata["choices"]) or {int: "N", float: "X"}.get(kind, "TEXT")
    metavar += ",..." * is_list(field)
    metavar = f"[{metavar}]" if field.metadata["bare"] else metavar
    return {"metavar": metavar, "multiple": is_list(field), "help": help}


_DRY_RUN_COLUMNS = {
    "Peak tensors": "peak_device_bytes",
    "Peak RSS": "peak_rss_bytes",
    "On disk": "disk_bytes",
}


def _make_console(stderr: bool = False) -> Console:
    """Return a console that prints users' text literally, and never as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def show_line(text: str, style: str | None = None) -> None:
    _make_console().print(printable(text), style=style, soft_wrap=True)


def stdout_to_stderr() -> contextlib.AbstractContextManager[Any]:
    """Keep standard output for the result, whatever a library or a plug-in prints meanwhile."""
    return contextlib.redirect_stdout(sys.stderr)


def show_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def json_rows(table: "pd.DataFrame") -> list[dict[str, Any]]:
    """Return the table's rows as JSON values, with None for missing ones and integer counts."""
    counts = ("_bytes", "_blocks", "seeds", "steps", "_sequences")
    return [
        {k: int(v) if k.endswith(counts) and v is not None else v for k, v in row.items()}
        for row in json.loads(table.to_json(orient="records", double_precision=15))
    ]


def show_table(titles: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> None:
    """Print a table. The columns after the first `text_columns` are numbers, never truncated."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, title in enumerate(titles):
        figure = index >= text_columns
        stacked = "\n".join(title.rsplit(" ", 1)) if figure else title
        table.add_column(stacked, justify="right" if figure else "left", overflow="fold")
    for row in rows:
        table.add_row(*("\n".join(map(printable, cell.split("\n"))) for cell in row))
    screen = _make_console()
    if text_columns < len(titles):
        needed = Measurement.get(screen, screen.options.update_width(10_000), table).maximum
        screen.width = max(screen.width, needed)
    screen.print(table)


def show_notes(table: "pd.DataFrame", more: Sequence[str] = ()) -> None:
    from qrotary_bench.reports.tables import group_details

    for index, note in enumerate((*group_details(table), *more)):
        _make_console().line(index == 0)
        show_line(f"- {note}", "dim")


def show_runs(table: "pd.DataFrame", as_json: bool) -> int:
    """Print the table of `--dry-run`, and return the exit status."""
    rows = json_rows(table)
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
                *("" if row[c] is None else format_size(row[c]) for c in _DRY_RUN_COLUMNS.values()),
            ]
            for row in rows
        ]
        titles = ["Backend", "Engine", "Seed", "Learning rate", "Steps", *_DRY_RUN_COLUMNS]
        show_table(titles, cells, 2)
        show_notes(table, ["These are predictions. No run was started."])
    return int(any(row["status"] != "ok" for row in rows))


def show_report(report: "Report") -> None:
    from qrotary_bench.reports.report import serving_sentences, summary_rows, verdict_parts
    from qrotary_bench.reports.tables import terminal_tables

    for index, table in enumerate(terminal_tables(report.summary, summary_rows(report))):
        _make_console().line(index > 0)
        show_table(list(table), zip(*table.values(), strict=True), text_columns=1)
    show_notes(report.summary, report.caveats)
    if serving := serving_sentences(report):
        for line in ("", "Train in the format that you serve, or quantize afterwards?"):
            show_line(line)
        for sentence in serving:
            show_line(f"- {sentence}")
    verdict = verdict_parts(report)
    for lines in (verdict[:3], verdict[3:5], verdict[5:6], verdict[6:]):
        _make_console().line(any(lines))
        for line in filter(None, lines):
            show_line(line, "bold" if line is verdict.advice else None)


_LOG_SECONDS = 30
_MIN_ESTIMATE_SECONDS = 5  # Before that, an estimate of the time left is unreliable.


class ProgressBar:
    """Progress on standard error: a bar on a terminal, or else a line per run and half minute."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._logged_at = quiet, time.monotonic()
        self._first: tuple[float, float] | None = None  # The first progress: its time and amount.
        self._console = _make_console(stderr=True)
        columns = BarColumn(bar_width=20), TaskProgressColumn(), TimeElapsedColumn()
        description = TextColumn("{task.description}", markup=False)
        # Redrawn only on updates, so that no thread of ours runs while a worker is timed.
        self._bar = Progress(
            *columns, description, console=self._console, auto_refresh=False, transient=True
        )
        self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal and not self._quiet:
            with self._output_may_close():
                self._bar.stop()

    def log(self, message: str) -> None:
        with self._output_may_close():
            self._console.print(printable(message), soft_wrap=True)

    def progress(self, done: float, total: float, description: str) -> None:
        if self._quiet:
            return
        left = self._time_left(done, total)
        if self._console.is_terminal:
            text = printable(f"{left}  {description}".strip())
            with self._output_may_close():
                self._bar.start()
                self._bar.update(
                    self._task, completed=done, total=total, description=text, refresh=True
                )
        elif (
            description.endswith(": starting") or time.monotonic() - self._logged_at > _LOG_SECONDS
        ):
            self._logged_at = time.monotonic()
            self.log(f"[{done / total:.0%}{', ' * bool(left)}{left}] {description}")

    @contextlib.contextmanager
    def _output_may_close(self) -> Iterator[None]:
        """Let the run continue silently if its terminal or its log's pipe is closed."""
        try:
            yield
        except (OSError, SystemExit):  # rich raises SystemExit on a broken pipe.
            self._console.quiet = True
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)

    def _time_left(self, done: float, total: float) -> str:
        """Extrapolate from the first update, so that a resumed run's earlier work is ignored."""
        now = time.monotonic()
        if self._first is None and done:
            self._first = now, done
        if (
            self._first is None
            or now - self._first[0] < _MIN_ESTIMATE_SECONDS
            or not self._first[1] < done < total
        ):
            return ""
        seconds = (now - self._first[0]) * (total - done) / (done - self._first[1])
        if seconds < 90:
            return f"about {seconds:.0f} s left"
        if seconds < 7200:
            return f"about {seconds / 60:.0f} min left"
        return f"about {seconds / 3600:.1f} h left"
