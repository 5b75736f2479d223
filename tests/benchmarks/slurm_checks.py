"""`compare --slurm` and `examples/train.sbatch` on a real Slurm, with real processes.

They submit, cancel and pre-empt jobs, so pytest collects them only when this file is named:

    sh tests/benchmarks/one_machine_slurm.sh UNPACKED pytest tests/benchmarks/slurm_checks.py
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

from qrotary_bench.reports.records import read_records, record_paths

SCRIPT = Path(__file__).parents[2] / "examples/train.sbatch"
TINY = ["--model", "tiny", "--seq-len", 16, "--eval-sequences", 3]
COMPARE = ["compare", *TINY, "--steps", 4, "--backends", "int8", "--timing-runs", 1, "--json"]
SWEEP = [*COMPARE, "--seeds", "0,1", "--lr", "1e-4,1e-3"]
TRAIN = [*TINY, "--backend", "int8", "--save-every", 50, "--samples", 0]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def shell(*words):
    return subprocess.run([*map(str, words)], check=True, capture_output=True, text=True).stdout


def start(*words, log="log"):
    with Path(log).open("w") as errors:
        return subprocess.Popen(
            [sys.executable, "-m", "qrotary_bench", *map(str, words)],
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )


def finish(process):
    """Return the exit status, and each row's status."""
    out = process.communicate(timeout=600)[0]
    return process.returncode, [row["status"] for row in json.loads(out)["summary"]] if out else []


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


def array_of(log="log"):
    return until(lambda: re.search(r"job (\d+), an array", Path(log).read_text()))[1]


def state(job):
    return shell("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job).strip()


def losses(folder):
    return {
        r.key: ([step.loss for step in r.steps], r.heldout, r.metrics["validation_loss"])
        for r in read_records(Path(folder))
    }


def test_a_sweep_survives_a_scancel_and_has_the_losses_of_a_local_one():
    process = start(*SWEEP, "--out", "jobs", "--slurm", "timeout_min=10")
    array = array_of()
    until(lambda: any(r.lr == 1e-3 for r in read_records(Path("jobs"))))  # It has done a phase.
    shell("scancel", f"{array}_1")
    assert finish(process) == (1, ["cancelled", "cancelled"])
    statuses = {r.key[1:]: r.status for r in read_records(Path("jobs"))}
    assert statuses == {(0, 1e-4): "ok", (0, 1e-3): "cancelled"}
    kept = {path: path.read_bytes() for path in record_paths(Path("jobs"))[:2]}

    assert finish(start(*SWEEP, "--out", "jobs", "--slurm", "timeout_min=10")) == (0, ["ok"] * 2)
    assert {path: path.read_bytes() for path in kept} == kept
    assert finish(start(*SWEEP, "--out", "local")) == (0, ["ok"] * 2)
    assert losses("jobs") == losses("local") and len(losses("jobs")) == 6
    assert len({(r.job, r.turns) for r in read_records(Path("jobs"))}) == 3


def test_ctrl_c_cancels_its_own_jobs_and_a_killed_command_keeps_its_folder():
    other = shell("sbatch", "--parsable", "--hold", "--wrap", "true").strip()
    command = [*COMPARE, "--seeds", "0,1,2", "--out", "jobs", "--slurm"]
    process = start(*command)
    array = array_of()
    until(lambda: record_paths(Path("jobs")))
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process)[0] == 130
    assert set(state(array).split()) == {"CANCELLED"} and state(other) == "PENDING"
    assert {record.status for record in read_records(Path("jobs"))} == {"interrupted"}

    process = start(*command)
    array = array_of()
    process.kill()
    assert finish(start(*command, log="second"))[0] == 2 and "RUNNING" in state(array)
    until(lambda: set(state(array).split()) == {"COMPLETED"})
    assert [record.status for record in read_records(Path("jobs"))] == ["ok"] * 6
    shell("scancel", other)


