"""Starting workers on the devices, waiting for them, and telling how they ended."""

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

from qrotary_bench.bench.job import (
    PROCEED,
    SKIP,
    Finished,
    Job,
    JobKind,
    Progress,
    Waiting,
    decode_message,
)
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.errors import InputError
from qrotary_bench.machine.devices import Placement
from qrotary_bench.models.empty import streamed_model
from qrotary_bench.training.inputs import placed
from qrotary_bench.training.loop import evaluate

# Starting a worker, sleeping while it runs, and telling how it ended.

_LOG_CHARACTERS = 8000
_SECRETS = re.compile(r"hf_[A-Za-z0-9]{16,}|(?<=://)[^/\s@]+(?=@)|(?<=Bearer )\S+")


class StoppedLauncherError(Exception):
    """The comparison is ending, so this run has no result."""


class Launcher:
    """Runs jobs, from any thread. No worker outlives its call."""

    def __init__(self) -> None:
        self._running: set[Any] = set()
        self._lock, self._stopped = threading.Lock(), False

    def run(
        self,
        job: Job,
        python: str | None,
        on_progress: Callable[[str, float], None],
        wait: Callable[[int, float], bool] = lambda stage, round: True,
    ) -> dict[str, Any]:
        """The worker's result, or a status that says why there is none.

        For a job in turns, `wait` is that of `Turns`, and the worker is sent its answer.
        """
        kills = _oom_kills()
        with tempfile.TemporaryFile(dir=job.scratch) as log:
            try:
                process = self._start(job, python, log)
            except OSError as error:
                detail = f"Cannot start {python}: {error.strerror}. Check --python."
                return {"status": "unavailable", "detail": detail}
            try:
                result = _converse(process, job, on_progress, wait)
            finally:
                with self._lock:
                    self._running.remove(process)
                _stop(process)
            text = _tail(log)
        if result is None and self._stopped:
            raise StoppedLauncherError
        result = result or _death(process.returncode, _oom_kills() > kills, text)
        if result["status"] != "ok":
            result.update(log=_scrubbed(text), detail=_scrubbed(result["detail"]))
        if "traceback" in result:
            result["traceback"] = _scrubbed(result["traceback"])
        return result

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for process in self._running:
                _kill(process)

    def _start(self, job: Job, python: str | None, log: IO[bytes]) -> Any:
        with self._lock:
            if self._stopped:
                raise StoppedLauncherError
            process = start_worker(python, job.scratch, _environment(own=python is None), log)
            self._running.add(process)
        return process


def start_worker(
    python: str | None, folder: str, environment: dict[str, str], log: IO[bytes]
) -> Any:
    return subprocess.Popen(
        [python or sys.executable, "-m", "qrotary_bench.bench.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        cwd=folder,  # Not the user's folder, whose files could shadow modules.
        env=environment,
        start_new_session=True,  # Ctrl-C goes to the parent alone, which cleans up.
    )


def _converse(
    process: Any,
    job: Job,
    on_progress: Callable[[str, float], None],
    wait: Callable[[int, float], bool],
) -> dict[str, Any] | None:
    lines: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_pump, args=(process.stdout, lines), daemon=True).start()
    _send(process, dataclasses.replace(job, ends_with_launcher=True).to_json().encode() + b"\n")
    try:
        while line := lines.get(timeout=job.settings.timeout):
            match decode_message(line):
                case Finished(result):
                    return result
                case Progress(phase, fraction):
                    on_progress(phase, fraction)
                case Waiting(stage, round):
                    _send(process, PROCEED if wait(stage, round) else SKIP)
    except queue.Empty:
        detail = (
            f"No progress for {job.settings.timeout:g} s. If steps are that slow, raise --timeout."
        )
        return {"status": "timeout", "detail": detail}
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout=10)
    return None


def _send(process: Any, message: bytes) -> None:
    with contextlib.suppress(OSError):  # It has died, which its output will show.
        process.stdin.write(message)
        process.stdin.flush()


def _pump(stream: IO[bytes], lines: "queue.Queue[bytes]") -> None:
    with stream:
        for line in stream:
            if line.endswith(b"\n"):
                lines.put(line)
    lines.put(b"")


def _kill(process: Any) -> None:
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()


def _stop(process: Any) -> None:
    _kill(process)
    process.wait()
    with contextlib.suppress(OSError):
        process.stdin.close()


def _death(code: int, out_of_memory: bool, log: str) -> dict[str, Any]:
    last = log.strip().rpartition("\n")[2][:300]
    if code == -9 and out_of_memory:
        detail = "The system killed it for lack of memory. Try --checkpointing, or a smaller batch."
        return {"status": "oom", "detail": detail}
    if "No module named" in last:
        detail = f"{last}. Install qrotary-bench and its pins in that interpreter."
        return {"status": "unavailable", "detail": detail}
    cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
    return {
        "status": "crashed",
        "detail": f"The worker {cause}. {last if code > 0 else ''}".strip(),
    }


