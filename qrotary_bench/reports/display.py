"""The short table that people read, the same in the terminal, in Markdown and in HTML."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from qrotary_bench.options import flags
from qrotary_bench.reports.checks import asked_checks, check_options
from qrotary_bench.reports.records import TOLERANCE, Record, repeating_options, says_emulated
from qrotary_bench.reports.tasks.figures import metric_titles
from qrotary_bench.units import printable, size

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
