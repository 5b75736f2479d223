"""Calling a function in an array of jobs: following and cancelling them. No torch.

submitit asks `sacct` for states, which fails on a cluster without accounting. So a job counts as
ended when its result exists, or when `squeue` shows that it has ended or no longer knows it.
"""

import concurrent.futures
import contextlib
import json
import pickle
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from qrotary_bench.bench.slurm.controller import (
    ENDINGS,
    FAILED,
    JOBS_FOLDER,
    claim_folder,
    queued_states,
    release_folder,
    slurm_command,
)
from qrotary_bench.bench.slurm.options import JobOptions
from qrotary_bench.bench.slurm.submission import Outcome, submit_jobs
from qrotary_bench.errors import InputError, UnavailableError
from qrotary_bench.progress import ProgressListener

_POLL_SECONDS, _MAX_QUEUE_SECONDS = 0.1, 30
_FILE_DELAY_SECONDS = 10  # How long a shared disk may take to show what a job wrote last.
_CANCEL_SECONDS = 45  # By default, Slurm kills a job 30 s after it has asked it to stop.
_LOG_CHARACTERS = 8000
# What Slurm writes in a job's log, for when the queue has forgotten the job.
_LOGGED_STATES = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "CANCELLED AT": "CANCELLED",
}


def run_jobs(
    function: Callable[[Any, str, ProgressListener], Any],
    arguments: Sequence[Any],
    options: JobOptions,
    out: Path,
    listener: ProgressListener,
    purpose: str,
    on_end: Callable[[int, Outcome], None],
) -> None:
    """Call `function(argument, job_id, listener)` in a job for each argument, and wait for all.

    `on_end` gets each argument's index as its job ends. Any exception here, such as Ctrl-C, cancels
    these jobs. The array's folder under `out` is kept only if it has the log of a failure.
    """
    array = _Array(options, _make_folder(out), listener)
    try:
        # A thread submits, so that an interrupt cannot come between sbatch and its answer.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(array.submit, function, arguments).result()
        listener.log(f"Submitted {array.name} {purpose}.")
        array.follow(on_end)
    finally:
        array.close()


def _make_folder(out: Path) -> Path:
    parent = out.absolute() / JOBS_FOLDER
    if re.search(r"[%\\\n]", str(parent)):
        raise InputError(f"Slurm cannot log to {out}, which has a % or a \\. Give another --out.")
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Give another --out.") from error


