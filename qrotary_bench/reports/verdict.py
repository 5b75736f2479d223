"""The verdict: which configuration the runs support, its caveats, and what more runs would decide.

Speed is a cost that the verdict states, and never decides it.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qrotary_bench.reports.columns import counted, held_out_unit, task_warnings
from qrotary_bench.reports.intervals import LossGap, loss_gap, outcome, stack_seeds
from qrotary_bench.reports.records import REFERENCE
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.tables import loss_decimals, repeat_command
from qrotary_bench.units import format_size

_OFF_DEVICE_WEIGHT = 0.25  # What a byte of host memory or disk counts for, in device bytes.
_SAME_MEMORY = 1.01
_MIN_SHARE_OF_GAIN = 0.25  # What learns less is no alternative for those who lack memory.
_MIN_GAIN = 1e-3
_NOISY_DEVIATION = 0.05
_TOY_PARAMETERS = 20_000_000
_MAX_SEEDS, _MAX_SEQUENCES, _SEEDS_TO_MEASURE = 30, 400, 3
_WIDE_TIE = 1.5  # A tie in speed whose interval spans more than this factor says little.
_MAX_RANKED = 5
_NOTABLE_MASTERS = 0.1  # Master weights that differ by less than this share of the peak go unsaid.


class Verdict(NamedTuple):
    advice: str
    cost: str = ""
    certainty: str = ""
    alternatives: str = ""
    next_step: str = ""
    command: str = ""


class Choice(NamedTuple):
    leader: SummaryRow  # What the others' losses are judged against.
    winner: SummaryRow
    lighter: SummaryRow | None  # For those whom the winner does not fit.
    challenger: SummaryRow | None  # Its loss is lower than the leader's, but undecided.
    passed_over: SummaryRow | None  # As good and smaller on the device, but much larger off it.


def make_verdict(rows: Sequence[SummaryRow], folder: Path) -> Verdict:
    good = [row for row in rows if not row.failure and not row.emulation_set_steps]
    left_out = any(row.emulation_set_steps for row in rows if not row.failure)
    state = "can be judged" if left_out else "finished"
    if not good:
        return Verdict(f"No run {state}, so there is no verdict.")
    if len(good) == 1:
        (row,) = good
        form = f".{loss_decimals(row.metric('initial_loss'))}f"
        change = f"{row.metric('initial_loss'):{form}} to {row.export_loss:{form}}"
        peak = format_size(row.peak_bytes)
        return Verdict(f"Only {row.label} {state}: held-out loss went from {change} in {peak}.")
    choice = choose(good)
    leader, winner, lighter, challenger, _ = choice
    if reason := _why_loss_says_nothing(good, leader):
        return Verdict(reason, _memory_range(good), alternatives=_ranking(good, with_memory=True))
    undecided = [row for row in good if row.outcome_over(leader) == "undecided"]
    open_row = next((row for row in (challenger, lighter, *undecided) if row in undecided), None)
    close = [row for row in good if row is leader or row.outcome_over(leader) != "worse"]
    alternatives = [*_alternatives(choice), _ranking(close) if undecided else ""]
    others = [row for row in good if row is not winner] if winner is leader else [leader]
    rival = min(others, key=lambda row: (row.label != REFERENCE, row.export_loss))
    cost = f"Compared with {rival.label}, it {_costs(winner, rival)}."
    return Verdict(
        _advice(choice, good),
        f"It peaks at {format_size(winner.peak_bytes)}. {cost}",
        _certainty(choice, rival),
        " ".join(filter(None, alternatives)),
        *(_next_step(open_row, leader, rows, folder) if open_row else ()),
    )


def choose(rows: Sequence[SummaryRow]) -> Choice:
    """Pick the row with the least memory among those that are shown to match the best loss."""
    # Without dense, the row that is nearest to it stands in.
    leader = min(rows, key=lambda row: (row.label != REFERENCE, row.first.baseline, _error(row)))
    for row in sorted(rows, key=lambda row: row.export_loss, reverse=True):
        if row.outcome_over(leader) == "better":
            leader = row
    outcomes = {row: "equivalent" if row is leader else row.outcome_over(leader) for row in rows}
    matching = [row for row in rows if outcomes[row] == "equivalent"]
    winner, smallest = _lightest(matching, count_masters=True), _lightest(matching)
    enough = leader.export_loss + (1 - _MIN_SHARE_OF_GAIN) * leader.gain
    below = [row for row in rows if _is_lighter(row, winner) and row.export_loss < enough]
    lighter = _lightest([r for r in below if outcomes[r] != "worse"] or below) if below else None
    best = min(rows, key=lambda row: row.export_loss)
    ahead = best.export_loss < leader.export_loss - leader.equivalence_margin
    challenger = best if ahead and outcomes[best] == "undecided" else None
    passed_over = smallest if _is_lighter(smallest, winner) else None
    return Choice(leader, winner, lighter, challenger, passed_over)


def losses_are_meaningful(leader: SummaryRow) -> bool:
    """Return whether the losses say anything about fine-tuning a pretrained model."""
    return leader.first.model.pretrained is not False and _has_learned(leader)


def _has_learned(row: SummaryRow) -> bool:
    """Return whether the held-out loss fell by more than the choice of sequences explains."""
    start, ends = (row.reference or row).first.heldout, [run.heldout for run in row.best_runs]
    # A custom task may have another model and other data for each seed, and a loss in any unit.
    starts, margin = ends if row.first.is_custom_task else [start] * len(ends), 0.0
    unit = min(1, abs(row.metric("initial_loss") or 0)) if row.first.is_custom_task else 1
    if all(each.initial_loss_sums for each in starts):
        pairs = zip(ends, starts, strict=True)
        falls = [np.subtract(a.export_loss_sums, b.initial_loss_sums) for a, b in pairs]
        sums, counts = stack_seeds(falls, [end.tokens for end in ends])
        change = loss_gap([np.asarray(sums).mean(axis=0)], counts, 0.0).interval()
        margin = 0.0 if change.high is None else change.high - change.value
    return row.gain > max(_MIN_GAIN * unit, margin)


def _error(row: SummaryRow) -> tuple[float, float]:
    """Return how far a row is from dense: its gradient error, and then its KL."""
    error, kl = row.gradient_error, row.metric("kl")
    return error.value if error else math.inf, math.inf if kl is None else kl


def _is_lighter(row: SummaryRow, other: SummaryRow) -> bool:
    return row.peak_bytes * _SAME_MEMORY < other.peak_bytes


def _off_device_bytes(row: SummaryRow) -> float:
    return (row.metric("master_bytes") or 0.0) if row.first.master_location else 0.0


def _lightest(rows: Sequence[SummaryRow], count_masters: bool = False) -> SummaryRow:
    """Return the row with the least memory. Within 1% of that, the nearest to dense wins."""
    weight = count_masters * _OFF_DEVICE_WEIGHT
    costs = {row: row.peak_bytes + weight * _off_device_bytes(row) for row in rows}
    near = [row for row in rows if costs[row] <= _SAME_MEMORY * min(costs.values())]
    measured = all(row.gradient_error for row in near)
    return min(near, key=lambda row: (_error(row)[not measured :], row.peak_bytes))


def _why_loss_says_nothing(rows: Sequence[SummaryRow], leader: SummaryRow) -> str | None:
    ending = "so no configuration is recommended for its loss."
    if losses_are_meaningful(leader):
        return None
    if all(row.gain <= 0 for row in rows):
        return f"No run lowered the held-out loss, {ending} Try other learning rates with --lr."
    if leader.first.model.pretrained is False:
        return f"The weights are random, {ending}"
    more = "held-out batches" if leader.first.is_custom_task else "--eval-sequences"
    return (
        f"{leader.label} did not clearly lower the held-out loss, and nothing clearly beat it, "
        f"{ending} Try more --steps or {more}, or other learning rates with --lr."
    )


def _advice(choice: Choice, rows: Sequence[SummaryRow]) -> str:
    leader, winner, use = choice.leader, choice.winner, f"Use {choice.winner.label}"
    if winner is not leader:
        less = winner.peak_bytes < leader.peak_bytes
        how = "in less memory" if less else "and needs less in all, counting master weights"
        return f"{use}: it learns as well as {leader.label}, {how}."
    if choice.passed_over:
        return f"{use}: of those that learn best, it needs the least, counting master weights."
    if all(row is leader or row.outcome_over(leader) == "worse" for row in rows):
        return f"{use}: every other configuration ends with a higher loss."
    if any(_is_lighter(row, winner) for row in rows):
        return f"{use} if it fits: no leaner configuration is proven to learn equally well."
    return f"{use}: nothing else needs clearly less memory, or is shown to learn better."


def _certainty(choice: Choice, rival: SummaryRow) -> str:
    leader, winner, scale = choice.leader, choice.winner, choice.leader.reference or choice.leader
    sequences = len(winner.first.heldout.tokens)
    unit = held_out_unit(winner.first, plural=sequences != 1)
    return (
        f"On {counted(len(winner.best_runs), 'seed')} and {sequences} held-out {unit}, compared "
        f"with {rival.label}, it {_loss(winner, rival)}. To count as "
        f"equivalent, the whole interval must lie within {leader.equivalence_margin:.2g}, which is "
        f"{leader.tolerance * 100:g}% of the "
        f"{max(0.0, scale.gain):.2g} by which {scale.label} lowered its loss."
    )


def _alternatives(choice: Choice) -> list[str]:
    leader, winner, lighter, challenger, passed_over = choice
    sentences = []
    if challenger:
        sentences.append(f"{challenger.label} may be better: it {_loss(challenger, leader)}.")
    if passed_over and passed_over is not lighter:
        costs = _costs(passed_over, winner)
        sentences.append(f"{passed_over.label} learns equally well. It {costs}.")
    if lighter:
        sentences.append(
            f"If {format_size(winner.peak_bytes)} do not fit, {lighter.label} "
            f"{_costs(lighter, winner)}. Compared with {leader.label}, it {_loss(lighter, leader)}."
        )
    return sentences


def _ranking(rows: Sequence[SummaryRow], with_memory: bool = False) -> str:
    """Name the backends, nearest to dense first."""
    formats = [row for row in rows if row.label != REFERENCE and not row.first.baseline]
    by_kl = not all(row.gradient_error for row in formats)
    unmeasured = by_kl and any(row.metric("kl") is None for row in formats)
    if unmeasured or len(formats) < (1 if with_memory else 2):
        return ""
    formats.sort(key=lambda row: _error(row)[by_kl:])
    names = ", ".join(
        f"{row.label} ({_error(row)[by_kl]:.2g}{f', {format_size(row.peak_bytes)}' * with_memory})"
        for row in formats[:_MAX_RANKED]
    )
    rest = f", and {len(formats) - _MAX_RANKED} more" * (len(formats) > _MAX_RANKED)
    return f"By {'KL' if by_kl else 'gradient error'}, nearest to dense are {names}{rest}."


def _memory_range(rows: Sequence[SummaryRow]) -> str:
    """Compare the lightest row with one that needs no master weights, or else with the heaviest."""
    lightest = _lightest(rows)
    others = [row for row in rows if row is not lightest]
    plain = [row for row in others if not _off_device_bytes(row)]
    rival = (min if plain else max)(plain or others, key=lambda row: row.peak_bytes)
    peak = f"{lightest.label} peaks at {format_size(lightest.peak_bytes)}"
    costs = f"Compared with {rival.label}, it {_costs(lightest, rival)}."
    return f"{peak}, and nothing needs clearly less. {costs}"


def _costs(row: SummaryRow, other: SummaryRow) -> str:
    change = row.peak_bytes / other.peak_bytes - 1
    amount = f"{abs(change):.0%} {'more' if change > 0 else 'less'}"
    parts = [f"needs {'the same' if abs(change) < 0.005 else amount} memory"]
    extra = _off_device_bytes(row) - _off_device_bytes(other)
    if abs(extra) > _NOTABLE_MASTERS * row.peak_bytes:
        verb, holder = ("takes", row) if extra > 0 else ("does without", other)
        place = "host memory" if holder.first.master_location == "host" else "disk"
        parts.append(f"{verb} {format_size(abs(extra))} of {place} for master weights")
    parts += _speed(row, other)
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _speed(row: SummaryRow, other: SummaryRow) -> list[str]:
    ratio = row.speed_over(other)
    if row.first.emulated or other.first.emulated:
        return ["has no speed to compare, since a time here is emulated"]
    if ratio is None or ratio.low is None or ratio.high is None:
        return []
    bounds, is_wide = f"{ratio.low:.2f} to {ratio.high:.2f}", ratio.high > _WIDE_TIE * ratio.low
    if not ratio.covers(1):
        return [f"runs at {ratio.value:.2f} times the speed ({bounds})"]
    return ["ties on speed" + f", though only within {bounds} times" * is_wide]


def _loss(row: SummaryRow, other: SummaryRow) -> str:
    if (gap := row.loss_over(other)) is None:
        return "has no seed in common to compare losses on"
    bounds = "no interval" if gap.low is None else f"{gap.low:+.2g} to {gap.high:+.2g}"
    amount = f"{abs(gap.value):.2g} {'higher' if gap.value > 0 else 'lower'}"
    return f"ends {amount} in loss ({bounds}), which is {row.outcome_over(other)}"


def _next_step(
    row: SummaryRow, leader: SummaryRow, rows: Sequence[SummaryRow], folder: Path
) -> tuple[str, str]:
    """Say how many more seeds or sequences would decide a loss, and give the command for them."""
    gap, seeds = row.gap_over(leader), [record.seed for record in leader.best_runs]
    assert gap is not None
    records = [record for each in rows for record in each.records]
    if row.first.is_custom_task and gap.sequences == 1:
        text = f"To give {row.label} an interval, split the task's heldout into a dozen batches:"
        return text, repeat_command(records, row.tolerance)
    if gap.by_seed is None:
        count = max(gap.seeds, _SEEDS_TO_MEASURE)
        sequences = gap.sequences if gap.sequences > 1 else 12
        text = f"To give {row.label} an interval takes {_amount(gap, count, sequences)}."
        text += " Those need ten times as many distinct ones in the data." * (gap.sequences == 1)
    elif plan := _cheapest_plan(gap, row, leader):
        count, sequences = plan
        text = f"If the gap stays as it is, about {_amount(gap, *plan)} would decide {row.label}."
    else:
        count, sequences = gap.seeds + _SEEDS_TO_MEASURE, gap.sequences
        text = (
            f"At the noise seen so far, even {_MAX_SEEDS} seeds would not decide {row.label}; more "
            "--steps or a wider --tolerance could. That estimate is rough, and "
            f"{_amount(gap, count, sequences)} would check it."
        )
    unused = (seed for seed in itertools.count() if seed not in seeds)
    changes = {"seeds": [*seeds, *itertools.islice(unused, count - gap.seeds)]}
    text += " Add your --python to the command." * any(r.own_interpreter for r in records)
    if sequences == gap.sequences:
        again = repeat_command(records, row.tolerance, {**changes, "out": str(folder)})
        lead = "This command reuses the finished runs, unless qrotary-bench or a plug-in changed:"
        return f"{text} {lead}", again
    again = repeat_command(records, row.tolerance, {**changes, "eval_sequences": sequences})
    return f"{text} With other sequences, every run is repeated:", again


def _cheapest_plan(gap: LossGap, row: SummaryRow, leader: SummaryRow) -> tuple[int, int] | None:
    """Return the total seeds and sequences that would decide the gap with the fewest new runs."""
    sizes, most = [gap.sequences * 2**power for power in range(8)], _max_sequences(row)
    plans = [
        (seeds - gap.seeds * (sequences == gap.sequences), sequences, seeds)
        for sequences in {max(gap.sequences, min(size, most)) for size in sizes}
        for seeds in range(gap.seeds, max(gap.seeds, _MAX_SEEDS) + 1)
    ]
    for _, sequences, seeds in sorted(plans):
        interval = gap.with_more(seeds, sequences).interval(row.comparisons)
        if outcome(interval, leader.equivalence_margin) != "undecided":
            return seeds, sequences
    return None


def _max_sequences(row: SummaryRow) -> int:
    """Return how many can be held out: a tenth of the data. --eval-data's size is not recorded."""
    counts, settings = row.first.data.sequences, row.first.settings
    if row.first.is_custom_task:  # No option gives it more.
        return 0
    if counts["heldout"] < settings["eval_sequences"]:
        return counts["heldout"]
    tenth = sum(counts.values()) // 10
    return _MAX_SEQUENCES if settings["eval_data"] else min(_MAX_SEQUENCES, tenth)


