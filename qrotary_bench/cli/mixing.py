"""`mix`."""

from typing import TYPE_CHECKING, Any

import click

from qrotary_bench.cli import terminal
from qrotary_bench.cli.flags import built, json_flag, quiet_flag, settings_flags
from qrotary_bench.cli.progress_bar import ProgressBar
from qrotary_bench.planning.mixing.settings import MixSettings

if TYPE_CHECKING:
    from qrotary_bench.planning.mixing.result import Mix

_MOST_SENSITIVE = 10


@click.command()
@settings_flags(MixSettings)
@json_flag
@quiet_flag
def mix(as_json: bool, quiet: bool, **options: Any) -> int:
    """Choose a backend for each matrix, within a budget of bytes."""
    settings = built(MixSettings, options)
    with terminal.output_kept_clean(), ProgressBar(quiet) as bar:
        from qrotary_bench.planning.mixing.mix import run_mix

        result = run_mix(settings, bar)
    if as_json:
        tables = {
            name: terminal.plain_rows(getattr(result, name)) for name in ("summary", "matrices")
        }
        terminal.show_json(
            {"plan": result, "path": str(result.path), **tables, "notes": result.notes}
        )
        return 0
    _show_matrices(result)
    _show_summary(result)
    for note in result.notes:
        terminal.say(f"- {note}", "dim")
    terminal.say("")
    terminal.say(f"The plan is in {result.path}. Give that wherever a backend is named.", "bold")
    return 0


def _show_matrices(result: "Mix") -> None:
    smallest = result.summary.iloc[:-1].sort_values("bytes_per_weight").iloc[0]
    matrices = result.matrices
    chosen = matrices[matrices["chosen"]].set_index("layer")["backend"]
    worst = matrices[(matrices["backend"] == smallest["backend"]) & (matrices["sensitivity"] > 0)]
    terminal.say(f"The most sensitive matrices under {smallest['backend']}, on training data:")
    rows = [
        [name, chosen[name], f"{value:.2g}", f"{value / smallest['sensitivity']:.1%}"]
        for name, value in worst[["layer", "sensitivity"]].head(_MOST_SENSITIVE).to_numpy()
    ]
    terminal.show_table(["Matrix", "Gets", "Sensitivity", "Share"], rows, text_columns=2)


def _show_summary(result: "Mix") -> None:
    terminal.say("")
    terminal.say("KL from the uncompressed model, on held-out data:")
    rows = [
        [
            r["backend"],
            r["engine"],
            f"{r['bytes_per_weight']:.4f}",
            f"{r['share']:.1%}",
            f"{r['kl']:.3g}",
        ]
        for r in terminal.plain_rows(result.summary)
    ]
    titles = ["Backend", "Engine", "Bytes per weight", "Share of the mix", "KL"]
    terminal.show_table(titles, rows, text_columns=2)
