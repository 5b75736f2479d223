"""Which rows the runs support, with what caveats, and what more runs would decide."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qrotary_bench.reports.columns import held_out_unit, task_warnings
from qrotary_bench.reports.intervals import LossGap, loss_gap, outcome, side_by_side
from qrotary_bench.reports.records import REFERENCE, is_own_task, masters_place
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.tables import command

# Which rows the runs support. Speed is a cost that the verdict states, and never decides it.

# What a byte of host memory or disk counts for, beside one on the device.
_OFF_DEVICE_WEIGHT = 0.25
_SAME_MEMORY = 1.01
_LEAST_SHARE_OF_GAIN = 0.25  # A row that learns less is no way out for those who lack memory.
_LEAST_GAIN = 1e-3


class Choice(NamedTuple):
    leader: SummaryRow  # What the others' losses are judged against.
    winner: SummaryRow
    lighter: SummaryRow | None  # For those whom the winner does not fit.
    challenger: SummaryRow | None  # Its loss is lower than the leader's, but undecided.
    passed_over: SummaryRow | None  # As good and smaller on the device, but much larger off it.


def choose(rows: Sequence[SummaryRow]) -> Choice:
    """Of the rows that are shown to match the best loss, the one with the least memory wins."""
    # Without dense, the row that is nearest to it stands in.
    leader = min(
        rows, key=lambda row: (row.label != REFERENCE, row.chosen[0]["baseline"], bend(row))
    )
    for row in sorted(rows, key=export_loss, reverse=True):
        if row.outcome_over(leader) == "better":
            leader = row
    outcomes = {row: "equivalent" if row is leader else row.outcome_over(leader) for row in rows}
    matching = [row for row in rows if outcomes[row] == "equivalent"]
    winner, smallest = lightest_of(matching, weighed=True), lightest_of(matching, weighed=False)
    enough = export_loss(leader) + (1 - _LEAST_SHARE_OF_GAIN) * leader.gain
    below = [row for row in rows if is_lighter(row, winner) and export_loss(row) < enough]
    lighter = (
        lightest_of([r for r in below if outcomes[r] != "worse"] or below, False) if below else None
    )
    best = min(rows, key=export_loss)
    ahead = (
        outcomes[best] == "undecided" and export_loss(best) < export_loss(leader) - leader.allowance
    )
    passed = smallest if is_lighter(smallest, winner) else None
    return Choice(leader, winner, lighter, best if ahead else None, passed)


def has_learned(row: SummaryRow) -> bool:
    """Whether its held-out loss fell, by more than the choice of sequences explains."""
    start, margin = (row.reference or row).chosen[0]["heldout"], 0.0
    if "initial_loss_sums" in start:
        ends = [record["heldout"] for record in row.chosen]
        # The user's own task may have another model and other data for each seed.
        starts = ends if is_own_task(row.chosen[0]) else [start] * len(ends)
        pairs = zip(ends, starts, strict=True)
        falls = [np.subtract(a["export_loss_sums"], b["initial_loss_sums"]) for a, b in pairs]
        sums, counts = side_by_side(falls, [end["tokens"] for end in ends])
        change = loss_gap([np.asarray(sums).mean(axis=0)], counts, 0.0).interval()
        margin = 0.0 if change.high is None else change.high - change.value
    # A task's loss may be in any unit.
    unit = min(1, abs(row.metric("initial_loss") or 0)) if is_own_task(row.chosen[0]) else 1
    return row.gain > max(_LEAST_GAIN * unit, margin)


def loss_counts(leader: SummaryRow) -> bool:
    """Whether the losses beside this leader's say anything about fine-tuning."""
    return leader.chosen[0]["model"]["pretrained"] is not False and has_learned(leader)


def bend(row: SummaryRow) -> tuple[float, float]:
    """How far it is from dense: its gradient error, and then its KL."""
    error, kl = row.gradient_error, row.metric("kl")
    return error.value if error else math.inf, math.inf if kl is None else kl


def export_loss(row: SummaryRow) -> float:
    return row.metric("export_loss") or 0.0


def memory(row: SummaryRow) -> float:
    return row.metric("peak_device_bytes") or 0.0


def is_lighter(row: SummaryRow, other: SummaryRow) -> bool:
    return memory(row) * _SAME_MEMORY < memory(other)


def off_device(row: SummaryRow) -> float:
    return (row.metric("master_bytes") or 0.0) if masters_place(row.chosen[0]) else 0.0


