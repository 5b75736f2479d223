"""Running a comparison: every run that its results folder lacks, or holds in an outdated form."""

import dataclasses
import functools
import hashlib
import tempfile
import threading
from collections.abc import Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import qrotary_bench
from qrotary_bench.backends.formats import BUILT_IN
from qrotary_bench.backends.registry import ENTRY_POINT_GROUP
from qrotary_bench.backends.spec import MapSpec, RunSpec
from qrotary_bench.bench import scheduling
from qrotary_bench.bench.job import Job, JobKind, Phase
from qrotary_bench.bench.launcher import (
    Launcher,
    SameModelCheck,
    has_repeated_device,
    run_on_devices,
)
from qrotary_bench.bench.scheduling import Interleaver, PlannedRun
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.bench.supervisor import RunSupervisor, has_trained, result_to_resume
from qrotary_bench.data.corpus import EXTRA
from qrotary_bench.files import hash_files
from qrotary_bench.machine.environment import CODE_SUFFIXES, import_closure, package_files
from qrotary_bench.progress import ProgressListener, ProgressTotal
from qrotary_bench.reports.records import (
    INTERRUPTED,
    REFERENCE,
    RunRecord,
    best_learning_rate,
    new_record,
)
from qrotary_bench.reports.results_folder import ResultsFolder
from qrotary_bench.reports.rows import is_undecided
from qrotary_bench.reports.stored import DamagedError
from qrotary_bench.training.checks import CheckPlan, score_checks
from qrotary_bench.training.inputs import PreparedInputs

# These subpackages take no part in a run, so a change to them makes no record stale.
_UNHASHED_FOLDERS = {"cli", "reports", "planning", "finetune", "integrations"}
_NOISE_FLOOR_WORK, _TIME_STEP_WORK = 0.5, 0.15  # For the progress bar, where a whole run is 1.


def code_digests(spec: RunSpec) -> dict[str, str]:
    """Return digests of this package and of each plug-in in `spec`, to detect stale records."""
    digests, plugins = {"ours": _package_digest()}, entry_points(group=ENTRY_POINT_GROUP)
    for name in [] if spec.is_baseline else spec.given.names:
        if name not in BUILT_IN and name in plugins.names:
            key = f"plugin {name}" if isinstance(spec.given, MapSpec) else "plugin"
            digests[key] = _plugin_digest(plugins[name])
    return digests


@functools.cache
def _package_digest() -> str:
    root = Path(qrotary_bench.__file__).parent
    files = sorted(root.rglob("*.py"))
    return hash_files([f for f in files if f.relative_to(root).parts[0] not in _UNHASHED_FOLDERS])


def _plugin_digest(entry: EntryPoint) -> str:
    """Hash a plug-in's version, its package, and the sibling modules that it imports."""
    version = entry.dist.version if entry.dist else ""
    installed = [Path(str(file.locate())) for file in (entry.dist and entry.dist.files) or ()]
    files = {file for file in installed if file.suffix in CODE_SUFFIXES and file.is_file()}
    files |= import_closure(package_files(entry.module, installed=True))
    contents = sorted(hash_files([file]) for file in files)
    return hashlib.sha256(repr([entry.value, version, contents]).encode()).hexdigest()


