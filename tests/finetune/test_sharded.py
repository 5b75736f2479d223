"""`train --shard` on gloo ranks, on loopback."""

import collections
import json
import random
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from forked import (
    command_line,
    fill_the_disk_after_a_checkpoint,
    hang_at,
    killed_after_a_step,
    overflow_at,
    ranks,
)
from safetensors.torch import load_file
from support import hf_config

from qrotary_bench.models.files import load_tree

BACKWARD = "torch:Tensor.backward"
# Where a rank may die, and in how many calls it gets there at least once before the run ends.
IN_STEPS = {BACKWARD: 3, "qrotary_bench.rotary.sharding.engine:Engine._put_block": 40}
IN_SAVES = {
    "qrotary_bench.finetune:checkpoints.save_tensors": 2,
    "qrotary_bench.finetune:checkpoints.save_tree": 4,
    "qrotary_bench.finetune:checkpoints.hash_files": 1,
}


@pytest.fixture
def steady(command):
    """Without dropout, and with sizes that neither 2 nor 3 ranks divide evenly."""
    hf_config(vocab_size=257, intermediate_size=50, num_hidden_layers=4).save_pretrained("base")
    Path("text.txt").write_text(" ".join(f"{n} squared is {n * n}." for n in range(60)))
    return [*command, "--interval", 2, "--clip", 0.5, "--weight-decay", 0.1, "--resume"]


def sharded(count, *words, machines=1):
    for status, log in ranks(*[[(command_line, *words, "--shard")]] * count, machines=machines):
        assert status == 0, log


def assert_alike(out, other, slack):
    ours, theirs = (pd.read_csv(f"{each}/steps.csv") for each in (out, other))
    assert list(ours["tokens"]) == list(theirs["tokens"]) and ours["active"].nunique() >= 4
    assert list(ours["loss"]) == pytest.approx(list(theirs["loss"]), rel=slack)
    ours, theirs = (json.loads(Path(each, "run.json").read_text()) for each in (out, other))
    for name in ("initial_loss", "export_loss"):
        assert ours["metrics"][name] == pytest.approx(theirs["metrics"][name], rel=slack)
    assert ours["model_files"] == theirs["model_files"] and ours["notes"] == theirs["notes"]
    ours, theirs = (load_file(f"{each}/model/model.safetensors") for each in (out, other))
    torch.testing.assert_close(ours, theirs, atol=10 * slack, rtol=0)


def hessians(out):
    """Summed over the ranks."""
    found = collections.defaultdict(int)
    for path in Path(out, "checkpoints/step-000003").glob("rank-*"):
        for name, state in load_tree(path)["rotation"]["weights"].items():
            found[name] += state.get("hessian", 0)
    return {name: total for name, total in found.items() if torch.is_tensor(total)}


@pytest.mark.parametrize(
    ("options", "slack"),
    [
        ("--backend dense --adapter-rank 2 --adapter-lr 5e-4 --embeddings rotate --steps 11", 1e-5),
        # Its solver passes a code that rounds the other way on to the rest of the row.
        ("--backend gptq-int8 --checkpointing --data text.txt", 1e-3),
    ],
)
def test_any_ranks_match_one_process_and_resume_each_others_runs(cli, steady, options, slack):
    steady += ["--steps", 9, "--save-every", 3, "--keep", 9, *options.split()]
    assert cli(*steady, "--batch-size", 6, "--out", "one")[0] == 0
    sharded(3, *steady, "--out", "three")
    for source, out in (("three", "two"), ("three", "alone"), ("one", "spread")):
        shutil.copytree(*(f"{each}/checkpoints/step-000003" for each in (source, out)))

    status, _, error = cli(*steady, "--out", "alone")
    assert status == 2 and "--batch-size 2 --grad-accum 3" in error
    assert "step-000003" in cli(*steady, "--grad-accum", 3, "--out", "alone")[2]
    for out in ("two", "spread"):
        sharded(2, *steady, "--batch-size", 3, "--out", out)
    for out in ("three", "two", "alone", "spread"):
        assert_alike(out, "one", slack)
    torch.testing.assert_close(hessians("three"), hessians("one"), atol=0.05, rtol=0.01)

    card = Path("three/model/README.md").read_text()
    assert "--nproc-per-node 3" in card and "--shard" in card
    parts = sorted(Path("three/checkpoints/step-000003").glob("masters-*"))
    parts = list(map(load_file, parts))
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    whole = load_file("one/checkpoints/step-000003/masters-00001.safetensors")
    assert len(parts) == 3
    assert len(joined) >= 16  # A frozen matrix under `dense` is saved as its bytes instead.
    torch.testing.assert_close(
        joined, {name: whole[name] for name in joined}, atol=10 * slack, rtol=0
    )


