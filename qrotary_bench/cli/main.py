"""The command group, and how every command ends."""

import contextlib
import io
import logging
import os
import signal
import sys
from typing import Any

import click

import qrotary_bench
from qrotary_bench.cli import commands
from qrotary_bench.errors import FailedError, InputError, TaskError, UnavailableError
from qrotary_bench.units import printable


@click.group(
    commands=[
        commands.compare,
        commands.report,
        commands.backends,
        commands.data,
        commands.mix,
        commands.estimate,
        commands.pick,
        commands.train,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(qrotary_bench.__version__, prog_name="qrotary-bench")
def cli() -> None:
    """Compare the formats that frozen blocks can be packed in, for rotary fine-tuning.

    Exit status: 0 when every run finished, 1 when one did not, 2 for bad input.
    """


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may not know every character.
        with contextlib.suppress(OSError):  # It seeks, but a caller may have swapped a pipe in.
            sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for noisy in ("torchao", "torch.utils._pytree"):  # transformers imports torchao, which warns.
        logging.getLogger(noisy).setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        status = cli.main(prog_name="qrotary-bench", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.UsageError as error:
        status = _fail(f"{error.format_message()} See --help.", 2)
    except InputError as error:
        for line in error.trace.splitlines() if isinstance(error, TaskError) else ():
            click.echo(printable(line), err=True)
        status = _fail(str(error), 2)
    except (FailedError, UnavailableError, OSError) as error:
        status = _fail(str(error), 1)
    except click.Abort as stop:
        rest = "Finished runs are saved; the same command goes on from them."
        status = _fail(str(stop) or f"Interrupted. {rest}", 130)
    sys.exit(status)


def _interrupt(number: int, frame: Any) -> None:
    raise KeyboardInterrupt


def _fail(message: str, status: int) -> int:
    try:
        click.echo(f"Error: {printable(message)}", err=True)
    except OSError:  # The terminal has closed. Python would fail to flush, and change the status.
        os._exit(status)
    return status
