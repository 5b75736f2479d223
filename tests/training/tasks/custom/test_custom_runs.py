"""A custom task, against plain torch."""

import collections
import dataclasses
import functools
import itertools
import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from custom_tasks import QUICK, accuracy, batches, in_this_process, loss, task
from torch import nn
from transformers import BatchEncoding, BertConfig, BertModel

import qrotary_bench as qr
from qrotary_bench.reports.intervals import loss_gap, stack_seeds
from qrotary_bench.reports.records import read_records
from qrotary_bench.training.tasks.custom.task import CustomBatch, write_batch


def held_out(built, function):
    """Evaluate all held-out examples at once, so that no batch is weighted."""
    whole = {key: torch.cat([batch[key] for batch in built.heldout]) for key in "xy"}
    return function(built.model.eval(), whole).item()


def plain_adamw(seed):
    torch.manual_seed(seed)
    built = task(seed)
    before = [held_out(built, function) for function in (loss, accuracy)]
    optimizer = torch.optim.AdamW(built.model.train().parameters(), 1e-2, weight_decay=0)
    for step in range(6):
        loss(built.model, built.train[step % 4]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return before + [held_out(built, function) for function in (loss, accuracy)]


def test_the_figures_are_those_of_a_plain_loop_for_each_seeds_own_task(tmp_path, quick_runs):
    rows = {"backends": ["fp16"], "baselines": ["full"], "active_blocks": 3}
    report = qr.compare(task=task, seeds=[0, 1], out=tmp_path, **rows, **QUICK)
    columns = ["initial_loss", "task_accuracy_before", "export_loss", "task_accuracy_after"]
    expected = np.mean([plain_adamw(0), plain_adamw(1)], axis=0)
    summary = report.summary.set_index("backend")
    for row in ("dense", "full", "fp16"):
        assert list(summary.loc[row, columns]) == pytest.approx(expected, abs=3e-3)
    assert summary["loss_delta_low"].notna().all() and (summary["examples_per_s"] > 0).all()
    assert summary[["kl", "tokens_per_s"]].isna().all(axis=None)
    assert summary["detail"].str.contains(r"\bkl\b", case=False).all()
    assert list(report.steps["examples"][:5]) == [16, 9, 12, 16, 16]


@pytest.mark.parametrize("options", [{}, {"offload_activations": True, "compute_dtype": "bf16"}])
def test_every_method_trains_the_head_and_leaves_what_is_frozen(options, tmp_path, quick_runs):
    rows = {"backends": ["gptq-int8", "int8:adapter_rank=2"], "no_reference": True}
    baselines = ["lora", "qlora", "badam"]
    report = qr.compare(task=task, baselines=baselines, out=tmp_path, **rows, **options, **QUICK)
    assert set(report.summary["status"]) == {"ok"}, list(report.summary["detail"])
    assert report.summary["gradient_error"][:2].between(1e-4, 0.2).all()
    moved = report.layers.set_index("layer")["distance"]
    assert (moved["head"] > 0.01).all() and (moved["stem.weight"] == 0).all()
    quantized = report.layers.query("backend == 'gptq-int8' and weight_error > 0")
    assert len(quantized) == 6 and quantized["sensitivity"].gt(0).all()


def test_a_sweep_chooses_on_batches_that_are_neither_trained_on_nor_held_out(tmp_path, quick_runs):
    options = {**QUICK, "lr": [1e-9, 1e-2], "backends": ["dense"]}
    stateless = functools.partial(task, loss=lambda model, batch: loss(model.eval(), batch))
    report = qr.compare(task=stateless, out=tmp_path, **options)
    torch.manual_seed(0)
    built = task(0)
    untrained = read_records(tmp_path)[0].metrics["validation_loss"]
    assert untrained == pytest.approx(loss(built.model.eval(), built.train[3]).item(), rel=1e-4)
    assert list(report.steps["examples"][:4]) == [16, 9, 12, 16] and report.summary["lr"][0] == 1e-2
    assert report.steps["examples"][4] == 9


def test_data_is_in_no_peak_and_checkpointing_lowers_it(tmp_path, forked_workers, no_plots):
    def peak(count, **more):
        def large(seed):
            x = torch.randn(2048 * count, 4)
            views = [{"x": part, "y": (part[:, 0] > 0).long()} for part in x.split(2048)]
            return task(seed, train=views[:2], heldout=views[1:])

        out = tmp_path / f"{count}{len(more)}"
        options = {"backends": ["fp16"], "no_reference": True, "out": out, **QUICK, "steps": 3}
        return qr.compare(task=large, **options, **more).summary["peak_device_bytes"][0]

    assert peak(2) == peak(12) > 1.2 * peak(2, checkpointing=True)


def test_hidden_states_and_a_global_model_work_in_a_fresh_process(tmp_path, no_plots):
    config = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=20, intermediate_size=16, **config))
    data = [BatchEncoding({"input_ids": ids}) for ids in torch.randint(20, (4, 3, 5))]

    def closed(_, batch):
        return model(**batch, output_hidden_states=True).hidden_states[-1][..., 0].mean()

    built = qr.Task(model=model, train=data[:3], heldout=data[3:], loss=closed)
    options = {"backends": ["fp16"], "no_reference": True, "checkpointing": True, **QUICK}
    (row,) = qr.compare(task=lambda seed: built, out=tmp_path, **options).summary.itertuples()
    assert row.initial_loss == pytest.approx(closed(model.eval(), data[3]).item(), abs=1e-3)
    assert row.export_loss < row.initial_loss - 0.5 and row.eval_loss < row.initial_loss - 0.5


