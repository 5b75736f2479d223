"""The errors that a user can act on. Each message names the cause and the remedy."""

import difflib
from collections.abc import Collection


class InputError(ValueError):
    """An argument, a file or a model cannot be used as given."""


class TaskError(InputError):
    """The code of a custom task raised an exception, whose formatted traceback is `trace`."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace


class UnavailableError(RuntimeError):
    """A backend, engine or optimizer exists but cannot run on this machine."""


class FailedError(RuntimeError):
    """The input was valid, but the work failed partway."""


class NonFiniteError(InputError):
    """A weight or a loss contains NaN or infinity, or would once quantized."""


def check_choice(kind: str, value: object, choices: Collection[str]) -> None:
    """Raise `InputError` unless `value` is among `choices`, and suggest the closest one."""
    if isinstance(value, str) and value in choices:
        return
    nearest = difflib.get_close_matches(str(value), list(choices), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    remedy = f"Choose from: {', '.join(choices)}." if choices else "It takes none."
    raise InputError(f"Unknown {kind} {value!r}.{hint} {remedy}")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def one_line(error: BaseException) -> str:
    """Return an exception's type and first line, short enough for a table cell."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


OOM_REMEDY = "Try --checkpointing, a smaller batch, or for long rows --offload-activations."


def oom_message(error: BaseException) -> str | None:
    """Return a message with a remedy if `error` is any allocator's out-of-memory error."""
    phrases = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
    if isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in phrases):
        return f"{one_line(error)} {OOM_REMEDY}"
    return None
