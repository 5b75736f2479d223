"""Rows and records as tables: in full for CSV files, and short for people to read."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from qrotary_bench.options import flags
from qrotary_bench.reports.columns import (
    CHECK_FIGURES,
    COMPONENTS,
    FIGURES,
    MEASURED,
    asked_checks,
    check_options,
    held_out_unit,
    measured_alike,
    metric_titles,
    row_notes,
)
from qrotary_bench.reports.records import TOLERANCE, Record, repeating_options, says_emulated
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.units import printable, size

# CSV files that a spreadsheet can open safely.


def csv_bytes(table: pd.DataFrame) -> bytes:
    """A spreadsheet must not take a name for a formula."""

    def plain(value: Any) -> Any:
        return (
            re.sub(r"^(?=\s*[=+\-@])", "'", printable(value)) if isinstance(value, str) else value
        )

    return table.map(plain).to_csv(index=False, lineterminator="\n", float_format="%.12g").encode()


# A row's figures by matrix, and the worst of them in words.

OPERANDS, LOSSES = ("input", "gradient"), ("underflow", "saturation")
LAYER_FIGURES = ["sensitivity", *(f"{operand}_{loss}" for operand in OPERANDS for loss in LOSSES)]

_NAMED = 3
_NEGLIGIBLE = 1e-12  # The square of fp32's own rounding, as when fp16 holds a bf16 checkpoint.


def by_matrix(row: SummaryRow) -> pd.DataFrame:
    """Means over the seeds, of the matrices with a sensitivity. Empty if they are negligible."""
    layers = [layer for record in row.chosen for layer in record["layers"]]
    table = pd.DataFrame(layers, columns=["layer", *LAYER_FIGURES]).set_index("layer")
    table = table.astype(float).groupby("layer", sort=False).mean().dropna(subset="sensitivity")
    return table if table["sensitivity"].sum() > _NEGLIGIBLE else table.iloc[:0]


def worst_matrices(rows: Sequence[SummaryRow]) -> list[str]:
    tables = ((row, by_matrix(row)) for row in rows)
    return [printable(f"{row.label}: {_worst(table)}") for row, table in tables if len(table)]


def _worst(table: pd.DataFrame) -> str:
    table = table.rename(index=lambda name: name.removesuffix(".weight"))
    total = table["sensitivity"].sum()
    top = table["sensitivity"].nlargest(_NAMED)
    names = ", ".join(f"{name} ({_share(value / total)})" for name, value in top.items())
    sentences = [f"the sensitivities add up to {total:.2g}, most of all {names}."]
    for loss in LOSSES:
        shares = table[[f"{operand}_{loss}" for operand in OPERANDS]].set_axis(OPERANDS, axis=1)
        if (shares > 0).any(axis=None):
            operand = shares.max().idxmax()
            name, share = shares[operand].idxmax(), _share(shares[operand].max())
            sentences.append(f"The most {loss} is in the {operand} of {name} ({share}).")
        elif shares.notna().any(axis=None):
            sentences.append(f"There is no {loss}.")
    return " ".join(sentences)


def _share(value: float) -> str:
    return f"{100 * value:.{3 if value > 0.99 else 2}g}%"


# Rows and records as pandas tables.


def summary_table(rows: Sequence[SummaryRow], judged: bool) -> pd.DataFrame:
    """Unless the comparison has a tolerance and so is `judged`, `loss_outcome` is empty."""
    columns = ["backend", "engine", "status", "detail", *FIGURES, "loss_outcome", "hardware"]
    records = [record for row in rows for record in row.chosen]
    checks = asked_checks(records)
    added = [figure for name in checks for figure in CHECK_FIGURES[name]]
    added += ["skipped_steps"] * any(r["settings"].get("compute_dtype") == "fp16" for r in records)
    values = [_with_checks(_summary(row, rows, judged), row, checks) for row in rows]
    table = pd.DataFrame(values, columns=[*columns, *added])
    return table.astype(dict.fromkeys([*FIGURES, *added], float))


def record_table(records: Sequence[Record], part: str) -> pd.DataFrame:
    """`steps` or `layers` of every run."""
    keys = {
        "steps": "step loss seconds tokens active compiled",
        "layers": " ".join(["layer parameters weight_error distance", *LAYER_FIGURES]),
    }
    rows = [
        {"backend": r["label"], "engine": r["engine"], "seed": r["seed"], "lr": r["lr"], **item}
        for r in records
        for item in r[part]
    ]
    table = pd.DataFrame(rows, columns=["backend", "engine", "seed", "lr", *keys[part].split()])
    if part == "steps":
        scaling = pd.DataFrame(rows, columns=["loss_scale", "skipped"])
        table = table.join(scaling.dropna(axis="columns", how="all"))  # Only under fp16.
        table["active"] = table["active"].map(" ".join)
        table["compiled"] = table["compiled"].eq(True)  # Older records do not say.
    return table


def hardware_name(hardware: dict[str, Any]) -> str:
    if not hardware:
        return ""
    cpu = f"{hardware['cpu']} ({hardware['instructions']}, {hardware['threads']} threads)"
    return f"{hardware['gpu']}, with {cpu}" if hardware["gpu"] else cpu


def _summary(row: SummaryRow, rows: Sequence[SummaryRow], judged: bool) -> dict[str, Any]:
    first, failure, reference = row.chosen[0], row.failure, row.reference
    values: dict[str, Any] = {
        "backend": row.label,
        "engine": first["engine"],
        "status": failure["status"] if failure else "ok",
        "hardware": hardware_name(first["hardware"]),
        "lr": first["lr"],
        "seeds": len(row.chosen),
    }
    if failure:
        seed = f"Seed {failure['seed']}: " if len(row.chosen) > 1 else ""
        return {**values, "detail": seed + failure["detail"]}
    heaviest = max(row.chosen, key=lambda record: record["metrics"]["peak_device_bytes"])
    values.update({name: row.metric(name) for name, kind in FIGURES.items() if kind == MEASURED})
    values.update({f"{name}_bytes": heaviest["memory"].get(name, 0) for name in COMPONENTS})
    values["steps"] = min(len(record["steps"]) for record in row.chosen)
    values["skipped_steps"] = row.metric("skipped_steps")
    values["update_survival"] = first.get("update_survival")
    intervals = {"tokens_per_s": row.speed_among(rows), "gradient_error": row.gradient_error}
    if reference:
        intervals.update(loss_delta=row.loss_over(reference), speed_ratio=row.speed_over(reference))
        values["loss_outcome"] = row.outcome_over(reference) if judged else None
    for name, interval in intervals.items():
        values.update(zip((name, f"{name}_low", f"{name}_high"), interval or (), strict=False))
    notes = [note for record in row.chosen[:1] for note in record["notes"]]
    notes += _compile_note(values["compile_seconds"], first)
    return {**values, "detail": " ".join(notes + _reasons(values, row, reference))}


def _with_checks(values: dict[str, Any], row: SummaryRow, checks: list[str]) -> dict[str, Any]:
    if row.failure:
        return values
    alike = [name for name in checks if measured_alike(row.chosen, name)]
    figures = {figure: row.metric(figure) for name in alike for figure in CHECK_FIGURES[name]}
    detail = " ".join(filter(None, [values["detail"], *row_notes(row.chosen, checks)]))
    return {**values, **figures, "detail": detail}


def _compile_note(seconds: float | None, record: Record) -> list[str]:
    if seconds is None:
        return []
    count = sum(step.get("compiled", False) for step in record["steps"])
    where = f" and {count} of {len(record['steps'])} steps" if count else ""
    return [
        f"Compiling took {seconds:.0f} s, in the warm-up{where}, which the speed leaves out. "
        "Compile times do not rank rows, which share a cache of compiled code."
    ]


def _reasons(values: dict[str, Any], row: SummaryRow, reference: SummaryRow | None) -> list[str]:
    """Why each empty figure is empty."""

    def lacks(name: str) -> bool:
        return values.get(name) is None

    reasons = []
    if lacks("tokens_per_s") and row.chosen[0].get("shared_device"):
        reasons.append("No speed: runs shared a device; name each once in --devices.")
    elif lacks("tokens_per_s") and all(s.get("compiled") for s in row.chosen[0]["steps"]):
        reasons.append("No speed: every step compiled; raise --steps.")
    elif lacks("tokens_per_s"):
        reasons.append("No speed: the run ended before one whole pass; raise --steps.")
    elif reference and reference.hardware != row.hardware:
        reasons.append("No speed ratio: dense ran on other hardware.")
    elif reference and (unlike := row.unlike(reference)):
        reasons.append(f"No speed ratio: of this row and dense, {unlike}.")
    elif reference and row is not reference and not row.took_turns_with(reference):
        if any(run.get("turns") for run in (*row.records, *reference.records)):
            reasons.append("It did not take turns with dense, so its speed ratio is less sure.")
    if reference is None:
        reasons.append("No loss_delta: there is no finished dense run.")
    elif lacks("loss_delta"):
        reasons.append("No loss_delta: dense ran with other seeds.")
    elif lacks("loss_delta_low") and len(row.chosen[0]["heldout"]["tokens"]) == 1:
        reasons.append(f"No loss interval: only one {held_out_unit(row.chosen[0])} is held out.")
    elif lacks("loss_delta_low"):
        reasons.append("No loss interval: one seed, and no twin of dense to show training noise.")
    if not lacks("loss_delta") and lacks("loss_outcome"):
        reasons.append("No loss_outcome: the runs are older than it; give report a --tolerance.")
    if lacks("gradient_error"):
        cause = "the gradient was zero or not finite"
        if row.chosen[0]["baseline"]:
            cause = "a baseline trains other parameters than dense does"
        elif any("gradient_errors" not in record for record in row.chosen):
            cause = "the runs are older than it"
        reasons.append(f"No gradient_error: {cause}.")
    if lacks("frozen_bytes_per_param"):
        also = " or weight_error" if lacks("weight_error") else ""
        reasons.append(f"No frozen bytes{also}: no matrix is held frozen in a format.")
    if lacks("padding_share"):
        older = any("padding_share" not in record["metrics"] for record in row.chosen)
        cause = "the runs are older than it" if older else "the task makes its own batches"
        reasons.append(f"No padding_share: {cause}.")
    if lacks("peak_rss_bytes"):
        reasons.append("No peak_rss_bytes: this system does not report it.")
    return reasons


# The short table that people read, the same in the terminal, in Markdown and in HTML.

# Defaults that hold for every model and machine. A command is easier to read without them.
_DEFAULTS = [
    *[("loss_on", "answers"), ("engine", "auto"), ("grad_accum", 1), ("optimizer", "adamw")],
    *[("order", "shuffled"), ("churn", 1.0), ("master", "auto"), ("embeddings", "dense")],
    *[("active_precision", "full"), ("batch_size", 2), ("eval_sequences", 12)],
]
_IF_ASKED = {
    "Match before": ("initial_exact_match", ".0%", ".0%"),
    "Exact match": ("exact_match", ".0%", ".0%"),
    "Forgetting": ("forgetting", "+.4f", ""),
    "Skipped steps": ("skipped_steps", ".4g", ""),
}


class Cell(NamedTuple):
    text: str
    order: Any = None  # What it sorts by, if not its text.
    interval: str = ""


def headline(summary: pd.DataFrame) -> tuple[list[str], list[list[Cell]]]:
    """Column titles, and a row of cells for each row of the summary."""
    rows = [_cells(row) for row in summary.to_dict("records")]
    return list(rows[0]), [list(row.values()) for row in rows]


LEGEND = (
    "Peak tensors is the most that training holds on the device, and Peak RSS the process's memory "
    "on the host. Masters are the exact weights, kept on the host or on disk. Export loss is the "
    "held-out loss of the weights that you would ship: lower is better. Above dense is that loss "
    "minus dense's, and the outcome says whether that matters. Ranges are 95% intervals."
)


def remarks(summary: pd.DataFrame) -> list[str]:
    """The rows' details, each sentence once, after the rows that it is true of."""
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


