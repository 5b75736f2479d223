"""Rows and records as tables: in full for CSV files, and short for the terminal and the pages."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from qrotary_bench.reports import columns
from qrotary_bench.reports.columns import COMPONENTS, FIGURES, MEASURED
from qrotary_bench.reports.records import CHECK_FIGURES, RunRecord
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.serving import explain_missing, quantized_afterwards
from qrotary_bench.units import format_size, printable

OPERANDS, RANGE_ERRORS = ("input", "gradient"), ("underflow", "saturation")
LAYER_FIGURES = ["sensitivity", *(f"{op}_{error}" for op in OPERANDS for error in RANGE_ERRORS)]
LEGEND = (
    "Gain kept is a run's gain as a share of dense's, and the outcome says whether the difference "
    "matters. Peak tensors is the most that "
    "training holds on the device. Peak RSS is the whole process's memory on the host. Masters is "
    "the size of the master weights, on the host or on disk. Export loss is the held-out loss of "
    "the exact trained weights, and above dense is the paired difference from dense's. Served loss "
    "is that of the same weights in the row's format. Ranges are 95% intervals."
)
_TERMINAL_WIDTH, _LABEL_WIDTH, _COLUMN_GAP = 80, 48, 2
_NUM_WORST_MATRICES = 3
_NEGLIGIBLE = 1e-12  # The square of fp32's own rounding, as when fp16 holds a bf16 checkpoint.
# By title: the column, the format of its value, and that of its interval.
_OPTIONAL_CELLS = {
    "Match before": ("initial_exact_match", ".0%", ".0%"),
    "Exact match": ("exact_match", ".0%", ".0%"),
    "Forgetting": ("forgetting", "+.4f", ""),
    "Skipped steps": ("skipped_steps", ".4g", ""),
}


class Cell(NamedTuple):
    text: str
    order: Any = None  # What it sorts by, if not its text.
    interval: str = ""


def matrix_means(row: SummaryRow) -> pd.DataFrame:
    """Average each matrix's figures over seeds. It is empty if the sensitivities are negligible."""
    table = layer_table(row.best_runs).set_index("layer")[LAYER_FIGURES]
    table = table.astype(float).groupby("layer", sort=False).mean().dropna(subset="sensitivity")
    return table if table["sensitivity"].sum() > _NEGLIGIBLE else table.iloc[:0]


def worst_matrices(rows: Sequence[SummaryRow]) -> list[str]:
    tables = ((row, matrix_means(row)) for row in rows)
    return [printable(f"{row.label}: {_describe_worst(t)}") for row, t in tables if len(t)]


def _describe_worst(table: pd.DataFrame) -> str:
    table = table.rename(index=lambda name: name.removesuffix(".weight"))
    total = table["sensitivity"].sum()
    top = table["sensitivity"].nlargest(_NUM_WORST_MATRICES)
    names = ", ".join(f"{name} ({_percent(value / total)})" for name, value in top.items())
    sentences = [f"the sensitivities add up to {total:.2g}, most of all {names}."]
    for error in RANGE_ERRORS:
        shares = table[[f"{operand}_{error}" for operand in OPERANDS]].set_axis(OPERANDS, axis=1)
        if (shares > 0).any(axis=None):
            operand = shares.max().idxmax()
            name, share = shares[operand].idxmax(), _percent(shares[operand].max())
            sentences.append(f"The most {error} is in the {operand} of {name} ({share}).")
        elif shares.notna().any(axis=None):
            sentences.append(f"There is no {error}.")
    return " ".join(sentences)


def _percent(value: float) -> str:
    return f"{100 * value:.{3 if value > 0.99 else 2}g}%"


def summary_table(rows: Sequence[SummaryRow], has_tolerance: bool) -> pd.DataFrame:
    """Build `Report.summary`. Without a tolerance, its `loss_outcome` is empty."""
    names = ["backend", "engine", "status", "detail", *FIGURES, "loss_outcome", "hardware"]
    records = [record for row in rows for record in row.best_runs]
    checks = columns.requested_checks(records)
    added = [figure for name in checks for figure in CHECK_FIGURES[name]]
    added += ["skipped_steps"] * any(r.settings["compute_dtype"] == "fp16" for r in records)
    values = [_summarize(row, rows, checks, has_tolerance) for row in rows]
    table = pd.DataFrame(values, columns=[*names, *added])
    return table.astype(dict.fromkeys([*FIGURES, *added], float))