def test_torchs_own_transformer_trains(tmp_path, quick_runs):
    def encoder(seed):
        layer = nn.TransformerEncoderLayer(4, 2, 64, batch_first=True)
        model = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(4, 1))
        data = list(torch.randn(8, 6, 5, 4))
        return qr.Task(
            model=model, train=data[:6], heldout=data[6:], loss=lambda m, x: (m(x) - 1).abs().mean()
        )

    rows = {"backends": ["int8"], "baselines": ["lora"]}
    summary = qr.compare(task=encoder, out=tmp_path, **rows, **QUICK).summary
    assert (summary["export_loss"] < summary["initial_loss"]).all(), list(summary["detail"])


Pair = collections.namedtuple("Pair", "x note")


@dataclasses.dataclass
class Fields:
    x: torch.Tensor
    note: str


@pytest.mark.parametrize(
    ("wrap", "take"),
    [
        (lambda x: x, lambda b: b),
        (lambda x: (torch.zeros(1, 9), x, "text"), lambda b: b[1]),
        (lambda x: [{"x": row} for row in x], lambda b: torch.stack([e["x"] for e in b])),
        (lambda x: BatchEncoding({"x": x}), lambda b: b.x),
        (lambda x: Pair(x, None), lambda b: b.x),
        (lambda x: Fields(x, "a"), lambda b: b.x),
    ],
)
def test_a_batch_reaches_the_device_in_its_own_shape(wrap, take, tmp_path):
    x = torch.randn(50_000, 6).bfloat16()[:5, ::2]
    entry = write_batch(wrap(x), tmp_path / "batch")
    batch = CustomBatch(tmp_path / "batch", entry.examples, 0)
    assert entry.examples == 5 and entry.nbytes < 3000
    used = weakref.ref(take(batch.to("cpu").value).zero_())
    assert used() is None  # At once, or a peak would hold earlier steps' batches.
    assert torch.equal(take(batch.to("cpu").value), x) and take(batch.to("meta").value).is_meta


def test_seeds_with_other_held_out_data_each_count_once():
    sums, counts = [[1.0, 3.0], [2.0, 9.0, 1.0]], [[4, 4], [1, 2, 3]]
    assert loss_gap(*stack_seeds(sums, counts), None).value == pytest.approx((0.5 + 2) / 2)


def test_a_data_loader_is_shuffled_alike_each_time_and_fills_a_time_budget(tmp_path, quick_runs):
    def loaded(seed):
        (whole,) = batches(40)
        rows = [{"x": x, "y": y} for x, y in zip(*whole.values(), strict=True)]
        return task(seed, train=torch.utils.data.DataLoader(rows, 8, shuffle=True))

    options = {**QUICK, "steps": None, "time_budget": 0.1, "backends": ["dense"], "out": tmp_path}
    first, again = (qr.compare(task=loaded, **options).steps for _ in range(2))
    assert first.equals(again) and first["seconds"].sum() >= 0.1 and set(first["examples"]) == {8}


@pytest.mark.hub
@pytest.mark.parametrize(("name", "lr"), [("bert_classifier", 2e-4), ("vision_transformer", 3e-5)])
def test_the_examples_learn_from_pretrained_weights(name, lr, tmp_path, quick_runs):
    example = runpy.run_path(str(Path(__file__).parents[4] / "examples" / f"{name}.py"))["task"]

    def shorter(seed):
        built = example(seed)
        return dataclasses.replace(built, heldout=list(built.heldout)[:3])

    options = {"backends": ["fp16"], "no_reference": True, "steps": 24, "lr": lr, "timing_runs": 1}
    (row,) = qr.compare(task=shorter, device="cpu", out=tmp_path, **options).summary.itertuples()
    assert row.export_loss < row.initial_loss and row.task_accuracy_after > row.task_accuracy_before


def test_a_time_budget_repeats_no_batch_while_others_are_unread(tmp_path, quick_runs, monkeypatch):
    monkeypatch.setattr("qrotary_bench.training.tasks.custom.inputs._MAX_TIMED", 3)
    options = {**QUICK, "steps": None, "time_budget": 60, "backends": ["dense"], "interval": 1}

    def endless(seed):
        return task(seed, train=itertools.cycle(task(seed).train))

    assert len(qr.compare(task=endless, out=tmp_path, **options).steps) == 3


def test_a_metric_may_be_as_large_as_a_perplexity_gets(tmp_path, quick_runs):
    huge = functools.partial(task, metrics={"big": lambda m, b: loss(m, b).item() * 1e200})
    qr.compare(task=huge, backends=[], out=tmp_path, **QUICK)
    row = qr.load_report(tmp_path).summary.iloc[0]
    assert row.filter(like="big").max() == pytest.approx(row["initial_loss"] * 1e200, rel=1e-4)


def test_a_result_that_cannot_be_recorded_fails_only_its_own_run(tmp_path, quick_runs, monkeypatch):
    def run(launcher, job, *rest):
        result = in_this_process(launcher, job, *rest)
        result["metrics"]["export_loss"] *= 1e200 if job.spec.label == "int8" else 1
        return result

    monkeypatch.setattr("qrotary_bench.bench.launcher.Launcher.run", run)
    summary = qr.compare(task=task, backends="int8,fp16", out=tmp_path, **QUICK).summary
    assert list(summary["status"]) == ["ok", "crashed", "ok"]
    assert "export_loss" in summary["detail"][1]
