"""`compare` and `report`."""

from typing import Any

import click

from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.cli import terminal
from qrotary_bench.cli.flags import SettingsCommand, built, json_flag, quiet_flag, settings_flags
from qrotary_bench.cli.progress_bar import ProgressBar


@click.command(cls=SettingsCommand)
@settings_flags(CompareSettings)
@json_flag
@quiet_flag
def compare(as_json: bool, quiet: bool, **options: Any) -> int:
    """Train a model under each backend; report memory, speed and loss."""
    settings = built(CompareSettings, options)
    with terminal.output_kept_clean(), ProgressBar(quiet) as bar:
        from qrotary_bench.bench.compare import list_runs, run_comparison

        if settings.dry_run:
            runs = list_runs(settings, bar)
        else:
            result, finished = run_comparison(settings, bar)
    if settings.dry_run:
        return terminal.show_runs(runs, as_json)
    if as_json:
        parts = {"verdict": result.verdict, "caveats": result.caveats}
        summary, folder = terminal.plain_rows(result.summary), str(result.directory)
        terminal.show_json({"summary": summary, **parts, "directory": folder})
    else:
        terminal.show_report(result)
        terminal.say(f"The full report is {result.directory / 'report.html'}")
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
    from qrotary_bench.reports.regressions import changes
    from qrotary_bench.reports.report import load_report

    result = load_report(*folders, tolerance=tolerance)
    table = changes(result, load_report(against)) if against else None
    out = out or (folders[0] if len(folders) == 1 else None)
    if out:
        result.save(out)
    terminal.show_report(result)
    terminal.say(
        f"The full report is in {out}" if out else "To write the merged report, give --out."
    )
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
    terminal.say("")
    terminal.show_table(["Backend", "Figure", "Result", "Old", "New"], rows, text_columns=3)
    count = int((table["result"] == "regression").sum())
    terminal.say(f"Regressions against {against}: {count or 'none'}.", "bold")
    return 1 if count else 0
