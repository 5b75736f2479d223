"""`compare` from end to end, with a process for each run."""

import json
import os
import re
import shlex
import signal
import sys
import threading
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import psutil
import pytest
from forked import command_line, outcome, started
from support import hf_model, simulate_gpu, wait_for

import qrotary_bench as qr
from qrotary_bench.reports.records import read_records

pytestmark = pytest.mark.usefixtures("forked_workers")
QUICK = ["compare", "--model", "tiny", "--steps", "8", "--seq-len", "32"]
QUICK += ["--device", "cpu", "--out", "out"]
FIGURES = [
    "frozen_bytes_per_param",
    "peak_device_bytes",
    "peak_rss_bytes",
    "master_bytes",
    "tokens_per_s",
    "initial_loss",
    "eval_loss",
    "export_loss",
    "loss_delta",
    "loss_delta_low",
    "loss_delta_high",
    "weight_error",
    "kl",
    "trained_fraction",
]


@pytest.mark.plots
def test_a_comparison_its_files_and_running_it_again(cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [*QUICK, "--backends", "fp16,bnb-blockwise,bnb-blockwise", "--timing-runs", 1]
    status, out, err = cli(*command)
    assert status == 0, err
    summary = pd.read_csv("out/summary.csv").set_index("backend")
    assert list(summary.index) == ["dense", "fp16", "bnb-blockwise", "bnb-blockwise#2"]
    assert summary[FIGURES].notna().all(axis=None) and (summary["status"] == "ok").all()
    assert (summary["export_loss"] < summary["initial_loss"]).all()
    assert list(summary["frozen_bytes_per_param"]) == [4, 2, 1.03125, 1.03125]
    assert summary["peak_device_bytes"].diff()[1:3].lt(0).all()
    report = qr.load_report("out")
    losses, active = (
        report.steps.pivot(index="step", columns="backend", values=v) for v in ("loss", "active")
    )
    assert list(losses["bnb-blockwise"]) == list(losses["bnb-blockwise#2"])
    assert (active.nunique(axis=1) == 1).all() and active["dense"].nunique() == 4
    assert set(report.verdict.splitlines()) <= set(out.splitlines()) and "tokens" in err
    record = json.loads(min(Path("out/runs").iterdir()).read_text())
    assert (
        record["format_version"] == 2 and record["versions"]["torch"] and record["hardware"]["cpu"]
    )

    files = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    Path("out/report.html").unlink()
    assert cli("report", "out")[0] == cli("report", "out", "--against", "out")[0] == 0
    assert files == {path: path.read_bytes() for path in files}

    max(Path("out/runs").iterdir()).unlink()
    again = next(
        line
        for line in files[Path("out/report.md")].decode().splitlines()
        if "bench compare" in line
    )
    status, _, err = cli(*shlex.split(again)[1:], "--out", "out", "--timing-runs", 1)
    assert (status, err.count("starting")) == (0, 1)
    assert list(pd.read_csv("out/summary.csv")["export_loss"]) == list(summary["export_loss"])

    status, _, err = cli(*command, "--lr", "0.1")
    assert status == 2 and "lr ([] and [0.1])" in err


def test_only_runs_that_are_missing_or_of_changed_code_are_run(cli, plugins, monkeypatch):
    def rerun(*more, backends="example-int8"):
        rows = ["--backends", backends, "--timing-runs", 1, "--eval-sequences", 2]
        status, _, err = cli(*QUICK, *rows, *more)
        assert status == 0, err
        return sorted(re.findall(r"(\S+): starting", err))

    def outdated():
        labels = [record.label for record in read_records(Path("out")) if record.outdated]
        return labels, "changed" in Path("out/report.md").read_text()

    assert rerun() == ["dense", "example-int8"] and rerun() == []
    with (plugins / "qrotary_example.py").open("a") as file:
        file.write("CHANGED = True\n")
    assert rerun(backends="dense") == [] and outdated() == (["example-int8"], True)
    assert rerun() == ["example-int8"] and outdated() == ([], False)
    assert list(qr.load_report("out/earlier/1").summary["backend"]) == ["example-int8"]
    assert rerun("--seeds", "0,1") == ["dense", "example-int8"]
    assert list(qr.load_report("out").summary["seeds"]) == [2, 2]
    monkeypatch.setattr("qrotary_bench.bench.comparison._package_digest", lambda: "other")
    assert rerun() == ["dense", "example-int8"] and len(read_records(Path("out/earlier/2"))) == 4


def test_a_sweep_seeds_and_timing_runs_from_python(tmp_path):
    options = {"model": "tiny", "steps": 4, "seq_len": 32, "device": "cpu", "out": tmp_path}
    report = qr.compare(backends=[], lr=[1e30, 1e-3], seeds=[0, 1], timing_runs=3, **options)
    (row,) = report.summary.to_dict("records")
    assert (row["status"], row["lr"], row["seeds"]) == ("ok", 1e-3, 2)
    assert row["validation_loss"] != row["export_loss"]
    assert row["tokens_per_s_low"] < row["tokens_per_s"] < row["tokens_per_s_high"]
    assert [(r.status, len(r.probe_seconds)) for r in read_records(tmp_path)] == [
        ("diverged", 0),
        ("ok", 2),
        ("ok", 1),
    ]


def test_each_failure_is_reported_and_the_other_runs_continue(cli, plugins, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret-value")
    expected = {"broken": "unavailable", "killed": "crashed", "greedy": "oom", "leaks": "crashed"}
    expected.update({"te-fp8:engine=vendor": "unavailable", "example-int8": "ok"})
    rows = ["--no-reference", "--backends", ",".join(expected), "--baselines", "full:lr=1e30"]
    status, out, err = cli(*QUICK, "--timing-runs", 1, *rows)
    expected["full:lr=1e30"] = "diverged"
    summary = pd.read_csv("out/summary.csv").set_index("backend")
    assert (status, dict(summary["status"])) == (1, expected)
    assert summary[FIGURES][:-2].isna().all(axis=None) and summary["detail"].notna().all()
    assert "NVIDIA" in summary["detail"]["te-fp8:engine=vendor"]
    written = "".join(path.read_text() for path in Path("out").rglob("*.*"))
    assert "about to die" in written and "<b>[red]" in out
    assert "a-secret-value" not in written + out + err


def test_runs_are_spread_over_devices_and_those_that_share_one_have_no_speed(cli, tmp_path):
    # The first worker starts only once the second has ended, and in an interpreter of its own.
    script = f"until ls {tmp_path}/out/runs/0002* >&2; do sleep 0.1; done\n"
    Path("late").write_text(f'#!/bin/sh\n{script}exec {sys.executable} "$@"\n')
    Path("late").chmod(0o755)
    words = [word.replace("--device", "--devices").replace("cpu", "cpu,cpu") for word in QUICK]
    status, _, err = cli(*words, "--backends", "fp16", "--python", "dense=./late")
    summary = pd.read_csv("out/summary.csv")
    assert status == 0 and list(summary["backend"]) == ["dense", "fp16"], err
    assert summary["tokens_per_s"].isna().all() and summary["export_loss"].notna().all()
    assert summary["detail"].str.contains("--devices").all()


def test_each_gpu_takes_one_run_at_a_time(cli, monkeypatch):
    """The GPUs and the workers are stand-ins."""
    names, busy, seen, both = ["A100", "A100", "T4"], set(), [], threading.Barrier(2, timeout=60)

    def run(self, job, python, supervisor):
        assert job.settings.device not in busy
        busy.add(job.settings.device), seen.append(job.settings.device), both.wait()
        busy.remove(job.settings.device)
        return {"status": "crashed", "detail": "A stand-in."}

    monkeypatch.setattr("qrotary_bench.bench.launcher.Launcher.run", run)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: names[device.index])
    assert cli("compare", "--model", "tiny", "--seq-len", 128, "--devices", "cuda:0,cuda:1")[0] == 1
    assert sorted(seen) == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]
    status, _, err = cli("compare", "--model", "tiny", "--devices", "cuda:0,cuda:2")
    assert status == 2 and re.search("--devices.*A100.*T4", err)


