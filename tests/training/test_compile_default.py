"""When a run compiles by default, and what it does if that fails."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from runs import measured

import qrotary_bench as qr
from qrotary_bench.bench.run import MeasuredRun
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.finetune.settings import TrainSettings
from qrotary_bench.options import build_settings
from qrotary_bench.rotary.schedule import make_schedule
from qrotary_bench.training import inputs
from qrotary_bench.training.inputs import resolve_compile
from qrotary_bench.training.loop import History

LONG = {"device": "cuda:0", "steps": 5000, "seq_len": 1024, "batch_size": 8}
LLAMA_1B, LLAMA_8B = [44 * 10**6] * 22, [218 * 10**6] * 32


def compiles(cls=TrainSettings, sizes=LLAMA_1B, row=1024, earlier=None, **options):
    settings = build_settings(cls, {**LONG, **options})
    data = {"tokens": 100 * row, "sequences": {"train": 90, "heldout": 10}}
    earlier = None if earlier is None else {"settings": earlier}
    schedule = make_schedule(sizes, settings.rotation())
    return resolve_compile(settings, schedule, data, earlier).compile


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"cls": CompareSettings}, True),
        ({"device": "cpu"}, False),
        ({"device": "cpu", "steps": 2, "compile": True}, True),
        ({"steps": 500}, False),
        ({"steps": 500, "sizes": LLAMA_8B}, True),
        ({"steps": 500, "sizes": LLAMA_8B, "row": 100}, False),
        ({"steps": 500, "grad_accum": 8}, True),
        ({"steps": None, "time_budget": 600}, True),
        ({"time_budget": 60}, False),
        ({"no_compile": True}, False),
        ({"compile": False}, False),
        ({"shard": True}, False),
        ({"cls": CompareSettings, "python": "msamp-fp8=python"}, False),
        ({"earlier": {"compile": False}}, False),
        ({"earlier": {"compile": True}, "steps": 2}, True),
        ({"earlier": {"compile": True}, "no_compile": True}, False),
    ],
)
def test_whether_a_run_compiles(options, expected):
    assert compiles(**options) is expected


def test_a_flag_overrides_the_config_file_and_two_flags_are_refused(tmp_path):
    for key, flag in (("compile", "no_compile"), ("no-compile", "compile")):
        (tmp_path / "run.toml").write_text(f"{key} = true")
        assert compiles(config=tmp_path / "run.toml", **{flag: True}) is (flag == "compile")
    with pytest.raises(qr.InputError, match="--no-compile"):
        compiles(compile=True, no_compile=True)


def failing(phase):
    """A compiler that fails at once, or whose code fails in the backward of its eighth call."""
    calls = []

    def fail(grad):
        raise KeyError("no such kernel")

    def compiler(graph, inputs):
        if phase == "compile":
            fail(None)

        def run(*args):
            calls.append(outputs := graph(*args))
            if len(calls) >= 8:
                outputs[0].register_hook(fail) if outputs[0].requires_grad else None
            return outputs

        return run

    torch.compiler.reset()
    return torch.compiler.set_stance(force_backend=compiler)


@pytest.mark.parametrize("phase", ["compile", "backward"])
def test_a_run_falls_back_to_eager_and_ends_as_an_uncompiled_one(start, phase):
    options = {"adapter_rank": 2, "grad_accum": 2, "steps": 4}
    eager, explicit = measured(start("fp16", **options)), start("fp16", compile=True, **options)
    with failing(phase):
        job = dataclasses.replace(explicit.job, auto_compiled=True)
        result = measured(MeasuredRun(job, {}))
    assert "no such kernel" in result["compile_failure"]
    assert result["compile_failure"] in result["notes"]
    assert result["metrics"]["export_loss"] == pytest.approx(eager["metrics"]["export_loss"], 1e-5)
    with failing(phase), pytest.raises((qr.UnavailableError, KeyError)) as raised:
        measured(explicit)
    assert "C++" not in str(raised.value)


def test_train_records_it_and_may_resume_without_compiling(cli, monkeypatch):
    words = ["train", "--model", "tiny", "--seq-len", 16, "--samples", 0, "--out", "run"]
    with monkeypatch.context() as patch, failing("compile"):
        patch.setattr(inputs, "resolve_compile", lambda s, *_: dataclasses.replace(s, compile=True))
        status, _, err = cli(*words, "--steps", 4)
    record = json.loads(Path("run/run.json").read_text())
    assert status == 0 and record["settings"]["compile"] and record["compile_failure"] in err
    assert cli(*words, "--steps", 6, "--resume", "--no-compile")[0] == 0
    record = json.loads(Path("run/run.json").read_text())
    assert record["metrics"]["steps"] == 6 and not record["settings"]["compile"]
    assert "no such kernel" in record["compile_failure"]


def test_a_failed_compile_is_not_timed_as_training(start):
    job = dataclasses.replace(start("fp16", compile=True).job, auto_compiled=True)
    with failing("compile"):
        steps = list(MeasuredRun(job, {}).training.train(history := History()))
    assert [step["compiled"] for step in steps] == [True] + [False] * 7
    assert history.compile_seconds == steps[0]["seconds"]


@pytest.mark.parametrize("cause", ["compile_failure", "padding_share"])
def test_runs_that_executed_differently_are_not_compared_by_time(cause, tmp_path):
    folder = Path(shutil.copytree(Path(__file__).parents[1] / "reports/format-1", tmp_path / "out"))
    assert qr.load_report(folder).summary["speed_ratio"].notna().all()
    for number, path in enumerate(sorted(folder.glob("runs/*.json"))):
        record = json.loads(path.read_text())
        record["settings"]["time_budget"] = 60
        record["metrics"]["padding_share"] = 0.3 * number * (cause == "padding_share")
        record["compile_failure"] = "It failed." * number * (cause == "compile_failure")
        path.write_text(json.dumps(record))
    report = qr.load_report(folder)
    assert report.summary["speed_ratio"].isna().tolist() == [False, True]
