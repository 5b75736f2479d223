"""The results' folder while a comparison writes to it."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import qrotary_bench
from qrotary_bench.errors import InputError
from qrotary_bench.reports.records import Record, differences, read_records

RESULTS = Path("qrotary-results")


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """Make the folder and keep other processes out. If nothing is written, it goes again."""
    lock = FileLock(path / ".lock", timeout=0)
    try:
        made = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another process is writing to {path}. Give another --out.") from error
    except OSError as error:
        raise InputError(
            f"Cannot write to {path}: {error.strerror}. Give another --out."
        ) from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (path / ".lock").unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()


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


def write_whole(path: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _key(record: Record) -> tuple[str, int, float]:
    return record["label"], record["seed"], record["lr"]


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text)[:60]