def test_a_worker_in_another_interpreter_that_hangs_times_out(cli, tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "asked for $2" >&2\nexec sleep 300\n')
    python.chmod(0o755)
    options = ["--no-reference", "--backends", "fp16", "--python", "fp16=./python"]
    assert cli(*QUICK, *options, "--timeout", 1)[0] == 1
    (record,) = read_records(Path("out"))
    assert (record.status, record.log) == ("timeout", "asked for qrotary_bench.bench.worker\n")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_leaves_no_worker_and_no_files(cli, ending, plugins, tmp_path):
    marker, scratch = tmp_path / "pid", tmp_path / "scratch"
    options = [*QUICK, "--no-reference", "--backends", "hangs", "--master-dir", scratch]
    parent = started(
        (command_line, *options), environment={**os.environ, "HANG_MARKER": str(marker)}
    )
    try:
        wait_for(lambda: marker.exists() and marker.read_text())
        worker = psutil.Process(int(marker.read_text()))
        status, _, err = cli(*QUICK, "--backends", "fp16")
        assert status == 2 and "process" in err and "--out" in err
    finally:
        os.kill(parent.pid, ending)
    status, log = outcome(parent)
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert status == (130 if ending == signal.SIGINT else -9) and "Traceback" not in log
    assert not list(scratch.iterdir())


def test_an_interpreter_that_builds_another_model_is_refused(cli, tmp_path):
    """It ignores part of the config, as transformers 4 did."""
    hf_model(vocab_size=257, initializer_range=0.3).save_pretrained("base")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "from transformers.models.llama import modeling_llama as llama\n"
        "llama.apply_rotary_pos_emb = lambda q, k, *rest, **more: (q, k)\n"
    )
    script = f'#!/bin/sh\nPYTHONPATH={tmp_path}/site exec {sys.executable} "$@"\n'
    Path("python").write_text(script)
    Path("python").chmod(0o755)
    options = ["--model", "base", "--no-reference", "--backends", "fp16", "--python"]
    assert cli(*QUICK, *options, "fp16=./python")[0] == 1
    (record,) = read_records(Path("out"))
    assert record.status == "unavailable" and not record.steps
    assert (
        "--python" in record.detail and f"transformers {version('transformers')}" in record.detail
    )


def test_a_continued_comparison_keeps_its_dtype_where_the_default_is_fp16(cli, monkeypatch):
    def run(self, job, python, supervisor):
        seen.append(job.settings.compute_dtype)
        return {"status": "crashed", "detail": "A stand-in."}

    seen, command = [], ["compare", "--model", "tiny", "--device", "cuda", "--backends", "dense"]
    monkeypatch.setattr("qrotary_bench.bench.launcher.Launcher.run", run)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda d: Mock(total_memory=2**34))
    simulate_gpu(monkeypatch, (7, 5), "Tesla T4")
    for more in ("--out old --compute-dtype fp32", "--out old", "--out new"):
        assert cli(*command, *more.split())[0] == 1
    assert seen == ["fp32", "fp32", "fp16"]
    status, _, err = cli(*command, "--out", "old", "--compute-dtype", "fp16")
    assert status == 2 and "compute_dtype (fp32 and fp16)" in err
