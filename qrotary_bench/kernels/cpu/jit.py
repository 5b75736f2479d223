"""How every Numba kernel is compiled and launched."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

# Numba's fallback thread pool aborts the process when two Python threads enter it at once.
_LAUNCH = threading.Lock()
_LOCAL = threading.local()  # Numba keeps its thread count per Python thread.


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function` on first use, cache it on disk, and run it on torch's thread count.

    Tensor arguments arrive as NumPy views. Fast-math stays off: results must equal torch's.
    """
    options: dict[str, Any] = {"parallel": True, "nogil": True, "error_model": "numpy"}
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No writable cache folder: compile in each process instead.
        compiled = numba.njit(**options)(function)

    @functools.wraps(function)
    def launch(*args: Any) -> None:
        arrays = [_array(a) if isinstance(a, torch.Tensor) else a for a in args]
        _follow_torch()
        with _LAUNCH:
            compiled(*arrays)

    return launch


def _array(tensor: torch.Tensor) -> Any:
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()


def _follow_torch() -> None:
    threads = torch.get_num_threads()
    if getattr(_LOCAL, "threads", None) != threads:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        # The two may share one OpenMP runtime, whose thread count Numba sets when it starts.
        torch.set_num_threads(threads)
        _LOCAL.threads = threads
