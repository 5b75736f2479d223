"""`export`, with stock transformers as the oracle of its losses."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from serving import loaded_weights, rounded, stock, stock_loss, stored_tensors
from support import error, hf_model

from qrotary_bench.finetune import export as export_module

NAME = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def train(cli):
    """Return a function that fine-tunes a small bf16 model into `run`, and returns the JSON."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    hf_model(vocab_size=257, **sizes).bfloat16().save_pretrained("base")
    rows = "".join(f"{n}+{n},{'#' * (n % 9)}{2 * n}\n" for n in range(200))
    Path("rows.csv").write_text(f"prompt,answer\n{rows}")
    Path("general.txt").write_text("One sequence.")
    words = "train --model base --data rows.csv --samples 0 --general-data general.txt --steps 4"

    def run(*more):
        status, out, err = cli(*words.split(), "--device", "cpu", "--out", "run", "--json", *more)
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def export(cli):
    def run(*words, source="run", out="out"):
        status, stdout, err = cli("export", source, "--out", out, "--json", *words)
        assert status == 0, err
        return json.loads(stdout)

    return run


def refusal(cli, *words):
    before = sorted(Path().rglob("*"))
    status, _, err = cli("export", *words)
    assert status == 2 and sorted(Path().rglob("*")) == before
    return err


def test_each_format_has_the_loss_that_was_reported(train, export):
    trained = train("--backend", "nvfp4", "--lr", "3e-3")["summary"][0]
    exact = stored_tensors(Path("run/model"))
    formats = "fp8-rowwise int8:outliers=0 mxfp8 mxfp4:operands=all gptq-int4 bnb-nf4 bnb-int8"
    for backend in [None, *formats.split(), "gguf-q4_0", "bf16"]:
        out = Path(f"out-{backend}")
        result = export(*["--backend", backend] * bool(backend), out=out)
        assert result["served_loss"] == pytest.approx(
            stock_loss(out, Path("run/heldout.jsonl")), abs=2e-3
        )
        assert result["export_loss"] == pytest.approx(trained["export_loss"], abs=1e-5)
        assert result["served_loss"] != result["export_loss"]
        assert result["initial_loss"] == trained["initial_loss"]
        assert result["model_bytes"] == (out / "model.safetensors").stat().st_size
        if backend not in ("gptq-int4", "bf16"):
            loaded = loaded_weights(out)[NAME]
            assert torch.equal(loaded, rounded(backend or "nvfp4", exact, NAME).to(loaded.dtype))
        assert {path.name for path in out.iterdir()} == {
            p.name for p in Path("run/model").iterdir()
        }


def test_the_loss_is_that_of_the_files(train, export, monkeypatch):
    train("--backend", "fp8-rowwise")
    right = export(out="right")["served_loss"]
    from qrotary_bench.models.served.compressed import CompressedTensors

    encode = CompressedTensors.encode

    def faulty(*arguments):
        tensors = encode(*arguments)
        return {**tensors, "weight_scale": tensors["weight_scale"] * 8}

    monkeypatch.setattr(CompressedTensors, "encode", faulty)
    wrong = export()["served_loss"]
    assert wrong == pytest.approx(stock_loss(Path("out"), Path("run/heldout.jsonl")), abs=5e-3)
    assert abs(wrong - right) > 0.02


@pytest.mark.parametrize(
    ("backend", "served"), [("bnb-blockwise", "int8"), ("dense", "bf16"), ("mxfp4", "mxfp4")]
)
def test_train_ends_with_a_command_that_works(train, cli, backend, served):
    command = train("--backend", backend)["export_command"]
    if backend == "bnb-blockwise":
        assert "is int8" in refusal(cli, "run", "--out", "out")
    status, out, _ = cli(*shlex.split(command)[1:])
    assert "--out run/served-2" in train("--backend", backend, "--resume")["export_command"]
    assert status == 0 and f"The {served} model is in run/served" in out
    assert stock("run/served").dtype == torch.bfloat16
    card = Path("run/served/README.md").read_text()
    assert served in card.partition("## As served")[2] and str(Path.cwd()) not in card


def test_a_run_whose_map_no_server_loads_is_warned_before_it_trains(cli, train):
    words = "train --model base --data rows.csv --samples 0 --general-data general.txt --steps 1"
    plan = '{"*.k_proj": "int8", "*": "nvfp4"}'
    status, out, err = cli(*words.split(), "--backend", plan, "--out", "run")
    assert status == 0 and "k_proj" in err and out.strip().endswith("--backend bf16")


def test_gptq_keeps_the_runs_codes_and_needs_neither_data_nor_checkpoints(train, export):
    train("--backend", "gptq-int4", "--active-blocks", "0", "--adapter-lr", "2e-5")
    assert export("--backend", "gptq-int4:group_size=32", out="other")["caveats"][0].startswith(
        "GPTQ calibrated 14"
    )
    Path("rows.csv").rename("moved.csv")
    shutil.rmtree("run/checkpoints")
    assert export(source="run/model")["caveats"] == []
    exact, kept = stored_tensors(Path("run/model")), loaded_weights(Path("out"))[NAME]
    assert error(kept, rounded("gptq-int4", exact, NAME)) > 0.03 and error(kept, exact[NAME]) < 0.2
    # Codes that belong to other weights are not used.
    model = stock("run/model")
    model.get_parameter(NAME).data.neg_()
    model.save_pretrained("run/model")
    assert export("--data", "moved.csv", out="edited")["caveats"][0].startswith(
        "GPTQ calibrated 1 "
    )
    assert error(loaded_weights(Path("edited"))[NAME], -exact[NAME]) < 0.2


