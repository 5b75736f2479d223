"""What `train` computes and writes, against plain transformers and plain AdamW."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from runs import prepared
from safetensors.torch import load_file
from support import hf_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from qrotary_bench.data.corpus import StoredSplit

PLAIN = """
import json, sys
sys.modules["qrotary_bench"] = None  # Any import of it fails.
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("out/model", dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained("out/model")
total = count = 0
for line in open("out/heldout.jsonl"):
    row = {key: torch.tensor([ids]) for key, ids in json.loads(line).items()}
    targets = (row["labels"][0, 1:] != -100).sum().item()
    total, count = total + model(**row).loss.item() * targets, count + targets
print(json.dumps([total / count, tokenizer.decode(row["input_ids"][0])]))
"""


def run_json():
    return json.loads(Path("out/run.json").read_text())


def test_plain_transformers_reproduces_the_export_loss(cli, command, monkeypatch):
    monkeypatch.setattr("qrotary_bench.models.export.SHARD_BYTES", 30_000)
    options = "--out out --epochs 2 --export-dtype bf16 --eval-every 20 --save-every 9 --keep 3"
    status, out, err = cli(*command, *options.split())
    assert status == 0, err
    (summary,) = pd.read_csv("out/summary.csv").to_dict("records")
    plain = subprocess.run([sys.executable, "-c", PLAIN], capture_output=True, check=True)
    loss, text = json.loads(plain.stdout)
    assert loss == pytest.approx(summary["export_loss"], rel=1e-6) and "+" in text
    assert loss < summary["initial_loss"] and f"{loss:.4f}" in out

    shards = list(Path("out/model").glob("*.safetensors"))
    dtypes = {values.dtype for shard in shards for values in load_file(shard).values()}
    assert len(shards) > 1 and dtypes == {torch.bfloat16}
    assert run_json()["data"]["sequences"]["train"] == summary["steps"] == 54
    kept = sorted(path.name for path in Path("out/checkpoints").iterdir())
    assert kept == ["step-000036", "step-000045", "step-000054"]
    assert {path.suffix for path in Path("out/checkpoints").glob("*/*")} == {
        ".json",
        ".safetensors",
    }
    assert not list(Path("out").glob(".*"))

    events, steps = EventAccumulator("out/logs").Reload(), pd.read_csv("out/steps.csv")
    assert [event.step for event in events.Scalars("eval/export_loss")] == [0, 20, 40, 54]
    assert [e.value for e in events.Scalars("train/loss")] == pytest.approx(list(steps["loss"]))


def test_it_is_adamw_with_a_schedule_clipping_and_decay(cli, command, tmp_path):
    hf_model(vocab_size=257).save_pretrained("plain")
    options = "--model plain --backend dense --active-blocks 3 --steps 8 --warmup-steps 2"
    options += " --schedule cosine --clip 0.05 --weight-decay 0.5 --out out"
    assert cli(*command, *options.split())[0] == 0

    prepared(tmp_path, model="plain", data="rows.csv", seq_len=24, device="cpu")
    data, model = StoredSplit(tmp_path / "train", 24), AutoModelForCausalLM.from_pretrained("plain")
    trained = list(model.model.layers.parameters())
    matrices, others = ([p for p in trained if (p.dim() == 2) == kind] for kind in (True, False))
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
    )
    for step, rate, norm in pd.read_csv("out/steps.csv")[["lr", "grad_norm"]].itertuples():
        batch = data.shuffled_batch(0, 2 * step, 2)
        logits = model(batch.ids).logits.flatten(0, 1)[batch.label_positions]
        torch.nn.functional.cross_entropy(logits, batch.targets).backward()
        assert torch.nn.utils.clip_grad_norm_(trained, 0.05).item() == pytest.approx(norm, rel=1e-3)
        assert norm > 0.05
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    exported = load_file("out/model/model.safetensors")
    torch.testing.assert_close(exported, dict(model.state_dict()), atol=2e-5, rtol=0)
    assert list(pd.read_csv("out/steps.csv")["lr"][:3]) == [1.5e-3, 3e-3, 3e-3]


def test_it_reaches_the_loss_that_compare_reported(cli, command, forked_workers):
    shared = [*command[5:], "--steps", 9, "--seed", 3]
    alone = ["--backends", "bnb-blockwise", "--no-reference", "--timing-runs", 1]
    assert cli("compare", *shared, *alone, "--out", "a")[0] == 0
    assert cli("train", *shared, "--eval-every", 2, "--out", "b")[0] == 0
    assert (
        pd.read_csv("a/summary.csv")["export_loss"][0]
        == pd.read_csv("b/summary.csv")["export_loss"][0]
    )
    for words, out, holder in (("train", "a", "comparison"), ("compare", "b", "train")):
        status, _, err = cli(words, *shared, "--out", out)
        assert status == 2 and holder in err and "--out" in err


def test_a_run_too_short_for_every_block_says_so_first(cli, command):
    status, _, err = cli(*command, "--steps", 6)
    assert status == 0 and re.search(r"Warning.*interval\D*2\b", err)


def test_so_does_one_in_emulated_bf16(cli, command, monkeypatch):
    monkeypatch.setattr("qrotary_bench.machine.compat.has_native_cpu", lambda dtype: False)
    status, _, err = cli(*command, "--steps", 1, "--compute-dtype", "bf16")
    assert status == 0 and re.search("Warning.*bf16", err)


def test_running_out_of_memory_is_a_line(cli, command, plugins):
    status, _, err = cli(*command, "--backend", "greedy")
    assert status == 1 and "--checkpointing" in err.splitlines()[-1]


def test_divergence_ends_the_run_and_spares_the_good_checkpoint(cli, command):
    words = [word.replace("3e-3", "1e30") for word in command]
    status, _, err = cli(*words, "--save-every", 1, "--keep", 1, "--out", "out")
    assert status == 1 and "diverged" in err and not Path("out/model").exists()
    masters = load_file(next(Path("out/checkpoints").glob("*/masters-*")))
    assert all(values.isfinite().all() for values in masters.values())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--backend fp61", "'fp61'.*'fp16'"),
        ("--epochs 2 --steps 3", "--epochs.*--steps"),
        ("--seeds 0,1", "--seeds"),
        ("--clip -1", "--clip.*-1"),
        ("--steps 3 --warmup-steps 3", "--warmup-steps.*3"),
        ("--time-budget 5 --schedule cosine", "cosine.*--steps"),
        ("--keep 0", "--keep.*0"),
        ("--data missing.txt", "missing.txt"),
        ("--out rows.csv/out", "rows.csv/out"),
        ("--master-dir rows.csv/masters", "--master-dir"),
    ],
)
def test_bad_input_exits_2_in_a_line_and_leaves_nothing(cli, command, words, message):
    status, out, err = cli(*command, *words.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1) and re.search(message, err)
    assert not Path("qrotary-results").exists()
