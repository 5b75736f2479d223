"""What a run measures, against independent oracles. These runs share the test's process."""

import copy
import math

import pytest
import torch
from runs import measured, run_maker
from support import hf_model
from torch.profiler import profile
from transformers import AutoModelForCausalLM

import qrotary_bench as qr
from qrotary_bench.bench import quality
from qrotary_bench.bench.ledger import Ledger
from qrotary_bench.bench.memory import Meter
from qrotary_bench.errors import NonFiniteError
from qrotary_bench.workload.sequences import Sequences


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return run_maker(tmp_path_factory.mktemp("run"), "cpu")


def stock_loss(model, run):
    """Per token, a sequence at a time and so with no padding, by transformers' own loss."""
    total = count = 0
    for batch in Sequences(run.training._path.with_name("heldout"), 24).in_order(1):
        labels = torch.full_like(batch.ids, -100)
        labels[0, batch.places + 1] = batch.targets
        total += model(batch.ids, labels=labels).loss.item() * len(batch.targets)
        count += len(batch.targets)
    return total / count


def test_every_figure_of_quality_against_stock_transformers(start, tmp_path, monkeypatch):
    run = start("bnb-nf4")
    save = lambda *args: qr.save_rotary(run.method.model, tmp_path) or {"components": {}}  # noqa: E731
    monkeypatch.setattr("qrotary_bench.bench.run.measure_memory", save)
    metrics = measured(run)["metrics"]
    dense, packed = (AutoModelForCausalLM.from_pretrained(run.job.model_folder) for _ in range(2))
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
    batches = run.split("heldout").in_order(1)
    p, q = (
        torch.cat([m(b.ids).logits[0, b.places] for b in batches]).double().log_softmax(-1)
        for m in (dense, packed)
    )
    assert metrics["kl"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-2)
    inside = sum(p.numel() for p in dense.model.layers.parameters())
    assert metrics["trained_fraction"] == inside / dense.num_parameters()
    assert metrics["master_bytes"] == 4 * len(exact)


def test_accumulation_equals_the_large_batch_and_checkpointing_changes_nothing(start):
    changes = [
        {"batch_size": 4},
        {"batch_size": 1, "grad_accum": 4},
        {"batch_size": 4, "checkpointing": True},
    ]
    runs = [[step["loss"] for step in measured(start(**change))["steps"]] for change in changes]
    assert runs[1] == pytest.approx(runs[0], rel=1e-4)
    assert runs[2] == runs[0]


def test_speed_is_over_whole_passes_or_absent(start):
    result = measured(start(steps=7, interval=1))
    tokens, seconds = (
        sum(step[key] for step in result["steps"][:4]) for key in ("tokens", "seconds")
    )
    assert result["metrics"]["tokens_per_s"] == tokens / seconds
    short = measured(start(steps=3, interval=1))["metrics"]
    assert "tokens_per_s" not in short and 0.6 < short["trained_fraction"] < 0.75


def test_a_time_budget_ends_the_run_at_the_first_step_past_it(start):
    seconds = [step["seconds"] for step in measured(start(steps=None, time_budget=0.2))["steps"]]
    assert sum(seconds[:-1]) < 0.2 <= sum(seconds)


@pytest.mark.parametrize("lr", [10.0, 1e30])
def test_divergence_is_told(start, lr):
    with pytest.raises(NonFiniteError, match="Lower"):
        start("full", True, lr=lr).measure()


def test_without_a_master_only_trained_blocks_count_as_trained(start):
    result = measured(start("msamp-fp8", master="none", steps=2, interval=1))
    assert 0.4 < result["metrics"]["trained_fraction"] < 0.5
    assert result["metrics"]["master_bytes"] == 0 < result["update_survival"]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("name", ["full", "lora", "qlora", "lora-torchao", "badam"])
def test_baselines_learn_from_the_same_start(start, name, kind, tmp_path):
    stock = hf_model(
        kind,
        vocab_size=257,
        hidden_size=64,
        **({"intermediate_size": 128} if kind == "llama" else {}),
    )
    stock.save_pretrained(tmp_path)
    run = start(name, True, lr=3e-3, model=tmp_path, checkpointing=kind == "gpt2")
    metrics = measured(run)["metrics"]
    quantized = name in ("qlora", "lora-torchao")
    assert metrics["initial_loss"] == pytest.approx(
        stock_loss(stock, run), abs=0.03 if quantized else 1e-5
    )
    assert metrics["export_loss"] == pytest.approx(
        metrics["eval_loss"], abs=0.03 if quantized else 1e-5
    )
    assert metrics["export_loss"] < metrics["initial_loss"] - 0.1
    assert math.isfinite(metrics["tokens_per_s"])


