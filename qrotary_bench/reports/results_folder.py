"""The results' folder while a comparison writes to it."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import qrotary_bench
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.files import slug, write_whole
from qrotary_bench.outputs import REPORT_FILES, refuse_foreign
from qrotary_bench.reports.records import (
    TOLERANCE,
    Record,
    differences,
    read_records,
    record_paths,
    setting_differences,
)
from qrotary_bench.reports.tasks.identity import changed, is_own_task
from qrotary_bench.text_files import read_text

RESULTS = Path("qrotary-results")
_TOLERANCE_FILE = "tolerance.json"


class ResultsFolder:
    """For a folder that is `held`, and only for the settings that its records were made with."""

    def __init__(self, path: Path, shared: Mapping[str, Any]) -> None:
        if (path / "checkpoints").exists() or (path / "run.json").exists():
            raise InputError(f"{path} holds a run of train. Give another --out.")
        refuse_foreign(path, (*REPORT_FILES, _TOLERANCE_FILE))
        self.path, self.records = path, read_records(path)
        self._paths: dict[tuple[str, int, float], Path] = {}
        # The caller sets these aside, so their settings bind nothing.
        self.of_changed_task = [r for r in self.records if _has_changed_task(r, shared)]
        kept = [record for record in self.records if record not in self.of_changed_task]
        for record in kept:
            if found := differences(record, _with_seeds(shared, 0), strict=True):
                raise InputError(
                    f"{path} holds results that differ in {', '.join(found)}. Give another --out."
                )
        seed = kept[0]["seed"] if kept else None
        if len(shared["settings"]["lr"]) > 1 and seed not in (None, shared["settings"]["seeds"][0]):
            raise InputError(
                f"{path} holds a sweep of rates on seed {seed}. Begin --seeds with {seed}, or give "
                "another --out."
            )

    def finished(self, label: str, seed: int, lr: float) -> Record | None:
        """A run that need not be made again. One that diverged would only diverge again."""
        found = (r for r in self.records if _key(r) == (label, seed, lr))
        return next((record for record in found if record["status"] in ("ok", "diverged")), None)

    def set_aside(self, stale: Sequence[Record]) -> Path:
        """Move records into a new folder under `earlier`, which `report` can read."""
        numbered = (self.path / "earlier" / str(number) for number in itertools.count(1))
        target = next(path for path in numbered if not path.exists())
        (target / "runs").mkdir(parents=True)
        for path, record in zip(record_paths(self.path), read_records(self.path), strict=True):
            if record in stale:
                self._paths[_key(record)] = path  # Its successor keeps its place.
                path.rename(target / "runs" / path.name)
        self.records = [record for record in self.records if record not in stale]
        return target

    def reserve(self, label: str, seed: int, lr: float) -> Path:
        """Files are numbered as the runs are planned, so that rows keep their order."""
        key, runs = (label, seed, lr), self.path / "runs"
        if key not in self._paths:
            name = f"{slug(label)}-seed{seed}-{hashlib.sha256(repr(key).encode()).hexdigest()[:6]}"
            known = [*runs.glob("[0-9][0-9][0-9][0-9]-*.json"), *self._paths.values()]
            number = max((int(file.name[:4]) for file in known), default=0) + 1
            self._paths[key] = next(runs.glob(f"*-{name}.json"), runs / f"{number:04d}-{name}.json")
        return self._paths[key]

    def save(self, record: Record) -> None:
        path = self.reserve(*_key(record))
        path.parent.mkdir(exist_ok=True)
        write_whole(path, json.dumps(record, allow_nan=False).encode())
        self.records = [r for r in self.records if _key(r) != _key(record)] + [record]


def default_folder(shared: Mapping[str, Any]) -> Path:
    """The same command finds its folder again, also with more seeds. Any other gets a new one."""
    # Not the whole account of the data: a folder that was read may have gained these results.
    facts = {**_with_seeds(shared, 1), "data": shared["data"]["digest"]}
    identity = json.dumps([qrotary_bench.__version__, facts], sort_keys=True).encode()
    model = slug(Path(shared["settings"].get("task") or shared["settings"]["model"]).name)
    return RESULTS / f"{model}-{hashlib.sha256(identity).hexdigest()[:8]}"


def default_date(model: str) -> str | None:
    """The day that this model's chat template printed for the default folders that exist.

    The date is among the tokens, so only with it does a command find its folder on another day.
    """
    dates = []
    for folder in RESULTS.glob(f"{slug(Path(model).name)}-{'[0-9a-f]' * 8}"):
        with contextlib.suppress(InputError):  # A damaged folder stops only its own command.
            dates += [record["data"].get("date") for record in read_records(folder)]
    return max(filter(None, dates), default=None)


def store_tolerance(folder: Path, tolerance: float) -> None:
    """It changes no run, so it is no part of a record. The default needs no file."""
    if tolerance != TOLERANCE or (folder / _TOLERANCE_FILE).exists():
        write_whole(folder / _TOLERANCE_FILE, json.dumps(tolerance).encode())


def stored_tolerance(folder: Path) -> float | None:
    path = folder / _TOLERANCE_FILE
    try:
        return checked_tolerance(json.loads(read_text(path))) if path.exists() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({one_line(error)}). Remove it.") from error


def checked_tolerance(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise InputError(
            f"--tolerance is a share of the reference's gain, above 0 and at most 1, not "
            f"{value!r}. For 5%, give 0.05."
        )
    return float(value)


def _has_changed_task(record: Record, shared: Mapping[str, Any]) -> bool:
    """Other steps read other training batches, and that is no change of the task."""
    if not (is_own_task(record) and is_own_task(shared)):
        return False
    alike = not setting_differences(record, _with_seeds(shared, 0), strict=True)
    return changed(record, shared, "task") or (alike and changed(record, shared, "train"))


def _with_seeds(shared: Mapping[str, Any], count: int) -> dict[str, Any]:
    """With only its first so many seeds, or with no such setting."""
    settings = dict(shared["settings"])
    if seeds := settings.pop("seeds")[:count]:
        settings["seeds"] = seeds
    return {**shared, "settings": settings}


def _key(record: Record) -> tuple[str, int, float]:
    return record["label"], record["seed"], record["lr"]
