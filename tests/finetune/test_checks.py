"""Samples, exact match, forgetting and the model card, against plain transformers."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from markdown_it import MarkdownIt
from scipy.stats import binomtest
from support import hf_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from qrotary_bench.bench.job import Job
from qrotary_bench.bench.run import MeasuredRun
from qrotary_bench.finetune.results import model_card
from qrotary_bench.models.choice import byte_tokenizer
from qrotary_bench.reports.records import TrainRecord

GENERAL = "The tide comes in twice a day, and the boats wait for it."  # Two sequences and a rest.
RUN = "--model base --data rows.csv --seq-len 24 --device cpu --lr 1e-2 --active-blocks 3"
RUN += " --batch-size 4 --eval-sequences 10"


@pytest.fixture
def train(cli):
    """The model's own settings would sample. Its answers can be learned only in part."""
    model = hf_model(vocab_size=257, eos_token_id=256, initializer_range=0.1)
    model.generation_config.update(do_sample=True, repetition_penalty=9.0)
    model.save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    rows = "".join(f"{'?' * (n % 7)}{n},is -{int(n % 3 == 0)}\n" for n in range(100))
    Path("rows.csv").write_text(f"prompt,answer\n{rows}")
    Path("general.txt").write_text(GENERAL)
    words = ["train", *RUN.split(), "--backend", "int8", "--out", "out"]
    return lambda *more: cli(*words, *more)


def record():
    return json.loads(Path("out/run.json").read_text())


def plain_answers(folder):
    """(reference, answer) by prompt, one at a time and so with no padding."""
    model, found = AutoModelForCausalLM.from_pretrained(folder), {}
    decode = AutoTokenizer.from_pretrained(folder).decode
    for row in map(json.loads, Path("out/heldout.jsonl").read_text().splitlines()):
        ids, start = row["input_ids"], row["labels"].count(-100)
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_length": 24}
        answer = model.generate(torch.tensor([ids[:start]]), **greedy)[0, start:]
        found[decode(ids[:start])] = decode([ids[start:], answer], skip_special_tokens=True)
    return found


