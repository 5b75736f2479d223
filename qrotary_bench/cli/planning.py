"""`estimate`, `pick` and `mix`. Each imports its work only when it runs."""

from typing import TYPE_CHECKING, Any

import click

from qrotary_bench.cli import common
from qrotary_bench.cli.common import (
    ProgressBar,
    SettingsCommand,
    json_flag,
    quiet_flag,
    settings_flags,
    settings_from_flags,
)
from qrotary_bench.planning.settings import EstimateSettings, MixSettings, PickSettings
from qrotary_bench.units import display_unit, format_size

if TYPE_CHECKING:
    from qrotary_bench.planning.mix import Mix
    from qrotary_bench.planning.pick import Choice
    from qrotary_bench.planning.planner import Request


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
        where = "at the worst point of the rotation" + ", on each rank" * sharded
        common.show_line(f"Memory in {name} {where}. The components are those at the peak.")
        common.show_table(["Backend", *_ESTIMATE_COLUMNS], cells, text_columns=1)
        if offloaded := max((row["offloaded_bytes"] for row in rows), default=0):
            common.show_line(
                f"Offloaded activations take up to {format_size(offloaded)}, which is counted in "
                "the host peak, or for a CPU on disk."
            )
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
