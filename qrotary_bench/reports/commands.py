"""The commands that a report prints: to repeat its runs, to decide more, and to fine-tune."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qrotary_bench.options import format_flags
from qrotary_bench.reports import columns
from qrotary_bench.reports.columns import counted
from qrotary_bench.reports.intervals import LossGap
from qrotary_bench.reports.records import TOLERANCE, RunRecord
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.units import printable

# Defaults that hold for every model and machine. A command is easier to read without them.
_DEFAULTS = [
    *[("loss_on", "answers"), ("engine", "auto"), ("grad_accum", 1), ("optimizer", "adamw")],
    *[("order", "shuffled"), ("churn", 1.0), ("master", "auto"), ("embeddings", "dense")],
    *[("active_precision", "full"), ("batch_size", 2), ("eval_sequences", 12)],
]
_TRAIN_DEFAULTS = [*_DEFAULTS, ("adapter_rank", 16), ("clip", 1.0)]
# What only sizes a comparison. `train` has its own length, and decides by that whether to compile.
_NOT_FOR_TRAIN = ("steps", "time_budget", "seeds", "eval_sequences", "no_compile")
_MAX_SEEDS, _MAX_SEQUENCES, _SEEDS_TO_MEASURE = 10, 400, 3
_LENGTHS, _LONGER_RUN_FACTOR = ("steps", "time_budget"), 4


def repeat_command(
    records: Sequence[RunRecord], tolerance: float, changes: Mapping[str, Any] | None = None
) -> str:
    """Return a command that repeats these runs, with any `changes` to its options."""
    first, values = records[0], records[0].repeat_options()
    for name, is_baseline in (("backends", False), ("baselines", True)):
        pairs = dict.fromkeys((r.label, r.spec) for r in records if r.baseline == is_baseline)
        values[name] = [spec for _, spec in pairs]
    values.update(no_reference="dense" not in values["backends"], backends=values["backends"] or "")
    values.update(seeds=list(dict.fromkeys(r.seed for r in records)), revision=first.model.commit)
    values.update(columns.check_options(first), forgetting="forgetting" in first.checks)
    if first.interval_given is False:  # It follows from the length again.
        values["interval"] = None
    values["tolerance"] = None if tolerance == TOLERANCE else tolerance
    values = {k: v for k, v in {**values, **(changes or {})}.items() if (k, v) not in _DEFAULTS}
    task = str(values.get("task"))
    if task.startswith("__main__:") or "<" in task:  # A command line cannot name that function.
        given = [(k, v) for k, v in values.items() if k != "task" and format_flags({k: v})]
        arguments = ", ".join(f"{name}={value!r}" for name, value in given)
        name = re.split("[:.]", task)[-1]
        return printable(f"qr.compare(task={name if name.isidentifier() else '...'}, {arguments})")
    return printable(" ".join(["qrotary-bench compare", *format_flags(values)]))


def train_command(row: SummaryRow) -> str | None:
    """Return the command that fine-tunes as this row did, or None if `train` cannot."""
    run = row.first
    if run.baseline or run.is_custom_task:
        return None
    options = {k: v for k, v in run.repeat_options().items() if k not in _NOT_FOR_TRAIN}
    options["interval"] = options["interval"] if run.interval_given else None
    setup = {**options, **run.run_spec.overrides}
    only_adapter_lr = setup["adapter_lr"] and str(setup["active_blocks"]) == "0"
    options["lr"] = run.lr if options["lr"] and not only_adapter_lr else None
    is_plain_text = run.data.columns in ([], ["text"]) or options.get("text_column")
    if run.data.text_len and is_plain_text:  # Or train's longer default may not fit.
        options["seq_len"] = run.data.text_len
    values = {"model": options["model"], "data": options["data"], "backend": run.spec, **options}
    flags = format_flags({k: v for k, v in values.items() if (k, v) not in _TRAIN_DEFAULTS})
    return printable(" ".join(["qrotary-bench train", *flags]))


def next_step(
    row: SummaryRow, leader: SummaryRow, rows: Sequence[SummaryRow], folder: Path
) -> tuple[str, str]:
    """Return the one thing that is most likely to decide a row's loss, and the command for it."""
    gap, seeds = row.gap_over(leader), [record.seed for record in leader.best_runs]
    assert gap is not None
    records, settings = [record for each in rows for record in each.records], row.first.settings
    python = " Add your --python to the command." * any(r.own_interpreter for r in records)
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
        longer = {name: _LONGER_RUN_FACTOR * (settings[name] or 0) or None for name in _LENGTHS}
        interval = settings["interval"] if row.first.interval_given else None
        text = (
            f"The gain is too small for a few more seeds to decide {row.label}.{python} A run that "
            f"is {_LONGER_RUN_FACTOR} times as long should gain more, and so has a better chance:"
        )
        return text, repeat_command(records, row.tolerance, {**longer, "interval": interval})
    unused = (seed for seed in itertools.count() if seed not in seeds)
    changes = {"seeds": [*seeds, *itertools.islice(unused, count - gap.seeds)]}
    text += python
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
        if leader.judge(interval) != "undecided":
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
