"""The commands, except those that plan. Each imports its work late, so `--help` needs no torch."""

import collections
import dataclasses
import itertools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.cli import common
from qrotary_bench.cli.common import (
    ProgressBar,
    SettingsCommand,
    json_flag,
    quiet_flag,
    settings_flags,
    settings_from_flags,
)
from qrotary_bench.errors import FailedError, oom_message
from qrotary_bench.finetune.settings import ExportSettings, TrainSettings
from qrotary_bench.options import format_flags
from qrotary_bench.reports import columns
from qrotary_bench.reports.records import TrainRecord
from qrotary_bench.training.settings import DataSettings
from qrotary_bench.units import format_size

if TYPE_CHECKING:
    pass


@click.command(cls=SettingsCommand)
@settings_flags(CompareSettings)
@json_flag
@quiet_flag
def compare(as_json: bool, quiet: bool, **options: Any) -> int:
    """Compare quantization formats by memory, speed and loss.

    Trains the same model on the same data under each backend and baseline, and writes a report.
    """
    settings = settings_from_flags(CompareSettings, options)
    with common.stdout_to_stderr(), ProgressBar(quiet) as bar:
        from qrotary_bench.bench.compare import list_runs, run_comparison

        if settings.dry_run:
            runs = list_runs(settings, bar)
        else:
            try:
                result, finished = run_comparison(settings, bar)
            except KeyboardInterrupt as stop:
                raise click.Abort(f"Interrupted. {stop}".strip()) from stop
    if settings.dry_run:
        return common.show_runs(runs, as_json)
    if as_json:
        parts = {"verdict": result.verdict, "caveats": result.caveats}
        summary, folder = common.json_rows(result.summary), str(result.directory)
        common.show_json({"summary": summary, **parts, "directory": folder})
    else:
        common.show_report(result)
        common.show_line("")
        common.show_line(f"The full report is {result.directory / 'report.html'}")
    return 0 if finished else 1


@click.command()
@click.argument("folders", nargs=-1, required=True, metavar="DIR...")
@click.option("--out", metavar="DIR", help="Where to write. Default: DIR, if there is only one.")
@click.option("--against", metavar="OLD", help="Show changes since OLD; exit 1 on a regression.")
@click.option(
    "--tolerance", type=float, metavar="X", help="As in compare. Default: the first DIR's."
)
def report(
    folders: tuple[str, ...], out: str | None, against: str | None, tolerance: float | None
) -> int:
    """Render a comparison's report again, or merge several."""
    from qrotary_bench.reports.report import compare_reports, load_report

    result = load_report(*folders, tolerance=tolerance)
    table = compare_reports(result, load_report(against)) if against else None
    out = out or (folders[0] if len(folders) == 1 else None)
    if out:
        result.save(out)
    common.show_report(result)
    common.show_line("")
    common.show_line(
        f"The full report is in {out}" if out else "To write the merged report, give --out."
    )
    if table is None:
        return 0
    rows = [[r[0], r[1], r[4], *map(_format_figure, r[2:4])] for r in table.itertuples(index=False)]
    common.show_line("")
    common.show_table(["Backend", "Figure", "Result", "Old", "New"], rows, text_columns=3)
    count = int((table["result"] == "regression").sum())
    common.show_line(f"Regressions against {against}: {count or 'none'}.", "bold")
    return 1 if count else 0


def _format_figure(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:,.4f}".removesuffix(".0000")


_SAMPLE_CHARACTERS = 400


@click.command(cls=SettingsCommand)
@settings_flags(TrainSettings)
@json_flag
@quiet_flag
def train(as_json: bool, quiet: bool, **options: Any) -> int:
    """Fine-tune a model under one backend.

    Saves checkpoints that --resume continues from. OUT/model has the exact, unquantized weights,
    from which `export` makes a folder to serve.
    """
    settings = settings_from_flags(TrainSettings, options)
    from qrotary_bench.finetune.command import list_run, run_training
    from qrotary_bench.finetune.fine_tune import StoppedError

    if settings.dry_run:
        with common.stdout_to_stderr():
            run = list_run(settings, ProgressBar(quiet))
        return common.show_runs(run, as_json)
    try:
        with common.stdout_to_stderr(), ProgressBar(quiet) as bar:
            outcome = run_training(settings, bar)
    except (StoppedError, KeyboardInterrupt) as stop:
        raise click.Abort(f"{str(stop) or 'Interrupted.'} Add --resume to continue.") from stop
    except (MemoryError, RuntimeError) as error:
        if message := oom_message(error):
            raise FailedError(message) from error
        raise
    if outcome:
        _show_fine_tune(*outcome, as_json)
    return 0


