"""`estimate` against real steps, and how `pick` chooses."""

import json
import math
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from runs import rotary_step
from support import hf_config, hf_model

import qrotary_bench as qr
from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.memory import AllocationLog, StepMeter, peak_by_component
from qrotary_bench.planning import target
from qrotary_bench.planning.costs import MemoryCosts
from qrotary_bench.planning.pick import Search
from qrotary_bench.planning.scores import Score
from qrotary_bench.units import format_size, parse_size

WIDE = {"hidden_size": 128, "vocab_size": 3000, "num_hidden_layers": 4}
SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000}
SEVEN_B.update(num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=32)


MEASURE_RUNTIME = target._measure_runtime_bytes  # Before the stub in `conftest.py` replaces it.


def real_peak(folder, spec, options, with_loading=True):
    with AllocationLog(torch.device("cpu")) as log:
        step, batches = rotary_step(folder, spec, **options)
        since = 0 if with_loading else len(log.events)
        for count in step.method.activate_worst_cases(0):
            StepMeter(step, log).run_steps(batches, count, lambda: None)
    return sum(peak_by_component(log.events, lambda allocation: allocation.nbytes, since).values())


def test_a_workers_own_memory_is_measured_in_a_process_like_it(monkeypatch):
    monkeypatch.setattr(target, "_FALLBACK_BYTES", 0)
    assert 200 * 2**20 < MEASURE_RUNTIME() < 4 * 2**30


@pytest.mark.filterwarnings("ignore:.*no calibration data")
@pytest.mark.parametrize(
    ("kind", "spec", "options"),
    [
        ("llama", "dense", {}),
        ("llama", "bnb-blockwise", {"adapter_rank": 16}),
        ("llama", "bnb-blockwise", {"checkpointing": True, "embeddings": "packed"}),
        ("llama", "bnb-nf4", {"embeddings": "rotate", "active_blocks": 2}),
        ("llama", "bnb-nf4", {"offload_activations": True, "seq_len": 1100, "adapter_rank": 4}),
        ("gemma2", "int8", {"offload_activations": True, "seq_len": 1100}),
        ("llama", "gptq-int4", {"grad_accum": 3}),
        ("llama", "example-int8", {"compute_dtype": "bf16", "master": "none"}),
        ("llama", "msamp-fp8", {"active_precision": "fp8", "optimizer": "adamw-fp8"}),
        ("gpt2", "int8", {"master": "host"}),
        ("gemma2", "fp16", {}),
        ("mixtral", "te-fp8", {"adapter_rank": 16}),
    ],
)
def test_the_estimate_is_within_five_percent_of_a_real_step(kind, spec, options, tmp_path, plugins):
    hf_model(kind, **WIDE).save_pretrained(tmp_path)
    options = {"device": "cpu", "seq_len": 96, "interval": 2, "adapter_rank": 0, **options}
    (row,) = qr.estimate(tmp_path / "config.json", backends=[spec], **options).to_dict("records")
    assert row["peak_device_bytes"] == pytest.approx(real_peak(tmp_path, spec, options), rel=0.05)


@pytest.mark.parametrize("spec", ["bnb-nf4:engine=emulated", "nvfp4:engine=emulated"])
def test_the_estimate_follows_a_head_that_is_multiplied_as_on_a_gpu(spec, tmp_path, monkeypatch):
    """The first format's chunks of rows are merged, and the second's cannot be."""
    monkeypatch.setattr(
        Backend, "merges_chunks_on", lambda backend, device: backend.can_merge_chunks
    )
    hf_model(hidden_size=128, vocab_size=8 * 2048, num_hidden_layers=2).save_pretrained(tmp_path)
    options = {"device": "cpu", "seq_len": 8, "interval": 2, "embeddings": "packed"}
    options["adapter_rank"] = 0
    (row,) = qr.estimate(tmp_path / "config.json", backends=[spec], **options).to_dict("records")
    real = real_peak(tmp_path, spec, options, with_loading=False)
    assert row["peak_device_bytes"] == pytest.approx(real, rel=0.02)