@dataclasses.dataclass
class Comparison:
    inputs: PreparedInputs[CompareSettings]
    scratch: Path
    folder: ResultsFolder
    specs: Mapping[RunSpec, list[str]]  # The configurations, each with the notes for its records.
    listener: ProgressListener
    checks: CheckPlan | None = None
    interval_given: bool = False
    job: str | None = None  # The Slurm job that this process is, which makes only some of the runs.

    def __post_init__(self) -> None:
        self._settings = settings = self.inputs.settings
        self._pythons = scheduling.resolve_interpreters(settings.python, list(self.specs))
        self._code = {spec: code_digests(spec) for spec in self.specs}
        self._launcher, self._progress = Launcher(self.listener.log), ProgressTotal(self.listener)
        self._lock = threading.Lock()
        self._can_time = not has_repeated_device(settings.devices)
        self._runs: dict[RunSpec, list[RunRecord]] = {spec: [] for spec in self.specs}
        self._same_model = SameModelCheck(self._launcher)

    def run(self) -> bool:
        """Sweep on the first seed, run the other seeds at the best learning rates, and then time.

        Return whether every run finished, apart from those that diverged at a losing learning rate.
        """
        self._archive_changed_task()
        self._archive_edited_maps()
        self._archive_unchecked_runs()
        self._archive_stale_runs()
        self._make_runs(scheduling.plan_sweep(list(self.specs), self.inputs))
        return all(
            r.ok or (r.status == "diverged" and r.lr != best_learning_rate(records))
            for records in self._runs.values()
            for r in records
        )

    def run_part(self, runs: Sequence[PlannedRun]) -> list[RunRecord]:
        """Train and time these runs alone, as a Slurm job does. Return their records."""
        self._progress.add_work(*map(self._work, runs))
        self._train_all(runs)
        self._time_all()
        return [record for records in self._runs.values() for record in records]

    def _make_runs(self, first: Sequence[PlannedRun]) -> None:
        self._add_expected_work(first)
        self._train_all(first)
        best = {spec: best_learning_rate(records) for spec, records in self._runs.items()}
        self._train_all(self._later_seeds(best))
        self._time_all()

    def _later_seeds(self, lrs: Mapping[RunSpec, float]) -> list[PlannedRun]:
        seeds = self._settings.seeds[1:]
        return [PlannedRun(spec, seed, lr) for seed in seeds for spec, lr in lrs.items()]

    def _archive_changed_task(self) -> None:
        runs = self.folder.changed_task_records
        self._archive(runs, "The task's model, data or code has changed")

    def _archive_edited_maps(self) -> None:
        """Find edited map files: a record's label is the file, and its spec the content."""
        specs = {spec.label: str(spec) for spec in self.specs}
        runs = [r for r in self.folder.records if specs.get(r.label, r.spec) != r.spec]
        self._archive(runs, f"The backend map in {_labels(runs)} has changed")

    def _archive_unchecked_runs(self) -> None:
        """Find runs that lack a requested check. They kept no weights, so they must train again."""
        asked = {(spec.label, seed) for spec in self.specs for seed in self._settings.seeds}
        runs = [
            record
            for record in self.folder.records
            if (record.ok or has_trained(record)) and (record.label, record.seed) in asked
            if self.checks and self.checks.missing({n: c.asked for n, c in record.checks.items()})
        ]
        self._archive(runs, f"{_labels(runs)} lacks the requested exact match or forgetting")

    def _archive_stale_runs(self) -> None:
        """Find runs whose code has changed. Archive the requested ones, and flag the others."""
        asked, log = {spec.label for spec in self.specs}, self.listener.log
        stale = [r for r in self.folder.records if r.code != code_digests(r.run_spec)]
        runs = [record for record in stale if record.label in asked]
        self._archive(runs, f"The code of {_labels(runs)} has changed")
        if others := _labels([record for record in stale if record.label not in asked]):
            log(f"Warning: the code of {others} has changed. Name it in the command to rerun it.")
        for record in self.folder.records:  # A record without digests is left as it is.
            if record.code and record.outdated != (record in stale):
                self.folder.save(dataclasses.replace(record, outdated=record in stale))
        if self.folder.records:
            log(f"Keeping the runs that {self.folder.path} already holds.")

    def _archive(self, runs: Sequence[RunRecord], reason: str) -> None:
        if runs:
            archive = self.folder.archive(runs)
            self.listener.log(f"{reason}, so it runs again. Old runs are in {archive}.")

    def _add_expected_work(self, first: Sequence[PlannedRun]) -> None:
        work = [self._work(run) for run in first if not self._stored_record(run)]
        done = {(r.label, r.seed) for r in self.folder.records if r.ok}
        later = [(spec.label, seed) for spec in self.specs for seed in self._settings.seeds[1:]]
        self._progress.add_work(*work, *(1.0 for run in later if run not in done))

    def _work(self, run: PlannedRun) -> float:
        return 1 + _NOISE_FLOOR_WORK * self._has_noise_floor(run)

    def _train_all(self, planned: Sequence[PlannedRun]) -> None:
        settings, log = self._settings, self.listener.log
        for run in planned:
            self.folder.reserve(run.spec.label, run.seed, run.lr)
        missing = [run for run in planned if not self._stored_record(run)]
        records: dict[PlannedRun, RunRecord | None] = {}
        if len(settings.devices) == 1 and not settings.no_turns:
            untrained = [run for run in missing if not has_trained(self.folder.record(*run.key))]
            for group in scheduling.interleaved_groups(untrained, self.inputs, self.scratch, log):
                train = functools.partial(self._train_interleaved, Interleaver(len(group)))
                tasks = [functools.partial(train, index, run) for index, run in enumerate(group)]
                results = run_on_devices(tasks, settings.devices * len(group), self._launcher)
                records.update(zip(group, results, strict=True))
        alone = [run for run in missing if not records.get(run)]
        # Alternating the order keeps a slow drift in speed from favouring one configuration.
        seeds = {seed: index for index, seed in enumerate(settings.seeds)}
        alone.sort(key=lambda run: (seeds[run.seed], missing.index(run) * (-1) ** seeds[run.seed]))
        tasks = [functools.partial(self._train_alone, run) for run in alone]
        results = run_on_devices(tasks, settings.devices, self._launcher)
        records.update(zip(alone, results, strict=True))
        for run in planned:
            self._runs[run.spec] += filter(None, [records.get(run) or self._stored_record(run)])

    def _train_interleaved(
        self, group: Interleaver, index: int, run: PlannedRun, device: str
    ) -> RunRecord | None:
        """Return None if sharing may be why the run failed: no memory, or an exclusive GPU."""
        try:
            result = self._run_job(run, device, group=group, index=index)
        finally:
            group.leave(index)
        if result["status"] == "oom" or (result["status"] == "crashed" and device != "cpu"):
            self.listener.log(f"{run.spec.label} failed while interleaved, and will go on alone.")
            self._progress.add_work(1.0)
            return None
        return self._finish(run, group, result)

    def _train_alone(self, run: PlannedRun, device: str) -> RunRecord | None:
        stored = self.folder.record(*run.key)
        was_interleaved = stored and has_trained(stored) and stored.turns
        time_step = self._can_time and self._settings.timing_runs > 1 and not was_interleaved
        return self._finish(run, None, self._run_job(run, device, also_time_step=time_step))

    def _finish(
        self, run: PlannedRun, group: Interleaver | None, result: Mapping[str, Any]
    ) -> RunRecord:
        try:
            record = self._save(run, group, result)
        except DamagedError as error:  # One run's figures must not end the whole comparison.
            detail = f"Its result cannot be reported: {error}. Check the scale of the loss."
            record = self._save(run, None, {"status": "crashed", "detail": detail})
        for line in record.traceback.splitlines():
            self.listener.log(line)
        if not record.ok:
            self.listener.log(f"{run.spec.label}: {record.status}. {record.detail}")
        return record

    def _save_phases(
        self, run: PlannedRun, group: Interleaver | None, result: dict[str, Any]
    ) -> RunRecord | None:
        if result["status"] == INTERRUPTED:
            result["detail"] = "It was stopped before its end. Repeat the command to finish it."
            group = group if Phase.TRAINING in result["phases"] else None  # It has no times yet.
        try:
            return self._save(run, group, result)
        except DamagedError:  # The run's final result will say so.
            return None

    def _save(
        self, run: PlannedRun, group: Interleaver | None, result: Mapping[str, Any]
    ) -> RunRecord:
        spec, result = run.spec, dict(result)
        result["notes"] = [*dict.fromkeys([*result.get("notes", ()), *self.specs[spec]])]
        result.update(code=self._code[spec], own_interpreter=spec.label in self._pythons)
        result.update({"turns": group.name} if group else {}, interval_given=self.interval_given)
        if job := result.pop("job", self.job):  # A resumed run names the job that timed it.
            result["job"] = job
        if not self._can_time:
            result.update(shared_device=True)
            result.get("metrics", {}).pop("tokens_per_s", None)
        with self._lock:
            if self.checks and (outputs := result.pop("check_outputs", None)):
                figures, result["checks"] = score_checks(self.checks, *outputs)
                result["metrics"].update(figures)
            self.folder.save(record := new_record(*run[:3], self.inputs.shared, result))
        return record

    def _is_undecided(self, record: RunRecord) -> bool:
        """Return whether a run that has just trained should evaluate the extra sequences."""
        with self._lock:
            records = self.folder.records
        labels = {spec.label for spec in self.specs} | {each.label for each in records}
        if record.label == REFERENCE or REFERENCE not in labels:
            return record.label == REFERENCE  # Any other run may come to need them.
        if self.job and len(self._settings.seeds) > 1:
            return True  # The other seeds run elsewhere, and sequences count only if all have them.
        same = [r for r in records if r.ok and (r.label, r.lr) == (record.label, record.lr)]
        if same:  # Sequences count only if every seed has them.
            return all(each.heldout.extra_tokens for each in same)
        compared = [spec for spec in self.specs if spec.label in (record.label, REFERENCE)]
        if any(len(scheduling.learning_rates(spec, self.inputs)) > 1 for spec in compared):
            return True  # Which learning rates will be compared is not known yet.
        reference = [r for r in records if r.label == REFERENCE]
        return is_undecided(record, reference, len(labels) - 1, self._settings.tolerance)

    def _time_all(self) -> None:
        """Time each configuration that ran alone in more processes, to measure the drift."""
        settings = self._settings
        alone = [spec for spec, runs in self._runs.items() if not any(r.turns for r in runs)]
        if not alone and settings.timing_runs > CompareSettings.timing_runs:
            self.listener.log("All configurations were interleaved, so --timing-runs was not used.")
        for number in range(settings.timing_runs - 1 if self._can_time else 0):
            order = alone if number % 2 else alone[::-1]
            tasks = [functools.partial(self._time_step, spec) for spec in order]
            run_on_devices(tasks, settings.devices, self._launcher)

    def _time_step(self, spec: RunSpec, device: str) -> None:
        good = [record for record in self._runs[spec] if record.ok]
        if good and sum(len(r.probe_seconds) for r in good) < self._settings.timing_runs:
            record = good[0]
            self._progress.add_work(_TIME_STEP_WORK)
            run = PlannedRun(spec, record.seed, record.lr)
            result = self._run_job(run, device, kind=JobKind.TIME_STEP)
            if result["status"] == "ok" and result["hardware"] == record.hardware.to_json():
                record.probe_seconds.extend(result["probe_seconds"])
                with self._lock:
                    self.folder.save(record)

    def _run_job(
        self,
        run: PlannedRun,
        device: str,
        kind: JobKind = JobKind.TRAIN,
        also_time_step: bool = False,
        group: Interleaver | None = None,
        index: int = 0,
    ) -> dict[str, Any]:
        """Run one worker, and return its result. With a `group`, the run is interleaved."""
        spec, stored = run.spec, self.folder.record(*run.key)
        with tempfile.TemporaryDirectory(dir=self.scratch) as master_dir:
            job = Job(
                settings=dataclasses.replace(self._settings, master_dir=master_dir, device=device),
                spec=spec,
                task=self.inputs.source.spec(self.scratch, run.seed),
                seed=run.seed,
                lr=run.lr,
                scratch=str(self.scratch),
                checks=self.checks.work if self.checks else (),
                quantize_afterwards=self._other_formats() if spec.label == REFERENCE else (),
                auto_compiled=self.inputs.auto_compiled,
                uses_legacy_lora=self.inputs.uses_legacy_lora,
                validate=len(scheduling.learning_rates(spec, self.inputs)) > 1,
                also_noise_floor=self._has_noise_floor(run),
                kind=kind,
                also_time_step=also_time_step,
                has_extra=EXTRA in self.inputs.shared["data"]["sequences"],
                interleaved=group is not None,
                one_torch=not self._pythons,
                resumed=result_to_resume(stored, own_interpreter=spec.label in self._pythons),
            )
            python = self._pythons.get(spec.label)
            if python and (refusal := self._same_model.refusal(job, python)):
                return refusal
            work = _TIME_STEP_WORK if kind is JobKind.TIME_STEP else self._work(run)
            with self._progress.track(spec.label, work) as progress:
                save = functools.partial(self._save_phases, run, group)
                supervisor = RunSupervisor(progress, save, self._is_undecided, group, index)
                return self._launcher.run(job, python, supervisor)

    def _other_formats(self) -> list[str]:
        """Return the configurations that differ from the reference by their format alone."""
        specs = [*self.specs, *(record.run_spec for record in self.folder.records)]
        return [str(s) for s in specs if s.label != REFERENCE and s.changes_only_the_format]

    def _has_noise_floor(self, run: PlannedRun) -> bool:
        return run.spec.label == REFERENCE and run.seed == self._settings.seeds[0]

    def _stored_record(self, run: PlannedRun) -> RunRecord | None:
        """Return a run's record if it need not be repeated. One that diverged would do so again."""
        record = self.folder.record(*run.key)
        return record if record and record.status in ("ok", "diverged") else None


def _labels(records: Sequence[RunRecord]) -> str:
    return ", ".join(dict.fromkeys(record.label for record in records))
