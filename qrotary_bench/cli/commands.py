"""The commands. Each imports its work only when it runs, so that `--help` needs no torch."""

import collections
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.cli import common
from qrotary_bench.cli.common import (
    CONFIG_KEYS,
    ProgressBar,
    SettingsCommand,
    built,
    given,
    json_flag,
    quiet_flag,
    settings_flags,
)
from qrotary_bench.errors import FailedError, oom_message
from qrotary_bench.finetune.settings import TrainSettings
from qrotary_bench.planning.settings import EstimateSettings, MixSettings, PickSettings
from qrotary_bench.reports import columns
from qrotary_bench.reports.records import TrainRecord
from qrotary_bench.training.settings import DataSettings
from qrotary_bench.units import display_unit, format_size

if TYPE_CHECKING:
    from qrotary_bench.planning.mix import Mix


# `compare` and `report`.


@click.command(cls=SettingsCommand)
@settings_flags(CompareSettings)
@json_flag
@quiet_flag
def compare(as_json: bool, quiet: bool, **options: Any) -> int:
    """Train a model under each backend; report memory, speed and loss."""
    settings = built(CompareSettings, options)
    with common.output_kept_clean(), ProgressBar(quiet) as bar:
        from qrotary_bench.bench.compare import list_runs, run_comparison

        if settings.dry_run:
            runs = list_runs(settings, bar)
        else:
            result, finished = run_comparison(settings, bar)
    if settings.dry_run:
        return common.show_runs(runs, as_json)
    if as_json:
        parts = {"verdict": result.verdict, "caveats": result.caveats}
        summary, folder = common.plain_rows(result.summary), str(result.directory)
        common.show_json({"summary": summary, **parts, "directory": folder})
    else:
        common.show_report(result)
        common.say(f"The full report is {result.directory / 'report.html'}")
    return 0 if finished else 1


@click.command()
@click.argument("folders", nargs=-1, required=True, metavar="DIR...")
@click.option("--out", metavar="DIR", help="Where to write. Default: DIR, if there is only one.")
@click.option(
    "--against", metavar="OLD", help="Show the changes since OLD; exit 1 on a regression."
)
@click.option(
    "--tolerance", type=float, metavar="X", help="As for compare. Default: the first DIR's."
)
def report(
    folders: tuple[str, ...], out: str | None, against: str | None, tolerance: float | None
) -> int:
    """Render a report again from its records, or merge several."""
    from qrotary_bench.reports.report import compare_reports, load_report

    result = load_report(*folders, tolerance=tolerance)
    table = compare_reports(result, load_report(against)) if against else None
    out = out or (folders[0] if len(folders) == 1 else None)
    if out:
        result.save(out)
    common.show_report(result)
    common.say(f"The full report is in {out}" if out else "To write the merged report, give --out.")
    if table is None:
        return 0
    rows = [
        [
            row[0],
            row[1],
            row[4],
            *(v if isinstance(v, str) else f"{v:,.4f}".removesuffix(".0000") for v in row[2:4]),
        ]
        for row in table.itertuples(index=False)
    ]
    common.say("")
    common.show_table(["Backend", "Figure", "Result", "Old", "New"], rows, text_columns=3)
    count = int((table["result"] == "regression").sum())
    common.say(f"Regressions against {against}: {count or 'none'}.", "bold")
    return 1 if count else 0


# `train`.

_SHOWN_CHARACTERS = 400


@click.command(cls=SettingsCommand)
@settings_flags(TrainSettings)
@json_flag
@quiet_flag
def train(as_json: bool, quiet: bool, **options: Any) -> int:
    """Fine-tune under one backend, with checkpoints, and export the model."""
    settings = built(TrainSettings, options)
    from qrotary_bench.finetune.command import list_run, run_training
    from qrotary_bench.finetune.fine_tune import StoppedError

    if settings.dry_run:
        with common.output_kept_clean():
            run = list_run(settings, ProgressBar(quiet))
        return common.show_runs(run, as_json)
    try:
        with common.output_kept_clean(), ProgressBar(quiet) as bar:
            outcome = run_training(settings, bar)
    except (StoppedError, KeyboardInterrupt) as stop:
        raise click.Abort(f"{str(stop) or 'Interrupted.'} Add --resume to go on.") from stop
    except (MemoryError, RuntimeError) as error:
        if message := oom_message(error):
            raise FailedError(message) from error
        raise
    if outcome:
        _show(*outcome, as_json)
    return 0


