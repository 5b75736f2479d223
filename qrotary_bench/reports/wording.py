"""The verdict in words."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from qrotary_bench.reports.columns import held_out_unit
from qrotary_bench.reports.records import REFERENCE, is_own_task, masters_place
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.tables import loss_decimals
from qrotary_bench.reports.verdict import (
    Choice,
    bend,
    choose,
    export_loss,
    is_lighter,
    lightest_of,
    loss_counts,
    memory,
    off_device,
    to_decide,
)
from qrotary_bench.units import size

_WIDE = 1.5  # A tie whose interval spans more than this says little.
_MOST_RANKED = 5
_MUCH = 0.1  # Of the peak: masters that differ by less go unmentioned.


class Verdict(NamedTuple):
    advice: str
    cost: str = ""
    certainty: str = ""
    alternatives: str = ""
    next_step: str = ""
    command: str = ""


def verdict(rows: Sequence[SummaryRow], folder: Path) -> Verdict:
    good = [row for row in rows if not row.failure and not row.steps_by_emulation]
    left_out = any(row.steps_by_emulation for row in rows if not row.failure)
    state = "can be judged" if left_out else "finished"
    if not good:
        return Verdict(f"No run {state}, so there is no verdict.")
    if len(good) == 1:
        (row,) = good
        form = f".{loss_decimals(row.metric('initial_loss'))}f"
        change = f"{row.metric('initial_loss'):{form}} to {export_loss(row):{form}}"
        return Verdict(
            f"Only {row.label} {state}: held-out loss went from {change} in {size(memory(row))}."
        )
    choice = choose(good)
    if reason := _why_loss_says_nothing(good, choice.leader):
        return Verdict(reason, _memory_range(good), alternatives=_ranking(good, with_memory=True))
    leader, _, lighter, challenger, _ = choice
    undecided = [row for row in good if row.outcome_over(leader) == "undecided"]
    open_row = next((row for row in (challenger, lighter, *undecided) if row in undecided), None)
    close = [row for row in good if row is leader or row.outcome_over(leader) != "worse"]
    alternatives = [*_alternatives(choice), _ranking(close) if undecided else ""]
    return Verdict(
        _advice(choice, good),
        _cost(choice, good),
        _certainty(choice, good),
        " ".join(filter(None, alternatives)),
        *(to_decide(open_row, leader, rows, folder) if open_row else ()),
    )


def _why_loss_says_nothing(rows: Sequence[SummaryRow], leader: SummaryRow) -> str | None:
    ending = "so no row is recommended for its loss."
    if loss_counts(leader):
        return None
    if all(row.gain <= 0 for row in rows):
        return f"No run lowered the held-out loss, {ending} Try other rates with --lr."
    if leader.chosen[0]["model"]["pretrained"] is False:
        return f"The weights are random, {ending}"
    more = "held-out batches" if is_own_task(leader.chosen[0]) else "--eval-sequences"
    return (
        f"{leader.label} did not clearly lower the held-out loss, and no row clearly beat it, "
        f"{ending} Try more --steps or {more}, or other rates with --lr."
    )


def _advice(choice: Choice, rows: Sequence[SummaryRow]) -> str:
    leader, winner = choice.leader, choice.winner
    if winner is not leader:
        less = memory(winner) < memory(leader)
        how = "in less memory" if less else "and needs less in all, counting masters"
        return f"Use {winner.label}: it learns as well as {leader.label}, {how}."
    if choice.passed_over:
        return (
            f"Use {winner.label}: of those that learn best, it needs the least, counting masters."
        )
    if all(row is leader or row.outcome_over(leader) == "worse" for row in rows):
        return f"Use {winner.label}: every other row ends with a higher loss."
    if any(is_lighter(row, winner) for row in rows):
        return f"Use {winner.label} if it fits: no row that needs less is shown to learn as well."
    return f"Use {winner.label}: no row needs clearly less memory, or is shown to learn better."


def _rival(choice: Choice, rows: Sequence[SummaryRow]) -> SummaryRow:
    if choice.winner is not choice.leader:
        return choice.leader
    others = [row for row in rows if row is not choice.winner]
    return min(others, key=lambda row: (row.label != REFERENCE, export_loss(row)))


def _cost(choice: Choice, rows: Sequence[SummaryRow]) -> str:
    winner, rival = choice.winner, _rival(choice, rows)
    return f"It peaks at {size(memory(winner))}. Beside {rival.label} it {_costs(winner, rival)}."


def _certainty(choice: Choice, rows: Sequence[SummaryRow]) -> str:
    leader, winner, rival = choice.leader, choice.winner, _rival(choice, rows)
    seeds, sequences = len(winner.chosen), len(winner.chosen[0]["heldout"]["tokens"])
    scale = leader.reference or leader
    unit = held_out_unit(winner.chosen[0], plural=sequences != 1)
    basis = f"{_counted(seeds, 'seed')} and {sequences} held-out {unit}"
    return (
        f"On {basis}, beside {rival.label}, it {_loss(winner, rival)}. Losses within "
        f"{leader.allowance:.2g} count as equivalent: {leader.tolerance * 100:g}% of the "
        f"{max(0.0, scale.gain):.2g} that {scale.label} gained."
    )


def _alternatives(choice: Choice) -> list[str]:
    leader, winner, lighter, challenger, passed_over = choice
    found = []
    if challenger:
        found.append(f"{challenger.label} may be better: it {_loss(challenger, leader)}.")
    if passed_over and passed_over is not lighter:
        found.append(f"{passed_over.label} learns as well. It {_costs(passed_over, winner)}.")
    if lighter:
        found.append(
            f"If {size(memory(winner))} do not fit, {lighter.label} {_costs(lighter, winner)}. "
            f"Beside {leader.label} it {_loss(lighter, leader)}."
        )
    return found


def _ranking(rows: Sequence[SummaryRow], with_memory: bool = False) -> str:
    """The formats, nearest to dense first."""
    formats = [r for r in rows if r.label != REFERENCE and not r.chosen[0]["baseline"]]
    if len(formats) < (1 if with_memory else 2):
        return ""
    by_kl = not all(row.gradient_error for row in formats)
    if by_kl and any(row.metric("kl") is None for row in formats):
        return ""
    formats.sort(key=lambda row: bend(row)[by_kl:])
    named = [
        f"{row.label} ({bend(row)[by_kl]:.2g}{f', {size(memory(row))}' * with_memory})"
        for row in formats[:_MOST_RANKED]
    ]
    rest = f", and {len(formats) - len(named)} more" * (len(formats) > len(named))
    return (
        f"By {'KL' if by_kl else 'gradient error'}, nearest to dense are {', '.join(named)}{rest}."
    )


def _memory_range(rows: Sequence[SummaryRow]) -> str:
    """The lightest row, and beside it a baseline that needs no masters."""
    lightest = lightest_of(rows, weighed=False)
    plain = [row for row in rows if row is not lightest and not off_device(row)]
    rival = (
        min(plain, key=memory) if plain else max(rows, key=lambda r: (r is not lightest, memory(r)))
    )
    return (
        f"{lightest.label} peaks at {size(memory(lightest))}, and no row needs clearly less. "
        f"Beside {rival.label} it {_costs(lightest, rival)}."
    )


def _costs(row: SummaryRow, other: SummaryRow) -> str:
    change = memory(row) / memory(other) - 1
    amount = f"{abs(change):.0%} {'more' if change > 0 else 'less'}"
    parts = [f"needs {'the same' if abs(change) < 0.005 else amount} memory"]
    extra = off_device(row) - off_device(other)
    if abs(extra) > _MUCH * memory(row):
        holder = row if extra > 0 else other
        place = "host memory" if masters_place(holder.chosen[0]) == "host" else "disk"
        parts.append(
            f"{'takes' if extra > 0 else 'saves'} {size(abs(extra))} of {place} for masters"
        )
    parts += _speed(row, other)
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _speed(row: SummaryRow, other: SummaryRow) -> list[str]:
    ratio = row.speed_over(other)
    if row.emulated or other.emulated:
        return ["has no speed to compare, since a time here is emulated"]
    if ratio is None or ratio.low is None or ratio.high is None:
        return []
    bounds = f"{ratio.low:.2f} to {ratio.high:.2f}"
    if not ratio.covers(1):
        return [f"runs at {ratio.value:.2f} times the speed ({bounds})"]
    return [
        "ties on speed" + f", though only within {bounds} times" * (ratio.high > _WIDE * ratio.low)
    ]


def _loss(row: SummaryRow, other: SummaryRow) -> str:
    gap = row.loss_over(other)
    if gap is None:
        return "has no seed in common to compare losses on"
    bounds = "no interval" if gap.low is None else f"{gap.low:+.2g} to {gap.high:+.2g}"
    side = "higher" if gap.value > 0 else "lower"
    return (
        f"ends {abs(gap.value):.2g} {side} in loss ({bounds}), which is {row.outcome_over(other)}"
    )


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"
