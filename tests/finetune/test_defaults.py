"""What the commands do when no flag says otherwise."""

import json
import re
import shutil
import types
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from support import hf_config, hf_model

import qrotary_bench as qr
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.data.corpus import DataAmount
from qrotary_bench.options import build_settings
from qrotary_bench.planning import fitting_rows
from qrotary_bench.planning.estimate import predict_runs
from qrotary_bench.training.inputs import resolve_adapter_rank, with_overrides
from qrotary_bench.training.settings import StepSettings

LONGEST = 400


@pytest.fixture
def bare(cli):
    """Rows of 100 to 400 tokens, and a command that names no length, method or safeguard."""
    hf_model(vocab_size=257, max_position_embeddings=2048).save_pretrained("base")
    rows = "".join(f"{n:02}?,{'a' * (95 + 20 * n)}\n" for n in range(16))
    Path("rows.csv").write_text(f"prompt,answer\n{rows}")
    Path("general.txt").write_text("One sequence.")
    words = "train --model base --data rows.csv --backend dense --device cpu --samples 0"
    return [*words.split(), "--general-data", "general.txt", "--out", "out", "--resume"]


def record(out="out"):
    return json.loads(Path(out, "run.json").read_text())


def test_train_keeps_rows_whole_clips_and_trains_every_matrix_at_every_step(cli, bare):
    assert cli(*bare, "--batch-size", 15)[0] == 0
    run, (heldout,) = record(), map(json.loads, Path("out/heldout.jsonl").read_text().splitlines())
    assert run["metrics"]["steps"] == 1 and run["data"]["cut"] == run["data"]["skipped"] == 0
    tokens = sum(100 + 20 * n for n in range(16))
    assert run["metrics"]["tokens"] + len(heldout["input_ids"]) == tokens
    settings = [run["settings"][name] for name in ("seq_len", "adapter_rank", "adapter_lr", "clip")]
    assert settings == [LONGEST, 16, 5e-4, 1.0]
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("base", "out/model"))
    assert not any(torch.equal(before[name], after[name]) for name in before if "proj" in name)

    active = pd.read_csv("out/steps.csv")["active"][0]
    (note,) = (note for note in run["notes"] if "model.layers" in note)
    assert {*re.findall(r"model\.layers\.\d", note), active} == {
        f"model.layers.{n}" for n in range(3)
    } and active not in note


@pytest.mark.parametrize(
    ("command", "data", "context", "length", "cut"),
    [
        ("train", "long.txt", 2048, 1024, 0),
        ("train", "long.txt", 300, 300, 0),
        ("compare", "long.txt", 2048, 128, 0),
        ("compare", "rows.csv", 2048, LONGEST, 0),
        ("train", "rows.csv", 300, 300, 5),
        ("train --seq-len 200", "rows.csv", 2048, 200, 10),
    ],
)
def test_the_length_follows_the_data(cli, bare, monkeypatch, command, data, context, length, cut):
    hf_config(vocab_size=257, max_position_embeddings=context).save_pretrained("base")
    Path("long.txt").write_text(" ".join(map(str, range(2000))))
    seen = []

    def stop(inputs, *rest):
        seen.append((inputs.settings.seq_len, inputs.shared["data"]["cut"]))
        raise qr.InputError("That is all.")

    for module in ("finetune.command", "bench.preparation"):
        monkeypatch.setattr(f"qrotary_bench.{module}.fit_to_memory", stop)
    cli(*command.split(), "--model", "base", "--data", data, "--device", "cpu", "--dry-run")
    assert seen == [(length, cut)]


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"backends": "int8,int8:active_blocks=0", "active_blocks": 2}, [16, 16]),
        ({"backends": "int8,int8:adapter_rank=0"}, [16, 0]),
        ({"backends": "int8,int8:adapter_rank=16"}, [0, 16]),
        ({"backends": "int8,fp16", "adapter_rank": 0}, [0, 0]),
        ({"backends": "int8,fp16:adapter_rank=2", "adapter_rank": 4}, [4, 2]),
    ],
)
def test_a_command_that_names_a_method_keeps_it(options, ranks):
    given = build_settings(CompareSettings, options)
    settings = resolve_adapter_rank(given, given.backends)
    assert [with_overrides(spec, settings).adapter_rank for spec in given.backends] == ranks