def _show(folder: Path, record: TrainRecord, as_json: bool) -> None:
    before, after = (record.metrics[name] or 0 for name in ("initial_loss", "export_loss"))
    advice = "" if after < before else " It did not fall: try another --lr."
    verdict = f"Held-out loss went from {before:.4f} to {after:.4f}.{advice}"
    findings, notes = columns.describe_checks(record), record.notes + columns.check_notes(record)
    samples = record.check("samples").shown
    if as_json:
        summary = {"backend": record.backend, "engine": record.engine, **record.metrics}
        parts: dict[str, Any] = {"verdict": " ".join([verdict, *findings]), "caveats": notes}
        parts.update(samples=[each.to_json() for each in samples], directory=str(folder.parent))
        return common.show_json({"summary": [summary], **parts, "model": str(folder)})
    for sample in samples:
        for title, text in columns.sample_texts(sample).items():
            common.say(f"{title + ':':<11}{_on_one_line(text)}")
        common.say("")
    for note in notes:
        common.say(f"- {note}", "dim")
    for sentence in (verdict, *findings):
        common.say(sentence, "bold")
    common.say(f"The model is in {folder}")


def _on_one_line(text: str) -> str:
    """The middle of a long text goes: a question and a result both stand at the end."""
    half = _SHOWN_CHARACTERS // 2
    short = f"{text[:half]} [...] {text[-half:]}" if len(text) > _SHOWN_CHARACTERS + 20 else text
    return short.replace("\n", "\\n")


# `estimate` and `pick`.

_COLUMNS = {
    "Device peak": "peak_device_bytes",
    "Host peak": "peak_rss_bytes",
    "On disk": "disk_bytes",
    "Packed weights": "packed_weights_bytes",
    "Dense weights": "dense_weights_bytes",
    "Active weights": "active_weights_bytes",
    "Grads": "gradients_bytes",
    "Optim. state": "optimizer_state_bytes",
    "Activ- ations": "activations_bytes",
    "Logits": "logits_bytes",
}
_OF_THE_CHOICE = ("command", "python", "host_bytes", "disk_bytes", "sent_bytes_per_step", "notes")
_SHARDED = {
    "Blocks in flight": "gathered_bytes",
    "Sent per step": "sent_bytes_per_step",
    "All ranks: host": "all_ranks_host_bytes",
    "All ranks: disk": "all_ranks_disk_bytes",
}


@click.command(cls=SettingsCommand)
@settings_flags(EstimateSettings)
@json_flag
def estimate(as_json: bool, **options: Any) -> int:
    """Predict each backend's memory from the config alone."""
    from qrotary_bench.planning.estimate import estimates

    table = estimates(_resolved(EstimateSettings, options), ProgressBar().log)
    good = table[table["status"] == "ok"]
    if as_json:
        common.show_json(common.plain_rows(table))
    else:
        unit, name = display_unit(good["peak_device_bytes"].max())
        rows = [
            [
                row["backend"],
                *(f"{row[c] / unit:,.{int(name == 'GiB')}f}" for c in _COLUMNS.values()),
            ]
            for row in common.plain_rows(good)
        ]
        sharded = "gathered_bytes" in table
        where = "at the worst rotation" + ", on the fullest rank" * sharded
        common.say(f"{name} {where}. The parts are as they stand at the peak.")
        common.show_table(["Backend", *_COLUMNS], rows, text_columns=1)
        if sharded:
            _show_sharding(common.plain_rows(good))
        if "fits" in table:
            _show_fits(common.plain_rows(good))
        common.show_remarks(table)
    return 0 if len(good) == len(table) else 1


@click.command(cls=SettingsCommand)
@settings_flags(PickSettings)
@json_flag
def pick(as_json: bool, **options: Any) -> int:
    """Choose the backend and the settings for a memory budget."""
    from qrotary_bench.planning.pick import Search

    search = Search(_resolved(PickSettings, options), ProgressBar().log)
    choice, rows = search.choice, common.plain_rows(search.table)
    peers = common.plain_rows(search.baselines)
    if as_json:
        extras = {name: getattr(choice, name) for name in _OF_THE_CHOICE if choice}
        extras["baselines"] = peers
        rows.sort(key=lambda row: not row["chosen"])
        common.show_json([{**row, **extras} if row["chosen"] else row for row in rows])
    else:
        common.show_table(["Backend", "Why"], [[r["backend"], r["reason"]] for r in rows], 2)
        _show_peers(peers)
    if choice is None:
        click.echo(search.shortfall(), err=True)
        return 1
    if not as_json:
        need, budget = format_size(choice.need_bytes), format_size(choice.budget_bytes)
        common.say("")
        common.say(f"Use {search.label}: it needs up to {need} of {budget}.", "bold")
        for line in ("", choice.command, "", *choice.python.splitlines(), "", *choice.notes):
            common.say(line)
    return 0


def _show_sharding(rows: list[dict[str, Any]]) -> None:
    cells = [
        [row["backend"], *(format_size(row[column]) for column in _SHARDED.values())]
        for row in rows
        if row["sent_bytes_per_step"] is not None
    ]
    common.say("")
    common.show_table(["Backend", *_SHARDED], cells, 1)


def _show_fits(rows: list[dict[str, Any]]) -> None:
    cells = [
        [row["backend"], row["engine"], "yes" if row["fits"] else "no", *_needs(row)]
        for row in rows
    ]
    common.say("")
    common.show_table(["Backend", "Engine", "Fits", *_need_titles(rows)], cells, 3)