def lightest_of(rows: Sequence[SummaryRow], weighed: bool) -> SummaryRow:
    """Within 1% memory decides nothing, so there the row nearest to the dense model wins."""
    costs = {row: memory(row) + weighed * _OFF_DEVICE_WEIGHT * off_device(row) for row in rows}
    near = [row for row in rows if costs[row] <= _SAME_MEMORY * min(costs.values())]
    measured = all(row.gradient_error for row in near)
    return min(near, key=lambda row: (bend(row)[not measured :], memory(row)))


# What a reader must know before believing the numbers.

NOISY_DEVIATION = 0.05
_TOY_PARAMETERS = 20_000_000


def warnings(rows: Sequence[SummaryRow]) -> list[str]:
    """Those that can change the conclusion."""
    good = [row for row in rows if not row.failure]
    if not good:
        return []
    record, found = good[0].chosen[0], []
    if record["model"]["pretrained"] is False:
        found.append("The weights are random, so these losses say little about a pretrained model.")
    elif record["model"].get("byte_tokens"):
        found.append("The model's folder has no tokenizer, so the text was read as bytes.")
    found += task_warnings(record)
    if record["model"]["parameters"] < _TOY_PARAMETERS:
        found.append("This is a toy model: its times are mostly overhead, and do not carry over.")
    if failed := [row.label for row in rows if row.failure]:
        found.append(f"The verdict leaves out what did not finish: {', '.join(failed)}.")
    if slowed := [row.label for row in good if row.steps_by_emulation]:
        found.append(
            f"The verdict leaves out {', '.join(slowed)}: under --time-budget an emulated time "
            "set the number of steps. Give --steps instead."
        )
    for row in good:
        if unlike := row.unlike(good[0]):
            found.append(
                f"Of {good[0].label} and {row.label}, {unlike}, so neither their times nor losses "
                "under --time-budget are compared. Run all rows again in another --out"
                f"{', with --no-compile' * (row.compile_failed or good[0].compile_failed)}."
            )
    if outdated := [row.label for row in good if any(run.get("outdated") for run in row.chosen)]:
        found.append(f"The code of {', '.join(outdated)} has changed since it ran.")
    if len(record["heldout"]["tokens"]) == 1:
        found.append(f"Losses have no interval: only one {held_out_unit(record)} is held out.")
    elif len(good) > 1 and any(len(r.chosen) == 1 and r.noise_ratio is None for r in good):
        found.append("Losses have no interval: training noise was not measured. Add --seeds 0,1,2.")
    if len({row.hardware for row in good}) > 1:
        found.append("The runs are from different hardware, across which times are not compared.")
    if len({run.get("code", {}).get("ours") for row in good for run in row.chosen}) > 1:
        found.append("The runs were made by different versions of qrotary-bench.")
    if any(row.chosen[0]["baseline"] for row in good) and len(record["settings"]["lr"]) < 2:
        found.append("The rates were not swept, which can decide between methods: try --lr a,b,c.")
    for row in good:
        tried = sorted({run["lr"] for run in row.records})
        if len(tried) > 2 and row.chosen[0]["lr"] in (tried[0], tried[-1]):
            found.append(f"The best rate for {row.label} is at the edge of the sweep.")
    return found


def coverage(rows: Sequence[SummaryRow]) -> list[str]:
    """What the intervals cover."""
    good = [row for row in rows if not row.failure]
    if not good:
        return []
    first, found = good[0], []
    seeds, sequences = (
        min(len(row.chosen) for row in good),
        len(first.chosen[0]["heldout"]["tokens"]),
    )
    if sequences > 1 and (seeds > 1 or first.noise_ratio):
        noise = f"{seeds} seeds" if seeds > 1 else "training noise, from a twin of dense,"
        joint = f", and hold for all {first.comparisons} rows at once" * (first.comparisons > 1)
        held_out = f"{sequences} held-out {held_out_unit(first.chosen[0], plural=True)}"
        found.append(f"The 95% loss intervals cover {noise} and {held_out}{joint}.")
    for row in {row.hardware: row for row in good}.values():
        others = [r for r in good if r is not row and r.hardware == row.hardware and r.speeds]
        if row.drift is None:
            found.append("Speeds have no interval: raise --timing-runs to measure the drift.")
        elif others and all(map(row.took_turns_with, others)):
            found.append(
                "The rows took turns, so the 95% speed intervals are for comparing them with each "
                f"other. The machine's own pace varied by {row.drift.deviation:.0%}."
            )
        else:
            noisy = "This machine is noisy. " if row.drift.deviation > NOISY_DEVIATION else ""
            found.append(
                f"{noisy}The 95% speed intervals of rows that were timed apart cover the "
                f"machine's drift, measured at {row.drift.deviation:.1%}."
            )
    return found


