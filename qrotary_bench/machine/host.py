"""Host memory and disk space, and scratch folders."""

import contextlib
import ctypes
import functools
import glob
import os
import shutil
import socket
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock

from qrotary_bench.errors import InputError
from qrotary_bench.files import slug
from qrotary_bench.units import size

# What we ask of the operating system about its memory.


def release_freed_memory() -> None:
    """Hand freed pages back. glibc keeps them, and the process grows to many times its tensors."""
    if trim := _malloc_trim():
        trim(0)


class MemoryKeeper:
    """Releases freed pages at a rotation, but only once the process has outgrown its need.

    The next steps must fault released pages in again, which cost a seventh of the training time at
    an interval of 2. The need is the most that a visit took right after a release.
    """

    def __init__(self) -> None:
        self._need, self._just_released = 0, False

    def tidy(self) -> None:
        resident = _status_bytes("VmRSS") or 0
        if self._just_released:
            self._need = max(self._need, resident)
        self._just_released = resident > self._need + min(self._need // 10, 2**28)
        if self._just_released:
            release_freed_memory()


def peak_rss_bytes() -> int | None:
    """This process's own peak. On Linux, `ru_maxrss` would include the parent's."""
    if peak := _status_bytes("VmHWM"):
        return peak
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def available_bytes() -> int:
    """What is free now, within a container's limit if there is one."""
    import psutil

    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # No limit reads as "max".
        group = Path("/sys/fs/cgroup")
        used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))["anon"]
        available = min(available, int((group / "memory.max").read_text()) - int(used))
    return available


def _status_bytes(field: str) -> int | None:
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024
    return None


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


# Scratch folders, and whether a disk has room.

# By machine, since a shared disk may not show one machine the locks of another.
_LOCK = f"in-use-{slug(socket.gethostname())}.lock"


class OwnFolder:
    """A new folder, which goes with this object. Making one clears those of killed processes.

    Each holds a lock, which the system lets go of however its process ends.
    """

    def __init__(self, parent: Path, prefix: str) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        clear_stale(parent)
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).resolve()
        # Under its name only once it is held, or a neighbour could take the folder for stale.
        lock = _lock(self.path / "starting.lock")
        with contextlib.suppress(OSError, NotImplementedError):  # Not every file system locks.
            lock.acquire()
            Path(lock.lock_file).rename(self.path / _LOCK)
        self.remove = weakref.finalize(self, _remove, os.getpid(), self.path, lock)


def clear_stale(parent: Path) -> None:
    """Remove each `OwnFolder` there whose process has ended. Those of `train` lie one deeper."""
    for depth in (1, 2):
        # Unlike `Path.glob`, this passes over a folder that a neighbour removes meanwhile.
        for name in glob.glob("qrotary-*/" * depth + _LOCK, root_dir=parent):  # noqa: PTH207
            with contextlib.suppress(OSError, NotImplementedError), _lock(parent / name):
                shutil.rmtree((parent / name).parent)


def scratch_root() -> Path:
    """The temporary folder, unless it lives in memory, where a file would save none."""
    default, spare = Path(tempfile.gettempdir()).resolve(), Path("/var/tmp")
    if "TMPDIR" not in os.environ and _in_memory(default) and os.access(spare, os.W_OK):
        return spare
    return default


@contextlib.contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    try:
        folder = OwnFolder(root, "qrotary-")
    except OSError as error:
        raise InputError(
            f"Cannot write in {root}: {error.strerror}. Give another --master-dir."
        ) from error
    try:
        yield folder.path
    finally:
        folder.remove()


def lack_of_room(folder: Path, nbytes: int) -> str | None:
    """If that much cannot be written in `folder`, the end of a sentence that says so."""
    free = shutil.disk_usage(folder).free
    return f"{size(nbytes)}, but {folder} has {size(free)} free" if free < nbytes else None


def _lock(file: Path) -> BaseFileLock:
    return FileLock(file, timeout=0, thread_local=False)


def _remove(owner: int, folder: Path, lock: BaseFileLock) -> None:
    if os.getpid() == owner:  # A forked data loader must not delete its parent's files.
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def _in_memory(folder: Path) -> bool:
    try:
        mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    except OSError:
        return False
    above = [mount for mount in reversed(mounts) if folder.is_relative_to(mount[1])]
    return bool(above) and max(above, key=lambda mount: len(mount[1]))[2] in ("tmpfs", "ramfs")
