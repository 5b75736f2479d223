"""`train` loses neither its steps nor a file of the user's, and says what it cannot learn."""

import datetime
import json
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from chats import PLAIN, assistant, chat_tokenizer, small_config, user
from forked import before_call, close_the_log, command_line, load_and_be_killed, outcome, started
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig

import qrotary_bench as qr
from qrotary_bench.data.corpus import DataAmount, StoredSplit
from qrotary_bench.training.tasks import causal_lm


def weights(out):
    return Path(out, "model/model.safetensors").read_bytes()


def splits():
    return json.loads(Path("out/run.json").read_text())["data"]["sequences"]


@pytest.fixture
def chat(cli):
    """A pretrained model with a template that ends answers on a token of its own, and chats."""
    template = "{{ strftime_now('%d') }}" + PLAIN.replace("<end>", "<stop>\n")
    tokenizer = chat_tokenizer(template, ["<stop>"])
    AutoModelForCausalLM.from_config(
        small_config(eos_token_id=tokenizer.eos_token_id)
    ).save_pretrained("base")
    tokenizer.save_pretrained("base")
    rows = ({"messages": [user(f"{n}?"), assistant(f"{n}!")]} for n in range(20))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = "train --model base --data rows.jsonl --seq-len 40 --backend fp16 --out out --resume"
    return [*words.split(), "--device", "cpu", "--samples", "0"]