def _amount(gap: LossGap, seeds: int, sequences: int) -> str:
    parts = [counted(seeds - gap.seeds, "more seed")] * (seeds > gap.seeds)
    return " and ".join(parts + [f"{sequences} held-out sequences"] * (sequences > gap.sequences))


def list_warnings(rows: Sequence[SummaryRow]) -> list[str]:
    """Return the caveats that can change the conclusion."""
    if not (good := [row for row in rows if not row.failure]):
        return []
    record, notes = good[0].first, []
    if record.model.pretrained is False:
        notes.append("The weights are random, so these losses say little about a pretrained model.")
    elif record.model.byte_tokens:
        notes.append("The model's folder has no tokenizer, so the text was read as bytes.")
    notes += task_warnings(record)
    if record.model.parameters < _TOY_PARAMETERS:
        notes.append("This is a toy model: its times are mostly overhead, and do not carry over.")
    if failed := [row.label for row in rows if row.failure]:
        notes.append(f"The verdict leaves out what did not finish: {', '.join(failed)}.")
    if slowed := [row.label for row in good if row.emulation_set_steps]:
        notes.append(
            f"The verdict leaves out {', '.join(slowed)}: under --time-budget an emulated time "
            "set the number of steps. Give --steps instead."
        )
    for row in good:
        if mismatch := row.timing_mismatch(good[0]):
            notes.append(
                f"Of {good[0].label} and {row.label}, {mismatch}, so neither their times nor "
                "losses under --time-budget are compared. Repeat the comparison in another --out"
                f"{', with --no-compile' * (row.compile_failed or good[0].compile_failed)}."
            )
    if outdated := [row.label for row in good if any(run.outdated for run in row.best_runs)]:
        notes.append(f"The code of {', '.join(outdated)} has changed since it ran.")
    if len(record.heldout.tokens) == 1:
        notes.append(f"Losses have no interval: only one {held_out_unit(record)} is held out.")
    elif len(good) > 1 and any(len(r.best_runs) == 1 and r.noise_ratio is None for r in good):
        notes.append("Losses have no interval: training noise was not measured. Add --seeds 0,1,2.")
    if len({row.hardware for row in good}) > 1:
        notes.append("The runs are from different hardware, across which times are not compared.")
    if len({run.code.get("ours") for row in good for run in row.best_runs}) > 1:
        notes.append("The runs were made by different versions of qrotary-bench.")
    if any(row.first.baseline for row in good) and len(record.settings["lr"]) < 2:
        notes.append("The learning rate was not swept, and can change the winner: try --lr a,b,c.")
    for row in good:
        tried = sorted({run.lr for run in row.records})
        if len(tried) > 2 and row.first.lr in (tried[0], tried[-1]):
            notes.append(f"The best learning rate for {row.label} is at the edge of the sweep.")
    return notes


