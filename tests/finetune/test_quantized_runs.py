"""The commands on a checkpoint that is quantized already."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from quantized_checkpoints import write_checkpoint
from serving import loaded_weights, stock_loss, stored_tensors

import qrotary_bench as qr


@pytest.fixture
def quantized(command):
    def write(layout):
        write_checkpoint(Path("quantized"), layout, vocab_size=257)
        return [
            {"base/config.json": "quantized", "3e-3": "1e-4"}.get(word, word) for word in command
        ]

    return write


def as_json(cli, *words):
    status, out, err = cli(*words, "--json")
    assert status == 0, err
    return json.loads(out)


@pytest.mark.parametrize(
    ("layout", "backend", "mode"),
    [
        ("nf4-partly", "bf16+bnb-nf4", "--adapter-rank 4 --active-blocks 0"),
        ("W4A16", "gptq-int4:group_size=128", "--adapter-rank 4"),
        ("NVFP4A16", "nvfp4", "--adapter-rank 4 --master none"),
    ],
)
def test_train_resumes_and_export_keeps_the_gain_in_the_same_format(
    cli, quantized, layout, backend, mode
):
    command = [*quantized(layout), *mode.split(), "--resume", "--adapter-lr", 3e-4]
    assert (
        as_json(cli, *command, "--steps", 8, "--out", "whole")["summary"][0]["backend"] == backend
    )
    for steps in (4, 8):
        as_json(cli, *command, "--steps", steps, "--out", "cut")
    file = "model/model.safetensors"
    assert Path("cut", file).read_bytes() == Path("whole", file).read_bytes()
    before, original = (
        stock_loss("quantized", Path("cut/heldout.jsonl")),
        stored_tensors(Path("quantized")),
    )
    shutil.rmtree("quantized")
    result = as_json(cli, "export", "cut", "--out", "served")
    after = stock_loss("served", Path("cut/heldout.jsonl"))
    assert (result["initial_loss"], result["served_loss"]) == pytest.approx(
        (before, after), abs=0.01
    )
    assert (before - after) / (before - result["export_loss"]) == pytest.approx(1, abs=0.15)
    served = stored_tensors(Path("served"))
    assert served.keys() == original.keys()
    scales = [key for key in served if key.endswith(("weight_scale", "absmax"))]
    assert scales and all(torch.equal(served[key].float(), original[key].float()) for key in scales)
    assert not any(
        "calibrated" in note or "quantized already" in note for note in result["caveats"]
    )


def test_export_of_a_checkpoint_keeps_its_codes_or_says_that_it_does_not(cli, quantized):
    quantized("W4A16")
    command = ["export", "quantized", "--data", "rows.csv"]
    result = as_json(cli, *command, "--out", "same")
    before, after = (loaded_weights(Path(folder)) for folder in ("quantized", "same"))
    assert all(torch.equal(before[name], after[name]) for name in before) and not result["caveats"]
    (note,) = as_json(cli, *command, "--out", "other", "--backend", "bnb-nf4")["caveats"]
    assert "second time" in note and "gptq-int4:group_size=128" in note


def test_compare_takes_its_format_and_serves_every_row_on_its_scales(
    cli, quantized, forked_workers
):
    command = [*quantized("W4A16")[5:], "--steps", 6, "--timing-runs", 1, "--out", "out"]
    dense, own = as_json(cli, "compare", *command)["summary"]
    assert (dense["backend"], own["backend"]) == ("dense", "gptq-int4:group_size=128")
    assert own["initial_loss"] == pytest.approx(dense["initial_loss"], abs=1e-5)
    gain = own["initial_loss"] - own["export_loss"]
    for served in (own["served_loss"], own["afterwards_loss"]):
        assert (own["initial_loss"] - served) / gain == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("layout", "is_twice"), [("nf4-double", False), ("W4A16", True)])
def test_qlora_says_if_it_quantizes_a_second_time(start, tmp_path, layout, is_twice):
    pytest.importorskip("peft")
    write_checkpoint(tmp_path, layout, vocab_size=257)
    notes = start("qlora", True, model=tmp_path).training.method.notes()
    assert any("second time" in note for note in notes) == is_twice


@pytest.mark.parametrize("layout", ["nf4-partly", "FP8_DYNAMIC+W4A16", "gpt-oss"])
def test_the_planners_find_its_format_without_its_weights(cli, layout):
    write_checkpoint(Path("quantized"), layout)
    options = {"seq_len": 16, "device": "cpu", "baselines": []}
    with_weights = qr.estimate("quantized", **options)
    Path("quantized/model.safetensors").unlink()
    assert qr.estimate("quantized", **options).equals(with_weights)
    choice = qr.pick_backend("quantized", "24GB", active_blocks=1, **options)
    assert "+" in with_weights["backend"][0] and choice.backend.startswith("{")


def test_mix_measures_it_against_the_dequantized_weights(cli, quantized):
    quantized("nf4")
    options = {"data": "rows.csv", "seq_len": 24, "sequences": 2, "eval_sequences": 2}
    mix = qr.mix_backends("quantized", bytes_per_weight=0.7, out="map.json", **options)
    assert set(mix.values()) == {"bnb-nf4"} and mix.summary["kl"].iloc[-1] < 1e-8
