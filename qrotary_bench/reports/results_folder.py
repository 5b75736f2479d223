"""The folder that a comparison writes its records to."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import qrotary_bench
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.files import REPORT_FILES, atomic_write, check_no_user_files, slugify
from qrotary_bench.reports.pairing import has_changed_task, pairing_differences
from qrotary_bench.reports.records import (
    RESULTS,
    TOLERANCE,
    RunRecord,
    identity_of,
    read_records,
    record_paths,
)
from qrotary_bench.text_files import read_text

_TOLERANCE_FILE = "tolerance.json"
Key = tuple[str, int, float]


class ResultsFolder:
    """The folder of a running comparison, which the caller has locked.

    `shared` is that of `PreparedInputs`. A folder whose records have other settings is refused.
    A Slurm job works under its command's lock, and writes only the files `reserved` for it.
    """

    def __init__(
        self, path: Path, shared: Mapping[str, Any], reserved: Mapping[Key, Path] | None = None
    ) -> None:
        if (path / "checkpoints").exists() or (path / "run.json").exists():
            raise InputError(f"{path} holds a run of train. Give another --out.")
        check_no_user_files(path, (*REPORT_FILES, _TOLERANCE_FILE))
        self.path, self.records, current = path, read_records(path), identity_of(shared)
        self._paths = dict(reserved or {})
        # The caller archives these, so their settings need not match.
        self.changed_task_records = [r for r in self.records if has_changed_task(r, current)]
        kept = [record for record in self.records if record not in self.changed_task_records]
        for record in kept:
            if parts := pairing_differences(record, current, strict=True, ignored=["seeds"]):
                raise InputError(
                    f"{path} holds results that differ in {', '.join(parts)}. Give another --out."
                )
        if (
            kept
            and len(current.settings["lr"]) > 1
            and kept[0].seed != current.settings["seeds"][0]
        ):
            raise InputError(
                f"{path} holds a learning rate sweep on seed {kept[0].seed}. Begin --seeds with "
                f"{kept[0].seed}, or give another --out."
            )

    def record(self, label: str, seed: int, lr: float) -> RunRecord | None:
        return next((record for record in self.records if record.key == (label, seed, lr)), None)

    def archive(self, stale: Sequence[RunRecord]) -> Path:
        """Move records into a new folder under `earlier`, which `report` can read."""
        target = next_archive(self.path)
        (target / "runs").mkdir(parents=True)
        for path, record in zip(record_paths(self.path), read_records(self.path), strict=True):
            if record in stale:
                self._paths[record.key] = path  # The run that replaces it keeps its number.
                path.rename(target / "runs" / path.name)
        self.records = [record for record in self.records if record not in stale]
        return target

    def reserve(self, label: str, seed: int, lr: float) -> Path:
        """Return a run's file. Numbering them as they are planned keeps the report's order."""
        key, runs = (label, seed, lr), self.path / "runs"
        if key not in self._paths:
            name = (
                f"{slugify(label)}-seed{seed}-{hashlib.sha256(repr(key).encode()).hexdigest()[:6]}"
            )
            known = [*runs.glob("[0-9][0-9][0-9][0-9]-*.json"), *self._paths.values()]
            number = max((int(file.name[:4]) for file in known), default=0) + 1
            self._paths[key] = next(runs.glob(f"*-{name}.json"), runs / f"{number:04d}-{name}.json")
        return self._paths[key]

    def save(self, record: RunRecord) -> None:
        path = self.reserve(*record.key)
        path.parent.mkdir(exist_ok=True)
        atomic_write(path, json.dumps(record.to_json(), allow_nan=False).encode())
        self.records = [r for r in self.records if r.key != record.key] + [record]


def next_archive(folder: Path) -> Path:
    """Return the first `earlier/N` that does not exist yet."""
    numbered = (folder / "earlier" / str(number) for number in itertools.count(1))
    return next(path for path in numbered if not path.exists())


def default_folder(shared: Mapping[str, Any]) -> Path:
    """Return a folder that only the same command finds again, with or without more seeds."""
    settings = {**shared["settings"], "seeds": shared["settings"]["seeds"][:1]}
    # Only the data's digest counts: a folder that was read may have gained these results.
    facts = {**shared, "settings": settings, "data": shared["data"]["digest"]}
    identity = json.dumps([qrotary_bench.__version__, facts], sort_keys=True).encode()
    model = slugify(Path(settings.get("task") or settings["model"]).name)
    return RESULTS / f"{model}-{hashlib.sha256(identity).hexdigest()[:8]}"


def default_date(model: str) -> str | None:
    """Return the date that this model's chat template printed in its existing default folders.

    The date is among the tokens, so a command needs it to find its folder on another day.
    """
    dates = []
    for folder in RESULTS.glob(f"{slugify(Path(model).name)}-{'[0-9a-f]' * 8}"):
        with contextlib.suppress(InputError):  # A damaged folder stops only its own command.
            dates += [record.data.date for record in read_records(folder)]
    return max(filter(None, dates), default=None)


def write_tolerance(folder: Path, tolerance: float) -> None:
    """Write the tolerance to its own file, since it changes no run. The default needs none."""
    if tolerance != TOLERANCE or (folder / _TOLERANCE_FILE).exists():
        atomic_write(folder / _TOLERANCE_FILE, json.dumps(tolerance).encode())


def read_tolerance(folder: Path) -> float | None:
    path = folder / _TOLERANCE_FILE
    try:
        return validate_tolerance(json.loads(read_text(path))) if path.exists() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({one_line(error)}). Remove it.") from error


def validate_tolerance(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise InputError(
            f"--tolerance is a share of the loss that dense gains, above 0 and at most 1, not "
            f"{value!r}. For 5%, give 0.05."
        )
    return float(value)