def test_gptq_is_never_calibrated_on_held_out_rows(train, export, cli, monkeypatch):
    train("--backend", "gptq-int4")
    seen, join = [], export_module.joined_calibration
    monkeypatch.setattr(
        export_module, "joined_calibration", lambda r, n: seen.extend(r) or join(r, n)
    )
    export("--seq-len", 9)
    heldout = [
        json.loads(line)["input_ids"] for line in Path("run/heldout.jsonl").read_text().splitlines()
    ]
    assert len(seen) == 200 - len(heldout)
    assert not any(row.tolist() == ids[:9] for row in seen for ids in heldout)
    Path("rows.csv").unlink()
    assert "--data" in refusal(cli, "run", "--out", "again")


def test_any_model_is_measured_on_the_rows_that_train_would_hold_out(train, export):
    initial = train("--backend", "dense")["summary"][0]["initial_loss"]
    result = export("--backend", "gptq-int8:group_size=64", "--data", "rows.csv", source="base")
    assert result["export_loss"] == pytest.approx(initial, abs=1e-5)
    assert result["served_loss"] == pytest.approx(initial, abs=5e-3)
    assert (
        "random"
        in export("--backend", "int8", "--seq-len", 16, source="tiny", out="t")["caveats"][0]
    )


def test_other_rows_can_be_measured_and_unused_options_are_named(train, export):
    train("--backend", "mxfp8")
    Path("eval.csv").write_text("Prompt;Answer\n1+1;2\n\n2+2;4\n")
    result = export("--eval-data", "eval.csv", "--eval-sequences", 5, "--data", "rows.csv")
    assert result["held_out"] == "2 sequences of eval.csv" and result["initial_loss"] is None
    assert "Only 2" in result["caveats"][0] and "--data" in result["caveats"][1]
    assert "eval.csv" in Path("out/README.md").read_text().partition("## As served")[2]


def test_llama_cpp_is_told_of_each_matrix_that_has_another_type(train, export):
    train("--backend", '{"*.1.mlp.down_proj": "gguf-q8_0", "*": "gguf-q4_0"}')
    commands = export("--skip", "*.0.self_attn.v_proj")["commands"]
    assert commands[1].endswith("out/tensor-types.txt out-f32.gguf out-q4_0.gguf q4_0")
    patterns = dict(
        line.rsplit("=", 1) for line in Path("out/tensor-types.txt").read_text().split()
    )
    names = [f"blk.{n}.{layer}.weight" for n in (0, 1, 11) for layer in ("attn_v", "ffn_down")]
    types = {n: next(kind for p, kind in patterns.items() if re.search(p, n)) for n in names}
    others = {"blk.0.attn_v.weight": "bf16", "blk.1.ffn_down.weight": "q8_0"}
    assert types == {**dict.fromkeys(names, "q4_0"), **others} and "--pure" not in commands[1]


def test_nothing_is_replaced_and_a_refusal_writes_nothing(train, export, cli):
    train("--backend", "int8")
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("Mine.")
    Path("unfinished/checkpoints").mkdir(parents=True)
    assert "notes.txt" in refusal(cli, "run", "--out", "mine")
    assert "not a folder" in refusal(cli, "run", "--out", "rows.csv")
    assert "replaces nothing" in refusal(cli, "run", "--out", "run/model")
    assert "--out" in refusal(cli, "run")
    assert "--backend" in refusal(cli, "base", "--out", "out")
    assert "--resume" in refusal(cli, "unfinished", "--out", "out")
    assert "group_size=64" in refusal(cli, "run", "--out", "a/out", "--backend", "gptq-int8")
    assert "adapter_rank" in refusal(cli, "run", "--out", "out", "--backend", "int8:adapter_rank=4")
    rows = Path("run/heldout.jsonl").read_text()
    for damaged in ("", rows[:-20], rows.replace("[", "[999, ")):
        Path("run/heldout.jsonl").write_text(damaged)
        assert "--eval-data" in refusal(cli, "run", "--out", "out")
    Path("run/heldout.jsonl").write_text(rows)
    Path("out").mkdir()
    export()
    assert Path("out/config.json").exists() and Path("mine/notes.txt").read_text() == "Mine."


def test_an_interrupt_leaves_no_folder(train, cli, monkeypatch):
    train("--backend", "int8")

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(export_module, "served_model", interrupt)
    before = sorted(Path().iterdir())
    assert cli("export", "run", "--out", "out")[0] == 130 and sorted(Path().iterdir()) == before


def test_one_option_for_reading_keeps_the_runs_others(train, export):
    train("--backend", "int8", "--prompt-column", "answer", "--answer-column", "prompt")
    Path("eval.csv").write_text("prompt,answer\n1+1,2\n2+2,4\n")
    words = ["--eval-data", "eval.csv"]
    usual = export(*words)["export_loss"]
    assert export(*words, "--encoding", "utf-8", out="same")["export_loss"] == usual
    assert export(*words, "--text-column", "prompt", out="other")["export_loss"] != usual
    unused = export(*words, "--data", "rows.csv", "--backend", "bf16", source="base", out="base-16")
    assert "--data" in unused["caveats"][-1]
