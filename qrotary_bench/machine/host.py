"""What we ask of the operating system about its memory."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path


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
