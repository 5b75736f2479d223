"""The columns of `summary.csv`, with those of the checks and of a custom task."""

import re
import shlex
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from qrotary_bench.reports.records import RecordView, is_own_task

# The figures of `summary.csv`, in order. A new one is a line here, and one in `docs/measuring.md`.
#
# A `MEASURED` figure is read from each run's `metrics` under the same name, and combined over
# seeds. `tables.py` works out the others.

MEASURED, DERIVED = "measured", "derived"

# What the peak of memory is divided into.
COMPONENTS = [
    "packed_weights",
    "dense_weights",
    "active_weights",
    "gradients",
    "optimizer_state",
    "activations",
    "logits",
    "other",
]

FIGURES = {
    "frozen_bytes_per_param": MEASURED,
    "peak_device_bytes": MEASURED,
    "peak_rss_bytes": MEASURED,
    "master_bytes": MEASURED,
    "tokens_per_s": DERIVED,
    "initial_loss": MEASURED,
    "eval_loss": MEASURED,
    "export_loss": MEASURED,
    "loss_delta": DERIVED,
    "loss_delta_low": DERIVED,
    "loss_delta_high": DERIVED,
    "weight_error": MEASURED,
    "kl": MEASURED,
    "trained_fraction": MEASURED,
    "optimizer_bytes_per_param": MEASURED,
    "peak_reserved_bytes": MEASURED,
    "validation_loss": MEASURED,
    "tokens_per_s_low": DERIVED,
    "tokens_per_s_high": DERIVED,
    "speed_ratio": DERIVED,
    "speed_ratio_low": DERIVED,
    "speed_ratio_high": DERIVED,
    "update_survival": DERIVED,
    "lr": DERIVED,
    "seeds": DERIVED,
    "steps": DERIVED,
    **{f"{component}_bytes": DERIVED for component in COMPONENTS},
    "compile_seconds": MEASURED,
    "gradient_error": DERIVED,
    "gradient_error_low": DERIVED,
    "gradient_error_high": DERIVED,
    "padding_share": MEASURED,
}


# A record's exact match, forgetting and samples: their columns, their words and their flags.


# A check's figures in `metrics`. A summary has the columns of those that its runs were asked for.
CHECK_FIGURES = {
    "exact_match": [
        f"{when}exact_match{end}" for when in ("initial_", "") for end in ("", "_low", "_high")
    ],
    "forgetting": ["initial_general_loss", "general_loss", "forgetting"],
}


def asked_checks(records: Sequence[RecordView]) -> list[str]:
    return [name for name in CHECK_FIGURES if any(_entry(record, name) for record in records)]


def measured_alike(records: Sequence[RecordView], name: str) -> bool:
    """Whether all have that check, with the same expression or on the same text."""
    asked = {_entry(record, name).get("asked") for record in records}
    return len(asked) == 1 and None not in asked


def check_options(record: RecordView) -> dict[str, Any]:
    """Those that ask for the same exact match, and the same general text."""
    pattern, text = _entry(record, "exact_match").get("asked"), _entry(record, "forgetting")
    return {"exact_match": pattern, "general_data": text.get("given")}


def check_notes(record: RecordView) -> list[str]:
    return [note for entry in record.get("checks", {}).values() for note in entry["notes"]]


def row_notes(records: Sequence[RecordView], names: Sequence[str]) -> list[str]:
    """What one row's figures are over, since a merged report's rows may differ in that."""
    notes = []
    for name in names:
        entry = _entry(records[0], name)
        if not measured_alike(records, name):
            notes.append(f"No {name}: not every run was asked for it, or not in the same way.")
        elif failed := [_entry(r, name) for r in records if _entry(r, name).get("failed")]:
            notes += failed[0]["notes"]
        elif name == "forgetting":
            notes += [f"Forgetting is the rise in loss on {_text(entry)}.", *entry["notes"]]
        else:
            notes += [f"Exact match is over {_answers(entry)}.", *entry["notes"]]
    return notes


def findings(record: RecordView) -> list[str]:
    """A sentence for each check of a fine-tune that has figures."""
    metrics, sentences = record["metrics"], []
    if "exact_match" in metrics:
        before, after = (
            f"{metrics[n]:.1%} ({metrics[f'{n}_low']:.1%} to {metrics[f'{n}_high']:.1%})"
            for n in ("initial_exact_match", "exact_match")
        )
        sentences.append(
            f"Exact match went from {before} to {after}, with 95% intervals, over "
            f"{_answers(_entry(record, 'exact_match'))}."
        )
    if "forgetting" in metrics:
        sentences.append(
            f"Forgetting: the loss on {_text(_entry(record, 'forgetting'))} went from "
            f"{metrics['initial_general_loss']:.4f} to {metrics['general_loss']:.4f} "
            f"({metrics['forgetting']:+.4f})."
        )
    return sentences


