"""Scratch folders, and whether a disk has room."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from qrotary_bench.errors import InputError
from qrotary_bench.units import size


def scratch_root() -> Path:
    """The temporary folder, unless it lives in memory, where a file would save none."""
    default, spare = Path(tempfile.gettempdir()).resolve(), Path("/var/tmp")
    if "TMPDIR" not in os.environ and _in_memory(default) and os.access(spare, os.W_OK):
        return spare
    return default


@contextlib.contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    try:
        root.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(
            prefix="qrotary-", dir=root, ignore_cleanup_errors=True
        )
    except OSError as error:
        raise InputError(
            f"Cannot write in {root}: {error.strerror}. Give another --master-dir."
        ) from error
    with folder as name:
        yield Path(name).resolve()


def lack_of_room(folder: Path, nbytes: int) -> str | None:
    """If that much cannot be written in `folder`, the end of a sentence that says so."""
    free = shutil.disk_usage(folder).free
    return f"{size(nbytes)}, but {folder} has {size(free)} free" if free < nbytes else None


def _in_memory(folder: Path) -> bool:
    try:
        mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    except OSError:
        return False
    above = [mount for mount in reversed(mounts) if folder.is_relative_to(mount[1])]
    return bool(above) and max(above, key=lambda mount: len(mount[1]))[2] in ("tmpfs", "ramfs")
