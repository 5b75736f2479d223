"""Runs under the `triton` engine and under `--compile`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from runs import measured, run_maker
from support import backend_or_skip

import qrotary_bench as qr
from qrotary_bench.machine import compat
from qrotary_bench.memory import measure_compiled_peaks
from qrotary_bench.reports.pairing import pairing_differences
from qrotary_bench.reports.records import identity_of

FORMAT_1 = Path(__file__).parents[1] / "reports/format-1"
TOY = Path(__file__).parents[1] / "benchmarks/llama_toy.json"


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return run_maker(tmp_path_factory.mktemp("run"), "cpu", str(TOY))


@pytest.mark.parametrize("name", ["bnb-blockwise", "msamp-fp8", "fp8-rowwise"])
def test_the_interpreted_engine_trains_with_the_losses_of_emulated(start, name):
    backend_or_skip(name, "triton")
    ours, emulated = (
        measured(start(name, engine=e, steps=4, lr=1e-2)) for e in ("triton", "emulated")
    )
    assert ours["engine"] == "triton" and ours["emulated"] and "interpreter" in ours["notes"][0]
    for figure in ("initial_loss", "eval_loss", "export_loss"):
        assert ours["metrics"][figure] == pytest.approx(emulated["metrics"][figure], rel=1e-3)
    assert ours["metrics"]["export_loss"] < ours["metrics"]["initial_loss"] - 0.1


@pytest.mark.parametrize(("spec", "baseline"), [("fp8-rowwise", False), ("lora", True)])
def test_steps_that_compile_are_kept_out_of_the_speed(start, spec, baseline):
    torch.compiler.reset()
    eager = measured(start(spec, baseline, checkpointing=True))
    run = start(spec, baseline, checkpointing=True, compile=True)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        result = measured(run)
    metrics, steps = result["metrics"], result["steps"]
    timed = [step for step in steps if not step["compiled"]]
    # LoRA's warm-up compiles all that it needs. A rotation meets further kinds of block later.
    assert timed and (len(timed) == len(steps)) == baseline
    assert "compile_seconds" not in eager["metrics"]
    tokens, seconds = (sum(step[key] for step in timed) for key in ("tokens", "seconds"))
    assert metrics["tokens_per_s"] == pytest.approx(tokens / seconds)
    assert metrics["compile_seconds"] > sum(step["seconds"] for step in steps) - seconds
    assert metrics["export_loss"] == pytest.approx(eager["metrics"]["export_loss"], rel=1e-3)
    assert metrics["peak_device_bytes"] == pytest.approx(
        eager["metrics"]["peak_device_bytes"], rel=0.2
    )
    assert "uncompiled" in result["notes"][-1]


@pytest.mark.parametrize("compiles", [False, True])
def test_a_gpus_compiled_peak_is_that_of_a_round_that_compiled_nothing(
    start, compiles, monkeypatch
):
    run, rounds = start("fp16"), []

    def progress():
        rounds[-1] += 1

    monkeypatch.setattr(compat, "num_compilations", lambda: int(compiles and bool(rounds)))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: rounds.append(0))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: rounds[-1])
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: len(rounds))
    steps = sum(run.training.method.activate_worst_cases(0))
    assert measure_compiled_peaks(run.training.step, run.largest_batches, 0, progress) == (
        steps,
        1 + compiles,
    )


def test_a_record_from_before_the_option_is_an_uncompiled_one():
    old = json.loads(next(FORMAT_1.glob("runs/*.json")).read_text())
    new = {
        flag: identity_of({**old, "settings": {**old["settings"], "compile": flag}})
        for flag in (False, True)
    }
    assert pairing_differences(identity_of(old), new[False], strict=True) == []
    assert pairing_differences(identity_of(old), new[True]) == ["compile (False and True)"]


def test_the_report_gives_compile_time_separately(tmp_path):
    folder = Path(shutil.copytree(FORMAT_1, tmp_path / "results"))
    path = sorted(folder.glob("runs/*.json"))[1]
    record = json.loads(path.read_text())
    record["metrics"]["compile_seconds"], record["steps"][1]["compiled"] = 41.2, True
    path.write_text(json.dumps(record))
    report = qr.load_report(folder)
    assert report.summary["compile_seconds"].fillna(0).tolist() == [0, 41.2]
    assert all(figure in report.summary["detail"][1] for figure in ("41 s", "1 of 4"))
    assert report.steps["compiled"].sum() == 1
