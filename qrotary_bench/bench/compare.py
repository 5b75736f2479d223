"""The entry points of `compare`, which check the input and then run or list the comparison."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, overload

import pandas as pd

from qrotary_bench.bench.comparison import Comparison
from qrotary_bench.bench.preparation import Prepared, prepare_comparison
from qrotary_bench.bench.scheduling import (
    assign_labels,
    ignored_option_notes,
    learning_rates,
    with_stored_format_defaults,
)
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.bench.slurm.comparison import SlurmComparison, plan_in_job
from qrotary_bench.bench.slurm.controller import refuse_while_jobs_run
from qrotary_bench.bench.slurm.options import JobOptions
from qrotary_bench.bench.supervisor import describe_kept
from qrotary_bench.errors import InputError
from qrotary_bench.files import lock_directory
from qrotary_bench.options import build_settings
from qrotary_bench.planning.costs import rough_footprint
from qrotary_bench.planning.estimate import dry_run_table, predict_runs
from qrotary_bench.progress import ProgressListener, SilentListener, StderrListener
from qrotary_bench.reports.records import record_paths
from qrotary_bench.reports.report import Report, load_report
from qrotary_bench.reports.results_folder import (
    ResultsFolder,
    default_folder,
    write_tolerance,
)
from qrotary_bench.training.tasks.custom import Task
from qrotary_bench.training.tasks.custom.inputs import (
    TaskFunction,
    task_name,
)

_ROUGH = "Its peak memory is a rough figure from the model's shapes, as if nothing were quantized."
_NOT_PREDICTED = "Memory is predicted only for language models. Run the comparison to measure it."


@overload
def compare(*, dry_run: Literal[True], **options: Any) -> pd.DataFrame: ...
@overload
def compare(**options: Any) -> Report: ...
def compare(**options: Any) -> Report | pd.DataFrame:
    """Train one model under several backends, and report memory, speed and loss.

    The arguments are the flags of `qrotary-bench compare`, with underscores. Runs that `out`
    already holds are not repeated. A failed run shows in the report's `status`, while bad input
    raises `InputError` before any run starts. With `dry_run`, return a table of the planned runs.

    `task` may be a function that takes the seed and returns a `Task`. Notes and tracebacks from
    such a custom task go to standard error, and so does the state of any `slurm` jobs. `slurm`
    takes a dict of submitit's parameters.
    """
    task = options.get("task")
    if isinstance(task, Task):
        raise InputError("task takes a function of the seed. Give task=lambda seed: qr.Task(...).")
    function = task if callable(task) else None
    settings = build_settings(
        CompareSettings, {**options, "task": task_name(function) if function else task}
    )
    listener = StderrListener() if settings.task or settings.slurm else SilentListener()
    if settings.dry_run:
        return list_runs(settings, listener, function)
    return run_comparison(settings, listener, function)[0]


def run_comparison(
    given: CompareSettings, listener: ProgressListener, function: TaskFunction | None = None
) -> tuple[Report, bool]:
    """Run the comparison. Return its report, and whether every requested run finished."""
    preparing: contextlib.AbstractContextManager[Prepared]
    make: Callable[..., Comparison]
    if given.slurm:
        prepared, request = plan_in_job(given, listener, function)
        preparing = contextlib.nullcontext(prepared)
        make = functools.partial(SlurmComparison, request=request)
    else:
        preparing, make = prepare_comparison(given, listener, function), Comparison
    with preparing as (inputs, specs, scratch, checks):
        out = Path(given.out).expanduser() if given.out else default_folder(inputs.shared)
        with lock_directory(out):
            refuse_while_jobs_run(out)
            folder = ResultsFolder(out, inputs.shared)
            specs = [
                with_stored_format_defaults(s, folder.records)
                for s in assign_labels(specs, folder.records)
            ]
            notes = {spec: ignored_option_notes(spec, given, inputs) for spec in specs}
            parts = inputs, scratch, folder, notes, listener, checks
            try:
                finished = make(*parts, interval_given=bool(given.interval)).run()
            except KeyboardInterrupt:
                raise KeyboardInterrupt(describe_kept(folder.records)) from None
            finally:
                if folder.records:
                    write_tolerance(out, given.tolerance)
                    report = load_report(out)
                    report.save(out)
    return report, finished


def list_runs(
    given: CompareSettings, listener: ProgressListener, function: TaskFunction | None = None
) -> pd.DataFrame:
    """Return the table for `--dry-run`. A learning rate that a sweep will choose is left empty."""
    if given.slurm:
        JobOptions.parse(given.slurm)
        listener.log("--dry-run submits no job, so the predictions are for this machine.")
    with prepare_comparison(given, listener, function) as (inputs, specs, _, _):
        settings, rows = inputs.settings, []
        if given.out and record_paths(Path(given.out).expanduser()):
            listener.log(f"The list includes runs already in {given.out}, which would be kept.")
        if given.python:
            listener.log("All predictions are for this interpreter, and ignore --python.")
        predicted = {} if settings.task else predict_runs(settings, specs)
        for spec in specs:
            notes = ignored_option_notes(spec, given, inputs)
            if settings.task:
                figures: dict[str, Any] = {"status": "ok", "detail": _NOT_PREDICTED}
            elif str(spec) not in predicted:
                peak, detail = (
                    round(rough_footprint(spec, inputs).device),
                    " ".join([_ROUGH, *notes]),
                )
                figures = {"status": "ok", "detail": detail, "peak_device_bytes": peak}
            else:
                figures = predicted[str(spec)]
                notes = notes if spec.is_baseline else []
                figures = {**figures, "detail": " ".join([figures["detail"], *notes]).strip()}
            lrs = learning_rates(spec, inputs)
            runs: list[tuple[int, float | None]] = [(settings.seeds[0], lr) for lr in lrs]
            runs += [(seed, lrs[0] if len(lrs) == 1 else None) for seed in settings.seeds[1:]]
            run = {**figures, "backend": spec.label, "steps": settings.steps}
            rows += [{**run, "seed": seed, "lr": lr} for seed, lr in runs]
    return dry_run_table(rows)
