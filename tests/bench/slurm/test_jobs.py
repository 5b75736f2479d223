"""Submitting, following and cancelling, with stand-ins for Slurm's programs and with local jobs."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.bench.slurm import controller, jobs, submission
from qrotary_bench.bench.slurm.options import JobOptions
from qrotary_bench.errors import InputError
from qrotary_bench.options import build_settings
from qrotary_bench.progress import SilentListener


def options(given):
    return JobOptions.parse(build_settings(CompareSettings, {"slurm": given}).slurm)


def run(function, arguments, given, listener=None):
    ended = {}
    parts = options(given), Path("out"), listener or SilentListener(), "to test"
    jobs.run_jobs(function, arguments, *parts, ended.__setitem__)
    return [ended[index] for index in range(len(arguments))]


class Interrupts(SilentListener):
    def __init__(self, at):
        self.at = at

    def log(self, message):
        if message.startswith(self.at):
            raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobs, "_FILE_DELAY_SECONDS", 0)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Return a function that sets what Slurm's programs do. Each notes its call in `NAME.call`."""

    def program(**scripts):
        for name, script in scripts.items():
            (path := tmp_path / name).write_text(f'#!/bin/sh\necho "$@" > {name}.call\n{script}\n')
            path.chmod(0o755)

    sbatch = 'cp "$1" script; env > environment; echo Submitted batch job 7'
    program(sbatch=sbatch, srun="", squeue="", scancel="")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return program


@pytest.mark.parametrize(
    "given",
    [
        "slurm_partition=a,b,mem_gb=1.5, timeout_min=90,exclusive=true,exclude=n[1,3]",
        ["partition=a,b", "mem=1536M,time=90", "exclusive=True,exclude=n[1,3],hold=false"],
        {
            "partition": ["a", "b"],
            "mem-gb": 1.5,
            "time": 90,
            "exclusive": True,
            "exclude": "n[1,3]",
        },
    ],
)
def test_every_spelling_gives_the_same_options(given):
    wanted = {"partition": "a,b", "mem": "1536M", "time": "90", "exclude": "n[1,3]"}
    assert options(given).sbatch == {**wanted, "exclusive": True}


@pytest.mark.parametrize(
    "given",
    [
        *("gpu", "partition=", "partition=a\nrm x", "mem_gb=lots", "timeout_min=0", "nodes=2"),
        *("time=5,timeout_min=6", "array=0-3", "requeue=true", "output=x", "cluster=lsf"),
        *("cluster=local,partition=a", "cluster=local,time=1:00:00", "array_parallelism=-1"),
        *("account=lab gpus_per_node=1", "account=lab,exclusive", "account=lab,--mem=4G"),
        *("name=x;mem_gb=4", "no_requeue=false"),
    ],
)
def test_what_cannot_apply_is_refused(given):
    with pytest.raises(InputError):
        options(given)


def test_a_value_keeps_its_own_commas_and_spaces():
    given = options("account=lab , mem_gb = 4,export=ALL,A=1,setup=export B=1,C=2,comment=a b=c")
    assert given.sbatch == {
        "account": "lab",
        "mem": "4096M",
        "export": "ALL,A=1",
        "comment": "a b=c",
    }
    assert given.setup == ["export B=1,C=2"]


@pytest.mark.parametrize(("setup", "status"), [("true;", 0), ("false # Why", 1)])
def test_a_job_goes_on_only_if_its_setup_succeeds(slurm, setup, status):
    run(print, [0], {"setup": setup})
    script = Path("script").read_text().partition("# command")[0] + "exit 0"
    assert subprocess.run(["bash", "-c", script]).returncode == status


