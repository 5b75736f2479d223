"""Checking that our Triton kernels can run on a device, and give correct results there."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes

from qrotary_bench.errors import one_line, oom_message
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import gpu_unavailable_reason, import_unavailable_reason

_INTERPRETER_HINT = "To check it on a CPU, start with TRITON_INTERPRET=1 and name the engine."
_UPGRADE_HINT = "Try a newer torch with its own Triton, or use engine auto."


def triton_unavailable_reason(
    device: torch.device, capability: tuple[int, int], named: bool
) -> str | None:
    """Return why Triton kernels cannot run on `device`, with a remedy, or None if they can.

    Triton's interpreter is only for testing, so it counts only if the user `named` the engine.
    """
    reason = gpu_unavailable_reason(device, capability)
    if reason and device.type == "cpu":
        reason = f"{reason} {_INTERPRETER_HINT}"
    if reason and not (named and device.type == "cpu"):
        return reason
    if not compat.HAS_TRITON_KERNELS:
        return "it needs torch 2.11 or newer. Upgrade torch, or use engine auto."
    missing = import_unavailable_reason("triton") or import_unavailable_reason(
        "qrotary_bench.kernels.gpu.launch"
    )
    if missing:
        return f"{reason} {missing}" if reason else missing
    from qrotary_bench.kernels.gpu.launch import INTERPRETED

    if not INTERPRETED:
        return reason
    return None if named else "TRITON_INTERPRET is set. Unset it, or name the engine."


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run the body outside the caller's dispatch modes, autocast and autograd."""
    with _disable_current_modes(), compat.without_autocast(), torch.no_grad():
        yield


def self_check_failure(
    check: Callable[[], list[tuple[float, float]]], reference: str
) -> str | None:
    """Run a self-check, and return why it failed, or None. This is safe in the middle of a step.

    `check` returns (relative error, tolerance) pairs, measured against what `reference` names.
    """
    try:
        with unobserved():
            errors = check()
    except Exception as error:
        if oom_message(error):  # That says nothing about the kernels.
            raise
        cause = f"its kernels could not be compiled or run ({one_line(error)})."
    else:
        too_large = [error for error, tolerance in errors if not error <= tolerance]
        if not too_large:
            return None
        cause = f"in its self-check it differed from {reference} by {too_large[0]:.2g} of the norm."
    return f"{cause} {_UPGRADE_HINT}"