def plain_general_loss(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    windows = torch.tensor([[*byte_tokenizer()(GENERAL)["input_ids"], 256]]).split(24, 1)
    sums = [model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in windows]
    return sum(sums) / sum(ids.numel() - 1 for ids in windows)


def test_the_figures_and_samples_are_plain_transformers(train):
    checks = ["--exact-match", r"-(\d)", "--general-data", "general.txt", "--samples", 10]
    status, out, err = train("--steps", 20, *checks, "--json")
    assert status == 0, err
    result, (summary,) = json.loads(out), pd.read_csv("out/summary.csv").to_dict("records")
    for folder, prefix, side in (("base", "initial_", "before"), ("out/model", "", "after")):
        plain = plain_answers(folder)
        assert {s["prompt"]: [s["reference"], s[side]] for s in result["samples"]} == plain
        right = sum(re.findall(r"-(\d)", b)[-1:] == [a[-1]] for a, b in plain.values())
        expected = [right / 10, *binomtest(right, 10).proportion_ci(method="wilson")]
        found = [summary[f"{prefix}exact_match{end}"] for end in ("", "_low", "_high")]
        assert found == pytest.approx(expected)
        assert summary[f"{prefix}general_loss"] == pytest.approx(plain_general_loss(folder))
    assert summary["initial_exact_match"] == 0 < summary["exact_match"] < 1
    assert result["summary"][0]["forgetting"] == pytest.approx(summary["forgetting"])
    assert f"{summary['general_loss']:.4f}" in Path("out/model/README.md").read_text()


def in_this_process(launcher, job, python, supervisor):
    result = {"status": "ok", "detail": ""}
    MeasuredRun(Job.from_json(job.to_json()), result, supervisor).measure()
    return json.loads(json.dumps(result))


def test_compare_reports_the_same_and_makes_again_what_lacks_them(train, cli, monkeypatch):
    monkeypatch.setattr("qrotary_bench.bench.launcher.Launcher.run", in_this_process)
    monkeypatch.setattr("qrotary_bench.reports.plots.make_plots", lambda rows: [])
    checks = ["--steps", 12, "--exact-match", "--general-data", "general.txt"]
    compare = ["compare", *RUN.split(), "--backends", "int8", "--no-reference", "--out", "rows"]
    compare += ["--timing-runs", 1, "--no-turns"]
    assert "Forgetting" not in cli(*compare, *checks[:2])[1]
    status, out, err = cli(*compare, *checks, "--baselines", "full")
    assert status == 0 and "rows/earlier/1" in err and "Forgetting" in out
    assert train(*checks)[0] == 0
    ours, theirs = (pd.read_csv(f"{name}/summary.csv") for name in ("rows", "out"))
    added = list(ours.loc[:, "hardware":])[1:]
    assert len(added) == 9 and ours[added].notna().all(axis=None)
    assert list(ours.loc[0, added]) == pytest.approx(list(theirs.loc[0, added]))
    assert "--exact-match --general-data general.txt" in Path("rows/report.md").read_text()
    assert "earlier" not in cli(*compare, *checks)[2]


def test_a_finished_run_gets_what_it_lacks_and_its_card_makes_it_again(train, cli):
    assert train("--epochs", 0.1, "--samples", 1)[0] == 0
    first, card = record(), Path("out/model/README.md")
    status, out, _ = train("--epochs", 0.1, "--resume", "--exact-match", "is (.+)")
    assert (
        status == 0
        and f"{record()['metrics']['exact_match']:.1%}" in out
        and out.count("Prompt:") == 1
    )
    assert record()["metrics"]["general_loss"] == first["metrics"]["general_loss"]
    assert "exact_match" in pd.read_csv("out/summary.csv") and not Path("out/earlier").exists()

    command = re.search(r"```sh\n(.*?)```", card.read_text(), re.DOTALL)[1].replace("\\\n", "")
    assert cli(*shlex.split(command)[1:], "--out", "again")[0] == 0
    for name in ("model.safetensors", "README.md"):
        assert Path("again/model", name).read_bytes() == Path("out/model", name).read_bytes()
    assert first["data"]["digest"] in card.read_text() and "base_model" not in card.read_text()

    card.write_text("Mine.")
    err = train("--epochs", 0.1, "--resume", "--general-data", "rows.csv")[2]
    (overlap,) = record()["checks"]["forgetting"]["notes"]
    assert overlap in err and str(card) in err and card.read_text() == "Mine."


def test_texts_stay_text(train):
    text = "\x1b[2J[red]  \n````\n# <b>"
    Path("rows.csv").write_text("text\n" + "".join(f'"{text}{n}"\n' for n in range(30)))
    Path("general.csv").write_text("prompt,answer\nTide?,Twice a day.\n")
    options = ["--text-column", "text", "--general-data", "general.csv", "--samples", 1]
    status, out, err = train("--steps", 1, *options)
    assert status == 0, err
    assert "\x1b" not in out and "[red]" in out
    (sample,) = record()["checks"]["samples"]["shown"]
    assert (sample["prompt"] + sample["reference"]).startswith(text)

    hub = record()
    hub["settings"]["model"], hub["model"]["commit"] = "org/no: name", "abc"
    _, front, body = model_card(TrainRecord.from_json(hub)).decode().split("---\n", 2)
    assert yaml.safe_load(front)["base_model"] == "org/no: name" and "--revision abc" in body
    page = Path("out/samples.md").read_text()
    fences = [token.content for token in MarkdownIt().parse(page) if token.type == "fence"]
    assert len(fences) == 4 and "````\n# <b>" in fences[1] and "\x1b" not in page


def test_a_model_that_cannot_generate_keeps_its_export(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("transformers.GenerationMixin.generate", lambda *_, **more: 1 / 0)
        status, out, _ = train("--steps", 1, "--exact-match")
    assert status == 0 and "ZeroDivisionError" in out and "Forgetting:" in out
    assert "exact_match" not in record()["metrics"] and Path("out/model/README.md").exists()
    assert train("--steps", 1, "--resume", "--exact-match")[0] == 0
    assert "exact_match" in record()["metrics"]


def test_references_that_cannot_be_judged_are_counted(train):
    err = train("--exact-match", "-0", "--seq-len", 14, "--dry-run")[2]
    assert re.search(r"\b10\b.*\b\d\b.*--seq-len.*\b\d\b", err)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--exact-match (", "--exact-match ("),
        ("--exact-match ####", "'is -"),
        ("--exact-match --loss-on all", "--loss-on"),
        ("--general-data missing.txt", "missing.txt"),
    ],
)
def test_what_cannot_be_checked_is_refused_before_training(train, words, message):
    status, out, err = train(*words.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1) and message in err
    assert not Path("out").exists()