def interval_notes(rows: Sequence[SummaryRow]) -> list[str]:
    """Say what the intervals cover."""
    if not (good := [row for row in rows if not row.failure]):
        return []
    row, notes = good[0], []
    seeds, sequences = min(len(r.best_runs) for r in good), len(row.first.heldout.tokens)
    if sequences > 1 and (seeds > 1 or row.noise_ratio):
        noise = f"{seeds} seeds" if seeds > 1 else "training noise, from a noise-floor run,"
        joint = f", and hold for all {row.comparisons} comparisons at once" * (row.comparisons > 1)
        held_out = f"{sequences} held-out {held_out_unit(row.first, plural=True)}"
        notes.append(f"The 95% loss intervals cover {noise} and {held_out}{joint}.")
    for row in {row.hardware: row for row in good}.values():
        others = [r for r in good if r is not row and r.hardware == row.hardware and r.speeds]
        if row.drift is None:
            notes.append("Speeds have no interval: raise --timing-runs to measure the drift.")
        elif others and all(map(row.interleaved_with, others)):
            notes.append(
                "The runs' steps were interleaved, so the 95% speed intervals are for comparing "
                f"them with each other. The machine's speed varied by {row.drift.deviation:.0%}."
            )
        else:
            noisy = "This machine is noisy. " * (row.drift.deviation > _NOISY_DEVIATION)
            notes.append(
                f"{noisy}The 95% speed intervals of runs that were timed separately cover the "
                f"machine's drift, measured at {row.drift.deviation:.1%}."
            )
    return notes