def test_two_machines_hold_a_copy_each_and_write_one(cli, steady):
    """Without master weights, the frozen matrices exist only as shares of their codes."""
    steady += [
        "--steps",
        9,
        "--save-every",
        3,
        "--keep",
        9,
        "--master",
        "none",
        "--backend",
        "fp16",
    ]
    assert cli(*steady, "--batch-size", 4, "--out", "one")[0] == 0
    sharded(4, *steady, "--batch-size", 1, "--out", "four", machines=2)
    shutil.copytree(saved := Path("four/checkpoints/step-000003"), "alone/checkpoints/step-000003")
    assert cli(*steady, "--batch-size", 4, "--out", "alone")[0] == 0
    assert [len(list(saved.glob(f"{n}-*"))) for n in ("rank", "masters", "optimizer")] == [4, 2, 2]
    for out in ("four", "alone"):
        ours, theirs = (pd.read_csv(f"{each}/steps.csv")["loss"] for each in (out, "one"))
        assert list(ours) == pytest.approx(list(theirs), rel=1e-5)


def test_killed_at_five_moments_it_ends_as_an_unbroken_run(command):
    command += ["--steps", 18, "--save-every", 1, "--resume", "--clip", 0.5, "--adapter-rank", 2]
    command += ["--backend", "msamp-fp8:scaling=delayed", "--shard"]
    command += ["--active-precision", "fp8", "--optimizer", "adamw-fp8"]
    sharded(2, *command, "--out", "whole")
    run, chance = (command_line, *command, "--out", "cut"), random.Random(0)
    for target, most in chance.sample([*{**IN_STEPS, **IN_SAVES}.items()], 5):
        calls, victim = [[run], [run]], chance.randrange(2)
        # Only after its first step, so that every try gets further.
        calls[victim].insert(0, (killed_after_a_step, target, chance.randint(1, most)))
        outcomes = ranks(*calls)
        (status, log), (dead, _) = outcomes[1 - victim], outcomes[victim]
        assert (status, dead) == (1, -signal.SIGKILL) and "Traceback" not in log, log
        assert "rank" in log and "from cut/checkpoints" in log
    sharded(2, *command, "--out", "cut")
    assert len({Path(o, "model/model.safetensors").read_bytes() for o in ("whole", "cut")}) == 1


def test_a_rank_that_hangs_ends_the_job_and_one_process_can_go_on(cli, command):
    command += ["--steps", 4, "--save-every", 2, "--resume", "--out", "out"]
    run = (command_line, *command, "--shard", "--timeout", 4)
    for status, log in ranks([run], [(hang_at, BACKWARD, 3, 6), run]):
        assert status == 1 and "rank" in log and "step-000002" in log, log
    status, _, error = cli(*command, "--batch-size", 4, "--shard")
    assert status == 0 and "--shard" in error and "torchrun" in error


def test_a_full_disk_on_one_rank_is_named_on_all_and_a_damaged_part_is_skipped(command):
    command += ["--steps", 4, "--save-every", 1, "--resume", "--out", "out", "--shard"]
    run = (command_line, *command)
    sharded(2, *command, "--steps", 2)
    Path("out/checkpoints/step-000002/masters-rank-1-00001.safetensors").write_text("cut")
    outcomes = ranks([run], [(fill_the_disk_after_a_checkpoint,), run])
    assert "masters-rank-1-00001" in outcomes[0][1] and "rank 1" in outcomes[0][1].lower()
    for status, log in outcomes:
        assert status == 1 and "too large" in log and "from out/checkpoints/step-000002" in log


def test_under_fp16_an_overflow_on_one_rank_skips_the_step_on_all(command):
    command += ["--steps", 4, "--compute-dtype", "fp16", "--optimizer", "adamw-8bit"]
    run = (command_line, *command, "--shard", "--out", "out")
    assert [status for status, _ in ranks([run], [(overflow_at, 2), run])] == [0, 0]
    assert list(pd.read_csv("out/steps.csv")["skipped"]) == [False, True, False, False]


def test_ranks_share_nvfp4s_scale_and_send_the_codes_to_serve(cli, steady):
    hf_config(vocab_size=257, intermediate_size=64).save_pretrained("base")
    plan = '{"*.mlp.*": "gptq-int4:group_size=32", "*": "nvfp4"}'
    steady += ["--steps", 2, "--backend", plan, "--data", "text.txt", "--batch-size", 1]
    steady += ["--adapter-rank", 2, "--active-blocks", 0, "--adapter-lr", 1e-5]
    sharded(2, *steady, "--out", "two")
    assert cli(*steady, "--batch-size", 2, "--out", "one")[0] == 0
    ours, theirs = (pd.read_csv(f"{out}/steps.csv")["loss"] for out in ("two", "one"))
    assert list(ours) == pytest.approx(list(theirs), rel=2e-5)
    files = sorted(Path("one/served-codes").iterdir())
    assert len(files) == 9
    for file in files:
        ((codes, _),), ((other, _),) = map(load_tree, (file, Path("two/served-codes", file.name)))
        assert (codes == other).float().mean() > 0.95
