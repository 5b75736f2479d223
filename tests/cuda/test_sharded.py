"""Sharding on GPUs. NCCL needs one for each rank, so on a single GPU two ranks share it by gloo."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import sharded_loops
import torch
import torch.distributed as dist
from sharded_loops import distance, fine_tune, save_base

import qrotary_bench as qr
from qrotary_bench.models import pretrained
from qrotary_bench.rotary.sharding.model import ShardedModel

pytestmark = pytest.mark.cuda
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
CASES = [
    {"backend": "fp16", "embeddings": "rotate"},
    {"backend": "bnb-blockwise", "checkpointing": True, "accumulate": 2},
    {"backend": "bnb-nf4:double_quant=true", "adapter_rank": 4, "master": "disk"},
]


@pytest.fixture(autouse=True)
def _base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_base()


@pytest.mark.parametrize(
    ("group", "device"), [("gloo", "cuda:0"), pytest.param("ours", "cuda", marks=needs_two)]
)
def test_two_ranks_end_with_the_weights_of_one_process(group, device):
    cases = [{**case, "device": device} for case in CASES]
    subprocess.run([*TORCHRUN, sharded_loops.__file__, group, json.dumps(cases)], check=True)
    for number, case in enumerate(cases):
        fine_tune(f"one{number}", case)
        assert distance(f"sharded{number}", f"one{number}") < 5e-3, case


@pytest.mark.parametrize("backend", ["int8", "fp8-rowwise", "msamp-fp8", "bnb-nf4", "nvfp4"])
def test_nccl_takes_every_tensor_that_we_give_it(backend, tmp_path, monkeypatch):
    """The group has one rank, so FSDP2 only copies. Our own collectives go through NCCL."""
    case = {"backend": backend, "device": "cuda:0", "autocast": torch.bfloat16}
    case["embeddings"] = "packed"
    fine_tune("whole", case)
    monkeypatch.setattr(pretrained, "rotary_model", ShardedModel)
    dist.init_process_group("nccl", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        fine_tune("sharded", {**case, "shard": True})
    finally:
        dist.destroy_process_group()
    assert distance("sharded", "whole") < 0.05


@needs_two
def test_train_over_nccl_resumes_in_one_process(cli):
    words = "train --model tiny --device cuda --steps 12 --lr 1e-3 --compute-dtype fp32"
    command = [*words.split(), "--save-every", "7", "--resume", "--out", "out"]
    subprocess.run([*TORCHRUN, "-m", "qrotary_bench", *command, "--shard"], check=True)
    pair = list(pd.read_csv("out/steps.csv")["loss"])
    assert qr.load_rotary("out/model")[1].active
    shutil.rmtree("out/model")
    shutil.rmtree("out/checkpoints/step-000012")
    assert cli(*command, "--batch-size", 4)[0] == 0
    assert list(pd.read_csv("out/steps.csv")["loss"]) == pytest.approx(pair, rel=1e-3)
