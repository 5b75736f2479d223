"""`compare`: the same training under each backend and baseline, each run in a fresh process."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, overload

import pandas as pd

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.comparison import Comparison
from qrotary_bench.bench.launcher import with_devices
from qrotary_bench.bench.scheduling import (
    as_begun,
    interpreters,
    labelled,
    left_out,
    rates,
    run_specs,
)
from qrotary_bench.bench.settings import LANGUAGE_OPTIONS, CompareSettings
from qrotary_bench.errors import InputError
from qrotary_bench.files import lock_directory
from qrotary_bench.machine.host import scratch_folder, scratch_root
from qrotary_bench.options import build_settings
from qrotary_bench.planning.costs import rough_need
from qrotary_bench.planning.estimate import listed_runs, predictions
from qrotary_bench.planning.fitting_rows import fitted
from qrotary_bench.progress import ProgressListener, SilentListener, StderrListener
from qrotary_bench.reports.records import RunRecord, read_records, record_paths
from qrotary_bench.reports.report import Report, load_report
from qrotary_bench.reports.results_folder import (
    ResultsFolder,
    default_date,
    default_folder,
    validate_tolerance,
    write_tolerance,
)
from qrotary_bench.training.checks import CheckPlan, plan_checks
from qrotary_bench.training.inputs import PreparedInputs, prepare, with_method, with_stored
from qrotary_bench.training.tasks.base import TaskInputs
from qrotary_bench.training.tasks.causal_lm import task_inputs
from qrotary_bench.training.tasks.custom.inputs import (
    CustomInputs,
    TaskFunction,
    load_task_function,
    task_name,
)
from qrotary_bench.training.tasks.custom.task import Task

_ROUGH = "Its peak is a rough figure from the shapes, as if nothing were packed."
_NOT_PREDICTED = "No memory: it is predicted only for language models. A run measures it."


@overload
def compare(*, dry_run: Literal[True], **options: Any) -> pd.DataFrame: ...
@overload
def compare(**options: Any) -> Report: ...
def compare(**options: Any) -> Report | pd.DataFrame:
    """Train one model under several backends, and report memory, speed and loss.

    The arguments are the flags of `qrotary-bench compare`, with underscores. Runs that `out`
    already holds are not made again. A run that fails is a row of the report; bad input raises
    `InputError` before any run starts. With `dry_run`, it returns a table of the runs instead.

    `task` may be a function of the seed that returns a `Task`. Notes on a task, and its
    tracebacks, go to standard error.
    """
    task = options.get("task")
    if isinstance(task, Task):
        raise InputError("task takes a function of the seed. Give task=lambda seed: qr.Task(...).")
    function = task if callable(task) else None
    settings = build_settings(
        CompareSettings, {**options, "task": task_name(function) if function else task}
    )
    listener = StderrListener() if settings.task else SilentListener()
    if settings.dry_run:
        return list_runs(settings, listener, function)
    return run_comparison(settings, listener, function)[0]


def run_comparison(
    given: CompareSettings, listener: ProgressListener, function: TaskFunction | None = None
) -> tuple[Report, bool]:
    """The report, and whether every run that was asked for finished."""
    with _prepared(given, listener, function) as (inputs, methods, scratch, checks):
        out = Path(given.out).expanduser() if given.out else default_folder(inputs.shared)
        with lock_directory(out):
            folder = ResultsFolder(out, inputs.shared)
            rows = (as_begun(m, folder.records) for m in labelled(methods, folder.records))
            notes = {m: left_out(m, given, inputs) for m in rows}
            try:
                finished = Comparison(inputs, scratch, folder, notes, listener, checks).run()
            finally:
                if folder.records:
                    write_tolerance(out, given.tolerance)
                    report = load_report(out)
                    report.save(out)
    return report, finished


def list_runs(
    given: CompareSettings, listener: ProgressListener, function: TaskFunction | None = None
) -> pd.DataFrame:
    """After a sweep, a run's rate is the best of it, and so is not known yet."""
    with _prepared(given, listener, function) as (inputs, methods, _, _):
        settings, rows = inputs.settings, []
        if given.out and record_paths(Path(given.out).expanduser()):
            listener.log(f"The list includes any runs that {given.out} holds, and would keep.")
        if given.python:
            listener.log("Every row is predicted in this interpreter, and not in that of --python.")
        predicted = {} if settings.task else predictions(settings, methods)
        for method in methods:
            notes = left_out(method, given, inputs)
            if settings.task:
                figures: dict[str, Any] = {"status": "ok", "detail": _NOT_PREDICTED}
            elif str(method) not in predicted:
                detail, need = " ".join([_ROUGH, *notes]), rough_need(method, inputs)
                figures = {
                    "status": "ok",
                    "detail": detail,
                    "peak_device_bytes": round(need.device),
                }
            else:
                figures = predicted[str(method)]
                notes = notes if method.is_baseline else []
                figures = {**figures, "detail": " ".join([figures["detail"], *notes]).strip()}
            tried = rates(method, inputs)
            runs: list[tuple[int, float | None]] = [(settings.seeds[0], lr) for lr in tried]
            runs += [(seed, tried[0] if len(tried) == 1 else None) for seed in settings.seeds[1:]]
            run = {**figures, "backend": method.label, "steps": settings.steps}
            rows += [{**run, "seed": seed, "lr": lr} for seed, lr in runs]
    return listed_runs(rows)


