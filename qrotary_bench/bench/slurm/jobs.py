"""Calling a function in an array of jobs: submitting, following and cancelling them. No torch.

submitit asks `sacct` for states, which fails on a cluster without accounting. So a job counts as
ended when its result exists, or when `squeue` shows that it has ended or no longer knows it.
"""

import concurrent.futures
import contextlib
import dataclasses
import io
import json
import os
import pickle
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from qrotary_bench.bench.slurm.options import JobOptions
from qrotary_bench.errors import FailedError, InputError, TaskError, UnavailableError, one_line
from qrotary_bench.files import atomic_write
from qrotary_bench.progress import ProgressListener

# Hidden, so that the logs are never read as data. Each array has a folder of its own in it.
JOBS_FOLDER = ".slurm"
_ACTIVE_FILE = "active.json"
_POLL_SECONDS, _MAX_QUEUE_SECONDS, _COMMAND_SECONDS, _PROGRESS_SECONDS = 0.1, 30, 60, 2
_FILE_DELAY_SECONDS = 10  # How long a shared disk may take to show what a job wrote last.
_CANCEL_SECONDS = 45  # By default, Slurm kills a job 30 s after it has asked it to stop.
_LOG_CHARACTERS = 8000
_FAILED = "failed", "failed"
# The states in which a job has ended, each with the status of its unfinished runs and the cause.
_ENDINGS = {
    "CANCELLED": ("cancelled", "was cancelled"),
    "PREEMPTED": ("cancelled", "was pre-empted"),
    "TIMEOUT": ("timeout", "ran out of time. Raise timeout_min in --slurm"),
    "DEADLINE": ("timeout", "missed its deadline"),
    "OUT_OF_MEMORY": ("oom", "ran out of memory. Raise mem_gb in --slurm"),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL"), ("failed", "lost its machine")),
    **dict.fromkeys(("FAILED", "COMPLETED", "REVOKED", "GONE"), _FAILED),
}
# What Slurm writes in a job's log, for when the queue has forgotten the job.
_LOGGED_STATES = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "CANCELLED AT": "CANCELLED",
}
# Variables that say which cluster to talk to. Slurm's others describe a job that we may be in.
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_VARIABLE_NAMES = {"time": "timelimit", "mem": "mem_per_node"}


class Outcome(NamedTuple):
    """How a job ended. Unless `status` is "ok", `detail` says why it has no `value`."""

    status: str
    detail: str = ""
    value: Any = None
    error: Exception | None = None  # One of ours that the function raised.
    log: str = ""


@dataclasses.dataclass
class JobListener:
    """A job's `ProgressListener`. It appends to a file, which the command reads."""

    file: Path
    _written_at: float = 0.0

    def log(self, message: str) -> None:
        self._append(message, None)

    def progress(self, done: float, total: float, description: str) -> None:
        if time.monotonic() - self._written_at > _PROGRESS_SECONDS:
            self._written_at = time.monotonic()
            self._append(description, done / total)

    def _append(self, text: str, share: float | None) -> None:
        with contextlib.suppress(OSError), self.file.open("a") as file:
            file.write(json.dumps([text, share]) + "\n")


def check_available(options: JobOptions) -> None:
    """Raise `InputError` unless jobs can be submitted, followed and cancelled from here."""
    try:
        import submitit  # noqa: F401
    except ImportError as error:
        raise InputError(
            '--slurm needs submitit. Run: pip install ".[slurm]", or pip install submitit'
        ) from error
    programs = () if options.is_local else ("sbatch", "srun", "squeue", "scancel")
    if missing := [name for name in programs if not shutil.which(name)]:
        raise InputError(
            f"--slurm needs {', '.join(missing)} on the PATH. Run the command on the cluster's "
            "login node, or try it on this machine with --slurm cluster=local."
        )


