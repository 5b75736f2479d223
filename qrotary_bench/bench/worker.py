"""The process of one run. A job comes on standard input, and JSON lines go to standard output.

In turns it sends the stage and the round that it waits for, and sleeps until y or n comes.
"""

import contextlib
import gc
import importlib
import json
import os
import queue
import shutil
import sys
import threading
import time
import traceback
from typing import Any

from qrotary_bench.bench.settings import Job
from qrotary_bench.errors import (
    InputError,
    NonFiniteError,
    TaskError,
    UnavailableError,
    one_line,
    out_of_memory,
)

_IDLE_SECONDS, _IDLE_CHECKS = 0.01, 30


def main() -> None:
    # Whatever a library prints goes to the log, not into our messages.
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    job = Job.from_json(sys.stdin.readline())
    turns: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    # On Windows, loading NumPy's or SciPy's libraries hangs while a thread waits on standard input.
    # So the imports come first, and later ones find an empty stream there.
    parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _import_libraries()
    threading.Thread(target=_follow_parent, args=(parent, job, turns), daemon=True).start()

    def report(phase: str, fraction: float) -> None:
        print(json.dumps({"phase": phase, "fraction": fraction}), file=channel)

    def wait(stage: int, round: float) -> bool:
        if not job.in_turns:
            return False
        _fall_idle()
        print(json.dumps({"stage": stage, "round": round}), file=channel)
        return turns.get() == b"y"

    print(json.dumps({"result": _work(job, report, wait)}), file=channel)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # The parent clears the scratch files; tearing torch down only takes time.


def _import_libraries() -> None:
    gc.disable()  # Imports make millions of objects and no garbage; scanning them takes seconds.
    for module in ("transformers.modeling_utils", "qrotary_bench.bench.run"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _work(job: Job, report: Any, wait: Any) -> dict[str, Any]:
    from qrotary_bench.bench.launcher import original_losses
    from qrotary_bench.bench.run import MeasuredRun
    from qrotary_bench.machine import environment

    result: dict[str, Any] = {"status": "ok", "detail": ""}
    try:
        if job.only_original:
            result["original_losses"] = original_losses(job, lambda: report("checking", 0.5))
        else:
            run = MeasuredRun(job, result, report, wait)
            run.probe_speed() if job.only_timing else run.measure()
    except Exception as error:
        with contextlib.suppress(OSError):  # The log's disk may be full.
            traceback.print_exc()
        result["status"], result["detail"] = _failure(error, started="steps" in result)
        if isinstance(error, TaskError):
            result.update(status="crashed", traceback=error.trace)
    return {**result, "versions": environment.versions()}


def _failure(error: Exception, started: bool) -> tuple[str, str]:
    if isinstance(error, NonFiniteError) and started:
        return "diverged", str(error)
    if isinstance(error, UnavailableError | InputError):
        return "unavailable", str(error)
    if message := out_of_memory(error):
        return "oom", message
    return "crashed", one_line(error)


def _fall_idle() -> None:
    """OpenMP's threads spin for a while after their last work, which would slow the next run."""
    for _ in range(_IDLE_CHECKS):
        used = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - used < _IDLE_SECONDS / 5:
            return


def _follow_parent(parent: int, job: Job, turns: queue.SimpleQueue[bytes]) -> None:
    """Standard input closes when the parent dies, however it dies."""
    while answer := os.read(parent, 1):
        turns.put(answer)
    shutil.rmtree(job.scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
