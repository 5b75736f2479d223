"""`train`."""

from pathlib import Path
from typing import Any

import click

from qrotary_bench.cli import terminal
from qrotary_bench.cli.flags import SettingsCommand, built, json_flag, quiet_flag, settings_flags
from qrotary_bench.cli.progress_bar import ProgressBar
from qrotary_bench.errors import FailedError, out_of_memory
from qrotary_bench.finetune.settings import TrainSettings
from qrotary_bench.reports import checks

_SHOWN_CHARACTERS = 400


@click.command(cls=SettingsCommand)
@settings_flags(TrainSettings)
@json_flag
@quiet_flag
def train(as_json: bool, quiet: bool, **options: Any) -> int:
    """Fine-tune under one backend, with checkpoints, and export the model."""
    settings = built(TrainSettings, options)
    from qrotary_bench.finetune.command import list_run, run_training
    from qrotary_bench.finetune.stops import StoppedError

    if settings.dry_run:
        with terminal.output_kept_clean():
            run = list_run(settings, ProgressBar(quiet))
        return terminal.show_runs(run, as_json)
    try:
        with terminal.output_kept_clean(), ProgressBar(quiet) as bar:
            outcome = run_training(settings, bar)
    except (StoppedError, KeyboardInterrupt) as stop:
        raise click.Abort(f"{str(stop) or 'Interrupted.'} Add --resume to go on.") from stop
    except (MemoryError, RuntimeError) as error:
        if message := out_of_memory(error):
            raise FailedError(message) from error
        raise
    if outcome:
        _show(*outcome, as_json)
    return 0


def _show(folder: Path, record: dict[str, Any], as_json: bool) -> None:
    before, after = (record["metrics"][name] for name in ("initial_loss", "export_loss"))
    advice = "" if after < before else " It did not fall: try another --lr."
    verdict = f"Held-out loss went from {before:.4f} to {after:.4f}.{advice}"
    findings, notes = checks.findings(record), record["notes"] + checks.check_notes(record)
    if as_json:
        summary = {key: record[key] for key in ("backend", "engine")} | record["metrics"]
        parts = {"verdict": " ".join([verdict, *findings]), "caveats": notes}
        parts.update(samples=checks.samples(record), directory=str(folder.parent))
        return terminal.show_json({"summary": [summary], **parts, "model": str(folder)})
    for sample in checks.samples(record):
        for title, text in checks.sample_texts(sample).items():
            terminal.say(f"{title + ':':<11}{_on_one_line(text)}")
        terminal.say("")
    for note in notes:
        terminal.say(f"- {note}", "dim")
    for sentence in (verdict, *findings):
        terminal.say(sentence, "bold")
    terminal.say(f"The model is in {folder}")


def _on_one_line(text: str) -> str:
    """The middle of a long text goes: a question and a result both stand at the end."""
    half = _SHOWN_CHARACTERS // 2
    short = f"{text[:half]} [...] {text[-half:]}" if len(text) > _SHOWN_CHARACTERS + 20 else text
    return short.replace("\n", "\\n")
