"""What limits a report's verdict, and what its intervals cover."""

from collections.abc import Sequence

from qrotary_bench.files import BUILT_IN_EXAMPLES
from qrotary_bench.reports.columns import counted, held_out_unit, task_warnings
from qrotary_bench.reports.rows import SummaryRow

_NOISY_DEVIATION = 0.05
_TOY_PARAMETERS = 20_000_000


def list_warnings(rows: Sequence[SummaryRow]) -> list[str]:
    """Return the caveats that can change the conclusion."""
    if not (good := [row for row in rows if not row.failure]):
        return []
    record, notes = good[0].first, []
    if record.model.pretrained is False:
        notes.append("The weights are random, so these losses say little about a pretrained model.")
    elif record.model.byte_tokens:
        notes.append("The model's folder has no tokenizer, so the text was read as bytes.")
    if record.data.source == BUILT_IN_EXAMPLES:
        notes.append(
            "The built-in examples are short, and much of their gain is the answers' layout. "
            "Memory, speed and loss will differ on your task, so compare again with your --data."
        )
    notes += task_warnings(record)
    if record.model.parameters < _TOY_PARAMETERS:
        notes.append("This is a toy model: its times are mostly overhead, and do not carry over.")
    if failed := [row.label for row in rows if row.failure]:
        notes.append(f"The verdict leaves out what did not finish: {', '.join(failed)}.")
    if stopped := [f"{counted(r.unfinished, 'run')} of {r.label}" for r in good if r.unfinished]:
        notes.append(f"Runs that were interrupted are left out: {', '.join(stopped)}.")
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
        elif row.jobs != good[0].jobs:
            notes.append(
                f"{good[0].label} and {row.label} shared only some Slurm jobs. Compare their times "
                "by the speed ratio, which uses those alone, and not by their own speeds."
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
    return notes + _sweep_warnings(good)


def _sweep_warnings(rows: Sequence[SummaryRow]) -> list[str]:
    """Name the rows whose learning rate may not be the best one."""
    partial, apart = dict[str, None](), dict[str, None]()
    for row in (row for row in rows if row.sweep):
        seed, settings = row.sweep[0].seed, row.first.settings
        # A baseline may sweep other learning rates than --lr's.
        planned = min(2, len(settings["lr"])) if row.first.baseline else len(settings["lr"])
        tried = {run.lr for run in row.records if run.seed == seed}
        if seed == settings["seeds"][0] and len(tried) < planned:
            partial[row.label] = None
        if settings["time_budget"] and len({run.job for run in row.sweep}) > 1:
            apart[row.label] = None
    return [
        f"The sweep of {', '.join(partial)} is unfinished, or split over kinds of hardware, so "
        "the learning rate in its row may not be the best."
    ] * bool(partial) + [
        f"The sweep of {', '.join(apart)} ran in several Slurm jobs, so under --time-budget a "
        "faster machine may have chosen the learning rate."
    ] * bool(apart)


def interval_notes(rows: Sequence[SummaryRow]) -> list[str]:
    """Say what the intervals cover."""
    if not (good := [row for row in rows if not row.failure]):
        return []
    row, notes = good[0], []
    seeds, sequences = min(len(r.best_runs) for r in good), len(row.first.heldout.tokens)
    if sequences > 1 and (seeds > 1 or row.noise_ratio):
        noise = f"{seeds} seeds" if seeds > 1 else "training noise, from a noise-floor run,"
        each = "both" if row.comparisons == 2 else f"all {row.comparisons}"
        joint = f", and hold for {each} comparisons at once" * (row.comparisons > 1)
        held_out = f"{sequences} held-out {held_out_unit(row.first, plural=True)}"
        notes.append(f"The 95% loss intervals cover {noise} and {held_out}{joint}.")
    counts = {r.label: r.compared_sequences or 0 for r in good}
    if more := {label: count for label, count in counts.items() if count > sequences}:
        notes.append(
            f"The loss of {', '.join(more)} was compared on {max(more.values())} sequences, since "
            f"the first {sequences} did not decide it. Every interval allows for that second try."
        )
    undecided = [r for r in good if r.reference and r.outcome_over(r.reference) == "undecided"]
    missed = [r.label for r in undecided if r.compared_sequences == sequences]
    if missed and row.first.data.sequences.get("extra"):
        notes.append(
            f"The sequences in reserve were not used for {', '.join(missed)}: a run was stopped "
            "before it evaluated them, or seemed decided when it trained."
        )
    for row in {row.hardware: row for row in good}.values():
        others = [r for r in good if r is not row and r.hardware == row.hardware and r.speeds]
        if row.drift is None:
            notes.append("Speeds have no interval: raise --timing-runs to measure the drift.")
        elif others and all(r.jobs == row.jobs and row.interleaved_with(r) for r in others):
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
