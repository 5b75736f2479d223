"""Whether our Triton kernels can run on a device, and whether a kernel comes out right there."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes

from qrotary_bench.errors import one_line, out_of_memory
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import gpu_problem, import_problem

_INTERPRETER = "To check it on a CPU, start with TRITON_INTERPRET=1 and name the engine."
_UPGRADE = "Try a newer torch with its own Triton, or use engine auto."


def triton_problem(device: torch.device, capability: tuple[int, int], named: bool) -> str | None:
    """The interpreter is only for checking, so it runs an engine only if that is `named`."""
    problem = gpu_problem(device, capability)
    if problem and device.type == "cpu":
        problem = f"{problem} {_INTERPRETER}"
    if problem and not (named and device.type == "cpu"):
        return problem
    if not compat.HAS_TRITON_KERNELS:
        return "it needs torch 2.11 or newer. Upgrade torch, or use engine auto."
    missing = import_problem("triton") or import_problem("qrotary_bench.kernels.gpu.launch")
    if missing:
        return f"{problem} {missing}" if problem else missing
    from qrotary_bench.kernels.gpu.launch import INTERPRETED

    if not INTERPRETED:
        return problem
    return None if named else "TRITON_INTERPRET is set. Unset it, or name the engine."


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Outside the caller's dispatch modes, autocast and autograd."""
    with _disable_current_modes(), compat.without_autocast(), torch.no_grad():
        yield


def trial_problem(trial: Callable[[], list[tuple[float, float]]], reference: str) -> str | None:
    """`trial` returns errors with their tolerances. It may be called in the middle of anything."""
    try:
        with unobserved():
            errors = trial()
    except Exception as error:
        if out_of_memory(error):  # That says nothing about the kernels.
            raise
        cause = f"its kernels could not be compiled or run ({one_line(error)})."
    else:
        wrong = [error for error, tolerance in errors if not error <= tolerance]
        if not wrong:
            return None
        cause = f"in its self-check it differed from {reference} by {wrong[0]:.2g} of the norm."
    return f"{cause} {_UPGRADE}"
