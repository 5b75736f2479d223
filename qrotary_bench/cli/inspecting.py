"""`backends` and `data`: looking before running."""

import collections
from typing import Any

import click

from qrotary_bench.cli import terminal
from qrotary_bench.cli.flags import built, json_flag, settings_flags
from qrotary_bench.training.settings import DataSettings


@click.command()
@json_flag
def backends(as_json: bool) -> None:
    """List what works here, on which engine, and why the rest does not."""
    from qrotary_bench.backends.survey import survey

    rows = survey()
    if as_json:
        return terminal.show_json(rows)
    cells = [
        [
            row["backend"],
            row["engine"] or "UNAVAILABLE",
            ", ".join(row["engines"]),
            " ".join(f"{k}={v}" for k, v in row["options"].items()),
        ]
        for row in rows
    ]
    terminal.show_table(["Backend", "Engine here", "Engines that work", "Options"], cells, 4)
    terminal.say("")
    missing = collections.defaultdict(list)
    for row in rows:
        if row["detail"]:
            terminal.say(f"- {row['backend']}: {row['detail']}")
        for reason in row["unavailable"].items() if row["engine"] else ():
            missing[reason].append(row["backend"])
    for (engine, problem), names in missing.items():
        terminal.say(f"- No {engine} engine here for {', '.join(names)}: {problem}", "dim")


@click.command()
@settings_flags(DataSettings)
@json_flag
def data(as_json: bool, **options: Any) -> None:
    """Show what would be read from the data, without training."""
    settings = built(DataSettings, options)
    from qrotary_bench.data.options import Rules
    from qrotary_bench.data.tally import describe
    from qrotary_bench.models.choice import ModelChoice
    from qrotary_bench.training.tasks.causal_lm import open_reader, reading_rules

    model = ModelChoice.find(
        settings.model, settings.trust_remote_code, weights=False, revision=settings.revision
    )
    model.check_length(settings.seq_len)
    limit, rules = reading_rules(model, settings, Rules())
    reader = open_reader(model, limit, settings.read_options(), settings.data, rules)
    rows = iter(reader)
    sample = reader.decoded(next(rows))
    for _ in rows:
        pass
    account = reader.account()
    if as_json:
        return terminal.show_json({key: account[key] for key in account if key != "source"})
    for line in describe(account).splitlines():
        terminal.say(line)
    for text, has_loss in sample:
        terminal.say(f"{'Loss on' if has_loss else 'Context'}: {text!r}")