def samples(record: RecordView) -> list[dict[str, Any]]:
    return _entry(record, "samples").get("shown", [])


def sample_texts(sample: Mapping[str, Any]) -> dict[str, str]:
    """By title. These are users' and models' texts, still to be made safe to show."""
    names = ("prompt", "reference", "before", "after")
    return {name.title(): sample[name] + " [...]" * (name in sample["cut"]) for name in names}


def _entry(record: RecordView, name: str) -> dict[str, Any]:
    return record.get("checks", {}).get(name, {})


def _answers(entry: Mapping[str, Any]) -> str:
    how = "taken whole" if entry["asked"] is True else f"picked by {shlex.quote(entry['asked'])}"
    return f"{entry['answers']:,} held-out answer{'s' * (entry['answers'] != 1)}, {how}"


def _text(entry: Mapping[str, Any]) -> str:
    return f"{entry['sequences']:,} sequence{'s' * (entry['sequences'] != 1)} of {entry['source']}"


# A task's own metrics as columns, and its speed in examples.

# None of our columns begins with `task_`, so no name of the user's can take the place of one.
_COLUMN = re.compile(r"task_(.*)_(before|after)")
_NO_TOKENS = "No kl or tokens_per_s: a task gives no logits or tokens, so speed is in examples."


def speed_unit(record: RecordView) -> str:
    """What a record's `tokens` count."""
    return "examples" if is_own_task(record) else "tokens"


def held_out_unit(record: RecordView, plural: bool = False) -> str:
    """What losses are paired by."""
    return (("sequence", "sequences"), ("batch", "batches"))[is_own_task(record)][plural]


def with_task_figures(summary: pd.DataFrame, runs: Sequence[Sequence[RecordView]]) -> pd.DataFrame:
    """`runs` are each row's, one for a seed."""
    summary, finished = summary.copy(), summary["status"] == "ok"
    for end in ("", "_low", "_high"):
        summary[f"examples_per_s{end}"] = summary[f"tokens_per_s{end}"]
        summary[f"tokens_per_s{end}"] = float("nan")
    _explain(summary, finished, _NO_TOKENS)
    for name in runs[0][0]["data"]["metrics"]:
        columns = {when: f"task_{name}_{when}" for when in ("before", "after")}
        for when, column in columns.items():
            means = pd.Series([_mean(records, when, name) for records in runs], dtype=float)
            summary[column] = means.where(finished)
        lacking = finished & summary[list(columns.values())].isna().any(axis=1)
        _explain(summary, lacking, f"No {name}: it was not finite on some held-out batch.")
    return summary


def task_warnings(record: RecordView) -> list[str]:
    data, model, found = record["data"], record["model"], []
    if data.get("trains_on_heldout"):
        found.append("A held-out batch is also trained on, which flatters every held-out figure.")
    if data.get("doubtful_examples"):
        each = data["examples"]["train"] / data["sequences"]["train"]
        found.append(
            f"A batch's tensors differ in their first dimension, and {each:.3g} was taken for its "
            "examples. If that is wrong, so is the speed: put the examples first in each tensor."
        )
    if (share := model.get("packed_parameters", model["parameters"]) / model["parameters"]) < 0.5:
        found.append(f"Only {share:.1%} of the parameters are packed. The rest stay in float32.")
    return found


def metric_titles(columns: Iterable[Any]) -> dict[str, str]:
    """By column. None of our titles has brackets."""
    matches = filter(None, map(_COLUMN.fullmatch, columns))
    return {match[0]: f"{match[1]} ({match[2]})" for match in matches}


def _mean(records: Sequence[RecordView], when: str, name: str) -> float | None:
    values = [record.get("task_metrics", {}).get(when, {}).get(name) for record in records]
    return None if None in values else statistics.fmean(values)


def _explain(summary: pd.DataFrame, rows: "pd.Series[bool]", reason: str) -> None:
    summary.loc[rows, "detail"] = (summary.loc[rows, "detail"] + f" {reason}").str.strip()