def test_jobs_are_not_sent_to_a_cluster_that_squeue_does_not_show(slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_CLUSTERS", "far")
    with pytest.raises(InputError, match="SBATCH_CLUSTERS"):
        submission.check_available(options(True))


def test_a_job_leaves_the_users_import_path_and_gpus_to_its_workers(monkeypatch):
    def job(*_):
        return os.environ["PYTHONPATH"], os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.setenv("PYTHONPATH", "/plugins")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert run(job, [0], "cluster=local,gpus_per_node=1")[0].value == ("/plugins", "3")
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        run(job, [0], "cluster=local,gpus_per_node=3")


def test_the_sbatch_example_passes_every_argument_to_train(slurm):
    from torch.distributed.run import parse_args

    slurm(srun='printf "%s\\n" "$@" > words', scontrol="echo node")
    given = ["--master", "disk", "--out", "a b"]
    job = {**os.environ, "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}
    script = Path(__file__).parents[3] / "examples/train.sbatch"
    subprocess.run(["bash", script, *given], env=job, check=True)
    parsed = parse_args(Path("words").read_text().partition("torchrun\n")[2].splitlines())
    assert (parsed.module, parsed.training_script) == (True, "qrotary_bench")
    assert parsed.training_script_args == ["train", "--shard", "--resume", *given]


def test_asking_for_gpus_and_for_nothing():
    asked = ["gpus_per_node=1", "gres=gpu:a100:2", "gpus=1", "gpus_per_node=0", "gres=fast:1", True]
    assert [options(given).asks_for_gpus for given in asked] == [True] * 3 + [False] * 3
    assert options("") == options({}) == options(True)
    assert not build_settings(CompareSettings, {"slurm": False}).slurm


def test_the_script_has_the_options_and_the_environment_does_not_override_them(slurm, monkeypatch):
    variables = {"SBATCH_PARTITION": "other", "SBATCH_ACCOUNT": "lab", "SLURM_CONF": "file"}
    variables["SBATCH_SIGNAL"] = "B:USR1@60"  # It would kill the job.
    for name, value in {**variables, "SLURM_ARRAY_JOB_ID": "3"}.items():
        monkeypatch.setenv(name, value)
    before = dict(os.environ)
    run(print, [0, 1, 2], "partition=gpu,licenses=x:1,array_parallelism=2,setup=module load cuda")
    script = Path("script").read_text()
    flags = {line[8:] for line in script.splitlines() if line.startswith("#SBATCH")}
    assert {"--partition=gpu", "--licenses=x:1", "--array=0-2%2", "--no-requeue"} <= flags
    assert "--time" not in script and "\nmodule load cuda" in script
    names = {line.partition("=")[0] for line in Path("environment").read_text().splitlines()}
    assert names & {*variables, "SLURM_ARRAY_JOB_ID"} == {"SBATCH_ACCOUNT", "SLURM_CONF"}
    assert dict(os.environ) == before


def test_each_way_to_end_has_its_status_without_sacct(slurm):
    states = ["CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED", "FAILED"]
    lines = "".join(f"echo '7_{index}|{state}|None'\n" for index, state in enumerate(states))
    # The queue has forgotten the last three. Two of them had started.
    logs = "cd out/.slurm/*; echo '*** JOB 9 CANCELLED AT 1 DUE TO TIME LIMIT' > 7_6_0_log.out"
    slurm(squeue=f"{lines}{logs}; echo Killed > 7_7_0_log.out")
    assert [outcome.status for outcome in run(print, range(9), True)] == [
        *("cancelled", "timeout", "oom", "failed", "cancelled", "failed"),
        *("timeout", "failed", "cancelled"),
    ]
    assert not Path("scancel.call").exists()


def test_a_controller_that_does_not_answer_ends_no_job(slurm):
    slurm(squeue="[ -e asked ] && echo '7|TIMEOUT|None' && exit; touch asked; exit 1")
    assert [outcome.status for outcome in run(print, [0], True)] == ["timeout"]


def test_a_refusal_of_sbatch_is_bad_input(slurm):
    slurm(sbatch="echo 'invalid account' >&2; exit 1")
    with pytest.raises(InputError, match="invalid account"):
        run(print, [0, 1], True)
    assert not [*Path("out").iterdir()]


def test_an_interrupt_while_sbatch_runs_still_cancels_just_those_jobs(slurm):
    slurm(sbatch=f"kill -INT {os.getpid()}; sleep 0.2; echo Submitted batch job 7")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(print, [0, 1], True)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert Path("scancel.call").read_text().split() == ["--quiet", "7_0", "7_1"]


def test_jobs_that_could_not_be_cancelled_keep_the_folder_until_they_end(slurm):
    slurm(scancel="exit 1", squeue="echo '7_1|RUNNING|None'; echo '8|RUNNING|None'")
    with pytest.raises(KeyboardInterrupt):
        run(print, [0, 1], True, Interrupts("Submitted"))
    with pytest.raises(InputError, match=r"scancel 7_1$"):
        controller.refuse_while_jobs_run(Path("out"))
    slurm(squeue="echo 'Invalid job id specified' >&2; exit 1")
    controller.refuse_while_jobs_run(Path("out"))
    slurm(squeue="exit 1")  # It need not ask again.
    controller.refuse_while_jobs_run(Path("out"))


def test_local_jobs_return_fail_and_are_not_requeued_by_the_warning_signal():
    def job(kind, name, listener):
        Path(f"started-{kind}-{os.getpid()}").touch()
        os.kill(os.getpid(), signal.SIGUSR2)
        if kind == "input":
            raise InputError(kind)
        if kind == "cancel":
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(30)
        return 1 / 0 if kind == "bug" else sys.exit(1) if kind == "exit" else kind

    outcomes = run(job, ["fine", "input", "bug", "exit", "cancel"], "cluster=local")
    assert [o.status for o in outcomes] == ["ok", "failed", "failed", "failed", "cancelled"]
    assert outcomes[0].value == "fine" and outcomes[1].error.args == ("input",)
    assert "ZeroDivisionError" in outcomes[2].detail and len([*Path().glob("started-*")]) == 5


def test_an_interrupt_ends_a_local_job_and_its_claim_on_the_folder():
    def job(_, name, listener):
        Path("pid").write_text(json.dumps(os.getpid()))
        listener.log("Running")
        time.sleep(30)

    class Checks(Interrupts):
        def log(self, message):
            if message == self.at:
                with pytest.raises(InputError):
                    controller.refuse_while_jobs_run(Path("out"))
            super().log(message)

    with pytest.raises(KeyboardInterrupt):
        run(job, [0], "cluster=local", Checks("Running"))
    assert controller._began(int(Path("pid").read_text())) is None and not [*Path("out").iterdir()]
