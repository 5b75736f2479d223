"""What a run measures, against independent oracles. These runs share the test's process."""

import pytest
import torch
from runs import measured, stock_loss
from transformers import AutoModelForCausalLM

import qrotary_bench as qr


def test_every_figure_of_quality_against_stock_transformers(start, tmp_path, monkeypatch):
    run = start("bnb-nf4")
    save = lambda *args: qr.save_rotary(run.training.method.model, tmp_path) or {"components": {}}  # noqa: E731
    monkeypatch.setattr("qrotary_bench.bench.run.measure_memory", save)
    metrics = measured(run)["metrics"]
    dense, packed = (
        AutoModelForCausalLM.from_pretrained(run.training.task.weights.folder) for _ in range(2)
    )
    trained, backend = (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        qr.get_backend("bnb-nf4", "vendor"),
    )
    assert metrics["export_loss"] == pytest.approx(stock_loss(trained, run), abs=1e-5)
    name = "model.layers.2.mlp.up_proj.weight"
    before, after = dense.get_parameter(name), trained.get_parameter(name)
    layer = next(layer for layer in run.result["layers"] if layer["layer"] == name)
    assert layer["distance"] == pytest.approx(
        ((after - before).norm() / before.norm()).item(), rel=1e-4
    )
    for model in (packed, trained):
        for p in (p for p in model.model.layers.parameters() if p.dim() == 2):
            p.data = backend.unpack(backend.pack(p), p.shape, p.dtype)
    assert metrics["initial_loss"] == pytest.approx(stock_loss(packed, run), abs=1e-5)
    assert metrics["eval_loss"] == pytest.approx(stock_loss(trained, run), abs=1e-5)
    exact, rounded = (
        torch.cat([p.flatten() for p in m.model.layers.parameters() if p.dim() == 2]).double()
        for m in (dense, packed)
    )
    assert metrics["weight_error"] == pytest.approx(
        ((rounded - exact).norm() / exact.norm()).item(), rel=1e-4
    )
    batches = run.training.task.held_out("heldout", 1)
    p, q = (
        torch.cat([m(b.ids).logits[0, b.label_positions] for b in batches]).double().log_softmax(-1)
        for m in (dense, packed)
    )
    assert metrics["kl"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-2)
    inside = sum(p.numel() for p in dense.model.layers.parameters())
    assert metrics["trained_fraction"] == inside / dense.num_parameters()
    assert metrics["master_bytes"] == 4 * len(exact)


def test_without_a_master_only_trained_blocks_count_as_trained(start):
    result = measured(start("msamp-fp8", master="none", steps=2, interval=1))
    assert 0.4 < result["metrics"]["trained_fraction"] < 0.5
    assert result["metrics"]["master_bytes"] == 0 < result["update_survival"]
