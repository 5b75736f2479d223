"""The short table that people read, the same in the terminal, in Markdown and in HTML."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from qrotary_bench.options import flags
from qrotary_bench.reports.records import Record
from qrotary_bench.units import printable, size


class Cell(NamedTuple):
    text: str
    order: Any = None  # What it sorts by, if not its text.
    interval: str = ""


def headline(summary: pd.DataFrame) -> tuple[list[str], list[list[Cell]]]:
    """Column titles, and a row of cells for each row of the summary."""
    rows = [_cells(row) for row in summary.to_dict("records")]
    return list(rows[0]), [list(row.values()) for row in rows]


def remarks(summary: pd.DataFrame) -> list[str]:
    """The rows' details, each sentence once, after the rows that it is true of."""
    labels: dict[str, list[str]] = {}
    for label, detail in zip(summary["backend"], summary["detail"], strict=True):
        for sentence in filter(None, re.split(r"(?<=\.) (?=[A-Z])", detail)):
            labels.setdefault(sentence, []).append(label)
    notes: dict[str, list[str]] = {}
    for sentence, names in labels.items():
        notes.setdefault(", ".join(dict.fromkeys(names)), []).append(sentence)
    return [printable(f"{names}: {' '.join(sentences)}") for names, sentences in notes.items()]


def command(records: Sequence[Record]) -> str:
    """A command that makes these runs again."""
    lists = {
        name: [
            spec
            for _, spec in {(r["label"], r["spec"]): 0 for r in records if r["baseline"] == kind}
        ]
        for name, kind in (("backends", False), ("baselines", True))
    }
    values = {**records[0]["settings"], **lists, "no_reference": "dense" not in lists["backends"]}
    values["seeds"] = list(dict.fromkeys(record["seed"] for record in records))
    values["backends"] = values["backends"] or ""
    return printable(" ".join(["qrotary-bench compare", *flags(values)]))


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
    return {
        "Backend": Cell(printable(row["backend"])),
        "Engine": Cell(printable(engine)),
        "Bytes per weight": cell("frozen_bytes_per_param", ".2f"),
        "Peak tensors": cell("peak_device_bytes", size),
        "Peak RSS": cell("peak_rss_bytes", size),
        "Tokens/s": cell("tokens_per_s", ",.0f", ",.0f"),
        "Loss before": cell("initial_loss", ".3f"),
        "Export loss": cell("export_loss", ".3f"),
        "Above dense": cell("loss_delta", "+.4f", "+.4f"),
        "KL": cell("kl", ".4f"),
    }
