"""What a run measures, against independent oracles. These runs share the test's process."""

import dataclasses
import math
import os
import tempfile

import pytest
import torch
from forked import ForkedWorker
from runs import measured, run_maker, transformers_loss
from transformers import AutoModelForCausalLM

import qrotary_bench as qr
from qrotary_bench.bench.job import JobKind, decode_message


def test_every_figure_of_quality_against_plain_transformers(start, tmp_path, monkeypatch):
    run = start("bnb-nf4")
    save = lambda *args: qr.save_rotary(run.training.method.model, tmp_path) or {"components": {}}  # noqa: E731
    monkeypatch.setattr("qrotary_bench.bench.run.measure_memory", save)
    metrics = measured(run)["metrics"]
    dense, quantized = (
        AutoModelForCausalLM.from_pretrained(run.training.task.weights.folder) for _ in range(2)
    )
    trained, backend = (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        qr.get_backend("bnb-nf4", "vendor"),
    )
    assert metrics["export_loss"] == pytest.approx(transformers_loss(trained, run), abs=1e-5)
    name = "model.layers.2.mlp.up_proj.weight"
    before, after = dense.get_parameter(name), trained.get_parameter(name)
    layer = next(layer for layer in run.result["layers"] if layer["layer"] == name)
    assert layer["distance"] == pytest.approx(
        ((after - before).norm() / before.norm()).item(), rel=1e-4
    )
    for model in (quantized, trained):
        for p in (p for p in model.model.layers.parameters() if p.dim() == 2):
            p.data = backend.unpack(backend.pack(p), p.shape, p.dtype)
    assert metrics["initial_loss"] == pytest.approx(transformers_loss(quantized, run), abs=1e-5)
    assert metrics["eval_loss"] == pytest.approx(transformers_loss(trained, run), abs=1e-5)
    exact, rounded = (
        torch.cat([p.flatten() for p in m.model.layers.parameters() if p.dim() == 2]).double()
        for m in (dense, quantized)
    )
    assert metrics["weight_error"] == pytest.approx(
        ((rounded - exact).norm() / exact.norm()).item(), rel=1e-4
    )
    batches = run.training.task.held_out("heldout", 1)
    p, q = (
        torch.cat([m(b.ids).logits[0, b.label_positions] for b in batches]).double().log_softmax(-1)
        for m in (dense, quantized)
    )
    assert metrics["kl"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-2)
    inside = sum(p.numel() for p in dense.model.layers.parameters())
    assert metrics["trained_fraction"] == inside / dense.num_parameters()
    assert metrics["master_bytes"] == 4 * len(exact)


def test_without_master_weights_only_trained_blocks_count_as_trained(start):
    result = measured(start("msamp-fp8", master="none", steps=2, interval=1))
    assert 0.4 < result["metrics"]["trained_fraction"] < 0.5
    assert result["metrics"]["master_bytes"] == 0 < result["update_survival"]


def test_a_piped_job_runs_to_its_end_and_keeps_the_scratch_folder(tmp_path):
    job = dataclasses.replace(run_maker(tmp_path, "cpu")("fp16").job, kind=JobKind.CHECK_MODEL)
    files = sorted(tmp_path.iterdir())
    with tempfile.TemporaryFile() as log:
        worker = ForkedWorker(str(tmp_path), dict(os.environ), log)
        with worker.stdin:
            worker.stdin.write(job.to_json().encode() + b"\n")
        with worker.stdout:
            *_, last = map(decode_message, worker.stdout)
        worker.wait(60)
    assert last.result["original_losses"] == pytest.approx([math.log(257)] * 4, rel=0.1)
    assert worker.returncode == 0 and sorted(tmp_path.iterdir()) == files


@pytest.mark.parametrize("line", [b"Welcome\n", b"{}\n", b"7\n", b'["Progress", 1]\n', b"\xff\n"])
def test_other_output_of_an_interpreter_is_no_message(line):
    assert decode_message(line) is None
