"""The commands. Each imports its work only when it runs, so that `--help` needs no torch."""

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
from qrotary_bench.planning.settings import EstimateSettings, MixSettings, PickSettings
from qrotary_bench.reports import columns
from qrotary_bench.reports.records import TrainRecord
from qrotary_bench.training.settings import DataSettings
from qrotary_bench.units import display_unit, format_size

if TYPE_CHECKING:
    from qrotary_bench.planning.mix import Mix
    from qrotary_bench.planning.pick import Choice
    from qrotary_bench.planning.planner import Request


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
    losses = f"{result.served_loss:.4f} as served, against {result.export_loss:.4f} unrounded"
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


_ESTIMATE_COLUMNS = {
    "Device peak": "peak_device_bytes",
    "Host peak": "peak_rss_bytes",
    "On disk": "disk_bytes",
    "Frozen matrices": "packed_weights_bytes",
    "Dense weights": "dense_weights_bytes",
    "Active weights": "active_weights_bytes",
    "Grads": "gradients_bytes",
    "Optim. state": "optimizer_state_bytes",
    "Activ- ations": "activations_bytes",
    "Logits": "logits_bytes",
}
_CHOICE_FIELDS = (
    "command",
    "train_command",
    "python",
    "host_bytes",
    "disk_bytes",
    "sent_bytes_per_step",
    "notes",
)
_SHARDING_COLUMNS = {
    "Gathered blocks": "gathered_bytes",
    "Sent per step": "sent_bytes_per_step",
    "All ranks: host": "all_ranks_host_bytes",
    "All ranks: disk": "all_ranks_disk_bytes",
}


@click.command(cls=SettingsCommand)
@settings_flags(EstimateSettings)
@json_flag
def estimate(as_json: bool, **options: Any) -> int:
    """Predict each backend's peak memory from the model's config."""
    from qrotary_bench.planning.estimate import estimate_table

    table = estimate_table(_plan_request(EstimateSettings, options), ProgressBar().log)
    good = table[table["status"] == "ok"]
    if as_json:
        common.show_json(common.json_rows(table))
    else:
        unit, name = display_unit(good["peak_device_bytes"].max())
        rows, form = common.json_rows(good), f",.{int(name == 'GiB')}f"
        cells = [
            [row["backend"], *(format(row[c] / unit, form) for c in _ESTIMATE_COLUMNS.values())]
            for row in rows
        ]
        sharded = "gathered_bytes" in table
        where = "at the worst point of the rotation" + ", on the fullest rank" * sharded
        common.show_line(f"Memory in {name} {where}. The components are those at the peak.")
        common.show_table(["Backend", *_ESTIMATE_COLUMNS], cells, text_columns=1)
        if sharded:
            _show_sharding(rows)
        if "fits" in table:
            _show_fits(rows)
        common.show_notes(table)
    return 0 if len(good) == len(table) else 1


@click.command(cls=SettingsCommand)
@settings_flags(PickSettings)
@json_flag
def pick(as_json: bool, **options: Any) -> int:
    """Choose a backend and settings that fit a memory budget."""
    from qrotary_bench.planning.pick import Search

    search = Search(_plan_request(PickSettings, options), ProgressBar().log)
    choice, rows = search.choice, common.json_rows(search.table)
    rows.sort(key=lambda row: not row["chosen"])
    baselines = common.json_rows(search.baselines)
    if as_json:
        extras = {name: getattr(choice, name) for name in _CHOICE_FIELDS if choice}
        extras["baselines"] = baselines
        common.show_json([{**row, **extras} if row["chosen"] else row for row in rows])
    if choice is None:
        click.echo(search.explain_shortfall(), err=True)
    elif not as_json:
        _show_choice(search.label, choice)
    if not as_json:
        common.show_line("")
        common.show_table(["Backend", "Why"], [[r["backend"], r["reason"]] for r in rows], 2)
        _show_baselines(baselines)
    return int(choice is None)


def _show_choice(label: str, choice: "Choice") -> None:
    need, budget = format_size(choice.need_bytes), format_size(choice.budget_bytes)
    common.show_line(f"Use {label}: it needs up to {need} of {budget}.", "bold")
    recipes = {
        "To check it in a short run, add your --data to this:": choice.command,
        "To fine-tune, add your --data to this:": choice.train_command,
        "In your own loop:": choice.python,
    }
    for title, recipe in list(recipes.items())[choice.command == choice.train_command :]:
        for line in ("", title, *recipe.splitlines()):
            common.show_line(line)
    for line in ("", *choice.notes):
        common.show_line(line)