def step_table(records: Sequence[RunRecord]) -> pd.DataFrame:
    optional = ["grad_norm", "loss_scale", "skipped"]
    names = ["step", "loss", "seconds", "tokens", "active", "compiled", *optional]
    table = _part_table(records, "steps", names).astype({"compiled": bool})
    table["active"] = table["active"].map(" ".join)
    return table.drop(columns=[name for name in optional if table[name].isna().all()])


def layer_table(records: Sequence[RunRecord]) -> pd.DataFrame:
    names = ["layer", "parameters", "weight_error", "distance", *LAYER_FIGURES]
    return _part_table(records, "layers", names)


def _part_table(records: Sequence[RunRecord], part: str, names: list[str]) -> pd.DataFrame:
    rows = [
        {**item.to_json(), "backend": r.label, "engine": r.engine, "seed": r.seed, "lr": r.lr}
        for r in records
        for item in getattr(r, part)
    ]
    return pd.DataFrame(rows, columns=["backend", "engine", "seed", "lr", *names])


def _summarize(
    row: SummaryRow, rows: Sequence[SummaryRow], checks: list[str], has_tolerance: bool
) -> dict[str, Any]:
    first, runs, failure, reference = row.first, row.best_runs, row.failure, row.reference
    values: dict[str, Any] = {"backend": row.label, "engine": first.engine, "status": row.status}
    values.update(hardware=str(row.hardware), lr=first.lr, seeds=len(runs))
    if failure:
        return {**values, "detail": f"Seed {failure.seed}: " * (len(runs) > 1) + failure.detail}
    measured = [name for name, kind in FIGURES.items() if kind == MEASURED] + ["skipped_steps"]
    for check in checks:
        measured += CHECK_FIGURES[check] if columns.have_same_check(runs, check) else []
    values.update({name: row.metric(name) for name in measured})
    values.update({f"{name}_bytes": row.heaviest_run.memory.get(name, 0) for name in COMPONENTS})
    values.update(steps=min(len(run.steps) for run in runs), update_survival=first.update_survival)
    intervals = {"tokens_per_s": row.speed_among(rows), "gradient_error": row.gradient_error}
    if reference:
        intervals.update(loss_delta=row.loss_over(reference), speed_ratio=row.speed_over(reference))
        intervals["gain_kept"] = row.gain_kept_of(reference)
        values["compared_sequences"] = row.compared_sequences
        values["loss_outcome"] = row.outcome_over(reference) if has_tolerance else None
    if afterwards := quantized_afterwards(row):
        values["afterwards_loss"], intervals["served_delta"] = afterwards
    for name, interval in intervals.items():
        values.update(zip((name, f"{name}_low", f"{name}_high"), interval or (), strict=False))
    notes = [*first.notes, *_compile_note(values["compile_seconds"], first)]
    notes += [*_explain_gaps(values, row), *columns.check_coverage(runs, checks)]
    return {**values, "detail": " ".join(notes)}


def _compile_note(seconds: float | None, record: RunRecord) -> list[str]:
    if seconds is None:
        return []
    count = sum(step.compiled for step in record.steps)
    where = f" and {count} of {len(record.steps)} steps" if count else ""
    return [
        f"Compiling took {seconds:.0f} s, in the warm-up{where}, which the speed leaves out. "
        "Compile times are not comparable, because the runs share a cache of compiled code."
    ]