def _show_peers(rows: list[dict[str, Any]]) -> None:
    if rows:
        cells = [[row["baseline"], row["reason"], *_needs(row)] for row in rows]
        common.say("")
        common.show_table(["Baseline", "Under these budgets", *_need_titles(rows)], cells, 2)


def _need_titles(rows: list[dict[str, Any]]) -> list[str]:
    return ["Device need", *["Tokens/s (bound)"] * any(r.get("tokens_per_s_bound") for r in rows)]


def _needs(row: dict[str, Any]) -> list[str]:
    need, bound = row["need_bytes"], row.get("tokens_per_s_bound")
    return [format_size(need) if need else "", *([f"under {bound:,.0f}"] if bound else [])]


def _resolved(cls: Any, options: dict[str, Any]) -> Any:
    from qrotary_bench.planning.planner import resolve

    options = given(options)
    return resolve(cls, options.pop("model"), options, CONFIG_KEYS)


# `mix`.

_MOST_SENSITIVE = 10


@click.command()
@settings_flags(MixSettings)
@json_flag
@quiet_flag
def mix(as_json: bool, quiet: bool, **options: Any) -> int:
    """Choose a backend for each matrix, within a budget of bytes."""
    settings = built(MixSettings, options)
    with common.output_kept_clean(), ProgressBar(quiet) as bar:
        from qrotary_bench.planning.mix import run_mix

        result = run_mix(settings, bar)
    if as_json:
        tables = {
            name: common.plain_rows(getattr(result, name)) for name in ("summary", "matrices")
        }
        common.show_json(
            {"plan": result, "path": str(result.path), **tables, "notes": result.notes}
        )
        return 0
    _show_matrices(result)
    _show_summary(result)
    for note in result.notes:
        common.say(f"- {note}", "dim")
    common.say("")
    common.say(f"The plan is in {result.path}. Give that wherever a backend is named.", "bold")
    return 0


def _show_matrices(result: "Mix") -> None:
    smallest = result.summary.iloc[:-1].sort_values("bytes_per_weight").iloc[0]
    matrices = result.matrices
    chosen = matrices[matrices["chosen"]].set_index("layer")["backend"]
    worst = matrices[(matrices["backend"] == smallest["backend"]) & (matrices["sensitivity"] > 0)]
    common.say(f"The most sensitive matrices under {smallest['backend']}, on training data:")
    rows = [
        [name, chosen[name], f"{value:.2g}", f"{value / smallest['sensitivity']:.1%}"]
        for name, value in worst[["layer", "sensitivity"]].head(_MOST_SENSITIVE).to_numpy()
    ]
    common.show_table(["Matrix", "Gets", "Sensitivity", "Share"], rows, text_columns=2)


def _show_summary(result: "Mix") -> None:
    common.say("")
    common.say("KL from the uncompressed model, on held-out data:")
    rows = [
        [
            r["backend"],
            r["engine"],
            f"{r['bytes_per_weight']:.4f}",
            f"{r['share']:.1%}",
            f"{r['kl']:.3g}",
        ]
        for r in common.plain_rows(result.summary)
    ]
    titles = ["Backend", "Engine", "Bytes per weight", "Share of the mix", "KL"]
    common.show_table(titles, rows, text_columns=2)


# `backends` and `data`: looking before running.


@click.command()
@json_flag
def backends(as_json: bool) -> None:
    """List what works here, on which engine, and why the rest does not."""
    from qrotary_bench.backends.registry import survey

    rows = survey()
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
    common.say("")
    missing = collections.defaultdict(list)
    for row in rows:
        if row["detail"]:
            common.say(f"- {row['backend']}: {row['detail']}")
        for reason in row["unavailable"].items() if row["engine"] else ():
            missing[reason].append(row["backend"])
    for (engine, problem), names in missing.items():
        common.say(f"- No {engine} engine here for {', '.join(names)}: {problem}", "dim")


@click.command()
@settings_flags(DataSettings)
@json_flag
def data(as_json: bool, **options: Any) -> None:
    """Show what would be read from the data, without training."""
    settings = built(DataSettings, options)
    from qrotary_bench.data.reading import Rules, format_summary
    from qrotary_bench.models.choice import ModelChoice
    from qrotary_bench.training.tasks.causal_lm import open_reader, reading_rules

    model = ModelChoice.find(
        settings.model, settings.trust_remote_code, weights=False, revision=settings.revision
    )
    model.check_length(settings.seq_len)
    limit, rules = reading_rules(model, settings, Rules())
    reader = open_reader(model, limit, settings.read_options(), settings.data, rules)
    rows = iter(reader)
    sample = reader.decode_row(next(rows))
    for _ in rows:
        pass
    account = reader.summary()
    if as_json:
        return common.show_json({key: account[key] for key in account if key != "source"})
    for line in format_summary(account).splitlines():
        common.say(line)
    for text, has_loss in sample:
        common.say(f"{'Loss on' if has_loss else 'Context'}: {text!r}")
