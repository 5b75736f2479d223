"""Making the runs of a comparison that its folder lacks."""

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
from qrotary_bench.backends.registry import GROUP
from qrotary_bench.backends.spec import (
    MapSpec,
    RunSpec,
)
from qrotary_bench.bench.job import Job, JobKind
from qrotary_bench.bench.launcher import Launcher, SameModelCheck, are_shared, spread
from qrotary_bench.bench.scheduling import PlannedRun, Turns, interpreters, rates, sweep, together
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.files import hash_files
from qrotary_bench.machine.environment import CODE_SUFFIXES, import_closure, package_files
from qrotary_bench.progress import ProgressListener, ProgressTotal
from qrotary_bench.reports.records import REFERENCE, RunRecord, best_learning_rate, new_record
from qrotary_bench.reports.results_folder import ResultsFolder
from qrotary_bench.training.checks import CheckPlan, scored
from qrotary_bench.training.inputs import PreparedInputs

# Digests of the code that makes a run, so that a run of other code is not taken for today's.

_NO_PART_OF_A_RUN = {"cli", "reports", "planning", "finetune", "integrations"}


def code_digests(spec: RunSpec) -> dict[str, str]:
    """Of our own code, and of each plug-in that `spec` names."""
    digests, plugins = {"ours": _our_digest()}, entry_points(group=GROUP)
    for name in [] if spec.is_baseline else spec.given.names:
        if name not in BUILT_IN and name in plugins.names:
            key = f"plugin {name}" if isinstance(spec.given, MapSpec) else "plugin"
            digests[key] = _plugin_digest(plugins[name])
    return digests


@functools.cache
def _our_digest() -> str:
    root = Path(qrotary_bench.__file__).parent
    files = sorted(root.rglob("*.py"))
    return hash_files([f for f in files if f.relative_to(root).parts[0] not in _NO_PART_OF_A_RUN])


def _plugin_digest(entry: EntryPoint) -> str:
    """Its version, its package, and the modules beside it that it imports."""
    version = entry.dist.version if entry.dist else ""
    own = [Path(str(file.locate())) for file in (entry.dist and entry.dist.files) or ()]
    files = {file for file in own if file.suffix in CODE_SUFFIXES and file.is_file()}
    files |= import_closure(package_files(entry.module, installed=True))
    contents = sorted(hash_files([file]) for file in files)
    return hashlib.sha256(repr([entry.value, version, contents]).encode()).hexdigest()


# Making the runs of a comparison that its folder lacks.

_TWIN_WORK, _PROBE_WORK = 0.5, 0.15  # In runs, for the progress.


