"""A command's progress on standard error, with the time left."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from qrotary_bench.cli.terminal import console
from qrotary_bench.units import printable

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

    def say(self, message: str) -> None:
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
            self.say(f"[{done / total:.0%}{', ' * bool(left)}{left}] {description}")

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