def test_the_planners_mean_what_train_does(bare):
    options = {"backends": ["dense"], "device": "cpu", "baselines": "none", "batch_size": 1}
    named = qr.estimate("base", adapter_rank=16, seq_len=1024, **options)
    pd.testing.assert_frame_equal(qr.estimate("base", **options), named)
    choice = qr.pick_backend("base", "8GB", embeddings="dense", checkpointing=False, **options)
    assert choice.options["adapter_rank"] == 16 and choice.active_blocks
    assert "--seq-len" not in choice.command + " ".join(choice.notes)  # It would cut rows.


@pytest.mark.parametrize(
    ("flags", "rate"), [("--lr 1e-6", 1e-5), ("--lr 1e-6 --adapter-lr 2e-3", 2e-3)]
)
def test_adapters_follow_a_given_learning_rate(cli, bare, flags, rate):
    """Adam's first update is as large as the learning rate. Only LoRA's `up` has a gradient."""
    words = "--steps 1 --seq-len 16 --schedule constant --warmup-steps 0"
    assert cli(*bare, *words.split(), *flags.split())[0] == 0
    (stored,) = Path("out/checkpoints").glob("*/masters*")
    moved = [v.abs().max() for name, v in load_file(stored).items() if name.endswith(".up")]
    assert max(moved).item() == pytest.approx(rate, rel=0.01)


def test_a_time_budget_reads_more_than_it_can_train_on(cli, bare, monkeypatch):
    monkeypatch.setattr("qrotary_bench.data.corpus.MIN_READ", DataAmount(4, 4))
    Path("rows.csv").write_text("prompt,answer\n" + "".join(f"{n},y\n" for n in range(2000)))
    words = "--time-budget 0.2 --batch-size 256 --seq-len 512 --eval-sequences 1"
    assert cli(*bare, *words.split())[0] == 0
    assert record()["data"]["rows"] == 2000


def test_a_batch_that_would_not_fit_is_checkpointed_split_offloaded_or_refused(
    cli, bare, monkeypatch
):
    hf_model(vocab_size=257, max_position_embeddings=2048, num_hidden_layers=5).save_pretrained(
        "base"
    )

    def need(seq_len=LONGEST, **options):
        settings = StepSettings(model="base", adapter_rank=16, seq_len=seq_len, **options)
        return predict_runs(settings, [RunSpec.parse("dense")])["dense"]["peak_rss_bytes"]

    def train(free, *flags):
        monkeypatch.setattr(fitting_rows, "free_bytes", lambda *args, **more: free)
        return cli(*bare, "--steps", 2, *flags)

    def setup(out):
        return [record(out)["settings"][n] for n in ("checkpointing", "batch_size", "grad_accum")]

    common = {"device": "cpu", "active_blocks": 1, "interval": 1, "checkpointing": True}
    leanest = need(batch_size=1, grad_accum=2, **common)
    assert train(2**40, "--out", "roomy")[0] == train(need(**common), "--out", "less")[0] == 0
    status, _, err = train(leanest, "--out", "least")
    assert status == 0 and "--checkpointing --batch-size 1 --grad-accum 2" in err
    assert [*map(setup, ("roomy", "less", "least"))] == [[False, 2, 1], [True, 2, 1], [True, 1, 2]]
    roomy, least = (load_file(f"{out}/model/model.safetensors") for out in ("roomy", "least"))
    torch.testing.assert_close(least, roomy, atol=2e-5, rtol=0)
    assert train(2**40, "--out", "least", "--steps", 3)[0] == 0 and setup("least") == [True, 1, 2]

    assert train(leanest - 1, "--out", "offloaded")[0] == 0
    assert record("offloaded")["settings"]["offload_activations"]
    offloaded = load_file("offloaded/model/model.safetensors")
    torch.testing.assert_close(offloaded, least, atol=2e-5, rtol=0)
    assert train(2**40, "--out", "offloaded", "--steps", 3)[0] == 0
    assert not record("offloaded")["settings"]["offload_activations"]

    common.update(batch_size=1, grad_accum=2, offload_activations=True)
    status, _, err = train(need(seq_len=205, **common))
    assert status == 2 and not Path("out/checkpoints").exists()
    length = int(re.search(r"--seq-len (\d+) --offload-activations --batch-size 1", err)[1])
    assert 203 <= length <= 205
    assert re.findall(r"\d[\d,]*", err)[-3:] == [f"{3100 - 10 * length:,}", "10", "16"]


def test_offloading_without_room_on_disk_is_refused_before_the_model_loads(cli, bare, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100_000)
    monkeypatch.setattr(fitting_rows, "shutil", types.SimpleNamespace(disk_usage=lambda _: usage))
    status, _, err = cli(*bare, "--seq-len", 400, "--offload-activations")
    assert status == 2 and "--master-dir" in err and not Path("out/steps.csv").exists()
