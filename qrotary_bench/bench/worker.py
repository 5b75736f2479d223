"""The worker process of one run. It reads a `Job` from standard input, and writes `Message`s."""

import contextlib
import functools
import gc
import importlib
import os
import queue
import shutil
import sys
import threading
import time
import traceback
from typing import IO, Any

from qrotary_bench.bench import job as protocol
from qrotary_bench.bench.job import Job, JobKind, Supervisor
from qrotary_bench.errors import (
    InputError,
    NonFiniteError,
    TaskError,
    UnavailableError,
    one_line,
    oom_message,
)

_IDLE_SECONDS, _IDLE_CHECKS = 0.01, 30


def main() -> None:
    # Whatever a library prints goes to the log, not into our messages.
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    job = Job.from_json(sys.stdin.readline())
    answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    # On Windows, loading NumPy's or SciPy's libraries hangs while a thread waits on standard input.
    # So the imports precede that thread, and standard input becomes an empty stream for later ones.
    parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _import_libraries()
    threading.Thread(target=_listen_to_launcher, args=(parent, job, answers), daemon=True).start()
    launcher = _LauncherProxy(channel, answers, job.interleaved)
    launcher.send(protocol.Finished(_run_job(job, launcher)))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # The parent clears the scratch files; tearing torch down only takes time.


class _LauncherProxy(Supervisor):
    def __init__(self, channel: IO[str], answers: queue.SimpleQueue[bytes], interleaved: bool):
        self._channel, self._answers, self._interleaved = channel, answers, interleaved

    def send(self, message: protocol.Message) -> None:
        print(protocol.encode_message(message), file=self._channel)

    def progress(self, phase: str, fraction: float) -> None:
        self.send(protocol.Progress(phase, fraction))

    def wait(self, stage: int, round: float) -> bool:
        if self._interleaved:
            _wait_until_idle()
        return self._interleaved and self._ask(protocol.Waiting(stage, round))

    def hold_weights(self, holds: bool) -> None:
        self.send(protocol.HoldsWeights(holds))

    def keep(self, result: dict[str, Any]) -> None:
        self._ask(protocol.Keep(_with_versions(result)))

    def wants_extra(self) -> bool:
        return self._ask(protocol.OffersExtra())

    def _ask(self, message: protocol.Message) -> bool:
        self.send(message)
        return self._answers.get() == protocol.YES


def _import_libraries() -> None:
    gc.disable()  # Imports make millions of objects and no garbage; scanning them takes seconds.
    for module in ("transformers.modeling_utils", "qrotary_bench.bench.run"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _run_job(job: Job, supervisor: Supervisor) -> dict[str, Any]:
    """Do the job and return its result, in which any exception has become a status."""
    from qrotary_bench.bench.measures import original_losses
    from qrotary_bench.bench.run import MeasuredRun
    from qrotary_bench.machine.cpu_matmul import one_library

    result: dict[str, Any] = {"status": "ok", "detail": ""}
    try:
        with one_library(str(job.settings.device), allow_onednn=job.one_torch) as onednn:
            result["onednn"] = onednn
            if job.kind is JobKind.CHECK_MODEL:
                progress = functools.partial(supervisor.progress, "checking the model", 0.5)
                result["original_losses"] = original_losses(job, progress)
            elif job.kind is JobKind.TIME_STEP:
                MeasuredRun(job, result, supervisor).time_step()
            else:
                MeasuredRun(job, result, supervisor).measure()
    except Exception as error:
        with contextlib.suppress(OSError):  # The log's disk may be full.
            traceback.print_exc()
        result["status"], result["detail"] = _classify_error(error, started="steps" in result)
        if isinstance(error, TaskError):
            result.update(status="crashed", traceback=error.trace)
    return _with_versions(result)


def _with_versions(result: dict[str, Any]) -> dict[str, Any]:
    from qrotary_bench.machine import environment

    return {**result, "versions": environment.library_versions()}


def _classify_error(error: Exception, started: bool) -> tuple[str, str]:
    """Return the status and the detail for a run that raised `error`."""
    if isinstance(error, NonFiniteError) and started:
        return "diverged", str(error)
    if isinstance(error, UnavailableError | InputError):
        return "unavailable", str(error)
    if message := oom_message(error):
        return "oom", message
    return "crashed", one_line(error)


def _wait_until_idle() -> None:
    """Sleep until OpenMP's threads stop spinning, since they would slow the next run's step."""
    for _ in range(_IDLE_CHECKS):
        used = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - used < _IDLE_SECONDS / 5:
            return


def _listen_to_launcher(parent: int, job: Job, answers: queue.SimpleQueue[bytes]) -> None:
    """Queue the launcher's answers. Their stream closes when the launcher dies, however it dies."""
    while answer := os.read(parent, 1):
        answers.put(answer)
    if job.ends_with_launcher:
        shutil.rmtree(job.scratch, ignore_errors=True)
        os._exit(1)


if __name__ == "__main__":
    main()
