"""The results' folder while a comparison writes to it."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import qrotary_bench
from qrotary_bench.errors import InputError
from qrotary_bench.files import slug, write_whole
from qrotary_bench.reports.records import Record, differences, read_records

RESULTS = Path("qrotary-results")


class ResultsFolder:
    """For a folder that is `held`, and only for the settings that its records were made with."""

    def __init__(self, path: Path, shared: Mapping[str, Any]) -> None:
        if (path / "checkpoints").exists() or (path / "run.json").exists():
            raise InputError(f"{path} holds a run of train. Give another --out.")
        self.path, self.records = path, read_records(path)
        self._paths: dict[tuple[str, int, float], Path] = {}
        for record in self.records:
            if found := differences(record, shared, strict=True):
                raise InputError(
                    f"{path} holds results that differ in {', '.join(found)}. Give another --out."
                )

    def finished(self, label: str, seed: int, lr: float) -> Record | None:
        """A run that need not be made again. One that diverged would only diverge again."""
        found = (r for r in self.records if _key(r) == (label, seed, lr))
        return next((record for record in found if record["status"] in ("ok", "diverged")), None)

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
    """The same command finds its folder again, and any other gets a new one."""
    identity = json.dumps([qrotary_bench.__version__, shared], sort_keys=True).encode()
    model = slug(Path(shared["settings"]["model"]).name)
    return RESULTS / f"{model}-{hashlib.sha256(identity).hexdigest()[:8]}"


def _key(record: Record) -> tuple[str, int, float]:
    return record["label"], record["seed"], record["lr"]