def refuse_while_jobs_run(out: Path) -> None:
    """Raise `InputError` if another command's jobs, which outlive a kill, may write to `out`."""
    for file in (out / JOBS_FOLDER).glob(f"*/{_ACTIVE_FILE}"):
        try:
            active = json.loads(file.read_bytes())
            if active["host"]:
                ids = [pid for pid, began in active["ids"].items() if _began(int(pid)) == began]
                ids *= active["host"] == socket.gethostname()
            else:
                ids = [
                    i for i, (state, _) in _queue(active["ids"]).items() if state not in _ENDINGS
                ]
        except FileNotFoundError:  # That command has just ended.
            continue
        except (UnavailableError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"Cannot tell whether jobs still write to {out} ({one_line(error)}). If none does, "
                f"remove {file}."
            ) from error
        if ids:
            stop = "kill -INT" if active["host"] else "scancel"
            raise InputError(
                f"The jobs of another command still write to {out}. Repeat this one once they "
                f"have ended, or end them with: {stop} {' '.join(ids)}"
            )
        file.unlink(missing_ok=True)  # Or a machine without squeue could never tell.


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


def _run_in_job(function: Callable[..., Any], argument: Any, messages: Path) -> Outcome:
    """Run in the job. submitit's handlers would ignore SIGTERM, and requeue the job on SIGUSR2."""
    import submitit

    def stop(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm may send it again.
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    # The folder's name keeps the jobs of two clusters apart.
    name = f"{submitit.JobEnvironment().job_id}@{messages.parent.name}"
    try:
        return Outcome("ok", value=function(argument, name, JobListener(messages)))
    except (InputError, UnavailableError, FailedError) as error:
        log = error.trace if isinstance(error, TaskError) else ""
        return Outcome("failed", error=error, log=log)
    except KeyboardInterrupt:
        sys.exit(130)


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
        from submitit.core import utils

        options, executor = self._options, _make_executor(self._options, self._folder)
        calls = [(function, each, self._messages(i)) for i, each in enumerate(arguments)]
        try:
            # submitit prints what sbatch refused, which the error says too.
            with _job_environment(options), contextlib.redirect_stderr(io.StringIO()):
                if options.is_local:
                    self._jobs.extend(executor.submit(_run_in_job, *call) for call in calls)
                else:  # Ctrl-C reaches sbatch too, which inherits this mask and so finishes.
                    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
                    self._jobs = executor.map_array(_run_in_job, *zip(*calls, strict=True))
        except (utils.FailedJobError, utils.FailedSubmissionError) as error:
            raise InputError(
                f"sbatch refused the job: {' '.join(str(error).split()).rstrip('.')}. Correct "
                "--slurm, or repeat the command once Slurm takes jobs. Finished runs are kept."
            ) from error
        finally:
            self._running = dict(enumerate(self._jobs))
        host = socket.gethostname() if options.is_local else None
        ids = {job.job_id: host and _began(int(job.job_id)) for job in self._jobs}
        atomic_write(self._folder / _ACTIVE_FILE, json.dumps({"host": host, "ids": ids}).encode())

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
                    _slurm_command("scancel", "--quiet", *ids)
                except UnavailableError as error:
                    return self._listener.log(f"Warning: {error} Run: scancel {' '.join(ids)}")
            deadline = time.monotonic() + _CANCEL_SECONDS
            while len(self._ended()) < len(self._running):
                if time.monotonic() > deadline:
                    return self._listener.log("Warning: some of the jobs have not ended yet.")
                time.sleep(_POLL_SECONDS if self._options.is_local else 1)
        (self._folder / _ACTIVE_FILE).unlink(missing_ok=True)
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
            queue = _queue([job.job_id for job in self._running.values()])
        except UnavailableError as error:
            self._say_once(f"Warning: {error} The command waits for the jobs' results.")
            return {}
        ended = {}
        for index, job in self._running.items():
            state, reason = queue.get(job.job_id, ("GONE", ""))
            if state in _ENDINGS:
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
            if _ENDINGS.get(state) is _FAILED:
                return Outcome(
                    "failed",
                    f"{name} failed without writing its log, so its machine most likely cannot "
                    f"see {self._folder.parents[1]}. Give an --out on a shared file system.",
                )
        log = path.read_bytes()[-_LOG_CHARACTERS:].decode(errors="replace") if path.exists() else ""
        log = raised or log
        if _ENDINGS.get(state, _FAILED) is _FAILED:
            state = next((s for words, s in _LOGGED_STATES.items() if words in log), "FAILED")
            state = "TIMEOUT" if self._is_past_local_limit(job) else state
        status, cause = _ENDINGS[state]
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


def _make_executor(options: JobOptions, folder: Path) -> Any:
    import submitit

    if options.is_local:
        local = submitit.LocalExecutor(folder)
        local.update_parameters(
            timeout_min=float(options.sbatch.get("time", 10**6)),  # Its default is two minutes.
            gpus_per_node=int(float(options.sbatch.get("gpus_per_node", 0))),
            stderr_to_stdout=True,
        )
        return local
    # Python takes the place of the batch script's shell. So Slurm waits for it after SIGTERM, it
    # has all of the job's cores, and submitit's warning signal, which is for steps, passes it by.
    executor = submitit.SlurmExecutor(folder, python=f"exec {shlex.quote(sys.executable)}")
    executor.update_parameters(
        use_srun=False,
        job_name="qrotary-bench",
        time=None,  # The partition's default, and not submitit's five minutes.
        wckey=None,
        stderr_to_stdout=True,
        setup=[f"{command} || exit" for command in options.setup],
        additional_parameters={"no_requeue": True, **options.sbatch},
        **({"array_parallelism": options.array_parallelism} if options.array_parallelism else {}),
    )
    return executor


@contextlib.contextmanager
def _job_environment(options: JobOptions) -> Iterator[None]:
    """Set the environment that jobs inherit. submitit's `clean_env` would drop `SLURM_CONF` too."""
    # sbatch prefers its variables to the script's options.
    overriding = [f"SBATCH_{_VARIABLE_NAMES.get(name, name).upper()}" for name in options.sbatch]
    overriding += ["SBATCH_REQUEUE", "SBATCH_OUTPUT", "SBATCH_ERROR", "SBATCH_WAIT", "PYTHONPATH"]
    dropped = [name for name in os.environ if name.startswith(("SLURM_", "SUBMITIT_"))]
    dropped = [name for name in (*dropped, *overriding) if name not in _KEPT_VARIABLES]
    saved = {name: os.environ.pop(name) for name in dropped if name in os.environ}
    # A job must import what this process can, such as a task's module beside a script.
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in sys.path)
    try:
        yield
    finally:
        del os.environ["PYTHONPATH"]
        os.environ.update(saved)