@pytest.mark.parametrize(
    "name",
    ["heldout.jsonl", "summary.csv", "run.json", "model/a", ".partial/a", "checkpoints", "logs"],
)
def test_a_file_of_the_users_stops_train_before_step_1(cli, command, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    status, _, err = cli(*command, "--out", "out", "--resume")
    assert status == 2 and name.partition("/")[0] in err and "--out" in err
    assert Path("out", name).read_text() == "mine"


def test_and_compare_and_report(cli):
    Path("summary.csv").write_text("mine")
    records = Path(__file__).parents[1] / "reports/format-1"
    for words in (["compare", "--model", "tiny"], ["report", records]):
        status, _, err = cli(*words, "--out", ".")
        assert status == 2 and "summary.csv" in err
    assert Path("summary.csv").read_text() == "mine"


def test_a_report_does_not_replace_the_results_of_train(cli, command):
    assert cli(*command, "--steps", 1, "--out", "out")[0] == 0
    status, _, err = cli("report", Path(__file__).parents[1] / "reports/format-1", "--out", "out")
    assert status == 2 and "train" in err and "--out" in err


def test_every_row_that_is_not_held_out_is_trained_on(cli, command, monkeypatch):
    drawn, rows = [], StoredSplit.rows
    monkeypatch.setattr(StoredSplit, "rows", lambda *args: drawn.extend(rows(*args)) or rows(*args))
    assert cli(*command, "--backend", "dense", "--out", "out")[0] == 0
    assert len({row.tobytes() for row in drawn}) == 60 + 1  # With the general text.


def test_a_finished_run_takes_more_epochs(cli, command):
    command = [*command[:-2], "--resume", "--backend", "fp16", "--batch-size", 9]
    assert cli(*command, "--out", "out")[0] == 0
    first = weights("out")
    Path("out/model/README.md").write_text("mine")
    assert cli(*command, "--out", "out", "--epochs", 2)[0] == 0
    assert cli(*command, "--out", "whole", "--epochs", 2, "--interval", 2)[0] == 0
    assert weights("out") == weights("whole") != first == weights("out/earlier/1")
    assert Path("out/earlier/1/model/README.md").read_text() == "mine"
    assert "steps (12 and 6)" in cli(*command, "--out", "out")[2]
    command += ["--out", "falling", "--schedule", "cosine"]
    assert cli(*command)[0] == 0 and "--model falling/model" in cli(*command, "--epochs", 2)[2]


def test_and_more_steps_through_data_that_it_had_read_in_part(cli, command, monkeypatch):
    monkeypatch.setattr("qrotary_bench.data.corpus.MIN_READ", DataAmount(8, 1000))
    command = [*command, "--resume", "--out", "out", "--eval-sequences", 1, "--backend", "dense"]
    assert cli(*command, "--steps", 2)[0] == 0 and splits()["train"] == 12
    status, _, err = cli(*command, "--steps", 8)
    assert status == 0 and splits()["train"] == 20 and "step-000002" in err


def test_a_truncated_model_is_exported_again(cli, command):
    command = [*command, "--steps", 2, "--out", "out", "--resume"]
    assert cli(*command)[0] == 0
    whole = weights("out")
    for name in ("model.safetensors", "tokenizer.json"):
        os.truncate(f"out/model/{name}", 100)
        status, _, err = cli(*command)
        assert status == 0 and name in err and weights("out") == whole


def out_of_memory():
    raise MemoryError


@pytest.mark.parametrize(
    ("target", "calls", "step"),
    [
        ("torch:Tensor.backward", 5, 4),
        ("qrotary_bench.rotary.weights.weight:RotaryWeight.activate", 10, 3),
        ("qrotary_bench.training.run:TrainingRun.evaluate", 2, 7),
    ],
)
def test_an_error_saves_first(cli, command, monkeypatch, target, calls, step):
    command = [*command, "--steps", 7, "--resume"]
    with monkeypatch.context() as patch:
        before_call(target, calls, out_of_memory, patch.setattr)
        status, _, err = cli(*command, "--out", "out")
    assert status == 1 and f"out/checkpoints/step-{step:06d}" in err
    assert cli(*command, "--out", "out")[0] == cli(*command, "--out", "whole")[0] == 0
    assert weights("out") == weights("whole")


@pytest.mark.parametrize("step", [1, 4])
def test_a_source_that_moves_costs_no_step_and_no_tokenizer(cli, chat, monkeypatch, step):
    chat += ["--steps", 4, "--interval", 1]
    with monkeypatch.context() as patch:
        backward = torch.Tensor.backward
        calls = iter(range(1, 9))
        patch.setattr(
            torch.Tensor,
            "backward",
            lambda loss: (next(calls) == step and Path("base").rename("moved"), backward(loss)),
        )
        status, _, err = cli(*chat)
    assert status == (step == 1) and (step == 4 or "from out/checkpoints/step-000001" in err)
    chat += ["--model", "moved"]
    assert cli(*chat)[0] == cli(*chat, "--out", "whole")[0] == 0 and weights("out") == weights(
        "whole"
    )
    assert "<stop>" in Path("out/model/tokenizer.json").read_text()


def test_a_run_outlives_the_reader_of_its_log(command):
    words = [*command, "--steps", 2, "--out", "out"]
    outcome(started((close_the_log,), (command_line, *words)))
    assert Path("out/model").exists()


def test_the_export_stops_where_the_answers_did_and_the_date_is_kept(cli, chat, monkeypatch):
    status, _, err = cli(*chat, "--steps", 2)
    assert status == 0 and "Warning" not in err
    assert GenerationConfig.from_pretrained("out/model").eos_token_id == [258, 259]

    class Tomorrow(datetime.date):
        today = classmethod(lambda cls: datetime.datetime.now().date() + datetime.timedelta(1))

    monkeypatch.setattr("qrotary_bench.data.reading.datetime", SimpleNamespace(date=Tomorrow))
    assert cli(*chat, "--steps", 4)[0] == 0


@pytest.mark.parametrize("tied", [False, True])
def test_a_base_model_learns_to_stop_on_a_token_that_it_never_saw(cli, chat, tied):
    """With 40 rows like its own in a frozen head, the token could never be likelier than 1/40."""
    config = small_config(tie_word_embeddings=tied, initializer_range=0.5)
    base = AutoModelForCausalLM.from_config(config)
    base.lm_head.weight.data[259:] = base.lm_head.weight.data[259].clone()
    base.save_pretrained("base")
    assert cli(*chat, "--active-blocks", 0, "--steps", 40, "--lr", 1e-2)[0] == 0

    rows = [json.loads(line) for line in Path("out/heldout.jsonl").read_text().splitlines()]
    rows = [{key: torch.tensor([ids]) for key, ids in row.items()} for row in rows]
    terms = [(row["labels"] != -100).sum().item() for row in rows]
    before = np.average([base(**row).loss.item() for row in rows], weights=terms)
    metrics = json.loads(Path("out/run.json").read_text())["metrics"]
    assert metrics["initial_loss"] == pytest.approx(before, rel=1e-5)
    ids, place = rows[0]["input_ids"], (rows[0]["labels"][0] != -100).nonzero().max()
    logits = AutoModelForCausalLM.from_pretrained("out/model")(ids).logits
    assert ids[0, place] >= 259 and logits[0, place - 1].softmax(0)[ids[0, place]] > 0.5
    adapted = PeftModel.from_pretrained(base, "out/adapter")
    torch.testing.assert_close(adapted(ids).logits, logits, atol=1e-3, rtol=0)


def test_a_stop_token_whose_row_was_copied_keeps_what_it_had_learned(cli, chat):
    base = AutoModelForCausalLM.from_pretrained("base")
    base.lm_head.weight.data[259] *= 4
    base.lm_head.weight.data[299] = row = base.lm_head.weight.data[259].clone()
    base.save_pretrained("base")
    assert cli(*chat, "--steps", 1)[0] == 0
    head = load_file("out/model/model.safetensors")["lm_head.weight"]
    assert (head != base.lm_head.weight).any(dim=1).nonzero().tolist() == [[259]]
    assert torch.cosine_similarity(head[259], row, dim=0) > 0.95


def test_a_pretrained_model_with_no_tokenizer_is_warned_of(cli, chat):
    AutoModelForCausalLM.from_pretrained("base").save_pretrained("bare")
    assert "bytes" in cli(*chat, "--model", "bare", "--dry-run")[2]


def as_released(monkeypatch):
    """Runs begin under the first rules."""
    write = causal_lm.CausalLmInputs.write_data

    def write_data(inputs, folder, wanted, earlier):
        return write(inputs, folder, wanted, {"rules": 1})

    monkeypatch.setattr(causal_lm.CausalLmInputs, "write_data", write_data)


def test_a_released_run_keeps_its_split_or_is_offered_the_new_tokens(cli, chat, monkeypatch):
    with monkeypatch.context() as patch:
        as_released(patch)
        assert cli(*chat, "--steps", 2)[0] == 0
    for path in (Path("out/run.json"), *Path("out").glob("checkpoints/*/checkpoint.json")):
        record = json.loads(path.read_text())
        del record["data"]["rules"]  # That release did not store it.
        path.write_text(json.dumps(record))
    assert json.loads(Path("out/heldout.jsonl").read_text().splitlines()[0])["labels"][-1] != -100
    status, _, err = cli(*chat, "--steps", 3)
    assert status == 0 and splits() == {"train": 16, "heldout": 2, "validation": 2}
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("!", "."))
    status, _, err = cli(*chat, "--steps", 4)
    assert status == 2 and "release" in err and "--accept-changed-data" in err
    status, _, err = cli(*chat, "--steps", 3, "--accept-changed-data")
    assert status == 2 and "3 steps" in err and "--epochs" in err
    status, _, err = cli(*chat, "--steps", 4, "--accept-changed-data")
    assert status == 0 and "step-000003" in err and re.search("Warning.*tokens", err)


