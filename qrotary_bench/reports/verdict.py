"""The verdict: what to use, what it costs, and how sure that is.

Speed is a cost that the verdict states, and never decides it.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from qrotary_bench.reports.columns import counted, held_out_unit
from qrotary_bench.reports.commands import next_step, train_command
from qrotary_bench.reports.records import REFERENCE
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.tables import loss_decimals
from qrotary_bench.units import format_size

_OFF_DEVICE_WEIGHT = 0.25  # What a byte of host memory or disk counts for, in device bytes.
_SAME_MEMORY = 1.01
_REAL_SAVING = 0.05  # A fallback must lower the peak by at least this share.
_MIN_SHARE_OF_GAIN = 0.25  # What learns less is no alternative for those who lack memory.
_WIDE_TIE = 1.5  # A tie in speed whose interval spans more than this factor says little.
_MAX_RANKED = 5
_NOTABLE_MASTERS = 0.1  # Master weights that differ by less than this share of the peak go unsaid.


class Verdict(NamedTuple):
    """Three lines about one configuration, how to train with it, and then what else to know."""

    advice: str
    cost: str = ""
    certainty: str = ""
    train_step: str = ""
    train_command: str = ""
    alternatives: str = ""
    next_step: str = ""
    next_command: str = ""


class Choice(NamedTuple):
    leader: SummaryRow  # What the others' losses are judged against.
    winner: SummaryRow
    fallback: SummaryRow | None  # For those whom the winner does not fit.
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
    leader, winner, fallback, challenger, passed_over = choice = choose(good)
    if reason := _why_loss_says_nothing(good, leader):
        return Verdict(reason, _memory_range(good), alternatives=_ranking(good, with_memory=True))
    undecided = [row for row in good if row.outcome_over(leader) == "undecided"]
    # The reference, or what stands in for it, is no recommendation while a rival is undecided.
    is_open = winner is leader is _nearest_to_dense(good) and not passed_over
    of_interest = (challenger, fallback, *undecided * is_open)
    open_row = next((row for row in of_interest if row in undecided), None)
    subject = open_row if open_row and is_open else winner
    base = leader.reference or leader
    rivals = [base] if subject is not base else [row for row in good if row is not subject]
    rival = min(rivals, key=lambda row: row.export_loss)
    alternatives = _alternatives(choice, subject, base)
    if open_row:
        alternatives.append(_ranking([row for row in good if row.outcome_over(leader) != "worse"]))
    # Under a time budget, more runs with the same mismatch in timing would decide nothing.
    budget = leader.first.settings["time_budget"]
    if open_row and budget and open_row.timing_mismatch(leader):
        open_row = None
    return Verdict(
        _advice(choice, subject, base, good),
        _cost(subject, rival),
        _certainty(subject, rival, leader),
        *_train_step(subject, is_decided=subject is winner),
        " ".join(filter(None, alternatives)),
        *(next_step(open_row, leader, rows, folder) if open_row else ()),
    )


def choose(rows: Sequence[SummaryRow]) -> Choice:
    """Pick the row with the least memory among those that are shown to match the best loss."""
    leader = _nearest_to_dense(rows)
    for row in sorted(rows, key=lambda row: row.export_loss, reverse=True):
        if row.outcome_over(leader) == "better":
            leader = row
    outcomes = {row: "equivalent" if row is leader else row.outcome_over(leader) for row in rows}
    matching = [row for row in rows if outcomes[row] == "equivalent"]
    winner, smallest = _lightest(matching, count_masters=True), _lightest(matching)
    enough = leader.export_loss + (1 - _MIN_SHARE_OF_GAIN) * leader.gain
    limit = (1 - _REAL_SAVING) * winner.peak_bytes
    leaner = [row for row in rows if row.peak_bytes <= limit and row.export_loss < enough]
    # An undecided loss is mostly noise, and the gradient error is not.
    close = [row for row in leaner if outcomes[row] != "worse"]
    fallback = min(close, key=lambda row: (*_error(row), row.peak_bytes), default=None)
    fallback = fallback or min(leaner, key=lambda row: row.export_loss, default=None)
    best = min(rows, key=lambda row: row.export_loss)
    ahead = best.export_loss < leader.export_loss - leader.equivalence_margin
    challenger = best if ahead and outcomes[best] == "undecided" else None
    passed_over = smallest if _is_lighter(smallest, winner) else None
    return Choice(leader, winner, fallback, challenger, passed_over)


def losses_are_meaningful(leader: SummaryRow) -> bool:
    """Return whether the losses say anything about fine-tuning a pretrained model."""
    return leader.first.model.pretrained is not False and leader.clear_gain is not None


def _nearest_to_dense(rows: Sequence[SummaryRow]) -> SummaryRow:
    return min(rows, key=lambda row: (row.label != REFERENCE, row.first.baseline, _error(row)))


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


def _advice(
    choice: Choice, subject: SummaryRow, base: SummaryRow, rows: Sequence[SummaryRow]
) -> str:
    leader, winner, use = choice.leader, choice.winner, f"Use {choice.winner.label}"
    result = f"{_loss(subject, base)}, in {_memory(subject, base)}"
    if subject is not winner:
        return f"Undecided: {subject.label} {result}."
    if winner is not base:
        by_masters = winner.peak_bytes >= base.peak_bytes and leader is base
        by_masters &= _off_device_bytes(winner) < _off_device_bytes(base)
        return f"{use}: it {result}{' but less in all, counting master weights' * by_masters}."
    if choice.passed_over:
        return f"{use}: of those that learn best, it needs the least, counting master weights."
    if all(row is leader or row.outcome_over(leader) == "worse" for row in rows):
        return f"{use}: every other configuration learns less."
    return f"{use}: nothing that learns as well needs clearly less memory."


def _cost(row: SummaryRow, other: SummaryRow) -> str:
    parts = [f"peaks at {format_size(row.peak_bytes)}", *_masters(row, other), *_speed(row, other)]
    return f"It {_join(parts)}."


def _certainty(row: SummaryRow, rival: SummaryRow, leader: SummaryRow) -> str:
    """Say what the comparison with the leader rests on. For the leader, take its closest rival."""
    judged, against = row, rival if row is leader else leader
    if row is leader and row.reference in (row, None):
        judged, against = rival, row
    if (gap := judged.gap_over(against)) is None:
        return f"{judged.label} has no seed in common with {against.label} to compare losses on."
    unit = held_out_unit(row.first, plural=gap.sequences != 1)
    basis = f"{counted(gap.seeds, 'seed')} and {gap.sequences} held-out {unit}"
    if gap.interval().low is None:
        return f"That has no interval, as it rests on only {basis}."
    who, tolerance = "It" if judged is row else judged.label, f"{leader.tolerance * 100:g}%"
    findings = {
        "equivalent": f"{who} is equivalent to {against.label}, within {tolerance} of the gain",
        "undecided": f"{who} may match {against.label}, or differ by over {tolerance} of the gain",
    }
    outcome = str(judged.outcome_over(against))
    finding = findings.get(outcome, f"{who} is {outcome} than {against.label}")
    return f"{finding} (95% confidence, on {basis})."


def _train_step(row: SummaryRow, is_decided: bool) -> tuple[str, str]:
    if command := train_command(row):
        data = "" if row.first.settings["data"] else ", add your --data to this"
        python = "train has no --python, so another engine may run it. " * row.first.own_interpreter
        return f"{python}To fine-tune with it{' all the same' * (not is_decided)}{data}:", command
    return f"train does not run {row.label}, which is a baseline." * row.first.baseline, ""


def _alternatives(choice: Choice, subject: SummaryRow, base: SummaryRow) -> list[str]:
    leader, winner, fallback, challenger, passed_over = choice
    sentences = []
    if challenger and challenger is not subject:
        sentences.append(f"{challenger.label} may be better: it {_loss(challenger, base)}.")
    if passed_over and passed_over is not fallback:
        costs = _costs(passed_over, winner)
        sentences.append(f"{passed_over.label} learns equally well. It {costs}.")
    if fallback and fallback is not subject:
        loss = "" if fallback is base else f" It {_loss(fallback, base)}."
        outcome = fallback.outcome_over(leader) or "not compared"
        sentences.append(
            f"If {format_size(winner.peak_bytes)} do not fit, {fallback.label} "
            f"{_costs(fallback, winner)}.{loss} Against {leader.label}, that is {outcome}."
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
    return _join([f"needs {_memory(row, other)}", *_masters(row, other), *_speed(row, other)])


def _join(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _memory(row: SummaryRow, other: SummaryRow) -> str:
    change = row.peak_bytes / other.peak_bytes - 1
    amount = f"{abs(change):.0%} {'more' if change > 0 else 'less'}"
    return f"{'the same' if abs(change) < 0.005 else amount} memory"


def _masters(row: SummaryRow, other: SummaryRow) -> list[str]:
    extra = _off_device_bytes(row) - _off_device_bytes(other)
    if abs(extra) <= _NOTABLE_MASTERS * row.peak_bytes:
        return []
    holder = row if extra > 0 else other
    place = "host memory" if holder.first.master_location == "host" else "disk"
    masters = f"{format_size(abs(extra))} of {place} for master weights"
    if extra < 0:
        return [f"does without {other.label}'s {masters}"]
    return [f"takes {'another ' * bool(_off_device_bytes(other))}{masters}"]


def _speed(row: SummaryRow, other: SummaryRow) -> list[str]:
    ratio = row.speed_over(other)
    if row.first.emulated or other.first.emulated:
        return ["has no speed to compare, since a time here is emulated"]
    if ratio is None or ratio.low is None or ratio.high is None:
        return []
    bounds, is_wide = f"{ratio.low:.2f} to {ratio.high:.2f}", ratio.high > _WIDE_TIE * ratio.low
    if not ratio.covers(1):
        return [f"runs at {bounds} times {other.label}'s speed"]
    return [f"ties with {other.label} on speed" + f", though only within {bounds} times" * is_wide]


def _loss(row: SummaryRow, other: SummaryRow) -> str:
    if (gap := row.loss_over(other)) is None:
        return f"has no seed in common with {other.label}"
    if kept := row.gain_kept_of(other):
        share = (
            f"about {kept.value:.0%}" if kept.low is None else f"{kept.low:.1%} to {kept.high:.1%}"
        )
        return f"keeps {share} of {other.label}'s gain"
    bounds = "no interval" if gap.low is None else f"{gap.low:+.2g} to {gap.high:+.2g}"
    amount = f"{abs(gap.value):.2g} {'higher' if gap.value > 0 else 'lower'}"
    return f"ends {amount} in loss than {other.label} ({bounds})"