def command(
    records: Sequence[Record], tolerance: float, changes: Mapping[str, Any] | None = None
) -> str:
    """A command that makes these runs again, with any `changes`."""
    lists = {
        name: [
            spec
            for _, spec in {(r["label"], r["spec"]): 0 for r in records if r["baseline"] == kind}
        ]
        for name, kind in (("backends", False), ("baselines", True))
    }
    values = {**repeating_options(records[0]), **lists}
    values["no_reference"] = "dense" not in lists["backends"]
    values["seeds"] = list(dict.fromkeys(record["seed"] for record in records))
    values["backends"] = values["backends"] or ""
    values["revision"] = records[0]["model"].get("commit")
    values.update(check_options(records[0]), forgetting="forgetting" in asked_checks(records[:1]))
    values["tolerance"] = None if tolerance == TOLERANCE else tolerance
    values = {k: v for k, v in {**values, **(changes or {})}.items() if (k, v) not in _DEFAULTS}
    task = str(values.get("task"))
    if task.startswith("__main__:") or "<" in task:  # A command line cannot name that function.
        given = [(k, v) for k, v in values.items() if k != "task" and flags({k: v})]
        arguments = ", ".join(f"{name}={value!r}" for name, value in given)
        name = re.split("[:.]", task)[-1]
        return printable(f"qr.compare(task={name if name.isidentifier() else '...'}, {arguments})")
    return printable(" ".join(["qrotary-bench compare", *flags(values)]))