@pytest.mark.parametrize("faulty", [False, True])
def test_qlora_never_runs_on_a_kernel_that_misplaces_scales(start, faulty, tmp_path, monkeypatch):
    """The stand-ins are a right kernel, and one that is right only for a single row."""
    from bitsandbytes import functional

    def unpack(codes, state, stock=functional.dequantize_4bit):
        shape, state = state.shape, copy.copy(state)
        state.shape = torch.Size((1, shape.numel()))
        values = stock(codes, state).view(shape)
        return values * 2 if faulty and len(values) > 1 else values

    monkeypatch.setattr(functional, "dequantize_4bit", unpack)
    hf_model(vocab_size=257, hidden_size=96).save_pretrained(tmp_path)
    if faulty:
        with pytest.raises(qr.UnavailableError, match=r"q_proj wrongly.* 96 inputs"):
            start("qlora", True, model=tmp_path)
    else:
        run = start("qlora", True, model=tmp_path)
        assert quality.packing_errors(run.method, run.checkpoint)[1] < 0.1


def test_hessians_are_not_counted_as_activations(start):
    sizes = {}
    for name in ("gptq-int4", "bnb-nf4"):
        run = start(name, interval=3)
        with Ledger(torch.device("cpu")) as ledger:
            Meter(run.learner, ledger).steps(run.full_batches, 1, lambda: None)
        kept = [ledger.allocation(tensor) for tensor in run.method.calibration_tensors()]
        sizes[name] = sum(item.nbytes for item in kept if item.component == "other")
    config = run.checkpoint.config
    squares = 6 * config.hidden_size**2 + config.intermediate_size**2
    assert sizes == {"gptq-int4": 4 * squares, "bnb-nf4": 0}


@pytest.mark.parametrize("name", ["lora", "badam"])
def test_under_bf16_a_baseline_holds_its_frozen_weights_in_bf16(start, name):
    pytest.importorskip("peft" if name == "lora" else name)
    run = start(name, True, compute_dtype="bf16", steps=2, interval=2)
    weights = [p for key, p in run.method.model.named_parameters() if ".layers." in key]
    assert {p.dtype for p in weights if p.dim() > 1 and min(p.shape) > 16} == {torch.bfloat16}
    metrics = measured(run)["metrics"]
    assert metrics["export_loss"] < metrics["initial_loss"]
    assert name == "lora" or 0 < metrics["trained_fraction"] < 0.6


@pytest.mark.parametrize("name", ["bnb-blockwise", "bnb-nf4", "int8"])
def test_the_ledger_agrees_with_the_allocator(start, name):
    """torch's profiler hears from the allocator itself."""
    peaks = []
    for watcher in (Ledger(torch.device("cpu")), profile(profile_memory=True)):
        run = start(name, order="ascending", batch_size=32, interval=2)
        with watcher:
            for _ in range(2):
                run.learner.step(run.full_batches)
        if isinstance(watcher, Ledger):
            peaks.append(sum(watcher.peak().values()))
        else:
            events = [e for e in watcher.profiler.kineto_results.events() if e.name() == "[memory]"]
            changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
            peaks.append(changes.cumsum(0).max().item())
    assert peaks[0] == pytest.approx(peaks[1], rel=0.03)


@pytest.mark.parametrize(
    ("optimizer", "precision", "low", "high"),
    [("adamw", "full", 8, 8.01), ("adamw-8bit", "full", 2, 2.2), ("adamw-fp8", "fp8", 3, 3.1)],
)
def test_each_optimizer_learns_in_the_bytes_that_it_promises(
    start, optimizer, precision, low, high
):
    metrics = measured(start("fp16", optimizer=optimizer, active_precision=precision))["metrics"]
    assert metrics["export_loss"] < metrics["initial_loss"] - 0.1
    assert low <= metrics["optimizer_bytes_per_param"] <= high
