"""Loss scaling: against torch's GradScaler, and with injected overflows."""

import copy
import json
import math
import random
import re

import pytest
import torch
from runs import measured

import qrotary_bench as qr
from qrotary_bench.errors import NonFiniteError
from qrotary_bench.options import recorded_values
from qrotary_bench.reports import tables
from qrotary_bench.reports.records import new_record
from qrotary_bench.reports.report import summary_rows
from qrotary_bench.training.loop import History
from qrotary_bench.training.optimizers import GROWTH_STEPS, LossScale

FP16 = {"compute_dtype": "fp16"}


def overflow_at(run, steps, forward=False):
    """Overflow the last block's gradient at those steps, or with `forward` the first's output."""
    history, model = History(), run.method.model

    def spoil(block, args, output):
        if len(history.steps) + 1 in steps and model.training and not history.done >= 1:
            if forward:
                return output * math.inf
            output.register_hook(lambda grad: grad.index_fill(-1, torch.tensor(0), math.inf))

    model.model.layers[0 if forward else -1].register_forward_hook(spoil)
    return history


def test_the_scale_moves_as_gradscalers_does():
    weight, draw, ours = torch.ones(1, requires_grad=True), random.Random(0), LossScale()
    theirs = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=GROWTH_STEPS)
    optimizer, seen = torch.optim.SGD([weight], 0.0), set()
    for _ in range(4000):
        overflow, used = draw.random() < 0.002, ours.current(256)
        assert used == theirs.get_scale()
        theirs.scale(weight.sum() * (math.inf if overflow else 1)).backward()
        theirs.step(optimizer), theirs.update(), optimizer.zero_grad()
        ours.update(used, overflow)
        seen.add(ours.value / used)
    assert seen == {0.5, 1, 2}


def test_a_run_equals_plain_adamw_under_gradscaler(start):
    run = start("full", True, **FP16).training
    model = copy.deepcopy(run.method.model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    records = list(run.train(overflow_at(run, {3})))
    scaler = torch.amp.GradScaler("cpu", init_scale=records[0]["loss_scale"])
    for record in records:
        (batch,) = run.batches(record["step"] - 1)
        labels = torch.full_like(batch.ids, -100)
        labels.view(-1)[batch.label_positions + 1] = batch.targets
        with torch.autocast("cpu", torch.float16):
            loss = model(batch.ids, labels=labels).loss
        assert record["loss"] == pytest.approx(loss.item(), rel=1e-3)
        assert record["loss_scale"] == scaler.get_scale()
        scaler.scale(loss * (math.inf if record["step"] == 3 else 1)).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    name = "model.layers.1.mlp.up_proj.weight"
    ours = run.step.inner_optimizer.state[run.method.model.get_parameter(name)]
    theirs = optimizer.state[model.get_parameter(name)]
    assert ours["step"] == theirs["step"] == 7  # Adam's update would hide a scale left in.
    assert (ours["exp_avg"] - theirs["exp_avg"]).norm() < 0.02 * theirs["exp_avg"].norm()


@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("bnb-blockwise", {}),
        ("int8", {"adapter_rank": 2}),
        ("gptq-int4", {}),
        ("nvfp4:operands=all", {}),
        ("te-fp8:scaling=delayed", {}),
        ("msamp-fp8", {"active_precision": "fp8", "optimizer": "adamw-fp8"}),
    ],
)
def test_an_overflow_changes_no_weight_and_the_rotation_waits(start, spec, options, forward):
    run = start(spec, interval=2, steps=5, order="ascending", **FP16, **options).training
    history, states = overflow_at(run, {2}, forward), []
    names = run.task.weights.names
    for _ in run.train(history):
        states.append(torch.cat([run.method.exported_weight(name).flatten() for name in names]))
    assert [step["skipped"] for step in history.steps] == [False, True, False, False, False]
    assert [step["active"][0][-1] for step in history.steps] == list("00011")
    assert torch.equal(states[0], states[1]) and not torch.equal(states[1], states[2])
    assert (history.steps[1]["loss"] is None) == forward and states[-1].isfinite().all()


@pytest.mark.filterwarnings("ignore:BAdam expect")
@pytest.mark.parametrize(
    ("spec", "options"),
    [("badam", {}), ("dense", {"active_precision": "fp8", "optimizer": "adamw-fp8"})],
)
def test_gradients_that_gradscaler_cannot_see_are_unscaled_and_clipped(start, spec, options):
    if spec == "badam":
        pytest.importorskip("badam")
    norms = []
    for dtype in ("fp32", "fp16"):
        run = start(spec, spec == "badam", interval=4, compute_dtype=dtype, **options).training
        object.__setattr__(run.step.update, "clip", 0.01)
        run.step.take(run.batches(0))
        states = run.step.inner_optimizer.state.values()
        moments = [s["exp_avg"].float() * s.get("exp_avg_inverse", 1) for s in states if s]
        norms.append(torch.cat([moment.flatten() for moment in moments]).norm().item())
    assert norms == pytest.approx([0.1 * 0.01] * 2, rel=0.05)


def test_an_overflow_that_no_scale_cures_ends_the_run(start):
    run = start(steps=40, **FP16).training
    with pytest.raises(NonFiniteError, match=r"fp16.*--compute-dtype"):
        list(run.train(overflow_at(run, range(2, 40))))


def test_the_report_counts_skipped_steps_and_keeps_the_speed(start, tmp_path, monkeypatch):
    clean, run = measured(start("bnb-nf4", interval=2)), start("bnb-nf4", interval=2, **FP16)
    history = overflow_at(run.training, {2}, forward=True)
    monkeypatch.setattr("qrotary_bench.bench.run.History", lambda steps: history)
    run.result["steps"] = history.steps
    result = measured(run)
    assert result["timed_steps"] == clean["timed_steps"] == 8
    assert result["gradient_errors"] == pytest.approx(clean["gradient_errors"], rel=0.02)

    shared = {"settings": recorded_values(run.job.settings)}
    shared["data"] = {"digest": "", "source": "", "sequences": {"train": 1, "heldout": 1}}
    shared["model"] = {"digest": "", "pretrained": False, "parameters": 1}
    record = new_record(run.job.spec, 0, 1e-3, shared, {"status": "ok", "detail": "", **result})
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/1.json").write_text(json.dumps(record.to_json(), allow_nan=False))
    report = qr.load_report(tmp_path)
    (row,) = report.summary.to_dict("records")
    assert row["skipped_steps"] == 1 and re.search(r"\b1\b\D+8\b.*fp16", row["detail"])
    assert "Skipped steps" in tables.display_table(report.summary, summary_rows(report))[0]
    assert list(report.steps["skipped"]) == list(report.steps["loss"].isna())


def test_memory_is_measured_with_an_update_even_if_its_steps_overflow(start):
    peaks = []
    for steps in ((), range(99)):
        run = start("bf16", interval=2, **FP16)
        overflow_at(run.training, steps)
        run.result.update(steps=[], notes=[])
        run._measure_memory()
        peaks.append(run.result["memory"]["optimizer_state"])
        del run
    assert peaks[0] == peaks[1] > 0
