"""Writing and locking output files safely, and telling ours from the user's."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from qrotary_bench.errors import InputError

# Writing files so that a reader never finds a part, locking folders, and digests.


@contextlib.contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Make the folder and keep other processes out. If nothing is written, it goes again."""
    lock = FileLock(path / ".lock", timeout=0)
    if (path / ".lock").is_file() and (path / ".lock").stat().st_size:  # Ours is empty.
        raise InputError(f"{path} holds a .lock that we did not write. Give another --out.")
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


def atomic_write(path: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def publish(partial: Path, target: Path) -> None:
    """Rename a file or a folder into place, once everything in it would outlive a power cut."""
    for path in (*partial.rglob("*"), partial):
        _sync(path)
    target.parent.mkdir(exist_ok=True)
    partial.replace(target)
    _sync(target.parent)


def digest_of(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**22):
                digest.update(block)
    return digest.hexdigest()


def slug(text: str) -> str:
    """Any text as a part of a file's name."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text)[:60]


def _sync(path: Path) -> None:
    if path.is_dir():
        # Windows cannot open a folder, and some network file systems cannot sync one.
        with contextlib.suppress(OSError):
            _flush(os.open(path, os.O_RDONLY))
    else:
        _flush(os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR))


def _flush(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


# Which files in a folder are ours: those are never read as data, and no other is replaced.

# `run.json` vouches for the others, so it is written first and moved last.
TRAIN_RESULTS = (
    "model",
    "adapter",
    "samples.md",
    "heldout.jsonl",
    "steps.csv",
    "summary.csv",
    "run.json",
)
REPORT_FILES = ("summary.csv", "steps.csv", "layers.csv", "report.md", "report.html", "plots")


def train_results(rotates: bool) -> list[str]:
    """Beside a run that rotates, an `adapter` is its owner's."""
    return [name for name in TRAIN_RESULTS if name != "adapter" or not rotates]


def own_entries(folder: Path) -> set[str]:
    names = {"qrotary-results"}
    finished = _is_record(folder / "run.json")
    if finished:
        names.update(set(TRAIN_RESULTS) - {"adapter"})
        settings = json.loads((folder / "run.json").read_bytes())["settings"]
        if isinstance(settings, dict) and settings.get("active_blocks") == 0:
            names.add("adapter")
    if finished or any(folder.glob("checkpoints/step-*/checkpoint.json")):
        names.update(("checkpoints", "logs", "earlier"))
    if any(map(_is_record, folder.glob("runs/[0-9]*-seed*.json"))):
        names.update((*REPORT_FILES, "runs", "earlier", "tolerance.json"))
    elif _has_report(folder):  # A merged report has no records beside it.
        names.update(REPORT_FILES)
    return names


def refuse_foreign(folder: Path, names: Iterable[str]) -> None:
    """`names` are about to be written there."""
    own = own_entries(folder)
    there = [name for name in names if (folder / name).exists() or (folder / name).is_symlink()]
    if foreign := [name for name in there if name not in own]:
        raise InputError(
            f"{folder} holds {', '.join(foreign)}, which we did not write and would replace. Move "
            f"{'it' if len(foreign) == 1 else 'them'}, or give another --out."
        )


def check_free_for_report(folder: Path) -> None:
    if _is_record(folder / "run.json"):  # Two of its files have the names of a report's.
        raise InputError(f"{folder} holds a run of train. Give another --out.")
    refuse_foreign(folder, REPORT_FILES)


def _is_record(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        return {"format_version", "settings", "metrics"} <= set(json.loads(path.read_bytes()))
    return False


def _has_report(folder: Path) -> bool:
    with contextlib.suppress(OSError), (folder / "summary.csv").open("rb") as file:
        header = file.readline(4096)
        return b"peak_device_bytes" in header and (folder / "report.html").exists()
    return False
