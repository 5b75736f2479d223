"""The baselines, against the original model that they start from."""

import copy
import math

import pytest
import torch
from runs import measured, transformers_loss
from support import hf_model

import qrotary_bench as qr
from qrotary_bench.bench.measures import quantization_errors
from qrotary_bench.training.settings import OPTIMIZERS


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("name", ["full", "lora", "qlora", "lora-torchao", "badam"])
def test_baselines_learn_from_the_same_start(start, name, kind, tmp_path):
    original = hf_model(
        kind,
        vocab_size=257,
        hidden_size=64,
        **({"intermediate_size": 128} if kind == "llama" else {}),
    )
    original.save_pretrained(tmp_path)
    run = start(name, True, lr=3e-3, model=tmp_path, checkpointing=kind == "gpt2")
    metrics = measured(run)["metrics"]
    quantized = name in ("qlora", "lora-torchao")
    assert metrics["initial_loss"] == pytest.approx(
        transformers_loss(original, run), abs=0.03 if quantized else 1e-5
    )
    assert metrics["export_loss"] == pytest.approx(
        metrics["eval_loss"], abs=0.03 if quantized else 1e-5
    )
    assert metrics["export_loss"] < metrics["initial_loss"] - 0.1
    assert math.isfinite(metrics["tokens_per_s"])


def test_torchaos_float8_trains_as_our_active_fp8_does(start, tmp_path):
    theirs = measured(start("full-float8", True, steps=3))
    everything = {"active_blocks": None, "active_params": 10**9, "embeddings": "rotate"}
    ours = measured(start("dense", active_precision="fp8", steps=3, **everything))
    assert theirs["emulated"] and "emulated" in theirs["notes"][0]
    losses = ([step["loss"] for step in run["steps"]] for run in (theirs, ours))
    assert next(losses) == pytest.approx(next(losses), rel=2e-3)
    hf_model("gpt2", vocab_size=257).save_pretrained(tmp_path)
    with pytest.raises(qr.UnavailableError, match=r"nn\.Linear"):
        start("full-float8", True, model=tmp_path)


@pytest.mark.parametrize("faulty", [False, True])
def test_qlora_never_runs_on_a_kernel_that_misplaces_scales(start, faulty, tmp_path, monkeypatch):
    """The stand-ins are a correct kernel, and one that is correct only for a single row."""
    from bitsandbytes import functional

    def dequantize(codes, state, real=functional.dequantize_4bit):
        shape, state = state.shape, copy.copy(state)
        state.shape = torch.Size((1, shape.numel()))
        values = real(codes, state).view(shape)
        return values * 2 if faulty and len(values) > 1 else values

    monkeypatch.setattr(functional, "dequantize_4bit", dequantize)
    hf_model(vocab_size=257, hidden_size=96).save_pretrained(tmp_path)
    if faulty:
        with pytest.raises(qr.UnavailableError, match=r"q_proj\b.*\b96\b"):
            start("qlora", True, model=tmp_path)
    else:
        run = start("qlora", True, model=tmp_path)
        assert quantization_errors(run.training.method, run.training.task.weights)[1] < 0.1


@pytest.mark.parametrize("name", ["lora", "badam"])
def test_under_bf16_a_baseline_holds_its_frozen_weights_in_bf16(start, name):
    pytest.importorskip("peft" if name == "lora" else name)
    run = start(name, True, compute_dtype="bf16", steps=2, interval=2)
    weights = [p for key, p in run.training.method.model.named_parameters() if ".layers." in key]
    assert {p.dtype for p in weights if p.dim() > 1 and min(p.shape) > 16} == {torch.bfloat16}
    metrics = measured(run)["metrics"]
    assert metrics["export_loss"] < metrics["initial_loss"]
    assert name == "lora" or 0 < metrics["trained_fraction"] < 0.6


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("name", ["full", "lora", "badam"])
def test_a_baseline_learns_under_every_optimizer(start, name, optimizer):
    metrics = measured(start(name, True, lr=3e-3, optimizer=optimizer))["metrics"]
    assert metrics["export_loss"] < metrics["initial_loss"] - 0.1


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
def test_lora_trains_the_experts_as_our_adapters_do(start, kind, tmp_path):
    pytest.importorskip("peft")
    sizes = {"num_hidden_layers": 2, "num_local_experts": 3, "intermediate_size_mlp": 48}
    original = hf_model(kind, vocab_size=257, head_dim=8, **sizes)
    original.save_pretrained(tmp_path)
    options = {"model": tmp_path, "steps": 3, "adapter_rank": 2}
    runs = start("lora", True, **options), start("dense", active_blocks=0, **options)
    for run in runs:
        for step in range(3):
            run.training.step.take(run.training.batches(step))
    for name, values in original.named_parameters():
        if ".experts." in name:
            theirs, ours = (run.training.method.exported_weight(name) - values for run in runs)
            assert (ours - theirs).norm() < 0.01 * theirs.norm()