class _Array:
    def __init__(self, options: JobOptions, folder: Path, listener: ProgressListener) -> None:
        self._options, self._folder, self._listener = options, folder, listener
        self._jobs: list[Any] = []
        self._running: dict[int, Any] = {}
        self._shares: dict[int, float] = {}
        self._offsets: dict[int, int] = {}
        self._said: set[str] = set()
        self._has_failure = False

    @property
    def name(self) -> str:
        ids = list(dict.fromkeys(job.job_id.partition("_")[0] for job in self._jobs))
        if len(ids) < len(self._jobs):
            return f"Slurm job {ids[0]}, an array of {len(self._jobs)},"
        return f"{self._kind}{'s' * (len(ids) > 1)} {', '.join(ids)}"

    @property
    def _kind(self) -> str:
        return "local job" if self._options.is_local else "Slurm job"

    def submit(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        calls = [(function, each, self._messages(i)) for i, each in enumerate(arguments)]
        try:
            self._jobs.extend(submit_jobs(calls, self._options, self._folder))
        finally:
            self._running = dict(enumerate(self._jobs))
        claim_folder(self._folder, [job.job_id for job in self._jobs], self._options.is_local)

    def follow(self, on_end: Callable[[int, Outcome], None]) -> None:
        began = next_query = time.monotonic()
        ended: dict[int, tuple[str, float]] = {}  # A job's last state, and when to stop waiting.
        while self._running:
            time.sleep(min(1.0, max(_POLL_SECONDS, (time.monotonic() - began) / 100)))
            if (now := time.monotonic()) >= next_query:  # The controller serves everyone.
                pause = 0 if self._options.is_local else max(1, (now - began) / 10)
                next_query = now + min(pause, _MAX_QUEUE_SECONDS)
                delay = 0 if self._options.is_local else _FILE_DELAY_SECONDS
                ended = {i: (state, now + delay) for i, state in self._ended().items()} | ended
            with contextlib.suppress(OSError):
                list(self._folder.iterdir())  # NFS then looks again for files that it did not find.
            for index, job in list(self._running.items()):
                state, deadline = ended.get(index, ("", float("inf")))
                has_ended = job.paths.result_pickle.exists() or now >= deadline
                self._relay_messages(index)
                if has_ended:
                    outcome = self._outcome(job, state)
                    del self._running[index]
                    self._shares[index] = 1.0
                    self._has_failure |= outcome.status != "ok" and not outcome.error
                    on_end(index, outcome)

    def close(self) -> None:
        """Cancel the jobs that still run, and wait for them, since they may write a last record."""
        if self._running:
            ids = [job.job_id for job in self._running.values()]
            self._listener.log(f"Cancelling {self._kind}{'s' * (len(ids) > 1)} {', '.join(ids)}.")
            if self._options.is_local:
                for job in self._running.values():
                    job.cancel()
            else:
                try:
                    slurm_command("scancel", "--quiet", *ids)
                except UnavailableError as error:
                    return self._listener.log(f"Warning: {error} Run: scancel {' '.join(ids)}")
            deadline = time.monotonic() + _CANCEL_SECONDS
            while len(self._ended()) < len(self._running):
                if time.monotonic() > deadline:
                    return self._listener.log("Warning: some of the jobs have not ended yet.")
                time.sleep(_POLL_SECONDS if self._options.is_local else 1)
        release_folder(self._folder)
        if not self._has_failure:
            shutil.rmtree(self._folder, ignore_errors=True)
            with contextlib.suppress(OSError):  # Another array may have a folder there.
                self._folder.parent.rmdir()

    def _ended(self) -> dict[int, str]:
        """Return the state of each running job that has ended, and say why any other waits."""
        if self._options.is_local:
            states = {"INTERRUPTED": "CANCELLED", "FINISHED": "FAILED"}
            found = {index: states.get(job.state) for index, job in self._running.items()}
            return {index: state for index, state in found.items() if state}
        try:
            queue = queued_states([job.job_id for job in self._running.values()])
        except UnavailableError as error:
            self._say_once(f"Warning: {error} The command waits for the jobs' results.")
            return {}
        ended = {}
        for index, job in self._running.items():
            state, reason = queue.get(job.job_id, ("GONE", ""))
            if state in ENDINGS:
                ended[index] = state
            elif state != "RUNNING" and reason not in ("", "None"):
                self._say_once(f"{self.name} is waiting: {reason}.")
        return ended

    def _outcome(self, job: Any, state: str) -> Outcome:
        path, name = job.paths.stdout, f"{self._kind[0].upper()}{self._kind[1:]} {job.job_id}"
        raised = ""
        if job.paths.result_pickle.exists():
            # Only the user can write to the array's folder.
            kind, result = pickle.loads(job.paths.result_pickle.read_bytes())
            if kind == "success":
                return result._replace(detail=f"{name} failed. {result.error}" * bool(result.error))
            raised = result  # The traceback, which may not have reached the log yet.
        if not path.exists():
            if state in ("GONE", "CANCELLED"):
                return Outcome("cancelled", f"{name} was cancelled before it started.")
            if ENDINGS.get(state) is FAILED:
                return Outcome(
                    "failed",
                    f"{name} failed without writing its log, so its machine most likely cannot "
                    f"see {self._folder.parents[1]}. Give an --out on a shared file system.",
                )
        log = path.read_bytes()[-_LOG_CHARACTERS:].decode(errors="replace") if path.exists() else ""
        log = raised or log
        if ENDINGS.get(state, FAILED) is FAILED:
            state = next((s for words, s in _LOGGED_STATES.items() if words in log), "FAILED")
            state = "TIMEOUT" if self._is_past_local_limit(job) else state
        status, cause = ENDINGS[state]
        last = log.strip().rpartition("\n")[2][:300] * (state == "FAILED")
        if log:
            self._listener.log(f"The log of {self._kind} {job.job_id} is {path}")
        return Outcome(status, f"{name} {cause}{': ' + last if last else '.'}", log=log)

    def _is_past_local_limit(self, job: Any) -> bool:
        """Return whether the local executor ended the job, of which it leaves no trace."""
        if not (self._options.is_local and (minutes := self._options.sbatch.get("time"))):
            return False
        return time.time() - job.paths.submitted_pickle.stat().st_mtime >= 60 * float(minutes)

    def _messages(self, index: int) -> Path:
        return self._folder / f"messages-{index}.jsonl"

    def _relay_messages(self, index: int) -> None:
        with contextlib.suppress(OSError, ValueError), self._messages(index).open("rb") as file:
            file.seek(self._offsets.setdefault(index, 0))
            for line in (line for line in file if line.endswith(b"\n")):
                self._offsets[index] += len(line)
                text, share = json.loads(line)
                if share is None:
                    self._listener.log(text)
                else:
                    self._shares[index] = share
                    text = f"job {self._jobs[index].job_id}, {text}"
                    self._listener.progress(sum(self._shares.values()), len(self._jobs), text)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._listener.log(message)
