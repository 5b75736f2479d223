"""The parent's side of a run: starting workers on the devices, and reporting how they ended."""

import concurrent.futures
import contextlib
import dataclasses
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import torch

from qrotary_bench.bench import job as protocol
from qrotary_bench.bench.job import Job, JobKind, Supervisor
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.errors import OOM_REMEDY, InputError
from qrotary_bench.machine.devices import Placement
from qrotary_bench.training.inputs import resolve_placement

T = TypeVar("T")
Process = subprocess.Popen[bytes]

_LOG_CHARACTERS = 8000
_SIGNAL_SECONDS = 3
_SECRETS = re.compile(r"hf_[A-Za-z0-9]{16,}|(?<=://)[^/\s@]+(?=@)|(?<=Bearer )\S+")
# Releases of torch sum in different orders, and NVIDIA's containers run fp32 matmuls in TF32.
_LOSS_TOLERANCE = {"cpu": 1e-4, "cuda": 2e-3}


class StoppedLauncherError(Exception):
    """The comparison is being stopped, so this run has no result."""


class Launcher:
    """Runs jobs in worker processes, from any thread. No worker outlives its call to `run`."""

    def __init__(self, log: Callable[[str], None] = lambda message: None) -> None:
        self._running: dict[Process, Supervisor] = {}
        self._log = log
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def run(self, job: Job, python: str | None, supervisor: Supervisor) -> dict[str, Any]:
        """Return the worker's result, or a status that says why there is none."""
        kills = _num_oom_kills()
        with tempfile.TemporaryFile(dir=job.scratch) as log:
            try:
                process = self._start(job, python, log, supervisor)
            except OSError as error:
                detail = f"Cannot start {python}: {error.strerror}. Check --python."
                return {"status": "unavailable", "detail": detail}
            try:
                result = _exchange_messages(process, job, supervisor, self._stopped.is_set)
            finally:
                with self._lock:
                    del self._running[process]
                _reap(process)
            text = _read_tail(log)
        # A scheduler signals all of a job's processes at once, so our own signal may be on its way.
        grace = _SIGNAL_SECONDS if process.returncode == -signal.SIGTERM else 0
        if result is None and self._stopped.wait(grace):
            raise StoppedLauncherError
        result = result or _explain_exit(process.returncode, _num_oom_kills() > kills, text)
        if result["status"] != "ok":
            result.update(log=redact_secrets(text), detail=redact_secrets(result["detail"]))
        if "traceback" in result:
            result["traceback"] = redact_secrets(result["traceback"])
        return result

    def stop(self, spare_trained: bool = False) -> None:
        """Kill the workers. With `spare_trained`, those that have trained may first evaluate."""
        with self._lock:
            self._stopped.set()
            spared = [p for p, each in self._running.items() if spare_trained and each.is_at_stake]
            for process in self._running.keys() - spared:
                _kill(process)
        if spared:
            self._log(
                "Stopping once the runs that have trained are evaluated, so that they need not "
                "train again. Interrupt again to stop now."
            )

    def _start(
        self, job: Job, python: str | None, log: IO[bytes], supervisor: Supervisor
    ) -> Process:
        with self._lock:
            if self._stopped.is_set():
                raise StoppedLauncherError
            process = start_worker(python, job.scratch, _worker_environment(python), log)
            self._running[process] = supervisor
        return process


def start_worker(python: str | None, folder: str, env: dict[str, str], log: IO[bytes]) -> Process:
    return subprocess.Popen(
        [python or sys.executable, "-m", "qrotary_bench.bench.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        cwd=folder,  # Not the user's folder, whose files could shadow modules.
        env=env,
        start_new_session=True,  # Ctrl-C goes to the parent alone, which cleans up.
    )


def _exchange_messages(
    process: Process, job: Job, supervisor: Supervisor, is_stopped: Callable[[], bool]
) -> dict[str, Any] | None:
    """Send the job, and sleep between messages. Return None if the worker dies without a result."""
    lines: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_read_lines, args=(process.stdout, lines), daemon=True).start()
    _send(process, dataclasses.replace(job, ends_with_launcher=True).to_json().encode() + b"\n")
    try:
        while line := lines.get(timeout=job.settings.timeout):
            match protocol.decode_message(line):
                case protocol.Finished(result):
                    return result
                case protocol.Progress(phase, fraction):
                    supervisor.progress(phase, fraction)
                case protocol.HoldsWeights(holds):
                    supervisor.hold_weights(holds)
                    if is_stopped() and not supervisor.is_at_stake:
                        return None
                case protocol.Waiting(stage, round):
                    _send(process, protocol.YES if supervisor.wait(stage, round) else protocol.NO)
                case protocol.Keep(result):
                    supervisor.keep(result)
                    _send(process, protocol.YES)
                case protocol.OffersExtra():
                    _send(process, protocol.YES if supervisor.wants_extra() else protocol.NO)
    except queue.Empty:
        seconds = job.settings.timeout
        detail = f"No progress for {seconds:g} s. If steps are that slow, raise --timeout."
        return {"status": "timeout", "detail": detail}
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout=10)
    return None


def _send(process: Process, message: bytes) -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError):  # The worker has died, which its output will show.
        process.stdin.write(message)
        process.stdin.flush()


def _read_lines(stream: IO[bytes], lines: "queue.Queue[bytes]") -> None:
    with stream:
        for line in stream:
            if line.endswith(b"\n"):
                lines.put(line)
    lines.put(b"")


def _kill(process: Process) -> None:
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()


