"""`compare`: the same training under each backend and baseline, each run in a fresh process."""

import dataclasses
import functools
import tempfile
import threading
from pathlib import Path
from typing import Any

from qrotary_bench.bench.devices import are_shared, spread, with_devices
from qrotary_bench.bench.entries import interpreters, make_entries, rates
from qrotary_bench.bench.job import Entry, Job
from qrotary_bench.bench.observer import Observer, Silent
from qrotary_bench.bench.options import build
from qrotary_bench.bench.process import Workers
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.bench.workspace import Workspace, prepare, scratch_folder
from qrotary_bench.host import scratch_root
from qrotary_bench.reports.folder import ResultsFolder, default_folder, held
from qrotary_bench.reports.records import Record, best_rate, new_record
from qrotary_bench.reports.report import Report, load_report


def compare(**options: Any) -> Report:
    """Train one model under several backends, and report memory, speed and loss.

    The arguments are the flags of `qrotary-bench compare`, with underscores. Runs that `out`
    already holds are not made again. A run that fails is a row of the report; bad input raises
    `InputError` before any run starts.
    """
    return run_comparison(build(CompareSettings, options), Silent())[0]


def run_comparison(settings: CompareSettings, observer: Observer) -> tuple[Report, bool]:
    """The report, and whether every run that was asked for finished."""
    settings = with_devices(settings)
    entries = make_entries(settings, observer.say)
    pythons = interpreters(settings, entries)
    root = Path(settings.master_dir).expanduser() if settings.master_dir else scratch_root()
    with scratch_folder(root) as scratch:
        workspace = prepare(settings, scratch)
        workspace.announce(observer.say)
        out = Path(settings.out).expanduser() if settings.out else default_folder(workspace.shared)
        with held(out):
            folder = ResultsFolder(out, workspace.shared)
            comparison = _Comparison(workspace, scratch, folder, entries, pythons, observer)
            try:
                finished = comparison.run()
            finally:
                if folder.records:
                    load_report(out).save(out)
    return load_report(out), finished


@dataclasses.dataclass
class _Comparison:
    workspace: Workspace[CompareSettings]
    scratch: Path
    folder: ResultsFolder
    entries: list[Entry]
    pythons: dict[str, str]
    observer: Observer

    def __post_init__(self) -> None:
        self._settings, self._workers = self.workspace.settings, Workers()
        self._timed = not are_shared(self._settings.devices)
        self._lock, self._done = threading.Lock(), 0

    def run(self) -> bool:
        """Sweep on the first seed, then the other seeds at each row's best rate, then timing."""
        settings = self._settings
        if self.folder.records:
            self.observer.say(f"Keeping the runs that {self.folder.path} already holds.")
        first, *others = settings.seeds
        runs: dict[Entry, list[Record]] = {entry: [] for entry in self.entries}
        self._train_all(runs, [(e, first, lr) for e in self.entries for lr in self._rates(e)])
        chosen = {entry: best_rate(records) for entry, records in runs.items()}
        planned = [(e, s, chosen[e]) for i, s in enumerate(others) for e in self._in_turn(i)]
        self._train_all(runs, planned)
        for number in range(settings.timing_runs - 1 if self._timed else 0):
            tasks = [functools.partial(self._time, e, runs[e]) for e in self._in_turn(number)]
            spread(tasks, settings.devices, self._workers)
        return all(
            r["status"] == "ok" or (r["status"] == "diverged" and r["lr"] != chosen[entry])
            for entry, records in runs.items()
            for r in records
        )

    def _rates(self, entry: Entry) -> tuple[float, ...]:
        return rates(entry, self._settings, self.workspace.default_lr)

    def _in_turn(self, number: int) -> list[Entry]:
        """Alternating the order keeps a slow drift of the machine from favouring a row."""
        return self.entries[:: 1 if number % 2 else -1]

    def _train_all(
        self, runs: dict[Entry, list[Record]], planned: list[tuple[Entry, int, float]]
    ) -> None:
        for entry, seed, lr in planned:
            self.folder.reserve(entry.label, seed, lr)
        tasks = [functools.partial(self._train, *run) for run in planned]
        records = spread(tasks, self._settings.devices, self._workers)
        for (entry, _, _), record in zip(planned, records, strict=True):
            runs[entry].append(record)

    def _train(self, entry: Entry, seed: int, lr: float, device: str) -> Record:
        record = self.folder.finished(entry.label, seed, lr)
        if record is None:
            result = self._work(entry, device, seed=seed, lr=lr)
            record = new_record(entry._asdict(), seed, lr, self.workspace.shared, result)
            if not self._timed:
                record.update(shared_device=True, probe_seconds=[])
                record["metrics"].pop("tokens_per_s", None)
            with self._lock:
                self.folder.save(record)
            if record["status"] != "ok":
                self.observer.say(f"{entry.label}: {record['status']}. {record['detail']}")
        self._done += 1
        return record

    def _time(self, entry: Entry, records: list[Record], device: str) -> None:
        good = [record for record in records if record["status"] == "ok"]
        if good and sum(len(r["probe_seconds"]) for r in good) < self._settings.timing_runs:
            record = good[0]
            result = self._work(
                entry, device, seed=record["seed"], lr=record["lr"], only_timing=True
            )
            if result["status"] == "ok" and result["hardware"] == record["hardware"]:
                record["probe_seconds"] += result["probe_seconds"]
                with self._lock:
                    self.folder.save(record)
            self._done += 1

    def _work(self, entry: Entry, device: str, **fields: Any) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as masters:
            job = Job(
                settings=dataclasses.replace(self._settings, master_dir=masters, device=device),
                entry=entry,
                model_folder=str(self.workspace.model_folder),
                data_folder=str(self.scratch),
                validate=len(self._rates(entry)) > 1,
                **fields,
            )
            progress = functools.partial(self._progress, entry.label)
            progress("starting", 0.0)
            return self._workers.run(job, self.pythons.get(entry.label), progress)

    def _progress(self, label: str, phase: str, fraction: float) -> None:
        settings = self._settings
        runs = (len(self._rates(entry)) + len(settings.seeds) - 1 for entry in self.entries)
        total = sum(max(count, settings.timing_runs * self._timed) for count in runs)
        with self._lock:
            self.observer.progress(self._done + fraction, total, f"{label}: {phase}")