@dataclasses.dataclass
class Comparison:
    inputs: PreparedInputs[CompareSettings]
    scratch: Path
    folder: ResultsFolder
    methods: Mapping[RunSpec, list[str]]  # Each with the notes for its records.
    listener: ProgressListener
    checks: CheckPlan | None = None

    def __post_init__(self) -> None:
        self._settings = settings = self.inputs.settings
        self._pythons = interpreters(settings.python, list(self.methods))
        self._code = {method: code_digests(method) for method in self.methods}
        self._launcher, self._tally, self._lock = (
            Launcher(),
            ProgressTotal(self.listener),
            threading.Lock(),
        )
        self._timed = not are_shared(settings.devices)
        self._runs: dict[RunSpec, list[RunRecord]] = {method: [] for method in self.methods}
        self._same_model = SameModelCheck(self._launcher)

    def run(self) -> bool:
        """Sweep on the first seed, then the other seeds at each row's best rate, then timing."""
        settings, methods = self._settings, list(self.methods)
        self._set_changed_task_aside()
        self._set_edited_maps_aside()
        self._set_unchecked_runs_aside()
        self._set_stale_runs_aside()
        first = sweep(methods, self.inputs)
        self._expect(first)
        self._train_all(first)
        chosen = {method: best_learning_rate(records) for method, records in self._runs.items()}
        self._train_all([PlannedRun(m, s, chosen[m]) for s in settings.seeds[1:] for m in methods])
        self._time_all()
        return all(
            r.ok or (r.status == "diverged" and r.lr != chosen[method])
            for method, records in self._runs.items()
            for r in records
        )

    def _set_changed_task_aside(self) -> None:
        if runs := self.folder.changed_task_records:
            self.listener.log(
                "The task's model, data or code has changed, so it runs again. Old runs are in "
                f"{self.folder.archive(runs)}."
            )

    def _set_edited_maps_aside(self) -> None:
        """A map's label is its file, and its spec is what that file held."""
        specs = {method.label: str(method) for method in self.methods}
        runs = [r for r in self.folder.records if specs.get(r.label, r.spec) != r.spec]
        if runs:
            labels = ", ".join(dict.fromkeys(record.label for record in runs))
            self.listener.log(
                f"The map in {labels} has changed, so it runs again. Old runs are in "
                f"{self.folder.archive(runs)}."
            )

    def _set_unchecked_runs_aside(self) -> None:
        """A run keeps no weights, so only making it again gives the figures that it lacks."""
        asked = {(method.label, seed) for method in self.methods for seed in self._settings.seeds}
        runs = [
            record
            for record in self.folder.records
            if record.ok and (record.label, record.seed) in asked
            if self.checks and self.checks.lacking({n: c.asked for n, c in record.checks.items()})
        ]
        if runs:
            labels = ", ".join(dict.fromkeys(record.label for record in runs))
            self.listener.log(
                f"The runs of {labels} lack the exact match or the forgetting that is asked for, "
                f"so they are made again. Old runs are in {self.folder.archive(runs)}."
            )

    def _set_stale_runs_aside(self) -> None:
        asked, say = {method.label for method in self.methods}, self.listener.log
        stale = [
            record for record in self.folder.records if record.code != code_digests(record.run_spec)
        ]
        for wanted in (True, False):
            runs = [record for record in stale if (record.label in asked) == wanted]
            labels = ", ".join(dict.fromkeys(record.label for record in runs))
            if runs and wanted:
                place = self.folder.archive(runs)
                say(f"The code of {labels} has changed, so it runs again. Old runs are in {place}.")
            elif runs:
                say(f"Warning: the code of {labels} has changed. Name it to have it run again.")
        for record in self.folder.records:  # Those of an unknown code are left as they are.
            if record.code and record.outdated != (record in stale):
                self.folder.save(dataclasses.replace(record, outdated=record in stale))
        if self.folder.records:
            say(f"Keeping the runs that {self.folder.path} already holds.")

    def _expect(self, first: Sequence[PlannedRun]) -> None:
        work = [1 + _TWIN_WORK * self._has_twin(run) for run in first if not self._kept(run)]
        made = {(r.label, r.seed) for r in self.folder.records if r.ok}
        later = [
            (method.label, seed) for method in self.methods for seed in self._settings.seeds[1:]
        ]
        self._tally.add_work(*work, *(1.0 for run in later if run not in made))

    def _train_all(self, planned: Sequence[PlannedRun]) -> None:
        settings = self._settings
        for run in planned:
            self.folder.reserve(run.method.label, run.seed, run.lr)
        missing = [run for run in planned if not self._kept(run)]
        records: dict[PlannedRun, RunRecord | None] = {}
        if len(settings.devices) == 1 and not settings.no_turns:
            for group in together(missing, self.inputs, str(self.scratch), self.listener.log):
                turns = Turns(len(group))
                tasks = [
                    functools.partial(self._take_turns, turns, *run) for run in enumerate(group)
                ]
                made = spread(tasks, settings.devices * len(group), self._launcher)
                records.update(zip(group, made, strict=True))
        alone = [run for run in missing if not records.get(run)]
        # Alternating the order keeps a slow drift of the machine from favouring a row.
        seeds = {seed: index for index, seed in enumerate(settings.seeds)}
        alone.sort(key=lambda run: (seeds[run.seed], missing.index(run) * (-1) ** seeds[run.seed]))
        tasks = [functools.partial(self._train, run) for run in alone]
        records.update(zip(alone, spread(tasks, settings.devices, self._launcher), strict=True))
        for run in planned:
            self._runs[run.method] += filter(None, [records.get(run) or self._kept(run)])

    def _take_turns(
        self, turns: Turns, place: int, run: PlannedRun, device: str
    ) -> RunRecord | None:
        """None if the others may be why it failed: out of memory, or a GPU that admits only one."""
        try:
            result = self._work(run, device, functools.partial(turns.wait, place), interleaved=True)
        finally:
            turns.leave(place)
        if result["status"] == "oom" or (result["status"] == "crashed" and device != "cpu"):
            self.listener.log(f"{run.method.label} failed beside the others, and will run alone.")
            self._tally.add_work(1.0)
            return None
        return self._save(run, {**result, "turns": turns.name})

    def _train(self, run: PlannedRun, device: str) -> RunRecord | None:
        time_step = self._timed and self._settings.timing_runs > 1
        result = self._work(run, device, also_time_step=time_step)
        if not self._timed:
            result.update(shared_device=True)
            result.get("metrics", {}).pop("tokens_per_s", None)
        return self._save(run, result)

    def _save(self, run: PlannedRun, result: Mapping[str, Any]) -> RunRecord:
        method, result = run.method, dict(result)
        result["notes"] = [*result.get("notes", ()), *self.methods[method]]
        result.update(code=self._code[method], own_interpreter=method.label in self._pythons)
        with self._lock:
            if self.checks and (outputs := result.pop("check_outputs", None)):
                figures, result["checks"] = scored(self.checks, *outputs)
                result["metrics"].update(figures)
            record = new_record(method, run.seed, run.lr, self.inputs.shared, result)
            self.folder.save(record)
        for line in record.traceback.splitlines():
            self.listener.log(line)
        if not record.ok:
            self.listener.log(f"{run.method.label}: {record.status}. {record.detail}")
        return record

    def _time_all(self) -> None:
        """More processes for the rows that took no turns, to show how the machine drifts."""
        settings = self._settings
        apart = [m for m, runs in self._runs.items() if not any(r.turns for r in runs)]
        if not apart and settings.timing_runs > CompareSettings.timing_runs:
            self.listener.log("Every row took turns, so --timing-runs was not needed.")
        for number in range(settings.timing_runs - 1 if self._timed else 0):
            tasks = [functools.partial(self._time, m) for m in apart[:: 1 if number % 2 else -1]]
            spread(tasks, settings.devices, self._launcher)

    def _time(self, method: RunSpec, device: str) -> None:
        good = [record for record in self._runs[method] if record.ok]
        if good and sum(len(r.probe_seconds) for r in good) < self._settings.timing_runs:
            record = good[0]
            self._tally.add_work(_PROBE_WORK)
            run = PlannedRun(method, record.seed, record.lr)
            result = self._work(run, device, kind=JobKind.TIME_STEP)
            if result["status"] == "ok" and result["hardware"] == record.hardware.to_json():
                record.probe_seconds.extend(result["probe_seconds"])
                with self._lock:
                    self.folder.save(record)

    def _work(self, run: PlannedRun, device: str, *wait: Any, **fields: Any) -> dict[str, Any]:
        method = run.method
        with tempfile.TemporaryDirectory(dir=self.scratch) as masters:
            job = Job(
                settings=dataclasses.replace(self._settings, master_dir=masters, device=device),
                spec=method,
                task=self.inputs.source.spec(self.scratch, run.seed),
                seed=run.seed,
                lr=run.lr,
                scratch=str(self.scratch),
                checks=self.checks.work if self.checks else (),
                compiles_unasked=self.inputs.compiles_unasked,
                begun_early=self.inputs.begun_early,
                validate=len(rates(method, self.inputs)) > 1,
                also_noise_floor=self._has_twin(run),
                **fields,
            )
            python = self._pythons.get(method.label)
            if python and (refusal := self._same_model.refusal(job, python)):
                return refusal
            work = (
                _PROBE_WORK
                if job.kind is JobKind.TIME_STEP
                else 1 + _TWIN_WORK * job.also_noise_floor
            )
            with self._tally.track(method.label, work) as progress:
                return self._launcher.run(job, python, progress, *wait)

    def _has_twin(self, run: PlannedRun) -> bool:
        return run.method.label == REFERENCE and run.seed == self._settings.seeds[0]

    def _kept(self, run: PlannedRun) -> RunRecord | None:
        return self.folder.finished_record(run.method.label, run.seed, run.lr)
