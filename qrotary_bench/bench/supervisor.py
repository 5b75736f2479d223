"""Supervising a run of a comparison: its pace, its finished phases, and what an interrupt keeps."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from qrotary_bench.bench.job import Phase, Supervisor
from qrotary_bench.bench.scheduling import Interleaver
from qrotary_bench.reports.records import RunRecord

# The keys of a record that its worker did not give, or that a resumed worker gives anew.
_NOT_RESUMED = ("status", "detail", "settings", "model", "data", "lost_job", "log")
_OF_THE_TIMES = ("onednn", "job")


@dataclasses.dataclass
class RunSupervisor(Supervisor):
    """`save` stores a result and returns its record. `is_undecided` judges such a record."""

    on_progress: Callable[[str, float], None]
    save: Callable[[dict[str, Any]], RunRecord | None]
    is_undecided: Callable[[RunRecord], bool]
    group: Interleaver | None = None
    index: int = 0  # In the group.
    _holds_weights: bool | None = None  # None until it has trained.
    _record: RunRecord | None = None

    @property
    def is_at_stake(self) -> bool:
        if self._holds_weights is None:
            return bool(self.group and self.group.has_trained)
        return self._holds_weights

    def progress(self, phase: str, fraction: float) -> None:
        self.on_progress(phase, fraction)

    def wait(self, stage: int, round: float) -> bool:
        return bool(self.group and self.group.wait(self.index, stage, round))

    def hold_weights(self, holds: bool) -> None:
        self._holds_weights = holds
        if self.group:
            self.group.has_trained = True

    def keep(self, result: dict[str, Any]) -> None:
        self._record = self.save(result)

    def wants_extra(self) -> bool:
        return bool(self._record and self.is_undecided(self._record))


def result_to_resume(record: RunRecord | None, own_interpreter: bool) -> dict[str, Any] | None:
    """Return what a worker continues from, if `record` is an interrupted run's."""
    if not (record and record.is_resumable and record.own_interpreter == own_interpreter):
        return None
    dropped = _NOT_RESUMED + _OF_THE_TIMES * (not has_trained(record))
    stored = {**record.to_json(), "job": record.job}
    return {key: value for key, value in stored.items() if key not in dropped}


def has_trained(record: RunRecord | None) -> bool:
    """Return whether `record` is that of a run which was interrupted after its training."""
    return bool(record and record.is_resumable and Phase.TRAINING in record.phases)


def describe_kept(records: Sequence[RunRecord]) -> str:
    """Say what a results folder holds after an interrupt, and what the same command will do."""
    kept: dict[str, list[RunRecord]] = {
        "Finished": [r for r in records if r.status in ("ok", "diverged")],
        "Trained and evaluated, with only memory or training noise left to measure": [
            *filter(has_trained, records)
        ],
        "Measured before training, but to be trained from step 1": [
            r for r in records if r.is_resumable and not has_trained(r)
        ],
    }
    sentences = [f"{title}: {_names(runs, records)}." for title, runs in kept.items() if runs]
    if not sentences:
        return "No run had finished a phase, so nothing was kept."
    return " ".join([*sentences, "Repeat the command to continue from there."])


def _names(runs: Sequence[RunRecord], records: Sequence[RunRecord]) -> str:
    """Name the runs' configurations, with a count of runs where any configuration has several."""
    labels, several = [run.label for run in runs], len({r.label for r in records}) < len(records)
    counts = {label: labels.count(label) for label in labels}
    return ", ".join(
        label + f" ({count} run{'s' * (count > 1)})" * several for label, count in counts.items()
    )
