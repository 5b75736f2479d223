"""The columns of the CSV files, with the figures and the sentences of checks and custom tasks."""

import re
import shlex
import statistics
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from qrotary_bench.reports.records import CHECK_FIGURES, Check, Record, RunRecord, Sample
from qrotary_bench.units import printable

if TYPE_CHECKING:
    from pandas import DataFrame, Series

# What the peak memory is divided into.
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
# The numeric columns, in order. A new one needs a line here and one in the manual. A MEASURED one
# is read from each run's `metrics` and combined over seeds. `tables.py` computes the DERIVED ones.
MEASURED, DERIVED = "measured", "derived"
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
    "gain_kept": DERIVED,
    "gain_kept_low": DERIVED,
    "gain_kept_high": DERIVED,
    "compared_sequences": DERIVED,
    "served_loss": MEASURED,
    "afterwards_loss": DERIVED,
    "served_delta": DERIVED,
    "served_delta_low": DERIVED,
    "served_delta_high": DERIVED,
}
# None of our columns begins with `task_`, so a custom task's metric cannot replace one.
_TASK_COLUMN = re.compile(r"task_(.*)_(before|after)")
_NO_TOKENS = "No kl or tokens_per_s: a task gives no logits or tokens, so speed is in examples."


def counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{ending * (count != 1)}"


def csv_bytes(table: "DataFrame") -> bytes:
    """Return the table as CSV, in which a spreadsheet takes no text for a formula."""

    def escape(text: Any) -> Any:
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(text)) if isinstance(text, str) else text

    return table.map(escape).to_csv(index=False, lineterminator="\n", float_format="%.12g").encode()


def requested_checks(records: Sequence[Record]) -> list[str]:
    """Return the checks with columns that any of the runs was asked for."""
    return [name for name in CHECK_FIGURES if any(name in record.checks for record in records)]


def have_same_check(records: Sequence[Record], name: str) -> bool:
    """Return whether all runs have that check, with the same expression or on the same text."""
    requests = {record.check(name).asked for record in records}
    return len(requests) == 1 and None not in requests


def check_options(record: Record) -> dict[str, Any]:
    """Return the options that ask for the run's exact match and its general text."""
    pattern, text = record.check("exact_match").asked, record.check("forgetting").given
    return {"exact_match": pattern, "general_data": text}


def check_notes(record: Record) -> list[str]:
    return [note for check in record.checks.values() for note in check.notes]


def check_coverage(records: Sequence[Record], names: Sequence[str]) -> list[str]:
    """Say what one configuration's checks covered, which may differ within a merged report."""
    notes = []
    for name in names:
        check = records[0].check(name)
        if not have_same_check(records, name):
            notes.append(f"No {name}: not every run was asked for it, or not in the same way.")
        elif failed := [r.check(name) for r in records if r.check(name).failed]:
            notes += failed[0].notes
        elif name == "forgetting":
            notes += [f"Forgetting is the rise in loss on {_general_text(check)}.", *check.notes]
        else:
            notes += [f"Exact match is over {_answers(check)}.", *check.notes]
    return notes


def describe_checks(record: Record) -> list[str]:
    """Return a sentence for each check of a fine-tune that has figures."""
    metrics, sentences = record.metrics, []
    if "exact_match" in metrics:
        before, after = (
            f"{metrics[n]:.1%} ({metrics[f'{n}_low']:.1%} to {metrics[f'{n}_high']:.1%})"
            for n in ("initial_exact_match", "exact_match")
        )
        sentences.append(
            f"Exact match went from {before} to {after}, with 95% intervals, over "
            f"{_answers(record.check('exact_match'))}."
        )
    if "forgetting" in metrics:
        sentences.append(
            f"Forgetting: the loss on {_general_text(record.check('forgetting'))} went from "
            f"{metrics['initial_general_loss']:.4f} to {metrics['general_loss']:.4f} "
            f"({metrics['forgetting']:+.4f})."
        )
    return sentences


def sample_texts(sample: Sample) -> dict[str, str]:
    """Return a sample's texts by title. They come from the data and the model, unescaped."""
    names = ("prompt", "reference", "before", "after")
    return {name.title(): getattr(sample, name) + " [...]" * (name in sample.cut) for name in names}


def _answers(check: Check) -> str:
    pattern = shlex.quote(str(check.asked))
    how = "compared in full" if check.asked is True else f"picked by {pattern}"
    return f"{counted(check.answers, 'held-out answer')}, {how}"


def _general_text(check: Check) -> str:
    return f"{counted(check.sequences, 'sequence')} of {check.source}"


def speed_unit(record: Record) -> str:
    """Return what the `tokens` of a record's steps count."""
    return "examples" if record.is_custom_task else "tokens"


def held_out_unit(record: Record, plural: bool = False) -> str:
    """Return what losses are paired by."""
    return (("sequence", "sequences"), ("batch", "batches"))[record.is_custom_task][plural]


def add_task_figures(summary: "DataFrame", runs: Sequence[Sequence[RunRecord]]) -> None:
    """Add a custom task's metrics and its speed in examples, from each row's run per seed."""
    finished = summary["status"] == "ok"
    for end in ("", "_low", "_high"):
        summary[f"examples_per_s{end}"] = summary[f"tokens_per_s{end}"]
        summary[f"tokens_per_s{end}"] = float("nan")
    _add_detail(summary, finished, _NO_TOKENS)
    for name in runs[0][0].data.metrics:
        columns = {when: f"task_{name}_{when}" for when in ("before", "after")}
        for when, column in columns.items():
            summary[column] = [_mean(records, when, name) for records in runs]
            summary[column] = summary[column].astype(float).where(finished)
        lacking = finished & summary[list(columns.values())].isna().any(axis=1)
        _add_detail(summary, lacking, f"No {name}: it was not finite on some held-out batch.")


def task_warnings(record: Record) -> list[str]:
    data, model, warnings = record.data, record.model, []
    if data.trains_on_heldout:
        warnings.append("A held-out batch is also trained on, which flatters all held-out figures.")
    if data.doubtful_examples:
        each = data.examples.get("train", 0) / data.sequences["train"]
        warnings.append(
            f"A batch's tensors differ in their first dimension, and {each:.3g} was taken for its "
            "examples. If that is wrong, so is the speed: put the examples first in each tensor."
        )
    quantized = model.parameters if model.packed_parameters is None else model.packed_parameters
    if (share := quantized / model.parameters) < 0.5:
        warnings.append(f"Only {share:.1%} of the parameters are quantized. The rest stay float32.")
    return warnings


def task_metric_titles(columns: Iterable[Any]) -> dict[str, str]:
    """Return a title for each custom metric's column. None of our own titles has brackets."""
    matches = filter(None, map(_TASK_COLUMN.fullmatch, columns))
    return {match[0]: f"{match[1]} ({match[2]})" for match in matches}


def _mean(records: Sequence[RunRecord], when: str, name: str) -> float | None:
    values = [record.task_metrics.get(when, {}).get(name) for record in records]
    return None if None in values else statistics.fmean(value or 0 for value in values)


def _add_detail(summary: "DataFrame", rows: "Series[bool]", reason: str) -> None:
    summary.loc[rows, "detail"] = (summary.loc[rows, "detail"] + f" {reason}").str.strip()