def _reap(process: Process) -> None:
    _kill(process)
    process.wait()
    assert process.stdin is not None
    with contextlib.suppress(OSError):
        process.stdin.close()


def _explain_exit(code: int, out_of_memory: bool, log: str) -> dict[str, Any]:
    last = log.strip().rpartition("\n")[2][:300]
    if code == -9 and out_of_memory:
        return {"status": "oom", "detail": f"The system killed it for lack of memory. {OOM_REMEDY}"}
    if "No module named" in last:
        detail = f"{last}. Install qrotary-bench and its pinned dependencies in that interpreter."
        return {"status": "unavailable", "detail": detail}
    cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
    detail = f"The worker {cause}. {last if code > 0 else ''}".strip()
    return {"status": "crashed", "detail": detail}


def _worker_environment(python: str | None) -> dict[str, str]:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}  # Or bitsandbytes would look for kernels.
    if python is None:  # It must import what this process can, such as a plug-in beside a script.
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in sys.path)
    return environment


def _num_oom_kills() -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().split("oom_kill ")[1].split()[0])
    return 0


def _read_tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_CHARACTERS))
    return log.read().decode(errors="replace")


def redact_secrets(text: str) -> str:
    """Mask access tokens and passwords in `text`, because records get shared."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search("TOKEN$|SECRET|PASSWORD|_KEY$", name):
            text = text.replace(value, "***")
    return _SECRETS.sub("***", text)


def resolve_devices(settings: CompareSettings) -> tuple[CompareSettings, Placement]:
    """Return the settings with `devices` filled in, and the placement of the first device.

    Several devices must be of one kind, and `device` then becomes their type, such as "cuda".
    """
    if settings.devices and settings.device:
        raise InputError("Give --device or --devices, not both.")
    resolved = [
        resolve_placement(settings, name) for name in settings.devices or (settings.device,)
    ]
    devices = [placement.device for _, placement in resolved]
    if len(devices) > 1 and len(kinds := set(map(_device_kind, devices))) > 1:
        raise InputError(
            f"--devices mixes {' and '.join(sorted(kinds))}, whose times cannot be compared. Give "
            "devices of one kind, or run compare on each and merge the results with report."
        )
    if settings.time_budget and has_repeated_device(list(map(str, devices))):
        raise InputError("--time-budget is unfair on a shared device. Name each once in --devices.")
    device = str(devices[0]) if len(devices) == 1 else devices[0].type
    settings, placement = resolved[0]
    return dataclasses.replace(settings, device=device, devices=tuple(map(str, devices))), placement


def has_repeated_device(names: Sequence[str]) -> bool:
    return len({(d.type, d.index or 0) for d in map(torch.device, names)}) < len(names)


def run_on_devices(
    tasks: Sequence[Callable[[str], T]], devices: Sequence[str], launcher: Launcher
) -> list[T]:
    """Run the tasks in order, each on the next device that is free."""
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for name in devices:
        free.put(name)

    def run(task: Callable[[str], T]) -> T:
        device = free.get()
        try:
            return task(device)
        finally:
            free.put(device)

    with concurrent.futures.ThreadPoolExecutor(len(devices)) as pool:
        futures: list[concurrent.futures.Future[T]] = []
        try:
            futures.extend(pool.submit(run, task) for task in tasks)
            for future in concurrent.futures.as_completed(futures):
                future.result()
        except BaseException as error:
            try:
                pool.shutdown(wait=False, cancel_futures=True)
                launcher.stop(spare_trained=isinstance(error, KeyboardInterrupt))
                concurrent.futures.wait([future for future in futures if not future.cancelled()])
            finally:  # As after a second interrupt.
                launcher.stop()
            raise
    return [future.result() for future in futures]


def _device_kind(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class SameModelCheck:
    """Checks that a `--python` interpreter, with its own transformers, builds the same model.

    Each interpreter is asked once. This one answers in a worker too, so the parent holds no GPU.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._lock = launcher, threading.Lock()
        self._results: dict[tuple[str | None, str], dict[str, Any]] = {}

    def refusal(self, job: Job, python: str) -> dict[str, Any] | None:
        """Return a failed result for `job` if that interpreter may not run it, or else None."""
        theirs = self._result(job, python)
        if theirs["status"] != "ok":
            return theirs
        return _model_mismatch(self._result(job, None), theirs, str(job.settings.device))

    def _result(self, job: Job, python: str | None) -> dict[str, Any]:
        key = python, repr(job.task)  # A custom task's model may differ by seed.
        with self._lock:
            if key not in self._results:
                job = dataclasses.replace(job, kind=JobKind.CHECK_MODEL)
                self._results[key] = self._launcher.run(job, python, Supervisor())
            return dict(self._results[key])


def _model_mismatch(
    ours: Mapping[str, Any], theirs: dict[str, Any], device: str
) -> dict[str, Any] | None:
    if ours["status"] != "ok":
        return {**ours, "detail": f"The model could not be checked here. {ours['detail']}"}
    pairs = zip(ours["original_losses"], theirs["original_losses"], strict=True)
    gap = max(abs(a - b) for a, b in pairs)
    if gap <= _LOSS_TOLERANCE[device.partition(":")[0]]:
        return None
    there, here = (result["versions"].get("transformers") for result in (theirs, ours))
    detail = (
        f"Its --python interpreter builds a different model: before quantization, a held-out loss "
        f"differs by {gap:.2g}. It has transformers {there}, and this one has {here}. Install a "
        "release there that supports this model's config."
    )
    return {"status": "unavailable", "detail": detail, "versions": theirs["versions"]}
