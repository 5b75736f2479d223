"""`compare` and the planner on a GPU."""

import gc

import pytest
import torch
from runs import measured, run_maker
from support import hf_model

import qrotary_bench as qr
from qrotary_bench.planning.gpus import find_gpu

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return run_maker(tmp_path_factory.mktemp("run"), "cuda")


def test_a_comparison_reports_the_allocators_peaks(tmp_path):
    report = qr.compare(model="tiny", backends=[], timing_runs=1, out=tmp_path)
    (row,) = report.summary.to_dict("records")
    assert row["status"] == "ok", row["detail"]
    assert row["peak_reserved_bytes"] >= row["peak_device_bytes"] > 0
    assert row["export_loss"] < row["initial_loss"]


@pytest.mark.parametrize("name", ["full", "lora", "qlora", "lora-torchao", "badam"])
def test_baselines_learn(start, name):
    if name != "full":
        pytest.importorskip("badam" if name == "badam" else "peft")
    metrics = measured(start(name, True, lr=3e-3))["metrics"]
    assert metrics["export_loss"] < metrics["initial_loss"] - 0.1
    assert metrics["export_loss"] == pytest.approx(metrics["eval_loss"], abs=0.05)


@pytest.mark.parametrize("name", ["gptq-int4", "te-fp8:scaling=block", "torchao-fp8"])
def test_rotation_learns_with_every_memory_saving_option(start, name):
    options = {"active_precision": "fp8", "optimizer": "adamw-fp8", "embeddings": "packed"}
    metrics = measured(start(name, checkpointing=True, **options))["metrics"]
    assert metrics["export_loss"] < metrics["initial_loss"] - 0.1
    assert metrics["optimizer_bytes_per_param"] <= 3.1


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_estimate_is_near_the_allocators_peak(start, checkpointing, tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16}
    hf_model(vocab_size=8000, num_key_value_heads=16, **sizes).save_pretrained(tmp_path)
    options = {"checkpointing": checkpointing, "batch_size": 64, "seq_len": 24, "interval": 2}
    (guess,) = qr.estimate(tmp_path, backends=["bnb-nf4"], **options)["peak_device_bytes"]
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    others = torch.cuda.memory_allocated()
    metrics = measured(start("bnb-nf4", model=tmp_path, steps=2, **options))["metrics"]
    assert guess == pytest.approx(metrics["peak_device_bytes"] - others, rel=0.05)


def test_the_plan_for_this_gpu_by_name_has_its_memory_and_its_engines():
    try:
        gpu = find_gpu(torch.cuda.get_device_name())
    except qr.InputError:
        pytest.skip("the table lacks this GPU")
    real = torch.cuda.get_device_properties(0)
    assert gpu.capability == (real.major, real.minor)
    assert 0.97 * real.total_memory < gpu.memory_bytes <= real.total_memory
    options = {"backends": "bf16,bnb-nf4,int8,nvfp4", "compute_dtype": "fp16"}
    planned, here = qr.estimate("tiny", gpu=gpu.name, **options), qr.estimate("tiny", **options)
    assert list(planned["engine"]) == list(here["engine"])
