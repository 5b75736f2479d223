"""Asking Slurm about jobs, and whether any still writes to a results folder. No torch."""

import contextlib
import json
import os
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil

from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.files import atomic_write

# Hidden, so that the logs are never read as data. Each array has a folder of its own in it.
JOBS_FOLDER = ".slurm"
_ACTIVE_FILE = "active.json"
_COMMAND_SECONDS = 60
FAILED = "failed", "failed"
# The states in which a job has ended, each with the status of its unfinished runs and the cause.
ENDINGS = {
    "CANCELLED": ("cancelled", "was cancelled"),
    "PREEMPTED": ("cancelled", "was pre-empted"),
    "TIMEOUT": ("timeout", "ran out of time. Raise timeout_min in --slurm"),
    "DEADLINE": ("timeout", "missed its deadline"),
    "OUT_OF_MEMORY": ("oom", "ran out of memory. Raise mem_gb in --slurm"),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL"), ("failed", "lost its machine")),
    **dict.fromkeys(("FAILED", "COMPLETED", "REVOKED", "GONE"), FAILED),
}


def claim_folder(folder: Path, ids: Sequence[str], is_local: bool) -> None:
    """Note in an array's folder that these jobs write to the results, even if we are killed."""
    host = socket.gethostname() if is_local else None
    jobs = {job: host and _began(int(job)) for job in ids}
    atomic_write(folder / _ACTIVE_FILE, json.dumps({"host": host, "ids": jobs}).encode())


def release_folder(folder: Path) -> None:
    (folder / _ACTIVE_FILE).unlink(missing_ok=True)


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
                    i
                    for i, (state, _) in queued_states(active["ids"]).items()
                    if state not in ENDINGS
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


def queued_states(ids: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Return the state and its reason, for each of these jobs that the controller remembers."""
    arrays = ",".join(dict.fromkeys(each.partition("_")[0] for each in ids))
    flags = "--noheader", "--array", "--all", "--states=all", "--format=%i|%T|%r"
    try:
        lines = slurm_command("squeue", *flags, f"--jobs={arrays}").splitlines()
    except UnavailableError as error:
        if "Invalid job id" in str(error):
            return {}
        raise
    rows = [line.strip().split("|", 2) for line in lines if line.count("|") >= 2]
    return {job_id: (state, reason) for job_id, state, reason in rows if job_id in ids}


def slurm_command(*words: str) -> str:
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
