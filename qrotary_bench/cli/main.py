"""The entry point: the command group, and the message and exit status for each kind of error."""

import contextlib
import io
import logging
import os
import signal
import sys
from types import FrameType

import click

import qrotary_bench
from qrotary_bench.cli import commands, planning
from qrotary_bench.errors import FailedError, InputError, TaskError, UnavailableError
from qrotary_bench.units import printable


@click.group(
    commands=[
        commands.compare,
        commands.report,
        commands.backends,
        commands.data,
        planning.mix,
        planning.estimate,
        planning.pick,
        commands.train,
        commands.export,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(qrotary_bench.__version__, prog_name="qrotary-bench")
def cli() -> None:
    """Fine-tune a language model in little GPU memory, and compare quantization formats for it.

    A few transformer blocks train at a time, while the rest stay frozen and quantized. The active
    blocks rotate until all have trained. We call this rotary training; it is unrelated to RoPE.
    By default LoRA adapters train as well. A backend is a quantization format, such as bnb-nf4.

    Use `pick` to find settings that fit your GPU, `compare` to see what each backend costs in
    memory, speed and loss, `train` to fine-tune, and `export` to get a folder to serve.

    Exit status: 0 when every run finished, 1 when one did not, 2 for bad input.
    """


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may not encode every character.
        with contextlib.suppress(OSError):  # This seeks, which fails if a pipe replaced the file.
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
        status = _fail(str(stop) or "Interrupted.", 130)
    sys.exit(status)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def _fail(message: str, status: int) -> int:
    try:
        click.echo(f"Error: {printable(message)}", err=True)
    except OSError:  # The terminal has closed. Python would fail to flush, and change the status.
        os._exit(status)
    return status
