"""Whether to train in a format that will be served, or to train unquantized and quantize after."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrotary_bench.reports import intervals
from qrotary_bench.reports.intervals import Interval
from qrotary_bench.reports.records import RunRecord, ServedSums
from qrotary_bench.reports.rows import SummaryRow

_ADVICE = {
    "better": "train in it",
    "worse": "train dense and quantize afterwards, if that fits",
    "equivalent": "either way is as good",
    "undecided": "undecided",
}


class Afterwards(NamedTuple):
    """The reference's trained weights in a row's format, beside that row's own."""

    loss: float
    gap: Interval  # The row's served loss minus that, paired by seed and by sequence.


def is_comparable(row: SummaryRow) -> bool:
    """Return whether the row has a served loss, and differs from the reference by format alone."""
    by_format = row.first.run_spec.changes_only_the_format
    is_served = not row.failure and row.metric("served_loss") is not None
    return by_format and is_served and row.reference not in (row, None)


def quantized_afterwards(row: SummaryRow) -> Afterwards | None:
    if not (row.reference and is_comparable(row)):
        return None
    theirs = {run.seed: _in_format_of(row, run).loss_sums for run in row.reference.best_runs}
    runs = [run for run in row.best_runs if run.seed in theirs]
    if not runs or not all(theirs[run.seed] for run in runs):
        return None
    tokens = row.first.heldout.tokens
    gaps = [np.subtract(run.served.loss_sums, theirs[run.seed]) for run in runs]
    loss = statistics.fmean(math.fsum(theirs[run.seed]) for run in runs) / sum(tokens)
    gap = intervals.loss_gap(gaps, tokens, row.noise_ratio)
    return Afterwards(loss, gap.interval(row.comparisons))


def explain_missing(row: SummaryRow) -> list[str]:
    """Return why the row lacks a served loss, or the reference's loss in its format."""
    if row.metric("served_loss") is None:
        reasons = [run.served.reason for run in row.best_runs if not run.served.loss_sums]
        return [f"No served_loss: {_as_clause(reasons[0]) or 'the runs are older than it.'}"]
    if row.reference and is_comparable(row) and not quantized_afterwards(row):
        reason = _in_format_of(row, row.reference.first).reason
        late = "dense ran without this backend or seed; run them together in a new --out."
        return [f"No afterwards_loss: {_as_clause(reason) or late}"]
    return []


def serving_advice(rows: Sequence[SummaryRow], is_meaningful: bool) -> list[str]:
    """Return a sentence for each row that can be compared. Without `is_meaningful`, advise none."""
    sentences = []
    for row in rows:
        if not (row.reference and (afterwards := quantized_afterwards(row))):
            continue
        gap, served = afterwards.gap, row.metric("served_loss")
        by_time = row.first.settings["time_budget"] and (
            row.emulation_set_steps or row.timing_mismatch(row.reference)
        )
        outcome = row.reference.judge(gap) if is_meaningful and not by_time else "undecided"
        bounds = "no interval" if gap.low is None else f"{gap.low:+.3f} to {gap.high:+.3f}"
        sentences.append(
            f"{row.label}: {_ADVICE[outcome]}. Its served loss is {served:.3f}, against "
            f"{afterwards.loss:.3f} for dense quantized afterwards ({bounds})."
        )
    return sentences


def _in_format_of(row: SummaryRow, reference: RunRecord) -> ServedSums:
    return reference.served.afterwards.get(row.first.run_spec.backend.content, ServedSums())


def _as_clause(sentences: str) -> str:
    """Make one sentence of them, since the report groups its notes by sentence."""
    first, *rest = sentences.split(". ")
    lowered = (
        s[:1].lower() + s[1:] if s[1:2].islower() or s[1:2] == " " else s for s in (first, *rest)
    )
    return "; ".join(lowered)
