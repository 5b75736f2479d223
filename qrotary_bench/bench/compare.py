"""The entry points of `compare`, which check the input and then run or list the comparison."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, overload

import pandas as pd

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.comparison import Comparison
from qrotary_bench.bench.launcher import resolve_devices
from qrotary_bench.bench.scheduling import (
    assign_labels,
    ignored_option_notes,
    learning_rates,
    resolve_interpreters,
    resolve_specs,
    with_stored_format_defaults,
)
from qrotary_bench.bench.settings import LANGUAGE_OPTIONS, CompareSettings
from qrotary_bench.bench.supervisor import describe_kept
from qrotary_bench.errors import InputError
from qrotary_bench.files import lock_directory
from qrotary_bench.machine.host import scratch_folder, scratch_root
from qrotary_bench.models.quantized.default import named_own_backend
from qrotary_bench.options import build_settings
from qrotary_bench.planning.costs import rough_footprint
from qrotary_bench.planning.estimate import dry_run_table, predict_runs
from qrotary_bench.planning.fitting_rows import fit_to_memory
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
from qrotary_bench.training.inputs import (
    PreparedInputs,
    prepare,
    resolve_adapter_rank,
    with_stored_settings,
)
from qrotary_bench.training.tasks.base import TaskInputs
from qrotary_bench.training.tasks.causal_lm import CausalLmInputs
from qrotary_bench.training.tasks.custom import Task
from qrotary_bench.training.tasks.custom.inputs import (
    CustomInputs,
    TaskFunction,
    load_task_function,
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
    such a custom task go to standard error.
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
    """Run the comparison. Return its report, and whether every requested run finished."""
    with _prepare_comparison(given, listener, function) as (inputs, specs, scratch, checks):
        out = Path(given.out).expanduser() if given.out else default_folder(inputs.shared)
        with lock_directory(out):
            folder = ResultsFolder(out, inputs.shared)
            specs = [
                with_stored_format_defaults(s, folder.records)
                for s in assign_labels(specs, folder.records)
            ]
            notes = {spec: ignored_option_notes(spec, given, inputs) for spec in specs}
            parts = inputs, scratch, folder, notes, listener, checks
            try:
                finished = Comparison(*parts, interval_given=bool(given.interval)).run()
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
    with _prepare_comparison(given, listener, function) as (inputs, specs, _, _):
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


@contextlib.contextmanager
def _prepare_comparison(
    given: CompareSettings, listener: ProgressListener, function: TaskFunction | None
) -> Iterator[tuple[PreparedInputs[CompareSettings], list[RunSpec], Path, CheckPlan | None]]:
    """Check the input. Yield it with the specs to run, a scratch folder and any planned checks."""
    validate_tolerance(given.tolerance)
    earlier = read_records(Path(given.out).expanduser()) if given.out else []
    first = earlier[0].to_json() if earlier else None
    settings, placement = resolve_devices(with_stored_settings(given, first))
    if given.backends is CompareSettings.backends and not given.task:
        if own := named_own_backend(settings):
            settings = dataclasses.replace(settings, backends=(RunSpec.of(own),))
    settings = resolve_adapter_rank(settings, settings.backends)
    specs = resolve_specs(settings, placement.device, listener.log)
    resolve_interpreters(settings.python, specs)
    root = Path(settings.master_dir).expanduser() if settings.master_dir else scratch_root()
    loader = load_task_function(given.task) if given.task and not function else None
    with loader or contextlib.nullcontext(function) as function, scratch_folder(root) as scratch:
        backends = [spec for spec in specs if not spec.is_baseline]
        make = functools.partial(_language_model_inputs, first)
        if function:
            make = functools.partial(_custom_task_inputs, function, earlier)
        inputs = prepare(
            settings, placement, scratch, earlier=first, specs=backends, make_source=make
        )
        if function:
            _finish_custom_task(inputs, specs)
        inputs = fit_to_memory(inputs, specs, scratch, first)
        inputs.announce(listener.log)
        forgetting, checks = given.forgetting or bool(given.general_data), None
        if forgetting or given.exact_match:
            checks = plan_checks(inputs, scratch, listener.log, forgetting)
        yield inputs, assign_labels(specs, earlier), scratch, checks


def _language_model_inputs(
    earlier: dict[str, Any] | None, settings: CompareSettings
) -> tuple[CompareSettings, TaskInputs]:
    date = None if settings.out else default_date(settings.model)
    return settings, CausalLmInputs(settings, earlier, date)


def _custom_task_inputs(
    function: TaskFunction, earlier: list[RunRecord], settings: CompareSettings
) -> tuple[CompareSettings, TaskInputs]:
    """Open a custom task. Runs and memory estimates treat each of its batches as one sequence."""
    source = CustomInputs(settings, str(settings.task), function, [r.seed for r in earlier])
    return dataclasses.replace(settings, batch_size=1, seq_len=max(2, source.positions)), source


def _finish_custom_task(inputs: PreparedInputs[CompareSettings], specs: list[RunSpec]) -> None:
    """Record the task in place of the language model's options, and check that a sweep can run."""
    recorded = inputs.shared["settings"]
    recorded.update(dict.fromkeys(recorded.keys() & LANGUAGE_OPTIONS), task=inputs.settings.task)
    swept = [spec.label for spec in specs if len(learning_rates(spec, inputs)) > 1]
    if swept and not inputs.shared["data"]["sequences"]["validation"]:
        raise InputError(
            f"{swept[0]} sweeps several learning rates, but the task's train has no batch left for "
            "validation. Give more batches than --steps uses, or one learning rate."
        )