# How many more seeds or sequences would decide a loss, and the command that makes them.

_MOST_SEEDS, _MOST_SEQUENCES = 30, 400
_SEEDS_TO_MEASURE = 3


def to_decide(
    row: SummaryRow, leader: SummaryRow, rows: Sequence[SummaryRow], folder: Path
) -> tuple[str, str]:
    """A sentence, and the command."""
    gap, seeds = row.gap_over(leader), [record["seed"] for record in leader.chosen]
    assert gap is not None
    own_task = is_own_task(row.chosen[0])
    if own_task and gap.sequences == 1:
        text = f"To give {row.label} an interval, split the task's heldout into a dozen batches:"
        return text, command([run for each in rows for run in each.records], row.tolerance)
    plan = None if gap.by_seed is None else _cheapest(gap, row, leader)
    if plan:
        count, sequences = plan
        text = f"If the gap stays as it is, about {_amount(gap, *plan)} would decide {row.label}."
    elif gap.by_seed is None:
        count = max(gap.seeds, _SEEDS_TO_MEASURE)
        sequences = gap.sequences if gap.sequences > 1 else 12
        text = f"To give {row.label} an interval takes {_amount(gap, count, sequences)}."
        text += " Those need ten times as many distinct ones in the data." * (gap.sequences == 1)
    else:
        count, sequences = gap.seeds + _SEEDS_TO_MEASURE, gap.sequences
        text = (
            f"If the gap stays as it is, even {_MOST_SEEDS} seeds would not decide {row.label}: "
            "the gain is small beside the noise, which more --steps or a wider --tolerance would "
            f"change. {_amount(gap, count, sequences)} would show whether it stays."
        )
    unused = (seed for seed in itertools.count() if seed not in seeds)
    changes = {"seeds": [*seeds, *itertools.islice(unused, count - gap.seeds)]}
    records = [record for each in rows for record in each.records]
    if any(record.get("own_interpreter") for record in records):
        text += " Add your --python to the command."
    if sequences == gap.sequences:
        again = command(records, row.tolerance, {**changes, "out": str(folder)})
        return f"{text} Unless the code has changed, this keeps the runs so far:", again
    again = command(records, row.tolerance, {**changes, "eval_sequences": sequences})
    return f"{text} Other sequences make every run anew:", again


def _cheapest(gap: LossGap, row: SummaryRow, leader: SummaryRow) -> tuple[int, int] | None:
    """The seeds and the sequences, in all, that decide it with the fewest new runs."""
    sizes = [gap.sequences * 2**power for power in range(8)]
    most = _most_sequences(row)
    plans = [
        (seeds - gap.seeds * (sequences == gap.sequences), sequences, seeds)
        for sequences in {max(gap.sequences, min(size, most)) for size in sizes}
        for seeds in range(gap.seeds, max(gap.seeds, _MOST_SEEDS) + 1)
    ]
    for _, sequences, seeds in sorted(plans):
        interval = gap.with_more(seeds, sequences).interval(row.comparisons)
        if outcome(interval, leader.allowance) != "undecided":
            return seeds, sequences
    return None


def _most_sequences(row: SummaryRow) -> int:
    """A split takes at most a tenth of the data. How much --eval-data holds is not recorded."""
    record = row.chosen[0]
    counts = record["data"]["sequences"]
    if is_own_task(record):  # No option gives it more.
        return 0
    if counts["heldout"] < record["settings"]["eval_sequences"]:
        return counts["heldout"]
    own_file = record["settings"].get("eval_data")
    return _MOST_SEQUENCES if own_file else min(_MOST_SEQUENCES, sum(counts.values()) // 10)


def _amount(gap: LossGap, seeds: int, sequences: int) -> str:
    more = seeds - gap.seeds
    parts = [f"{more} more seed{'s' * (more > 1)}"] * (more > 0)
    return " and ".join(parts + [f"{sequences} held-out sequences"] * (sequences > gap.sequences))
