"""The process of one run. A job comes on standard input, and JSON lines go to standard output."""

import gc
import json
import os
import shutil
import sys
import threading
import traceback
from typing import Any

from qrotary_bench.bench.job import Job
from qrotary_bench.errors import (
    InputError,
    NonFiniteError,
    UnavailableError,
    one_line,
    out_of_memory,
)


def main() -> None:
    # Whatever a library prints goes to the log, not into our messages.
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    job = Job.from_json(sys.stdin.readline())
    threading.Thread(target=_follow_parent, args=(job,), daemon=True).start()

    def report(phase: str, fraction: float) -> None:
        print(json.dumps({"phase": phase, "fraction": fraction}), file=channel)

    print(json.dumps({"result": _work(job, report)}), file=channel)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # The parent clears the scratch files; tearing torch down only takes time.


def _work(job: Job, report: Any) -> dict[str, Any]:
    gc.disable()  # Imports make millions of objects and no garbage; scanning them takes seconds.
    import transformers.modeling_utils  # noqa: F401

    from qrotary_bench.bench.run import MeasuredRun
    from qrotary_bench.machine import environment

    gc.freeze()
    gc.enable()
    result: dict[str, Any] = {"status": "ok", "detail": ""}
    try:
        run = MeasuredRun(job, result, report)
        run.probe_speed() if job.only_timing else run.measure()
    except Exception as error:
        traceback.print_exc()
        result["status"], result["detail"] = _failure(error, started="steps" in result)
    return {**result, "versions": environment.versions()}


def _failure(error: Exception, started: bool) -> tuple[str, str]:
    if isinstance(error, NonFiniteError) and started:
        return "diverged", str(error)
    if isinstance(error, UnavailableError | InputError):
        return "unavailable", str(error)
    if message := out_of_memory(error):
        return "oom", message
    return "crashed", one_line(error)


def _follow_parent(job: Job) -> None:
    """Standard input closes when the parent dies, however it dies."""
    os.read(0, 1)
    shutil.rmtree(job.scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