def test_jobs_that_time_out_or_never_start_become_rows():
    slurm = "timeout_min=1,array_parallelism=1"
    process = start(*COMPARE, "--steps", 10**5, "--seeds", "0,1", "--out", "jobs", "--slurm", slurm)
    shell("scancel", f"{array_of()}_1")
    assert finish(process) == (1, ["timeout", "timeout"])
    statuses = {(record.seed, record.status) for record in read_records(Path("jobs"))}
    assert statuses == {(0, "timeout"), (1, "cancelled")}


@pytest.mark.parametrize("slurm", ["partition=none", "no_such_option=1", "mem_gb=9999"])
def test_what_sbatch_refuses_is_bad_input(slurm):
    assert finish(start(*COMPARE, "--out", "jobs", "--slurm", slurm))[0] == 2
    assert not Path("jobs").exists()


@pytest.mark.parametrize(("flag", "status"), [("--out", 1), ("--data", 2)])
def test_a_path_that_only_the_login_node_has_is_named(flag, status):
    Path("private").mkdir()
    words = " ".join(map(str, [*COMPARE, flag, "private/rows", "--slurm"]))
    script = "mount -t tmpfs none private && mkdir private/rows && seq 9999 > private/rows/a.txt"
    script += f" && python -m qrotary_bench {words}"
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script], capture_output=True, text=True
    )
    assert done.returncode == status and "private/rows" in done.stderr.splitlines()[-1]


def submit_training(out, *options, steps=300):
    """Submit the example without its GPUs, as two machines with a rank each."""
    Path("train.sbatch").write_text(re.sub(r"#SBATCH --gpus.*\n", "", SCRIPT.read_text()))
    options += "--cpus-per-task=1", "--export=ALL,RANKS_PER_NODE=1", f"--output={out}.log"
    words = *TRAIN, "--steps", steps, "--out", out
    return shell("sbatch", "--parsable", *options, "train.sbatch", *words).strip()


def test_training_saves_and_resumes_after_pre_emption_and_after_a_warning():
    def saved():
        return re.findall(r"Stopped, and saved .*step-0*(\d+)", Path("parts.log").read_text())

    def stop_once(act):
        """Act after the run has passed another checkpoint, and wait until it is queued again."""
        before = set(Path("parts/checkpoints").glob("step-*"))
        until(lambda: set(Path("parts/checkpoints").glob("step-*")) - before)
        count = len(set(saved()))
        act()
        until(lambda: state(job) == "PENDING")
        assert len(set(saved())) == count + 1

    def release(*changes):  # Slurm holds a requeued job for two minutes.
        time.sleep(5)  # It refuses to start one again within the same second.
        shell("scontrol", "update", f"job={job}", "StartTime=now", *changes)

    def pre_empt():
        shell("sbatch", "--partition=urgent", "--nodes=2", "--wrap", "true")

    job = submit_training("parts")
    stop_once(pre_empt)
    release("Partition=graced")
    stop_once(pre_empt)
    release()
    stop_once(lambda: shell("scancel", "--batch", "--signal=USR1", job))  # As --signal=B:USR1@600.
    release()
    whole = submit_training("whole")
    until(lambda: {state(job), state(whole)} == {"COMPLETED"}, 600)
    ours, theirs = (
        load_file(next(Path(n).glob("model/*.safetensors"))) for n in ("parts", "whole")
    )
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


def test_training_saves_and_requeues_itself_before_the_time_limit():
    job = submit_training("tuned", "--time=2", "--signal=B:USR1@60", steps=10**4)
    until(lambda: state(job) == "RUNNING")
    until(lambda: state(job) not in ("RUNNING", "COMPLETING"))
    assert state(job) == "PENDING" and "Stopped, and saved" in Path("tuned.log").read_text()
    shell("scancel", job)


def test_training_that_is_cancelled_or_fails_is_not_requeued():
    job = submit_training("tuned")
    until(lambda: [*Path("tuned/checkpoints").glob("step-*")])
    shell("scancel", job)
    Path("taken").write_text("This is a file.")
    failing = submit_training("taken")
    until(lambda: state(failing) == "FAILED")
    assert state(job) == "CANCELLED" and "Stopped, and saved" in Path("tuned.log").read_text()
