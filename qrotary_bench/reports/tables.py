"""Rows and records as pandas tables."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from qrotary_bench.reports.checks import CHECK_FIGURES, asked_checks, measured_alike, row_notes
from qrotary_bench.reports.columns import COMPONENTS, FIGURES, MEASURED
from qrotary_bench.reports.matrices.figures import LAYER_FIGURES
from qrotary_bench.reports.records import Record
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.tasks.figures import held_out_unit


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