def _explain_gaps(values: dict[str, Any], row: SummaryRow) -> list[str]:
    """Return why each empty figure is empty."""

    def lacks(name: str) -> bool:
        return values.get(name) is None

    reasons, first, reference = [], row.first, row.reference
    predated = {key: "the runs are older than it" for run in row.best_runs for key in run.predates}
    if lacks("tokens_per_s") and first.shared_device:
        reasons.append("No speed: runs shared a device; name each once in --devices.")
    elif lacks("tokens_per_s") and all(step.compiled for step in first.steps):
        reasons.append("No speed: every step compiled; raise --steps.")
    elif lacks("tokens_per_s"):
        reasons.append("No speed: the run ended before one whole pass; raise --steps.")
    elif reference and reference.hardware != row.hardware:
        reasons.append("No speed ratio: dense ran on other hardware.")
    elif reference and (mismatch := row.timing_mismatch(reference)):
        reasons.append(f"No speed ratio: of this configuration and dense, {mismatch}.")
    elif reference and row is not reference and not row.interleaved_with(reference):
        if any(run.turns for run in (*row.records, *reference.records)):
            reasons.append("It was not interleaved with dense, so its speed ratio is less certain.")
    if reference is None:
        reasons.append("No loss_delta or gain_kept: there is no finished dense run.")
    elif lacks("loss_delta"):
        reasons.append("No loss_delta or gain_kept: dense ran with other seeds.")
    elif lacks("loss_delta_low") and len(first.heldout.tokens) == 1:
        reasons.append(f"No loss interval: only one {columns.held_out_unit(first)} is held out.")
    elif lacks("loss_delta_low"):
        reasons.append("No loss interval: one seed, and no noise-floor run to show training noise.")
    if not lacks("loss_delta") and lacks("gain_kept"):
        reasons.append("No gain_kept: dense did not clearly lower the held-out loss.")
    if not lacks("loss_delta") and lacks("loss_outcome"):
        reasons.append("No loss_outcome: the runs are older than it; give report a --tolerance.")
    if lacks("gradient_error"):
        cause = predated.get("gradient_errors", "the gradient was zero or not finite")
        cause = "a baseline trains other parameters than dense does" if first.baseline else cause
        reasons.append(f"No gradient_error: {cause}.")
    reasons += explain_missing(row)
    if lacks("frozen_bytes_per_param"):
        also = " or weight_error" if lacks("weight_error") else ""
        reasons.append(f"No frozen bytes{also}: no matrix is frozen in a backend's format.")
    if lacks("padding_share"):
        cause = predated.get("padding_share", "the task makes its own batches")
        reasons.append(f"No padding_share: {cause}.")
    if lacks("peak_rss_bytes"):
        reasons.append("No peak_rss_bytes: this system does not report it.")
    return reasons


def display_table(
    summary: pd.DataFrame, rows: Sequence[SummaryRow]
) -> tuple[list[str], list[list[Cell]]]:
    """Return the titles and the cells of the short table that the pages show."""
    pairs = zip(summary.to_dict("records"), rows, strict=True)
    table = [_cells(values, row.first.emulated and not row.failure) for values, row in pairs]
    return list(table[0]), [list(cells.values()) for cells in table]


def terminal_tables(
    summary: pd.DataFrame, rows: Sequence[SummaryRow]
) -> list[dict[str, list[str]]]:
    """Return the columns of tables that have one line for each row, and fit in 80 characters.

    The first table has the main figures. Others have what it has no room for, or was asked for.
    """
    titles, cells = display_table(summary, rows)
    by_title = dict(zip(titles, zip(*cells, strict=True), strict=True))
    names, has_reference = [cell.text for cell in by_title["Backend"]], bool(rows[0].reference)
    if len(set(names)) < len(names):  # A merged report has a backend on several engines.
        names = [f"{n} ({cell.text})" for n, cell in zip(names, by_title["Engine"], strict=True)]
    loss = "Gain kept" if summary["gain_kept"].notna().any() else "Above dense"
    speed = f"{columns.speed_unit(rows[0].first).title()}/s"
    shown = [loss if has_reference else "Export loss", "Outcome", "Peak tensors", speed]
    shown += ["Gradient error", *titles[titles.index("KL") + 1 :]]
    tables = [first := {"Backend": [_shorten(name, _LABEL_WIDTH) for name in names]}]
    for title in shown:
        texts = [_one_line(title, cell) for cell in by_title[title]]
        if not any(texts):
            continue
        title = _shorten(title, _TERMINAL_WIDTH - _LABEL_WIDTH - _COLUMN_GAP)
        if _width({**tables[-1], title: texts}) > _TERMINAL_WIDTH:
            tables.append({"Backend": first["Backend"]})
        tables[-1][title] = texts
    return tables


