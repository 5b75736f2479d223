"""Checking the input of a comparison, and resolving its defaults for this machine."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.launcher import resolve_devices
from qrotary_bench.bench.scheduling import (
    assign_labels,
    learning_rates,
    resolve_interpreters,
    resolve_specs,
)
from qrotary_bench.bench.settings import LANGUAGE_OPTIONS, CompareSettings
from qrotary_bench.errors import InputError
from qrotary_bench.machine.host import scratch_folder, scratch_root
from qrotary_bench.models.quantized.default import named_own_backend
from qrotary_bench.planning.fitting_rows import fit_to_memory
from qrotary_bench.progress import ProgressListener
from qrotary_bench.reports.records import RunRecord, read_records
from qrotary_bench.reports.results_folder import (
    default_date,
    validate_tolerance,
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
from qrotary_bench.training.tasks.custom.inputs import (
    CustomInputs,
    TaskFunction,
    load_task_function,
)


class Prepared(NamedTuple):
    inputs: PreparedInputs[CompareSettings]
    specs: list[RunSpec]
    scratch: Path
    checks: CheckPlan | None


@contextlib.contextmanager
def prepare_comparison(
    given: CompareSettings,
    listener: ProgressListener,
    function: TaskFunction | None,
    planned: dict[str, Any] | None = None,
) -> Iterator[Prepared]:
    """Check the input, and yield it resolved. The scratch folder is removed afterwards.

    `planned` is the `shared` that another machine resolved, whose defaults then hold here too.
    """
    validate_tolerance(given.tolerance)
    earlier = read_records(Path(given.out).expanduser()) if given.out else []
    first = planned or (earlier[0].to_json() if earlier else None)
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
        yield Prepared(inputs, assign_labels(specs, earlier), scratch, checks)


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
