"""What the numbers say, in words, and what a reader must know before believing them."""

import math
from collections.abc import Sequence

from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.units import size

NOISY_DEVIATION = 0.05
_TOY_PARAMETERS = 20_000_000
_WIDE = 1.5  # A tie whose interval spans more than this says little.


def verdict(rows: Sequence[SummaryRow]) -> str:
    """Of the rows that tie with the lowest loss, the one with the least memory wins."""
    good = [row for row in rows if not row.failure]
    if not good:
        return "No run finished, so there is no verdict."
    best = min(good, key=lambda row: _figure(row, "export_loss"))
    start = min(_figure(row, "initial_loss") for row in good)
    if len(good) == 1:
        return (
            f"Only {best.label} finished: held-out loss went from {start:.3f} to "
            f"{_figure(best, 'export_loss'):.3f} in {size(_memory(best))}."
        )
    if _figure(best, "export_loss") >= start:
        return (
            "No run lowered the held-out loss, so there is no verdict. Try other rates with --lr."
        )
    tied = [row for row in good if row is best or ((gap := row.loss_over(best)) and gap.covers(0))]
    winner, lightest = _lightest(tied), _lightest(good)
    if winner is best:
        others = [row for row in good if row is not best]
        rival = min(others, key=lambda row: _figure(row, "export_loss"))
        text = f"Use {winner.label}: it has the lowest loss, and beside {rival.label}"
    else:
        rival, text = best, f"Use {winner.label}: beside {best.label}, which has the lowest loss,"
    text += f" it {_against(winner, rival)}."
    if _memory(lightest) < 0.99 * _memory(winner):
        need = size(_memory(winner))
        text += f" If its {need} do not fit, {lightest.label} {_against(lightest, winner)}."
    return text + (" This rests on one seed." if len(winner.chosen) == 1 else "")


def caveats(rows: Sequence[SummaryRow]) -> list[str]:
    good = [row for row in rows if not row.failure]
    if not good:
        return []
    record, found = good[0].chosen[0], []
    seeds, sequences = min(len(row.chosen) for row in good), len(record["heldout"]["tokens"])
    if sequences == 1:
        found.append("Losses have no interval: only one sequence is held out.")
    elif seeds == 1:
        found.append(
            f"The 95% loss intervals cover the choice of {sequences} held-out sequences. With one "
            "seed they omit training noise: add --seeds 0,1,2."
        )
    else:
        found.append(
            f"The 95% loss intervals cover {seeds} seeds and {sequences} held-out sequences."
        )
    for row in {row.hardware: row for row in good}.values():
        if row.drift is None:
            found.append("Speeds have no interval: raise --timing-runs to measure the drift.")
        else:
            noisy = "This machine is noisy. " if row.drift.deviation > NOISY_DEVIATION else ""
            found.append(
                f"{noisy}The 95% speed intervals cover the drift between processes, measured at "
                f"{row.drift.deviation:.1%}."
            )
    if len({row.hardware for row in good}) > 1:
        found.append("The runs are from different hardware, across which times are not compared.")
    if record["model"]["parameters"] < _TOY_PARAMETERS:
        found.append("This is a toy model: its times are mostly overhead, and do not carry over.")
    if not record["model"]["pretrained"]:
        found.append("The weights are random, so these losses say little about a pretrained model.")
    elif record["model"].get("byte_tokens"):
        found.append("The model's folder has no tokenizer, so the text was read as bytes.")
    if any(row.chosen[0]["baseline"] for row in good) and len(record["settings"]["lr"]) < 2:
        found.append("The rates were not swept, which can decide between methods: try --lr a,b,c.")
    for row in good:
        tried = sorted({run["lr"] for run in row.records})
        if len(tried) > 2 and row.chosen[0]["lr"] in (tried[0], tried[-1]):
            found.append(f"The best rate for {row.label} is at the edge of the sweep.")
    return found


def _lightest(rows: Sequence[SummaryRow]) -> SummaryRow:
    """Within 1% memory decides nothing, so there the format nearest to the dense model wins."""
    least = min(map(_memory, rows))
    near = [row for row in rows if _memory(row) <= 1.01 * least]
    return min(near, key=lambda row: (_figure(row, "kl"), _memory(row)))


def _against(row: SummaryRow, other: SummaryRow) -> str:
    change = _memory(row) / _memory(other) - 1
    memory = f"needs {abs(change):.0%} {'more' if change > 0 else 'less'} memory"
    parts = ["needs the same memory" if abs(change) < 0.005 else memory]
    if gap := row.loss_over(other):
        amount = f"ends {abs(gap.value):.2g} {'higher' if gap.value > 0 else 'lower'} in loss"
        parts.append("ties on loss" if gap.covers(0) else amount)
    if (ratio := row.speed_over(other)) and ratio.low is not None:
        tie = "ties on speed"
        if ratio.high and ratio.high > _WIDE * ratio.low:
            tie += f", though only within {ratio.low:.2f} to {ratio.high:.2f} times"
        parts.append(tie if ratio.covers(1) else f"runs at {ratio.value:.2f} times the speed")
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _figure(row: SummaryRow, name: str) -> float:
    value = row.metric(name)
    return math.inf if value is None else value


def _memory(row: SummaryRow) -> float:
    return _figure(row, "peak_device_bytes")