def loss_decimals(initial: float | None) -> int:
    """Three, or more for a loss below 0.1."""
    return 2 - math.floor(math.log10(abs(initial))) if initial and abs(initial) < 0.1 else 3


def _cells(row: dict[Any, Any]) -> dict[str, Cell]:
    def cell(name: str, form: Any, bounds: str = "") -> Cell:
        if pd.isna(row[name]):
            return Cell("")
        low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
        interval = (
            f"{low:{bounds}} to {high:{bounds}}" if bounds and pd.notna(low) and low != high else ""
        )
        return Cell(
            form(row[name]) if callable(form) else format(row[name], form), row[name], interval
        )

    engine = row["engine"] if row["status"] == "ok" else row["status"].upper()
    # Beside the time itself, since the engine's name does not always say it.
    emulated = "emulated" if row["status"] == "ok" and says_emulated(engine, row["detail"]) else ""
    unit, pace = ("examples", ",.1f") if "examples_per_s" in row else ("tokens", ",.0f")
    decimals = loss_decimals(row["initial_loss"])
    loss, gap = f".{decimals}f", f"+.{decimals + 1}f"
    return {
        "Backend": Cell(printable(row["backend"])),
        "Engine": Cell(printable(engine), interval=emulated * (engine != emulated)),
        "Bytes per weight": cell("frozen_bytes_per_param", ".2f"),
        "Peak tensors": cell("peak_device_bytes", size),
        "Peak RSS": cell("peak_rss_bytes", size),
        "Masters": cell("master_bytes", lambda nbytes: size(nbytes) if nbytes else "none"),
        f"{unit.title()}/s": cell(f"{unit}_per_s", pace, pace),
        "Speed over dense": cell("speed_ratio", ".2f", ".2f"),
        "Loss before": cell("initial_loss", loss),
        "Export loss": cell("export_loss", loss),
        "Above dense": cell("loss_delta", gap, gap),
        "Loss outcome": Cell(row["loss_outcome"] if pd.notna(row["loss_outcome"]) else ""),
        "Gradient error": cell("gradient_error", ".2g", ".2g"),
        "KL": cell("kl", ".4f"),
        **{title: cell(column, ".4g") for column, title in metric_titles(row).items()},
        **{title: cell(*how) for title, how in _IF_ASKED.items() if how[0] in row},
    }