def _queue(ids: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Return the state and its reason, for each of these jobs that the controller remembers."""
    arrays = ",".join(dict.fromkeys(each.partition("_")[0] for each in ids))
    flags = "--noheader", "--array", "--all", "--states=all", "--format=%i|%T|%r"
    try:
        lines = _slurm_command("squeue", *flags, f"--jobs={arrays}").splitlines()
    except UnavailableError as error:
        if "Invalid job id" in str(error):
            return {}
        raise
    rows = [line.strip().split("|", 2) for line in lines if line.count("|") >= 2]
    return {job_id: (state, reason) for job_id, state, reason in rows if job_id in ids}


def _slurm_command(*words: str) -> str:
    # A user's defaults, such as SQUEUE_PARTITION, would hide jobs or spare them.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            words,
            capture_output=True,
            text=True,
            env=env,
            timeout=_COMMAND_SECONDS,
            start_new_session=True,  # A second Ctrl-C must not stop scancel.
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"{words[0]} did not answer ({type(error).__name__}).") from error
    if done.returncode:
        raise UnavailableError(f"{words[0]} failed: {' '.join(done.stderr.split())}.")
    return done.stdout


def _began(pid: int) -> float | None:
    """Return when a live process started, which tells it from a later one with its number."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return process.create_time()
    return None
