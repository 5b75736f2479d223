"""What a reader must know before believing the numbers."""

from collections.abc import Sequence

from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.tasks.figures import held_out_unit, task_warnings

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
