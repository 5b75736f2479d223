"""`train` on two gloo ranks, on loopback."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from forked import command_line, out_of_memory_at, ranks, signal_at
from safetensors.torch import load_file
from support import hf_config

BACKWARD = "torch:Tensor.backward"


def test_under_torchrun_two_ranks_match_one_process_with_the_doubled_batch(cli, command):
    hf_config(vocab_size=257).save_pretrained("base")  # Without dropout.
    command = [
        *command,
        "--steps",
        "12",
        "--grad-accum",
        "2",
        "--clip",
        "0.5",
        "--backend",
        "dense",
        "--adapter-rank",
        "2",
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1", "-m", "qrotary_bench"]
    interface = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    job = subprocess.run(
        [*torchrun, *command, "--out", "pair"],
        env={**os.environ, **interface},
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("pair/model") == 1
    assert cli(*command, "--batch-size", 4, "--out", "alone")[0] == 0
    pair, alone = (pd.read_csv(f"{out}/steps.csv") for out in ("pair", "alone"))
    assert list(pair["tokens"]) == list(alone["tokens"]) and pair["active"].nunique() == 3
    assert list(pair["loss"]) == pytest.approx(list(alone["loss"]), rel=1e-6)
    pair, alone = (load_file(f"{out}/model/model.safetensors") for out in ("pair", "alone"))
    torch.testing.assert_close(pair, alone, atol=2e-5, rtol=0)


def test_an_error_on_one_rank_is_saved_and_it_resumes_exactly(cli, command):
    command = [*command, "--steps", 14, "--save-every", 4, "--resume", "--clip", 0.5]
    command += ["--backend", "msamp-fp8:scaling=delayed"]
    command += ["--active-precision", "fp8", "--optimizer", "adamw-fp8"]
    whole, cut = ((command_line, *command, "--out", out) for out in ("whole", "cut"))
    assert [status for status, _ in ranks([whole], [whole])] == [0, 0]

    (status, log), (failed, _) = ranks([cut], [(out_of_memory_at, BACKWARD, 6), cut])
    assert (status, failed) == (1, 1) and "Traceback" not in log
    assert "rank" in log and "from cut/checkpoints/step-000005" in log
    assert "ranks (2 and 1)" in cli(*cut[1:])[2]

    for status, log in ranks([cut], [(signal_at, BACKWARD, 2, signal.SIGTERM), cut]):
        assert status == 130 and "cut/checkpoints/step-000007" in log
    assert [status for status, _ in ranks([cut], [cut])] == [0, 0]
    assert len({Path(o, "model/model.safetensors").read_bytes() for o in ("whole", "cut")}) == 1


def test_the_rank_that_outlives_another_saves_alone(cli, command):
    hf_config(vocab_size=257).save_pretrained("base")  # Without dropout.
    command = [*command, "--steps", 4, "--backend", "dense", "--resume", "--out"]
    run = (command_line, *command, "cut")
    outcomes = ranks([(signal_at, BACKWARD, 3, signal.SIGKILL), run], [run])
    assert [status for status, _ in outcomes] == [-signal.SIGKILL, 1]
    assert [path.name for path in Path("cut/checkpoints").iterdir()] == ["step-000002"]
    for out in ("cut", "whole"):
        assert cli(*command, out, "--batch-size", 4)[0] == 0
    cut, whole = (pd.read_csv(f"{out}/summary.csv").iloc[0] for out in ("cut", "whole"))
    for name in ("initial_loss", "export_loss"):
        assert cut[name] == pytest.approx(whole[name], rel=1e-5)


def test_sharded_ranks_save_after_an_error_in_a_step_or_in_a_rotation(command):
    command = [*command, "--steps", 5, "--backend", "fp16", "--shard", "--resume", "--out"]
    whole, cut = ((command_line, *command, out) for out in ("whole", "cut"))
    moving = "qrotary_bench.rotary.rotation:RotationDriver.advance"
    for faults, step in (
        ([[], [(out_of_memory_at, BACKWARD, 2)]], 1),
        ([[(out_of_memory_at, moving, 1)]] * 2, 3),
    ):
        assert [status for status, _ in ranks(*([*each, cut] for each in faults))] == [1, 1]
        assert max(Path("cut/checkpoints").iterdir()).name == f"step-{step:06d}"
    for run in (whole, cut):
        assert [status for status, _ in ranks([run], [run])] == [0, 0]
    assert len({Path(o, "model/model.safetensors").read_bytes() for o in ("whole", "cut")}) == 1


@pytest.mark.parametrize(
    ("change", "message"), [(["--seed", 1], "seeds"), (["--out", "b"], "--out")]
)
def test_ranks_with_other_commands_are_refused(command, change, message):
    call = (command_line, *command, "--out", "a")
    for status, log in ranks([call], [(*call, *change)]):
        assert status == 2 and message in log