def _environment(own: bool) -> dict[str, str]:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}  # Or bitsandbytes would look for kernels.
    if own:  # It must find what this process finds, such as a plug-in beside a script.
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in sys.path)
    return environment


def _oom_kills() -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().split("oom_kill ")[1].split()[0])
    return 0


def _tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_CHARACTERS))
    return log.read().decode(errors="replace")


def _scrubbed(text: str) -> str:
    """Records get shared, so no access token may reach one."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search("TOKEN$|SECRET|PASSWORD|_KEY$", name):
            text = text.replace(value, "***")
    return _SECRETS.sub("***", text)


# The devices that a comparison's runs are spread over.

T = TypeVar("T")


def with_devices(settings: CompareSettings) -> tuple[CompareSettings, Placement]:
    """`devices` is never empty afterwards. With several, `device` is their kind.

    The placement is the first one's, and the others are like it.
    """
    if settings.devices and settings.device:
        raise InputError("Give --device or --devices, not both.")
    each = [placed(settings, name) for name in settings.devices or (settings.device,)]
    devices = [placement.device for _, placement in each]
    if len(devices) > 1 and len(kinds := set(map(_kind, devices))) > 1:
        raise InputError(
            f"--devices mixes {' and '.join(sorted(kinds))}, whose times cannot be compared. Give "
            "devices of one kind, or make a comparison on each and merge them with report."
        )
    if settings.time_budget and are_shared(list(map(str, devices))):
        raise InputError("Runs that share a device have no fair --time-budget. Name each once.")
    device = str(devices[0]) if len(devices) == 1 else devices[0].type
    settings, placement = each[0]
    return dataclasses.replace(settings, device=device, devices=tuple(map(str, devices))), placement


def are_shared(names: Sequence[str]) -> bool:
    return len({(d.type, d.index or 0) for d in map(torch.device, names)}) < len(names)


def spread(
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
        try:
            futures = [pool.submit(run, task) for task in tasks]
            for future in concurrent.futures.as_completed(futures):
                future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            launcher.stop()
            raise
    return [future.result() for future in futures]


def _kind(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


# Whether another interpreter, with its own transformers, builds the model that this one does.

_SEQUENCES = 4
# Two releases of torch sum in other orders, and NVIDIA's containers multiply fp32 in TF32.
_ROUNDING = {"cpu": 1e-4, "cuda": 2e-3}


class SameModelCheck:
    """Asks each interpreter once, and this one in a worker too, so that it holds no GPU."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._lock = launcher, threading.Lock()
        self._results: dict[tuple[str | None, str], dict[str, Any]] = {}

    def refusal(self, job: Job, python: str) -> dict[str, Any] | None:
        """The result that stands for `job`, if that interpreter may not run it."""
        theirs = self._result(job, python)
        if theirs["status"] != "ok":
            return theirs
        return _difference(self._result(job, None), theirs, str(job.settings.device))

    def _result(self, job: Job, python: str | None) -> dict[str, Any]:
        key = python, repr(job.task)  # The user's own model may differ by seed.
        with self._lock:
            if key not in self._results:
                job = dataclasses.replace(job, kind=JobKind.CHECK_MODEL)
                self._results[key] = self._launcher.run(job, python, lambda *news: None)
            return dict(self._results[key])


def original_losses(job: Job, progress: Callable[[], None]) -> list[float]:
    """Of a few held-out sequences: in fp32, with nothing packed, and a block at a time."""
    placement = Placement.from_name(str(job.settings.device), "fp32")
    placement.make_current()
    task, device = job.task.open(placement.precision), placement.device
    model = streamed_model(task.weights.empty_model(device), task.weights.read, device)
    scores = evaluate(task.loss(model), task.held_out("heldout", 1)[:_SEQUENCES], progress)
    return [total / terms for total, terms in zip(scores.sums, scores.num_loss_terms, strict=True)]


def _difference(
    ours: Mapping[str, Any], theirs: dict[str, Any], device: str
) -> dict[str, Any] | None:
    if ours["status"] != "ok":
        return {**ours, "detail": f"The model could not be checked here. {ours['detail']}"}
    pairs = zip(ours["original_losses"], theirs["original_losses"], strict=True)
    gap = max(abs(own - other) for own, other in pairs)
    if gap <= _ROUNDING[device.partition(":")[0]]:
        return None
    there, here = (result["versions"].get("transformers") for result in (theirs, ours))
    detail = (
        f"Its interpreter builds another model: before packing, a held-out loss differs by "
        f"{gap:.2g}. It has transformers {there}, and this one {here}. Install a release there "
        "that knows this model's config."
    )
    return {"status": "unavailable", "detail": detail, "versions": theirs["versions"]}
