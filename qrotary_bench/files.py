"""Writing and locking output files safely, and telling generated files from the user's.

Generated files are never read as training data, and the user's files are never replaced.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from qrotary_bench.errors import InputError

# How messages and records name the data that needs no download.
BUILT_IN_EXAMPLES, BUILT_IN_TEXT = "the built-in examples", "the built-in text"
# `run.json` marks the others as generated, so it is written first and moved last.
_TRAIN_OUTPUTS = (
    "model",
    "adapter",
    "served-codes",
    "samples.md",
    "heldout.jsonl",
    "steps.csv",
    "summary.csv",
    "run.json",
)
REPORT_FILES = ("summary.csv", "steps.csv", "layers.csv", "report.md", "report.html", "plots")


@contextlib.contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create a folder and lock other processes out. Remove it again if nothing was written."""
    lock = FileLock(path / ".lock", timeout=0)
    if (path / ".lock").is_file() and (path / ".lock").stat().st_size:  # Ours is empty.
        raise InputError(f"{path} contains a .lock that we did not write. Give another --out.")
    try:
        created = [folder for folder in (path, *path.parents) if not folder.exists()]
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
            for folder in created:
                folder.rmdir()


def atomic_write(path: Path, content: bytes) -> None:
    """Write a file so that a reader sees the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        atomic_rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def atomic_rename(partial: Path, target: Path) -> None:
    """Flush a file or folder to disk, so that it survives a power cut, and rename it into place."""
    for path in (*partial.rglob("*"), partial):
        _sync(path)
    target.parent.mkdir(exist_ok=True)
    partial.replace(target)
    _sync(target.parent)


def hash_files(paths: list[Path]) -> str:
    """Return the SHA-256 of the files' concatenated contents."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**22):
                digest.update(block)
    return digest.hexdigest()


def slugify(text: str) -> str:
    """Make any text safe to use as part of a file name."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text)[:60]


def _sync(path: Path) -> None:
    if path.is_dir():
        # Windows cannot open a folder, and some network file systems cannot sync one.
        with contextlib.suppress(OSError):
            _fsync_and_close(os.open(path, os.O_RDONLY))
    else:
        _fsync_and_close(os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR))


def _fsync_and_close(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def train_outputs(rotates: bool) -> list[str]:
    """Return the names that `train` writes. If a run rotates, any `adapter` is the user's."""
    return [name for name in _TRAIN_OUTPUTS if name != "adapter" or not rotates]


def generated_names(folder: Path) -> set[str]:
    """Return the names in `folder` that belong to our commands, judging by the records there."""
    names = {"qrotary-results"}
    finished = _is_record(folder / "run.json")
    if finished:
        names.update(set(_TRAIN_OUTPUTS) - {"adapter"})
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


def check_no_user_files(folder: Path, names: Iterable[str]) -> None:
    """Raise `InputError` if writing `names` in `folder` would replace a file of the user's."""
    generated = generated_names(folder)
    existing = [name for name in names if (folder / name).exists() or (folder / name).is_symlink()]
    if user_files := [name for name in existing if name not in generated]:
        raise InputError(
            f"{folder} contains {', '.join(user_files)}, which we did not write and would replace. "
            f"Move {'it' if len(user_files) == 1 else 'them'}, or give another --out."
        )


def check_free_for_report(folder: Path) -> None:
    if _is_record(folder / "run.json"):  # Two of its files have the names of a report's.
        raise InputError(f"{folder} contains a run of train. Give another --out.")
    check_no_user_files(folder, REPORT_FILES)


def _is_record(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        return {"format_version", "settings", "metrics"} <= set(json.loads(path.read_bytes()))
    return False


def _has_report(folder: Path) -> bool:
    with contextlib.suppress(OSError), (folder / "summary.csv").open("rb") as file:
        header = file.readline(4096)
        return b"peak_device_bytes" in header and (folder / "report.html").exists()
    return False