@contextlib.contextmanager
def _prepared(
    given: CompareSettings, listener: ProgressListener, function: TaskFunction | None
) -> Iterator[tuple[PreparedInputs[CompareSettings], list[RunSpec], Path, CheckPlan | None]]:
    """Everything checked, and the scratch folder."""
    validate_tolerance(given.tolerance)
    earlier = read_records(Path(given.out).expanduser()) if given.out else []
    first = earlier[0].to_json() if earlier else None
    settings, placement = with_devices(with_stored(given, first))
    settings = with_method(settings, settings.backends)
    methods = run_specs(settings, placement.device, listener.log)
    interpreters(settings.python, methods)
    root = Path(settings.master_dir).expanduser() if settings.master_dir else scratch_root()
    named = (
        load_task_function(given.task)
        if given.task and not function
        else contextlib.nullcontext(function)
    )
    with named as function, scratch_folder(root) as scratch:
        specs = [m for m in methods if not m.is_baseline]
        own = functools.partial(_language_model, first)
        if function:
            own = functools.partial(_own_task, function, earlier)
        inputs = prepare(settings, placement, scratch, earlier=first, specs=specs, make_source=own)
        if function:
            _finish_own_task(inputs, methods)
        inputs = fitted(inputs, methods, scratch, first)
        inputs.announce(listener.log)
        forgetting, checks = given.forgetting or bool(given.general_data), None
        if forgetting or given.exact_match:
            checks = plan_checks(inputs, scratch, listener.log, forgetting)
        yield inputs, labelled(methods, earlier), scratch, checks


def _language_model(
    earlier: dict[str, Any] | None, settings: CompareSettings
) -> tuple[CompareSettings, TaskInputs]:
    date = None if settings.out else default_date(settings.model)
    return settings, task_inputs(settings, earlier, date)


def _own_task(
    function: TaskFunction, earlier: list[RunRecord], settings: CompareSettings
) -> tuple[CompareSettings, TaskInputs]:
    """To a run, and to the count of what fits, each of the user's batches is one long sequence."""
    source = CustomInputs(settings, str(settings.task), function, [r.seed for r in earlier])
    return dataclasses.replace(settings, batch_size=1, seq_len=max(2, source.positions)), source


def _finish_own_task(inputs: PreparedInputs[CompareSettings], methods: list[RunSpec]) -> None:
    recorded = inputs.shared["settings"]
    recorded.update(dict.fromkeys(recorded.keys() & LANGUAGE_OPTIONS), task=inputs.settings.task)
    swept = [method.label for method in methods if len(rates(method, inputs)) > 1]
    if swept and not inputs.shared["data"]["sequences"]["validation"]:
        raise InputError(
            f"{swept[0]} is tried at several rates, and the task's train has no batch to spare "
            "for choosing one. Give more batches than --steps takes, or one rate."
        )