@pytest.mark.parametrize("spec", ["bnb-nf4:double_quant=true", "fp16:engine=vendor", "int8"])
@pytest.mark.parametrize("kind", ["stored", "forward", "backward"])
def test_costs_extrapolate_to_shapes_that_were_not_sampled(spec, kind):
    costs, shape = (
        MemoryCosts(build_backend(spec), torch.device("cpu"), torch.float32),
        (3200, 1536, 640),
    )
    assert costs.nbytes(kind, *shape) == pytest.approx(max(costs._measure(kind, *shape)), rel=0.01)


@pytest.mark.parametrize("spec", ["fp16:engine=vendor", "bnb-nf4"])
@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_skipping_16_bit_matmuls_changes_no_cost(spec, kind, monkeypatch):
    costs = MemoryCosts(build_backend(spec), torch.device("cpu"), torch.bfloat16)
    skipped = costs.nbytes(kind, 320, 64, 8)
    monkeypatch.setattr("qrotary_bench.planning.costs._MatmulSkippingLog", AllocationLog)
    assert skipped == max(costs._measure(kind, 320, 64, 8)) > 0


@pytest.mark.parametrize("shape", [(640, 1536), (3200, 896)])
def test_calibration_costs_extrapolate_whether_the_hessian_or_the_weight_is_larger(shape):
    costs = MemoryCosts(build_backend("gptq-int4"), torch.device("cpu"), torch.float32)
    real = max(costs._measure("calibrate", *shape, 0))
    assert costs.nbytes("calibrate", *shape, 0) == pytest.approx(real, rel=0.01)


def test_a_7b_config_for_a_gpu_that_need_not_be_in_this_machine():
    table = qr.estimate(
        hf_config(**SEVEN_B), backends=["bnb-nf4"], device="cuda:7", active_blocks=1
    )
    (row,), matrices = table.to_dict("records"), 4 * 4096**2 + 3 * 4096 * 11008
    assert row["packed_weights_bytes"] == pytest.approx(31 * matrices * 0.5625, rel=0.04)
    pinned = 32 * (4 * 64 + 3 * 256) * 2**20  # Each matrix takes a power of two.
    assert row["master_bytes"] == pinned < row["peak_rss_bytes"] and row["disk_bytes"] == 0
    assert "H200" in row["detail"]


def test_with_no_gpu_the_estimate_and_the_need_hold_for_the_runs_on_an_h200():
    root, names = Path(__file__).parents[1], ["dense", "bf16", "bnb-nf4"]
    options = {"batch_size": 8, "seq_len": 1024, "checkpointing": True, "interval": 2}
    model, real = root / "benchmarks/llama_1b.json", qr.load_report(root / "reports/recorded/h200")
    table = qr.estimate(model, backends=names, baselines=True, gpu="NVIDIA H200", **options)
    assert list(table["backend"]) == [*names, "full", "lora", "qlora"] and table["fits"].all()
    for row in table.itertuples():
        run = real.summary.set_index("backend").loc[row.backend]
        assert row.peak_device_bytes == pytest.approx(run.peak_device_bytes, rel=0.05)
        assert row.master_bytes == run.master_bytes and row.peak_rss_bytes > run.peak_rss_bytes
        context = 770 * 2**20  # What the driver showed beyond the allocator's reserve.
        assert row.need_bytes > run.peak_reserved_bytes + context
        assert run.tokens_per_s < row.tokens_per_s_bound < 12 * run.tokens_per_s


