"""`compare --slurm` on submitit's local executor. `benchmarks/slurm_checks.py` has a real Slurm."""

import json
import sys

import custom_tasks
import pytest
from forked_jobs import ForkedController, cancelled_at

import qrotary_bench as qr
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.bench.slurm.comparison import Request
from qrotary_bench.options import build_settings
from qrotary_bench.progress import SilentListener
from qrotary_bench.reports.records import read_records, record_paths

pytestmark = pytest.mark.usefixtures("forked_workers")
SWEEP = ["compare", "--model", "tiny", "--steps", 2, "--seq-len", 16, "--eval-sequences", 2]
SWEEP += ["--backends", "fp16", "--timing-runs", 1, "--seeds", "0,1", "--lr", "1e-4,1e-3", "--json"]


@pytest.fixture
def jobs(monkeypatch):
    """The jobs so far. `jobs.calls` has what a job does first, by its number."""

    class Jobs(list):
        calls = {}  # noqa: RUF012

    def start(folder, **ignored):
        started.append(ForkedController(folder, *started.calls.get(len(started), ())))
        return started[-1]

    started = Jobs()
    monkeypatch.setattr("submitit.local.local.start_controller", start)
    return started


def figures(folder):
    return [
        (r.key, [step.loss for step in r.steps], r.heldout, r.metrics["validation_loss"], r.twin)
        for r in read_records(folder)
    ]


def test_a_sweep_survives_a_cancelled_job_and_has_the_losses_of_a_local_one(cli, jobs, tmp_path):
    def run(*more):
        status, out, _ = cli(*SWEEP, "--master-dir", "scratch", "--out", *more)
        return status, [row["status"] for row in json.loads(out)["summary"]]

    # The second rate's job is cancelled as its first run has trained. Both share the scratch root.
    jobs.calls[2] = [(cancelled_at, "qrotary_bench.bench.supervisor:RunSupervisor.hold_weights", 3)]
    assert run("jobs", "--slurm", "cluster=local") == (1, ["cancelled", "cancelled"])
    records = read_records(tmp_path / "jobs")
    assert [r.status for r in records] == ["ok", "ok", "cancelled", "cancelled"] and len(jobs) == 3
    assert [r.phases for r in records[2:]] == [["quantization", "training"], ["quantization"]]
    assert "jobs compete" in records[0].notes[-1]
    kept = {path: path.read_bytes() for path in record_paths(tmp_path / "jobs")[:2]}

    assert run("jobs", "--slurm", "cluster=local") == (0, ["ok", "ok"]) and len(jobs) == 6
    assert {path: path.read_bytes() for path in kept} == kept
    # Each pair shares a job, but a run that resumed after training names the one that timed it.
    timed_in = [int(r.job.partition("@")[0]) for r in read_records(tmp_path / "jobs")]
    assert timed_in == [jobs[number].pid for number in (1, 1, 2, 4, 5, 5)]

    assert run("local") == (0, ["ok", "ok"])
    assert figures(tmp_path / "jobs") == figures(tmp_path / "local")
    assert not [*(tmp_path / "scratch").iterdir()]


def test_the_library_sends_a_function_and_a_failed_job_becomes_a_row(jobs, tmp_path):
    jobs.calls[2] = [(sys.exit, 3)]
    options = {**custom_tasks.QUICK, "backends": [], "seeds": [0, 1], "out": tmp_path / "out"}
    report = qr.compare(
        task=lambda seed: custom_tasks.task(seed), slurm={"cluster": "local"}, **options
    )
    assert [*report.summary["status"]] == ["failed"]
    assert [(r.seed, r.status) for r in read_records(tmp_path / "out")] == [
        (0, "ok"),
        (1, "failed"),
    ]


def test_bad_input_that_a_job_finds_ends_the_command_and_leaves_nothing(
    cli, jobs, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    status, _, err = cli(*SWEEP, "--out", "out", "--slurm", "cluster=local,gpus_per_node=1")
    assert status == 2 and "cuda" in err and len(jobs) == 1  # It must not train on the CPU.
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("missing", ["submitit", "sbatch"])
def test_a_missing_program_is_named(cli, monkeypatch, tmp_path, missing):
    monkeypatch.setenv("PATH", str(tmp_path))
    if missing == "submitit":
        monkeypatch.setitem(sys.modules, "submitit", None)
    status, _, err = cli(*SWEEP, "--slurm")
    assert status == 2 and missing in err and not [*tmp_path.iterdir()]


def test_a_file_that_the_job_cannot_see_is_named(tmp_path):
    (rows := tmp_path / "rows.csv").touch()
    request = Request.of(build_settings(CompareSettings, {"data": rows, "slurm": True}), None)
    rows.unlink()
    with pytest.raises(qr.InputError, match=str(rows)):
        request.prepare(SilentListener())
