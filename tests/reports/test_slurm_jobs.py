"""What a report makes of runs from several Slurm jobs."""

import math

import pytest

import qrotary_bench as qr
from qrotary_bench.reports.report import compare_reports


def runs(label, *jobs_and_speeds, **fields):
    return [
        {"label": label, "seed": seed, "job": job, "speed": speed, **fields}
        for seed, (job, speed) in enumerate(jobs_and_speeds)
    ]


def row(folder, label="int8"):
    return qr.load_report(folder).summary.set_index("backend").loc[label]


@pytest.mark.parametrize(
    ("jobs", "ratio"),
    [(("a", "b"), 1.0), (("a", "c"), 0.5), (("c", "d"), math.nan), ((None, None), math.nan)],
)
def test_a_speed_ratio_comes_only_from_jobs_that_both_ran_in(results, jobs, ratio):
    rows = runs("dense", ("a", 1000), ("b", 1000)) + runs("int8", (jobs[0], 500), (jobs[1], 2000))
    found = row(results("out", *rows))
    assert found["speed_ratio"] == pytest.approx(ratio, nan_ok=True)
    assert found["loss_delta"] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("job", "outcome"), [("b", "worse"), ("c", "undecided")])
def test_under_a_time_budget_every_seed_must_share_its_job(results, job, outcome):
    settings = {**results.template["settings"], "steps": None, "time_budget": 5.0}
    rows = runs("dense", ("a", 1), ("b", 1), settings=settings, emulated=False)
    rows += runs("int8", ("a", 1), (job, 1), settings=settings, emulated=False, loss=2.5)
    assert row(results("out", *rows))["loss_outcome"] == outcome


def test_a_slower_job_is_no_regression(results):
    old = qr.load_report(results("old", *runs("dense", ("a", 1000))))
    new = qr.load_report(results("new", *runs("dense", ("b", 100))))
    speed = compare_reports(new, old).set_index("figure").loc["tokens_per_s", "result"]
    assert speed.startswith("not compared")


def test_a_sweep_that_lost_a_job_has_that_status(results):
    lost = {"label": "int8", "lr": 0.5, "status": "timeout"}
    assert row(results("worker", {"label": "int8"}, lost))["status"] == "ok"
    assert row(results("job", {"label": "int8"}, {**lost, "lost_job": True}))["status"] == "timeout"


def test_a_fast_job_does_not_favour_the_row_with_more_runs_in_it(results):
    rows = runs("dense", ("a", 8000), ("b", 1000)) + runs("int8", ("a", 8000), ("b", 1000))
    rows.append({"label": "int8", "seed": 0, "lr": 0.5, "job": "a", "speed": 8000})
    assert row(results("out", *rows))["speed_ratio"] == pytest.approx(1)


def test_under_a_time_budget_another_jobs_loss_is_no_regression(results):
    settings = {**results.template["settings"], "steps": None, "time_budget": 5.0}
    old = qr.load_report(results("old", *runs("dense", ("a", 1000), settings=settings)))
    new = qr.load_report(results("new", *runs("dense", ("b", 100), settings=settings, loss=2.5)))
    loss = compare_reports(new, old).set_index("figure").loc["export_loss", "result"]
    assert loss == "not compared: other Slurm jobs"


@pytest.mark.parametrize(
    ("jobs", "budget", "warning"),
    [("a", None, "unfinished"), ("ab", 5.0, "several"), ("ab", None, None), ("aa", 5.0, None)],
)
def test_a_doubtful_sweep_has_a_warning(results, jobs, budget, warning):
    settings = {**results.template["settings"], "lr": [0.1, 0.2], "time_budget": budget}
    common = {"label": "dense", "settings": settings, "more": {"validation_loss": 2.0}}
    rows = [{**common, "lr": lr, "job": job} for lr, job in zip((0.1, 0.2), jobs, strict=False)]
    found = [c for c in qr.load_report(results("out", *rows)).caveats if "The sweep" in c]
    assert [warning in each for each in found] == [True] * bool(warning)
