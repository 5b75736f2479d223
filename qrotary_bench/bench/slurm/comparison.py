"""A comparison on Slurm: what the command does on the login node, and what each job does.

The login node has neither the jobs' device nor their memory, so a first job resolves the defaults.
Each later job prepares its input again, in a scratch folder of its own, and writes its runs'
records to the results folder. The command holds that folder's lock, and marks what a job left.
"""

import contextlib
import dataclasses
import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import cloudpickle
import torch

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.comparison import Comparison
from qrotary_bench.bench.launcher import redact_secrets
from qrotary_bench.bench.preparation import Prepared, prepare_comparison
from qrotary_bench.bench.scheduling import PlannedRun
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.bench.slurm.controller import refuse_while_jobs_run
from qrotary_bench.bench.slurm.jobs import run_jobs
from qrotary_bench.bench.slurm.options import JobOptions
from qrotary_bench.bench.slurm.submission import Outcome, check_available
from qrotary_bench.errors import FailedError, InputError, one_line
from qrotary_bench.files import lock_directory
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.progress import ProgressListener, SilentListener
from qrotary_bench.reports.pairing import pairing_differences
from qrotary_bench.reports.records import (
    RESULTS,
    RunRecord,
    best_learning_rate,
    identity_of,
    read_records,
)
from qrotary_bench.reports.results_folder import Key, ResultsFolder, validate_tolerance
from qrotary_bench.training.tasks.custom.inputs import TaskFunction

_PATH_OPTIONS = ("model", "data", "eval_data", "general_data")
_COMPETED = "Its speed may be too low: under cluster=local, jobs compete for one machine."


@dataclasses.dataclass(frozen=True)
class Request:
    """The user's command, as it travels to a job."""

    options: JobOptions
    given: dict[str, Any]  # Only the settings that were given, so that the rest remain defaults.
    function: bytes  # A custom task's function or None, pickled. Loading it may run user code.
    directory: Path
    paths: list[Path]  # What the command can see, and a job needs.

    @classmethod
    def of(cls, settings: CompareSettings, function: TaskFunction | None) -> "Request":
        options = JobOptions.parse(settings.slurm)
        given = {k: v for k, v in vars(settings).items() if v is not getattr(CompareSettings, k)}
        if options.asks_for_gpus and not (settings.device or settings.devices):
            given["device"] = "cuda"  # Or a torch that cannot use them would train on the CPU.
        try:
            pickled = cloudpickle.dumps(function)
        except Exception as error:  # An object's own `__reduce__` may raise anything.
            raise InputError(
                f"The task's function cannot be sent to a job ({one_line(error)}). Put it in a "
                "file, and give task='file.py:function'."
            ) from error
        names = [getattr(settings, name) for name in _PATH_OPTIONS]
        names += [settings.task.rpartition(":")[0]] if settings.task and not function else []
        paths = [Path(name).expanduser().absolute() for name in names if name]
        return cls(options, given, pickled, Path.cwd(), [p for p in paths if os.path.lexists(p)])

    def prepare(
        self, listener: ProgressListener, planned: dict[str, Any] | None = None
    ) -> contextlib.AbstractContextManager[Prepared]:
        """Prepare the comparison in a job, as the command would on the job's machine."""
        if unseen := [str(p) for p in (self.directory, *self.paths) if not os.path.lexists(p)]:
            raise InputError(
                f"The job's machine cannot see {', '.join(unseen)}. Keep the model, the data and "
                "the folder that you run the command in on a shared file system."
            )
        os.chdir(self.directory)
        settings, function = CompareSettings(**self.given), pickle.loads(self.function)
        return prepare_comparison(settings, listener, function, planned)


@dataclasses.dataclass(frozen=True)
class _Part:
    """The runs of one job."""

    request: Request
    shared: dict[str, Any]  # What the first job resolved.
    specs: Mapping[RunSpec, list[str]]
    runs: Sequence[PlannedRun]
    out: Path
    reserved: Mapping[Key, Path]


def plan_in_job(
    given: CompareSettings, listener: ProgressListener, function: TaskFunction | None
) -> tuple[Prepared, Request]:
    """Have a job check the input. What it returns lacks the model, the data and the tokenizer."""
    request, outcomes = Request.of(given, function), dict[int, Outcome]()
    check_available(request.options)
    validate_tolerance(given.tolerance)
    if not given.task:  # This downloads it, which a cluster's other machines often cannot.
        model = ModelChoice.find(given.model, given.trust_remote_code, revision=given.revision)
        request.paths.extend([model.folder.absolute()] if model.folder else [])
    out = Path(given.out).expanduser() if given.out else RESULTS
    with lock_directory(out) if given.out else contextlib.nullcontext():
        if given.out:
            refuse_while_jobs_run(out)
        purpose = "to check the input on the machines that will run it"
        run_jobs(_plan, [request], request.options, out, listener, purpose, outcomes.__setitem__)
    if outcomes[0].error:
        raise outcomes[0].error
    if outcomes[0].status != "ok":
        raise FailedError(f"No run was started. {redact_secrets(outcomes[0].detail)}")
    return outcomes[0].value, request


