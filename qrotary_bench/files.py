"""Writing files so that a reader never finds a part, locking folders, and digests."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from qrotary_bench.errors import InputError


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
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


def write_whole(path: Path, content: bytes) -> None:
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