def _show_sharding(rows: list[dict[str, Any]]) -> None:
    cells = [
        [row["backend"], *(format_size(row[column]) for column in _SHARDING_COLUMNS.values())]
        for row in rows
        if row["sent_bytes_per_step"] is not None
    ]
    common.show_line("")
    common.show_table(["Backend", *_SHARDING_COLUMNS], cells, 1)


def _show_fits(rows: list[dict[str, Any]]) -> None:
    cells = [
        [row["backend"], row["engine"], "yes" if row["fits"] else "no", *_need_cells(row)]
        for row in rows
    ]
    common.show_line("")
    common.show_table(["Backend", "Engine", "Fits", *_need_titles(rows)], cells, 3)


def _show_baselines(rows: list[dict[str, Any]]) -> None:
    if rows:
        cells = [[row["baseline"], row["reason"], *_need_cells(row)] for row in rows]
        common.show_line("")
        common.show_table(["Baseline", "Under these budgets", *_need_titles(rows)], cells, 2)


def _need_titles(rows: list[dict[str, Any]]) -> list[str]:
    return ["Memory needed", *["Tokens/s (bound)"] * any(r.get("tokens_per_s_bound") for r in rows)]


def _need_cells(row: dict[str, Any]) -> list[str]:
    need, bound = row["need_bytes"], row.get("tokens_per_s_bound")
    return [format_size(need) if need else "", *([f"under {bound:,.0f}"] if bound else [])]


def _plan_request(cls: type, options: dict[str, Any]) -> "Request":
    from qrotary_bench.planning.planner import resolve_request

    options = common.given_flags(options)
    return resolve_request(cls, options.pop("model"), options, common.CONFIG_KEYS)


_NUM_MATRICES_SHOWN = 10


@click.command()
@settings_flags(MixSettings)
@json_flag
@quiet_flag
def mix(as_json: bool, quiet: bool, **options: Any) -> int:
    """Choose a backend for each weight matrix, within a byte budget."""
    settings = settings_from_flags(MixSettings, options)
    with common.stdout_to_stderr(), ProgressBar(quiet) as bar:
        from qrotary_bench.planning.mix import run_mix

        result = run_mix(settings, bar)
    if as_json:
        summary, matrices = common.json_rows(result.summary), common.json_rows(result.matrices)
        tables = {"summary": summary, "matrices": matrices, "notes": result.notes}
        common.show_json({"plan": result, "path": str(result.path), **tables})
        return 0
    _show_matrices(result)
    _show_mix_summary(result)
    for note in result.notes:
        common.show_line(f"- {note}", "dim")
    common.show_line("")
    common.show_line(f"The backend map is in {result.path}. Use it like a backend's name.", "bold")
    return 0


def _show_matrices(result: "Mix") -> None:
    smallest = result.summary.iloc[:-1].sort_values("bytes_per_weight").iloc[0]
    matrices = result.matrices
    chosen = matrices[matrices["chosen"]].set_index("layer")["backend"]
    worst = matrices[(matrices["backend"] == smallest["backend"]) & (matrices["sensitivity"] > 0)]
    common.show_line(f"The most sensitive matrices under {smallest['backend']}, on training data:")
    rows = [
        [name, chosen[name], f"{value:.2g}", f"{value / smallest['sensitivity']:.1%}"]
        for name, value in worst[["layer", "sensitivity"]].head(_NUM_MATRICES_SHOWN).to_numpy()
    ]
    common.show_table(["Matrix", "Chosen backend", "Sensitivity", "Share"], rows, text_columns=2)


def _show_mix_summary(result: "Mix") -> None:
    common.show_line("")
    common.show_line("KL divergence from the unquantized model, on held-out data:")
    formats = {"backend": "", "engine": "", "bytes_per_weight": ".4f", "share": ".1%", "kl": ".3g"}
    rows = [[format(r[c], formats[c]) for c in formats] for r in common.json_rows(result.summary)]
    titles = ["Backend", "Engine", "Bytes per weight", "Share of the mix", "KL"]
    common.show_table(titles, rows, text_columns=2)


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