def _plan(request: Request, job: str, listener: ProgressListener) -> Prepared:
    with request.prepare(listener) as prepared:
        inputs, checks = prepared.inputs, prepared.checks
    settings, gpus = inputs.settings, torch.cuda.device_count()
    used = {name for name in settings.devices if name != "cpu"}
    if not used and not request.given.keys() & {"device", "devices"}:
        listener.log("The jobs run on the CPU. For a GPU, add gpus_per_node=1 to --slurm.")
    elif request.options.asks_for_gpus and gpus > len(used):
        listener.log(f"Warning: a job uses {len(used)} of its {gpus} GPUs. See --devices.")
    inputs = dataclasses.replace(inputs, source=cast(Any, None))
    checks = checks and dataclasses.replace(checks, decode=str)
    return prepared._replace(inputs=inputs, checks=checks)


def _run_part(part: _Part, job: str, listener: ProgressListener) -> list[RunRecord]:
    with part.request.prepare(SilentListener(), part.shared) as (inputs, _, scratch, checks):
        planned, found = identity_of(part.shared), identity_of(inputs.shared)
        if changes := pairing_differences(planned, found, strict=True):
            raise InputError(
                f"It differs from the job that checked the input in {', '.join(changes)}. Leave "
                "the input as it is while jobs wait, and give them machines of one kind."
            )
        folder = ResultsFolder(part.out, inputs.shared, part.reserved)
        interval_given = bool(part.request.given.get("interval"))
        parts = inputs, scratch, folder, part.specs, listener, checks, interval_given
        return Comparison(*parts, job=job).run_part(part.runs)


@dataclasses.dataclass
class SlurmComparison(Comparison):
    """A comparison whose runs are made by jobs, a job for each seed and learning rate."""

    request: Request = dataclasses.field(kw_only=True)

    def _make_runs(self, first: Sequence[PlannedRun]) -> None:
        if not any(run.lr_index for run in first):  # Without a sweep, no seed waits for another.
            self._train_all([*first, *self._later_seeds({run.spec: run.lr for run in first})])
        else:
            self._train_all(first)
            best = {
                spec: best_learning_rate(records)
                for spec, records in self._runs.items()
                if not any(record.lost_job for record in records)
            }
            if len(best) < len(self.specs) and len(self._settings.seeds) > 1:
                self.listener.log("A sweep is incomplete, so its other seeds have not been run.")
            self._train_all(self._later_seeds(best))
        if len({record.hardware for record in self.folder.records if record.ok}) > 1:
            self.listener.log(
                "Warning: the jobs had different hardware, and the report has rows for each kind. "
                "To keep them on one, add a constraint or a partition to --slurm."
            )

    def _train_all(self, planned: Sequence[PlannedRun]) -> None:
        paths = {run.key: self.folder.reserve(*run.key).absolute() for run in planned}
        groups: dict[tuple[int, int], list[PlannedRun]] = {}
        for run in planned:
            if not self._stored_record(run):
                # Under a time budget, the machine's speed would also choose the learning rate.
                index = 0 if self._settings.time_budget else run.lr_index
                groups.setdefault((run.seed, index), []).append(run)
        competes = self.request.options.is_local and max(len(groups), len(self._settings.seeds)) > 1
        specs = {spec: notes + [_COMPETED] * competes for spec, notes in self.specs.items()}
        common = self.request, self.inputs.shared, specs
        out, before = self.folder.path.absolute(), list(self.folder.records)
        parts = [_Part(*common, runs, out, paths) for runs in groups.values()]

        def on_end(index: int, outcome: Outcome) -> None:
            self.folder.records = read_records(out)
            for record in outcome.value or ():  # A shared disk may not show the job's files yet.
                if record not in self.folder.records:
                    self.folder.save(record)
            if outcome.status != "ok":
                self._mark_lost(parts[index].runs, outcome, before)

        if parts:
            count = sum(map(len, groups.values()))
            purpose = f"for {count} run{'s' * (count > 1)}"
            try:
                run_jobs(
                    _run_part, parts, self.request.options, out, self.listener, purpose, on_end
                )
            except BaseException:
                self.folder.records = read_records(out)  # The report shows what the jobs got to.
                raise
        for run in planned:
            self._runs[run.spec] += filter(None, [self.folder.record(*run.key)])

    def _mark_lost(
        self, runs: Sequence[PlannedRun], outcome: Outcome, before: Sequence[RunRecord]
    ) -> None:
        """Give the job's status to the runs that it did not end. Their finished phases stay."""
        detail, log = map(redact_secrets, (outcome.detail, outcome.log))
        self.listener.log(f"{detail} Repeat the command to make what is missing.")
        lost: dict[str, Any] = {"status": outcome.status, "detail": detail, "log": log}
        lost["lost_job"] = True
        for run in runs:
            record = self.folder.record(*run.key)
            if record and record.is_resumable:
                self.folder.save(dataclasses.replace(record, **lost))
            elif record is None or record in before:
                self._save(run, None, lost)
