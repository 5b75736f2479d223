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

import psutil
from filelock import BaseFileLock, FileLock

from qrotary_bench.errors import InputError
from qrotary_bench.files import slugify
from qrotary_bench.units import format_size

# Named for the host, because on a shared disk one machine may not see another's locks.
_LOCK_NAME = f"in-use-{slugify(socket.gethostname())}.lock"
_SLURM_VARIABLES = ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")


def release_freed_memory() -> None:
    """Return freed pages to the OS. glibc keeps them, so RSS grows to many times the tensors."""
    if trim := _malloc_trim():
        trim(0)


class HeapTrimmer:
    """A policy that releases freed pages at a rotation, only if RSS has outgrown the working set.

    The next steps must fault released pages in again, which cost a seventh of the training time at
    an interval of 2. The working set is the highest RSS seen one active period after a release.
    """

    def __init__(self) -> None:
        self._working_set, self._just_released = 0, False

    def trim_if_needed(self) -> None:
        rss = psutil.Process().memory_info().rss
        if self._just_released:
            self._working_set = max(self._working_set, rss)
        self._just_released = rss > self._working_set + min(self._working_set // 10, 2**28)
        if self._just_released:
            release_freed_memory()


def peak_rss_bytes() -> int | None:
    """Return this process's peak RSS, or None where it is unknown.

    psutil reports no peak on Linux or macOS, and Linux's `ru_maxrss` includes the parent's peak.
    """
    with contextlib.suppress(OSError, IndexError):
        if kib := int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]):
            return kib * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


class RssMeter:
    """This process's peak RSS, without work that is done `aside`. Only Linux can leave that out."""

    def __init__(self) -> None:
        self._earlier_peak = self._kept_bytes = 0

    def peak(self) -> int | None:
        now = peak_rss_bytes()
        return now and max(self._earlier_peak, now - self._kept_bytes)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Count neither the body's peak nor what it leaves resident, such as imported libraries."""
        release_freed_memory()
        peak, before = self.peak() or 0, psutil.Process().memory_info().rss
        yield
        release_freed_memory()
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Lowers the peak to the current RSS.
            self._earlier_peak = peak
            self._kept_bytes += max(0, psutil.Process().memory_info().rss - before)


def available_host_bytes() -> int:
    """Return the available host memory, within any limit of a container or a Slurm job."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # No limit reads as "max".
        group = Path("/sys/fs/cgroup")
        used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))["anon"]
        available = min(available, int((group / "memory.max").read_text()) - int(used))
    if granted := _slurm_job_bytes():  # A job's cgroup is not the one at the root.
        available = min(available, max(0, granted - psutil.Process().memory_info().rss))
    return available


def _slurm_job_bytes() -> int:
    """Return the memory that Slurm granted this job on this machine, or 0 if there is no limit."""
    values = (os.environ.get(f"SLURM_{n}", "") for n in _SLURM_VARIABLES)
    per_node, per_cpu, cpus = (int(value) if value.isdecimal() else 0 for value in values)
    return 2**20 * (per_node or per_cpu * cpus)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class ScratchFolder:
    """A temporary folder that is removed with this object. Creating one also removes stale ones.

    Each is marked as in use by a file lock, which the OS releases even if the process is killed.
    """

    def __init__(self, parent: Path, prefix: str) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        remove_stale_scratch(parent)
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).resolve()
        # Lock first and rename after, or another process could take the folder for stale.
        lock = _file_lock(self.path / "starting.lock")
        with contextlib.suppress(OSError, NotImplementedError):  # Not every file system locks.
            lock.acquire()
            Path(lock.lock_file).rename(self.path / _LOCK_NAME)
        self.remove = weakref.finalize(self, _remove, os.getpid(), self.path, lock)


def remove_stale_scratch(parent: Path) -> None:
    """Remove each `ScratchFolder` in `parent` whose process has ended, two levels deep."""
    for depth in (1, 2):  # `train` nests its scratch folders.
        # Unlike `Path.glob`, this skips a folder that another process removes meanwhile.
        for name in glob.glob("qrotary-*/" * depth + _LOCK_NAME, root_dir=parent):  # noqa: PTH207
            with contextlib.suppress(OSError, NotImplementedError), _file_lock(parent / name):
                shutil.rmtree((parent / name).parent)


def scratch_root() -> Path:
    """Return the temp folder, or /var/tmp if the default is in RAM, where files save no memory."""
    default, on_disk = Path(tempfile.gettempdir()).resolve(), Path("/var/tmp")
    if "TMPDIR" not in os.environ and _is_ram_backed(default) and os.access(on_disk, os.W_OK):
        return on_disk
    return default


@contextlib.contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    try:
        folder = ScratchFolder(root, "qrotary-")
    except OSError as error:
        raise InputError(
            f"Cannot write in {root}: {error.strerror}. Give another --master-dir."
        ) from error
    try:
        yield folder.path
    finally:
        folder.remove()


def disk_shortfall(folder: Path, nbytes: int) -> str | None:
    """If `folder` lacks room for `nbytes`, return the end of a sentence that says so."""
    free = shutil.disk_usage(folder).free
    return (
        f"{format_size(nbytes)}, but {folder} has {format_size(free)} free"
        if free < nbytes
        else None
    )


def _file_lock(file: Path) -> BaseFileLock:
    return FileLock(file, timeout=0, thread_local=False)


def _remove(owner_pid: int, folder: Path, lock: BaseFileLock) -> None:
    if os.getpid() == owner_pid:  # A forked data loader must not delete its parent's files.
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def _is_ram_backed(folder: Path) -> bool:
    try:
        mounts = psutil.disk_partitions(all=True)
    except OSError:
        return False
    # Reversed, because the last of several mounts on one folder hides the others.
    above = [mount for mount in reversed(mounts) if folder.is_relative_to(mount.mountpoint)]
    return bool(above) and max(above, key=lambda m: len(m.mountpoint)).fstype in ("tmpfs", "ramfs")