def _one_line(title: str, cell: Cell) -> str:
    """Show a loss by its interval, and a share of answers with it. Speed's is left to the page."""
    if title in ("Gain kept", "Above dense") or cell.interval == "emulated":
        return cell.interval or cell.text
    return (
        f"{cell.text} ({cell.interval})"
        if cell.interval and title in _OPTIONAL_CELLS
        else cell.text
    )


def _width(table: dict[str, list[str]]) -> int:
    """Return the table's width, where the last word of a title has a line of its own."""
    widths = [max(map(len, [*title.rsplit(" ", 1), *texts])) for title, texts in table.items()]
    return sum(widths) + _COLUMN_GAP * (len(widths) - 1)


def _shorten(text: str, width: int) -> str:
    """Cut the middle, since labels differ at their start and in their last option."""
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"


def group_details(summary: pd.DataFrame) -> list[str]:
    """Return each sentence of the `detail` column once, after the labels that it is true of."""
    labels: dict[str, list[str]] = {}
    for label, detail in zip(summary["backend"], summary["detail"], strict=True):
        for sentence in filter(None, re.split(r"(?<=\.) (?=[A-Z])", detail)):
            labels.setdefault(sentence, []).append(label)
    notes: dict[str, list[str]] = {}
    for sentence, names in labels.items():
        everyone = len(set(names)) == len(summary) > 3
        who = "Every row" if everyone else ", ".join(dict.fromkeys(names))
        notes.setdefault(who, []).append(sentence)
    return [printable(f"{names}: {' '.join(sentences)}") for names, sentences in notes.items()]


def loss_decimals(initial: float | None) -> int:
    """Return how many decimals to show of a loss: three, or more for one below 0.1."""
    return 2 - math.floor(math.log10(abs(initial))) if initial and abs(initial) < 0.1 else 3


def _cells(row: dict[Any, Any], emulated: bool) -> dict[str, Cell]:
    def cell(name: str, form: Any, bounds: str = "") -> Cell:
        if pd.isna(value := row[name]):
            return Cell("")
        low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
        has_interval = bounds and pd.notna(low) and low != high
        interval = f"{low:{bounds}} to {high:{bounds}}" if has_interval else ""
        return Cell(form(value) if callable(form) else format(value, form), value, interval)

    def speed(name: str, form: str) -> Cell:
        value = cell(name, form, form)
        return value._replace(interval="emulated") if emulated and value.text else value

    outcome = row["loss_outcome"] if row["status"] == "ok" else row["status"].upper()
    unit, pace = ("examples", ",.1f") if "examples_per_s" in row else ("tokens", ",.0f")
    decimals = loss_decimals(row["initial_loss"])
    loss, gap = f".{decimals}f", f"+.{decimals + 1}f"
    engine = row["engine"] if pd.notna(row["engine"]) else ""
    mark = "emulated" * (emulated and engine != "emulated")  # The name does not always say it.
    return {
        "Backend": Cell(printable(row["backend"])),
        "Outcome": Cell(outcome if pd.notna(outcome) else ""),
        "Gain kept": cell("gain_kept", ".1%", ".1%"),
        "Peak tensors": cell("peak_device_bytes", format_size),
        "Speed over dense": speed("speed_ratio", ".2f"),
        f"{unit.title()}/s": speed(f"{unit}_per_s", pace),
        "Gradient error": cell("gradient_error", ".2g", ".2g"),
        "Engine": Cell(printable(engine), interval=mark),
        "Bytes per weight": cell("frozen_bytes_per_param", ".2f"),
        "Peak RSS": cell("peak_rss_bytes", format_size),
        "Masters": cell("master_bytes", lambda nbytes: format_size(nbytes) if nbytes else "none"),
        "Loss before": cell("initial_loss", loss),
        "Export loss": cell("export_loss", loss),
        "Above dense": cell("loss_delta", gap, gap),
        "Served loss": cell("served_loss", loss),
        "KL": cell("kl", ".4f"),
        **{title: cell(name, ".4g") for name, title in columns.task_metric_titles(row).items()},
        **{title: cell(*how) for title, how in _OPTIONAL_CELLS.items() if how[0] in row},
    }
