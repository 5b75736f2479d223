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
from qrotary_bench.finetune.settings import TrainSettings
from qrotary_bench.options import build_settings, flag_name, is_list, is_switch_or_string, item_type
from qrotary_bench.planning.settings import MixSettings, PickSettings
from qrotary_bench.units import format_size, printable

if TYPE_CHECKING:
    from qrotary_bench.reports.report import Report


# Click options from the fields of a settings class.

T = TypeVar("T")
Command = Callable[..., Any]

# One config file may serve every command.
CONFIG_KEYS = [
    field.name
    for cls in (CompareSettings, MixSettings, PickSettings, TrainSettings)
    for field in dataclasses.fields(cls)
]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
quiet_flag = click.option("--quiet", is_flag=True, help="Leave out the progress. Notes remain.")


class SettingsCommand(click.Command):
    """Gives an empty value to a flag that may stand bare, and does.

    click's own optional values cannot begin with a dash, and patterns for numbers do.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        bare = [name for option in self.params if _is_optional(option) for name in option.opts]
        words = []
        for word, following in zip(args, [*args[1:], "--"], strict=False):
            alone = following.startswith("--") or following in ctx.help_option_names
            words += [word, ""] if word in bare and alone else [word]
        return super().parse_args(ctx, words)


def settings_flags(cls: Any) -> Callable[[Command], Command]:
    """Add a flag for each field. Values stay text or None, for `build_settings` to convert."""

    def decorate(command: Command) -> Command:
        help = "A TOML file of these options. Flags override it."
        command = click.option("--config", metavar="FILE", help=help)(command)
        for field in reversed(dataclasses.fields(cls)):
            names = [flag_name(field.name), *["--seed"] * (field.name == "seeds"), field.name]
            command = click.option(*names, **_details(field))(command)
        return command

    return decorate


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value != ()}


def built(cls: type[T], values: dict[str, Any]) -> T:
    return build_settings(cls, given(values), CONFIG_KEYS)


def _details(field: dataclasses.Field[Any]) -> dict[str, Any]:
    kind, help, default = item_type(field), field.metadata["help"], field.default
    if kind is bool:
        return {"is_flag": True, "default": None, "help": help}
    if is_switch_or_string(field):
        return {"metavar": "[REGEX]", "help": help}
    if default not in (None, ()) and "Default:" not in help:
        help += (
            f" Default: {','.join(map(str, default)) if isinstance(default, tuple) else default}."
        )
    metavar = "|".join(field.metadata["choices"]) or {int: "N", float: "X"}.get(kind, "TEXT")
    metavar += ",..." * is_list(field)
    metavar = f"[{metavar}]" if field.metadata["bare"] else metavar
    return {"metavar": metavar, "multiple": is_list(field), "help": help}


def _is_optional(option: click.Parameter) -> bool:
    return str(option.metavar).startswith("[")


# Tables and notes. Users' text is shown as text, never as markup.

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
    from qrotary_bench.reports.tables import group_details

    for index, note in enumerate((*group_details(table), *more)):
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
                *(
                    "" if row[name] is None else format_size(row[name])
                    for name in _PREDICTED.values()
                ),
            ]
            for row in rows
        ]
        show_table(["Backend", "Engine", "Seed", "Rate", "Steps", *_PREDICTED], cells, 2)
        show_remarks(table, ["These are predictions. No run was started."])
    return int(any(row["status"] != "ok" for row in rows))


def show_report(report: "Report") -> None:
    from qrotary_bench.reports import tables
    from qrotary_bench.reports.report import summary_rows

    titles, rows = tables.display_table(report.summary, summary_rows(report))
    shown = [i for i, title in enumerate(titles) if title not in _ONLY_ON_THE_PAGE]
    cells = [[f"{row[i].text}\n{row[i].interval}".strip() for i in shown] for row in rows]
    # An interval's ends go on two lines, so that the table fits 80 columns.
    show_table(
        [titles[i] for i in shown], [[c.replace(" to ", "\nto ") for c in r] for r in cells], 2
    )
    show_remarks(report.summary, report.caveats)
    say("")
    say(report.verdict, "bold")


# A command's progress on standard error, with the time left.

_LOG_SECONDS = 30
_SETTLING_SECONDS = 5  # Before that, the pace says little.


class ProgressBar:
    """A bar on a terminal, and in a log a line for each run and every half minute."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._logged_at = quiet, time.monotonic()
        self._first: tuple[float, float] | None = None  # When work first showed, and how much.
        self._console = console(stderr=True)
        columns = BarColumn(bar_width=20), TaskProgressColumn(), TimeElapsedColumn()
        description = TextColumn("{task.description}", markup=False)
        # Drawn only on news, so that no thread of ours runs while a worker is timed.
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
        """A run goes on when its terminal is closed, or the reader of its log has gone."""
        try:
            yield
        except (OSError, SystemExit):  # The second is rich's answer to a broken pipe.
            self._console.quiet = True
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)

    def _time_left(self, done: float, total: float) -> str:
        """At the pace since the first news of work, so that a resumed run's past does not count."""
        now = time.monotonic()
        if self._first is None and done:
            self._first = now, done
        if (
            self._first is None
            or now - self._first[0] < _SETTLING_SECONDS
            or not self._first[1] < done < total
        ):
            return ""
        seconds = (now - self._first[0]) * (total - done) / (done - self._first[1])
        if seconds < 90:
            return f"about {seconds:.0f} s left"
        return (
            f"about {seconds / 60:.0f} min left"
            if seconds < 7200
            else f"about {seconds / 3600:.1f} h left"
        )