def test_weights_that_only_an_earlier_release_trained_are_kept(cli, chat, monkeypatch):
    chat += ["--keep", 1]
    with monkeypatch.context() as patch:
        head = "qrotary_bench.rotary.discovery.find_task_heads"
        patch.setattr(head, lambda model, *rest: {"model.norm": model.model.norm})
        assert cli(*chat, "--steps", 2)[0] == 0
    trained = load_file("out/model/model.safetensors")["model.norm.weight"].clone()
    for steps in (3, 4):
        assert cli(*chat, "--steps", steps)[0] == 0
    assert torch.equal(load_file("out/model/model.safetensors")["model.norm.weight"], trained)
    assert not trained.eq(1).all()


def test_the_master_weights_of_a_killed_process_go_with_the_next_one(cli, chat):
    _, alive = qr.load_rotary("base", "fp16", master_dir="masters", device="cpu")
    (own,) = Path("masters").iterdir()
    assert outcome(started((load_and_be_killed, "base", "masters")))[0] == -signal.SIGKILL
    (left,) = set(Path("masters").iterdir()) - {own}
    qr.load_rotary("base", "fp16", master_dir="masters", device="cpu")
    assert own.exists() and alive.active and not left.exists()
    assert outcome(started((load_and_be_killed, "base", "masters/qrotary-of-train")))[0] < 0
    assert cli(*chat, "--steps", 1, "--master-dir", "masters")[0] == 0
    assert own.exists() and not any(Path("masters/qrotary-of-train").iterdir())