def _show_fine_tune(folder: Path, record: TrainRecord, as_json: bool) -> None:
    before, after = (record.metrics[name] or 0 for name in ("initial_loss", "export_loss"))
    advice = "" if after < before else " It did not fall: try another --lr."
    verdict = f"Held-out loss went from {before:.4f} to {after:.4f}.{advice}"
    findings, notes = columns.describe_checks(record), record.notes + columns.check_notes(record)
    samples = record.check("samples").shown
    usual = folder.parent / "served"
    names = itertools.chain([usual], (Path(f"{usual}-{n}") for n in itertools.count(2)))
    free = next(path for path in names if not path.exists())
    flags = format_flags({"out": free, "backend": record.serve_as or None})
    command = " ".join(["qrotary-bench export", shlex.quote(str(folder.parent)), *flags])
    if as_json:
        summary = {"backend": record.backend, "engine": record.engine, **record.metrics}
        parts: dict[str, Any] = {"verdict": " ".join([verdict, *findings]), "caveats": notes}
        parts.update(samples=[each.to_json() for each in samples], directory=str(folder.parent))
        parts.update(model=str(folder), export_command=command)
        return common.show_json({"summary": [summary], **parts})
    for sample in samples:
        for title, text in columns.sample_texts(sample).items():
            common.show_line(f"{title + ':':<11}{_shorten(text)}")
        common.show_line("")
    for note in notes:
        common.show_line(f"- {note}", "dim")
    for sentence in (verdict, *findings):
        common.show_line(sentence, "bold")
    common.show_line(f"The model is in {folder}")
    common.show_line("")
    earlier = f"{usual} is left as it was, and may be of an earlier model." * (free != usual)
    lead = "To get a folder to serve, and the loss that it will have:"
    for line in filter(None, (record.unserved, earlier, lead, command)):
        common.show_line(line)


def _shorten(text: str) -> str:
    """Fit a text on one line. Cut its middle, since a question or a result comes at the end."""
    half = _SAMPLE_CHARACTERS // 2
    short = f"{text[:half]} [...] {text[-half:]}" if len(text) > _SAMPLE_CHARACTERS + 20 else text
    return short.replace("\n", "\\n")


@click.command()
@click.argument("source")
@settings_flags(ExportSettings)
@json_flag
@quiet_flag
def export(source: str, as_json: bool, quiet: bool, **options: Any) -> None:
    """Write a folder to serve, and measure its held-out loss.

    SOURCE is the --out of train, or any model: a folder or a Hub name. Its weights are quantized
    once, for vLLM, SGLang, transformers or llama.cpp. The result is then loaded and evaluated.
    """
    settings = settings_from_flags(ExportSettings, options)
    with common.stdout_to_stderr(), ProgressBar(quiet) as bar:
        from qrotary_bench.finetune.export import run_export

        result = run_export(source, settings, bar)
    if as_json:
        return common.show_json(dataclasses.asdict(result))
    for note in result.caveats:
        common.show_line(f"- {note}", "dim")
    losses = f"{result.served_loss:.4f} as served, against {result.export_loss:.4f} unquantized"
    original = f" and {result.initial_loss:.4f} before training" if result.initial_loss else ""
    common.show_line(f"Held-out loss is {losses}{original}.", "bold")
    common.show_line(f"That is on {result.held_out}.")
    size = format_size(result.model_bytes)
    size += ", in fp32 until llama.cpp quantizes it" * (result.servers == ["llama.cpp"])
    common.show_line(f"The {result.backend} model is in {result.directory} ({size}).")
    common.show_line("")
    if "transformers" in result.servers:
        common.show_line("AutoModelForCausalLM.from_pretrained loads it.")
    for line in ("To serve it:", *result.commands) if result.commands else ():
        common.show_line(line)


@click.command()
@json_flag
def backends(as_json: bool) -> None:
    """List the quantization formats, and which of them work here.

    Shows the engine (the kernels) that would run each backend, and why any other is unavailable.
    """
    from qrotary_bench.backends.registry import survey_backends

    rows = survey_backends()
    if as_json:
        return common.show_json(rows)
    cells = [
        [
            row["backend"],
            row["engine"] or "UNAVAILABLE",
            ", ".join(row["engines"]),
            " ".join(f"{k}={v}" for k, v in row["options"].items()),
        ]
        for row in rows
    ]
    common.show_table(["Backend", "Engine here", "Engines that work", "Options"], cells, 4)
    common.show_line("")
    missing = collections.defaultdict(list)
    for row in rows:
        if row["detail"]:
            common.show_line(f"- {row['backend']}: {row['detail']}")
        for engine, reason in row["unavailable"].items() if row["engine"] else ():
            missing[engine, reason].append(row["backend"])
    for (engine, reason), names in missing.items():
        common.show_line(f"- No {engine} engine here for {', '.join(names)}: {reason}", "dim")


@click.command()
@settings_flags(DataSettings)
@json_flag
def data(as_json: bool, **options: Any) -> None:
    """Show how your data would be read, and which tokens carry loss."""
    settings = settings_from_flags(DataSettings, options)
    from qrotary_bench.data.reading import Rules, format_summary
    from qrotary_bench.models.choice import ModelChoice
    from qrotary_bench.training.tasks.causal_lm import open_reader, reading_rules, training_data

    model = ModelChoice.find(
        settings.model, settings.trust_remote_code, weights=False, revision=settings.revision
    )
    model.check_length(settings.seq_len)
    limit, rules = reading_rules(model, settings, Rules())
    reader = open_reader(
        model, limit, settings.read_options(), training_data(model, settings), rules
    )
    rows = iter(reader)
    sample = reader.decode_row(next(rows))
    for _ in rows:
        pass
    summary = reader.summary()
    if as_json:
        return common.show_json({key: summary[key] for key in summary if key != "source"})
    for line in format_summary(summary).splitlines():
        common.show_line(line)
    for text, has_loss in sample:
        common.show_line(f"{'Loss on' if has_loss else 'Context'}: {text!r}")
