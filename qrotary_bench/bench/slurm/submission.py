"""Submitting jobs through submitit: their script, their environment, and how each one starts."""

import contextlib
import dataclasses
import functools
import io
import json
import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qrotary_bench.bench.slurm.options import JobOptions
from qrotary_bench.errors import FailedError, InputError, TaskError, UnavailableError

_PROGRESS_SECONDS = 2
# Variables that say which cluster to talk to. Slurm's others describe a job that we may be in.
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_OUR_OPTIONS = ("REQUEUE", "OUTPUT", "ERROR", "WAIT", "ARRAY_INX", "SIGNAL")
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
    # We would follow, and cancel, whichever jobs have the same numbers on this cluster.
    other = "" if options.is_local else os.environ.get("SBATCH_CLUSTERS")
    if other and other != os.environ.get("SLURM_CLUSTERS"):
        raise InputError(
            f"SBATCH_CLUSTERS sends the jobs to {other}, where --slurm cannot follow them. Unset "
            "it, or submit from that cluster."
        )


def submit_jobs(
    calls: Sequence[tuple[Callable[..., Any], Any, Path]], options: JobOptions, folder: Path
) -> Iterator[Any]:
    """Yield a job for each function, argument and file of messages. Call this in its own thread."""
    from submitit.core import utils

    executor = _make_executor(options, folder)
    try:
        # submitit prints what sbatch refused, which the error says too.
        with _job_environment(options) as paths, contextlib.redirect_stderr(io.StringIO()):
            run = functools.partial(_run_in_job, paths)
            if options.is_local:
                yield from (executor.submit(run, *call) for call in calls)
            else:  # Ctrl-C reaches sbatch too, which inherits this mask and so finishes.
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
                yield from executor.map_array(run, *zip(*calls, strict=True))
    except (utils.FailedJobError, utils.FailedSubmissionError) as error:
        raise InputError(
            f"sbatch refused the job: {' '.join(str(error).split()).rstrip('.')}. Correct "
            "--slurm, or repeat the command once Slurm takes jobs. Finished runs are kept."
        ) from error


def _run_in_job(
    paths: tuple[str, str], function: Callable[..., Any], argument: Any, messages: Path
) -> Outcome:
    """Run in the job. submitit's handlers would ignore SIGTERM, and requeue the job on SIGUSR2."""
    import submitit

    def stop(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm may send it again.
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    # Our import path has served to start Python. A --python worker would load our torch from it.
    if path := os.environ.pop("PYTHONPATH", "").replace(*paths).strip(os.pathsep):
        os.environ["PYTHONPATH"] = path
    # The folder's name keeps the jobs of two clusters apart.
    name = f"{submitit.JobEnvironment().job_id}@{messages.parent.name}"
    try:
        return Outcome("ok", value=function(argument, name, JobListener(messages)))
    except (InputError, UnavailableError, FailedError) as error:
        log = error.trace if isinstance(error, TaskError) else ""
        return Outcome("failed", error=error, log=log)
    except KeyboardInterrupt:
        sys.exit(130)


def _make_executor(options: JobOptions, folder: Path) -> Any:
    import submitit

    if options.is_local:
        local, gpus = (
            submitit.LocalExecutor(folder),
            int(float(options.sbatch.get("gpus_per_node", 0))),
        )
        local.update_parameters(
            timeout_min=float(options.sbatch.get("time", 10**6)),  # Its default is two minutes.
            gpus_per_node=gpus,
            visible_gpus=tuple(_visible_gpus(gpus)),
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
        setup=[line for command in options.setup for line in (command, "[ $? = 0 ] || exit 1")],
        additional_parameters={"no_requeue": True, **options.sbatch},
        **({"array_parallelism": options.array_parallelism} if options.array_parallelism else {}),
    )
    return executor


@contextlib.contextmanager
def _job_environment(options: JobOptions) -> Iterator[tuple[str, str]]:
    """Set the environment that jobs inherit. submitit's `clean_env` would drop `SLURM_CONF` too.

    Yield the `PYTHONPATH` that was set, and the user's own.
    """
    # sbatch prefers its variables to the script's options.
    overriding = [f"SBATCH_{_VARIABLE_NAMES.get(name, name).upper()}" for name in options.sbatch]
    overriding += [*(f"SBATCH_{name}" for name in _OUR_OPTIONS), "PYTHONPATH"]
    dropped = [name for name in os.environ if name.startswith(("SLURM_", "SUBMITIT_"))]
    dropped = [name for name in (*dropped, *overriding) if name not in _KEPT_VARIABLES]
    saved = {name: os.environ.pop(name) for name in dropped if name in os.environ}
    # A job must import what this process can, such as a task's module beside a script.
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in sys.path)
    try:
        yield os.environ["PYTHONPATH"], saved.get("PYTHONPATH", "")
    finally:
        del os.environ["PYTHONPATH"]
        os.environ.update(saved)


def _visible_gpus(count: int) -> list[int]:
    """Return the GPUs for local jobs. submitit would take the first, even if they are hidden."""
    if not count or (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return []
    if len(gpus := [int(n) for n in visible.split(",") if n.strip().isdecimal()]) < count:
        raise InputError(
            f"--slurm cluster=local asks for {count} cuda device{'s' * (count > 1)}, but "
            f"CUDA_VISIBLE_DEVICES is {visible!r}. List that many by their numbers."
        )
    return gpus
