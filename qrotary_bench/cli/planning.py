"""`estimate` and `pick`."""

from typing import Any

import click

from qrotary_bench.backends.maps.rows import label_of
from qrotary_bench.cli import terminal
from qrotary_bench.cli.flags import CONFIG_KEYS, SettingsCommand, given, json_flag, settings_flags
from qrotary_bench.cli.progress_bar import ProgressBar
from qrotary_bench.planning.settings import EstimateSettings, PickSettings
from qrotary_bench.units import size, unit_for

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

    table = estimates(_resolved(EstimateSettings, options), ProgressBar().say)
    good = table[table["status"] == "ok"]
    if as_json:
        terminal.show_json(terminal.plain_rows(table))
    else:
        unit, name = unit_for(good["peak_device_bytes"].max())
        rows = [
            [
                row["backend"],
                *(f"{row[c] / unit:,.{int(name == 'GiB')}f}" for c in _COLUMNS.values()),
            ]
            for row in terminal.plain_rows(good)
        ]
        sharded = "gathered_bytes" in table
        where = "at the worst rotation" + ", on the fullest rank" * sharded
        terminal.say(f"{name} {where}. The parts are as they stand at the peak.")
        terminal.show_table(["Backend", *_COLUMNS], rows, text_columns=1)
        if sharded:
            _show_sharding(terminal.plain_rows(good))
        if "fits" in table:
            _show_fits(terminal.plain_rows(good))
        terminal.show_remarks(table)
    return 0 if len(good) == len(table) else 1


@click.command(cls=SettingsCommand)
@settings_flags(PickSettings)
@json_flag
def pick(as_json: bool, **options: Any) -> int:
    """Choose the backend and the settings for a memory budget."""
    from qrotary_bench.planning.pick import Search

    search = Search(_resolved(PickSettings, options), ProgressBar().say)
    choice, rows = search.choice, terminal.plain_rows(search.table)
    peers = terminal.plain_rows(search.baselines)
    if as_json:
        extras = {name: getattr(choice, name) for name in _OF_THE_CHOICE if choice}
        extras["baselines"] = peers
        rows.sort(key=lambda row: not row["chosen"])
        terminal.show_json([{**row, **extras} if row["chosen"] else row for row in rows])
    else:
        terminal.show_table(["Backend", "Why"], [[r["backend"], r["reason"]] for r in rows], 2)
        _show_peers(peers)
    if choice is None:
        click.echo(search.shortfall(), err=True)
        return 1
    if not as_json:
        need, budget = size(choice.need_bytes), size(choice.budget_bytes)
        terminal.say("")
        terminal.say(f"Use {label_of(choice.backend)}: it needs up to {need} of {budget}.", "bold")
        for line in ("", choice.command, "", *choice.python.splitlines(), "", *choice.notes):
            terminal.say(line)
    return 0


def _show_sharding(rows: list[dict[str, Any]]) -> None:
    cells = [
        [row["backend"], *(size(row[column]) for column in _SHARDED.values())]
        for row in rows
        if row["sent_bytes_per_step"] is not None
    ]
    terminal.say("")
    terminal.show_table(["Backend", *_SHARDED], cells, 1)


def _show_fits(rows: list[dict[str, Any]]) -> None:
    cells = [
        [row["backend"], row["engine"], "yes" if row["fits"] else "no", *_needs(row)]
        for row in rows
    ]
    terminal.say("")
    terminal.show_table(["Backend", "Engine", "Fits", *_need_titles(rows)], cells, 3)


def _show_peers(rows: list[dict[str, Any]]) -> None:
    if rows:
        cells = [[row["baseline"], row["reason"], *_needs(row)] for row in rows]
        terminal.say("")
        terminal.show_table(["Baseline", "Under these budgets", *_need_titles(rows)], cells, 2)


def _need_titles(rows: list[dict[str, Any]]) -> list[str]:
    return ["Device need", *["Tokens/s (bound)"] * any(r.get("tokens_per_s_bound") for r in rows)]


def _needs(row: dict[str, Any]) -> list[str]:
    need, bound = row["need_bytes"], row.get("tokens_per_s_bound")
    return [size(need) if need else "", *([f"under {bound:,.0f}"] if bound else [])]


def _resolved(cls: Any, options: dict[str, Any]) -> Any:
    from qrotary_bench.planning.planner import resolve

    options = given(options)
    return resolve(cls, options.pop("model"), options, CONFIG_KEYS)
