"""`train`."""

from typing import Any

import click

from qrotary_bench.cli import terminal
from qrotary_bench.cli.flags import built, settings_flags
from qrotary_bench.errors import FailedError, out_of_memory
from qrotary_bench.finetune.settings import TrainSettings


@click.command()
@settings_flags(TrainSettings)
def train(**options: Any) -> int:
    """Fine-tune under one backend, with checkpoints, and export the model."""
    settings = built(TrainSettings, options)
    from qrotary_bench.finetune.command import run_training
    from qrotary_bench.finetune.stops import StoppedError

    try:
        with terminal.ProgressBar(log_seconds=30) as bar:
            outcome = run_training(settings, bar)
    except (StoppedError, KeyboardInterrupt) as stop:
        raise click.Abort(f"{str(stop) or 'Interrupted.'} Add --resume to go on.") from stop
    except (MemoryError, RuntimeError) as error:
        if message := out_of_memory(error):
            raise FailedError(message) from error
        raise
    if outcome:
        folder, record = outcome
        for note in record["notes"]:
            terminal.say(f"- {note}", "dim")
        before, after = (record["metrics"][name] for name in ("initial_loss", "export_loss"))
        advice = "" if after < before else " It did not fall: try another --lr."
        terminal.say(f"Held-out loss went from {before:.4f} to {after:.4f}.{advice}", "bold")
        terminal.say(f"The model is in {folder}")
    return 0