def test_a_slower_backend_is_not_said_to_tie_on_loss(monkeypatch):
    scores = {"bf16": Score(0, "0", 1.0, "1"), "bnb-nf4": Score(0.1, "0.1", 1.3, "1.3")}
    monkeypatch.setattr("qrotary_bench.planning.pick.probe_layer", lambda b, *rest: scores[b.name])
    monkeypatch.setattr(Search, "_fits", lambda self, c: bool(c.settings.checkpointing))
    choice = qr.pick_backend("tiny", "64GiB", backends=list(scores), prefer="speed", device="cpu")
    reason = choice.candidates["reason"][1]
    assert "speed" in reason and "loss" not in reason
    assert re.findall(r"\d(?:\.\d)?", reason) == ["1.3", "1"]


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("24GB", 24e9),
        ("24GiB", 24 * 2**30),
        ("24g", 24 * 2**30),
        ("1.5 gib", 1.5 * 2**30),
        ("8000000", 8e6),
    ],
)
def test_a_budget_is_parsed_in_decimal_or_binary_units(text, nbytes):
    assert parse_size(text) == nbytes


def test_a_tighter_budget_gives_a_leaner_choice_that_runs_as_printed(tmp_path):
    hf_model(**WIDE).save_pretrained(tmp_path)
    options = {"backends": ["dense", "bnb-nf4"], "device": "cpu", "active_blocks": 1}
    roomy = qr.pick_backend(tmp_path, "64GiB", **options)
    assert (roomy.backend, roomy.checkpointing, roomy.embeddings) == ("dense", False, "dense")
    _, loser = roomy.candidates.itertuples()
    assert "loss" in loser.reason and math.isnan(loser.need_bytes)  # It lost without a trace.
    tight = qr.pick_backend(tmp_path, roomy.need_bytes - 1, **options)
    assert tight.checkpointing and tight.need_bytes <= tight.budget_bytes
    assert "--checkpointing" in shlex.split(tight.command)
    scope = {}
    exec(tight.python, scope)
    assert scope["model"].is_gradient_checkpointing and len(scope["rotation"].active) == 1
    with pytest.raises(qr.UnavailableError, match=rf"{format_size(10**8)}.*bnb-nf4.*MiB"):
        qr.pick_backend(tmp_path, "100MB", **options)


@pytest.mark.parametrize(("prefer", "chosen"), [("loss", "dense"), ("speed", "bnb-blockwise")])
def test_a_report_decides_the_ranking(prefer, chosen, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "reports" / "format-1" / "runs", tmp_path / "runs")
    file = next((tmp_path / "runs").glob("*bnb*"))
    record = json.loads(file.read_text())
    record["metrics"].update(tokens_per_s=1e12, export_loss=99)
    record["heldout"]["export_loss_sums"] = [99 * count for count in record["heldout"]["tokens"]]
    file.write_text(json.dumps(record))
    choice = qr.pick_backend("tiny", "64GiB", report=tmp_path, prefer=prefer, device="cpu")
    assert choice.backend == chosen


def test_pick_falls_back_to_lora_alone_where_no_rotation_fits():
    config = hf_config(**{**SEVEN_B, "num_hidden_layers": 2})
    options = {"backends": "int8", "device": "cuda:7", "checkpointing": False}
    options.update(embeddings="dense", seq_len=8)
    roomy = qr.pick_backend(config, "8GiB", **options)
    assert roomy.active_blocks == 1 and roomy.options["adapter_rank"] == 16
    tight = qr.pick_backend(config, "4GiB", **options)
    assert tight.options["adapter_rank"] == 16 and "--active-blocks 0" in tight.command
    with pytest.raises(qr.UnavailableError, match=rf"{format_size(4 * 2**30)}.*int8"):
        qr.pick_backend(config, "4GiB", adapter_rank=0, **options)


def test_an_emulated_time_and_an_overstated_workspace_are_labelled(tmp_path):
    options = {"prefer": "speed", "device": "cpu", "seq_len": 16}
    for backend, emulated in [("nvfp4", True), ("te-fp8", True), ("bnb-nf4", False)]:
        choice = qr.pick_backend("tiny", "64GiB", backends=backend, **options)
        assert ("emulated" in choice.candidates["reason"].item()) == emulated
    table = qr.estimate("tiny", backends="nvfp4:operands=all,nvfp4,bf16", device="cuda:7")
    assert list(table["detail"].str.contains("workspace")) == [True, False, False]
