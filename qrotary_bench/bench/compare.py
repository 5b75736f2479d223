"""`compare`: the same training under each backend and baseline, each run in a fresh process."""

import dataclasses
import functools
import tempfile
import threading
from pathlib import Path
from typing import Any

from qrotary_bench.bench.devices import are_shared, spread, with_devices
from qrotary_bench.bench.job import Job
from qrotary_bench.bench.launcher import Launcher
from qrotary_bench.bench.methods import interpreters, method_specs, rates
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.files import held
from qrotary_bench.machine.disk import scratch_folder, scratch_root
from qrotary_bench.options import build
from qrotary_bench.progress import ProgressListener, Silent
from qrotary_bench.reports.records import Record, best_rate, new_record
from qrotary_bench.reports.report import Report, load_report
from qrotary_bench.reports.results_folder import ResultsFolder, default_folder
from qrotary_bench.training.inputs import PreparedInputs, prepare
from qrotary_bench.training.methods.registry import MethodSpec


def compare(**options: Any) -> Report:
    """Train one model under several backends, and report memory, speed and loss.

    The arguments are the flags of `qrotary-bench compare`, with underscores. Runs that `out`
    already holds are not made again. A run that fails is a row of the report; bad input raises
    `InputError` before any run starts.
    """
    return run_comparison(build(CompareSettings, options), Silent())[0]


def run_comparison(settings: CompareSettings, listener: ProgressListener) -> tuple[Report, bool]:
    """The report, and whether every run that was asked for finished."""
    settings, placement = with_devices(settings)
    methods = method_specs(settings, placement.device, listener.say)
    pythons = interpreters(settings.python, methods)
    root = Path(settings.master_dir).expanduser() if settings.master_dir else scratch_root()
    with scratch_folder(root) as scratch:
        inputs = prepare(settings, placement, scratch)
        inputs.announce(listener.say)
        out = Path(settings.out).expanduser() if settings.out else default_folder(inputs.shared)
        with held(out):
            folder = ResultsFolder(out, inputs.shared)
            comparison = _Comparison(inputs, scratch, folder, methods, pythons, listener)
            try:
                finished = comparison.run()
            finally:
                if folder.records:
                    load_report(out).save(out)
    return load_report(out), finished


@dataclasses.dataclass
class _Comparison:
    inputs: PreparedInputs[CompareSettings]
    scratch: Path
    folder: ResultsFolder
    methods: list[MethodSpec]
    pythons: dict[str, str]
    listener: ProgressListener

    def __post_init__(self) -> None:
        self._settings, self._launcher = self.inputs.settings, Launcher()
        self._timed = not are_shared(self._settings.devices)
        self._lock, self._done = threading.Lock(), 0

    def run(self) -> bool:
        """Sweep on the first seed, then the other seeds at each row's best rate, then timing."""
        settings = self._settings
        if self.folder.records:
            self.listener.say(f"Keeping the runs that {self.folder.path} already holds.")
        first, *others = settings.seeds
        runs: dict[MethodSpec, list[Record]] = {method: [] for method in self.methods}
        self._train_all(runs, [(m, first, lr) for m in self.methods for lr in self._rates(m)])
        chosen = {method: best_rate(records) for method, records in runs.items()}
        planned = [(m, s, chosen[m]) for i, s in enumerate(others) for m in self._in_turn(i)]
        self._train_all(runs, planned)
        for number in range(settings.timing_runs - 1 if self._timed else 0):
            tasks = [functools.partial(self._time, m, runs[m]) for m in self._in_turn(number)]
            spread(tasks, settings.devices, self._launcher)
        return all(
            r["status"] == "ok" or (r["status"] == "diverged" and r["lr"] != chosen[method])
            for method, records in runs.items()
            for r in records
        )

    def _rates(self, method: MethodSpec) -> tuple[float, ...]:
        return rates(method, self._settings.lr, self.inputs.default_lr)

    def _in_turn(self, number: int) -> list[MethodSpec]:
        """Alternating the order keeps a slow drift of the machine from favouring a row."""
        return self.methods[:: 1 if number % 2 else -1]

    def _train_all(
        self, runs: dict[MethodSpec, list[Record]], planned: list[tuple[MethodSpec, int, float]]
    ) -> None:
        for method, seed, lr in planned:
            self.folder.reserve(method.label, seed, lr)
        tasks = [functools.partial(self._train, *run) for run in planned]
        records = spread(tasks, self._settings.devices, self._launcher)
        for (method, _, _), record in zip(planned, records, strict=True):
            runs[method].append(record)

    def _train(self, method: MethodSpec, seed: int, lr: float, device: str) -> Record:
        record = self.folder.finished(method.label, seed, lr)
        if record is None:
            result = self._work(method, device, seed=seed, lr=lr)
            record = new_record(method._asdict(), seed, lr, self.inputs.shared, result)
            if not self._timed:
                record.update(shared_device=True, probe_seconds=[])
                record["metrics"].pop("tokens_per_s", None)
            with self._lock:
                self.folder.save(record)
            if record["status"] != "ok":
                self.listener.say(f"{method.label}: {record['status']}. {record['detail']}")
        self._done += 1
        return record

    def _time(self, method: MethodSpec, records: list[Record], device: str) -> None:
        good = [record for record in records if record["status"] == "ok"]
        if good and sum(len(r["probe_seconds"]) for r in good) < self._settings.timing_runs:
            record = good[0]
            result = self._work(
                method, device, seed=record["seed"], lr=record["lr"], only_timing=True
            )
            if result["status"] == "ok" and result["hardware"] == record["hardware"]:
                record["probe_seconds"] += result["probe_seconds"]
                with self._lock:
                    self.folder.save(record)
            self._done += 1

    def _work(self, method: MethodSpec, device: str, **fields: Any) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as masters:
            job = Job(
                settings=dataclasses.replace(self._settings, master_dir=masters, device=device),
                method=method,
                task=self.inputs.task,
                scratch=str(self.scratch),
                validate=len(self._rates(method)) > 1,
                **fields,
            )
            progress = functools.partial(self._progress, method.label)
            progress("starting", 0.0)
            return self._launcher.run(job, self.pythons.get(method.label), progress)

    def _progress(self, label: str, phase: str, fraction: float) -> None:
        settings = self._settings
        runs = (len(self._rates(method)) + len(settings.seeds) - 1 for method in self.methods)
        total = sum(max(count, settings.timing_runs * self._timed) for count in runs)
        with self._lock:
            self.listener.progress(self._done + fraction, total, f"{label}: {phase}")
