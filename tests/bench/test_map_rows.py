"""Backend maps in `compare`, `report`, `estimate` and `pick`."""

import json
import shlex
from pathlib import Path

import pytest
from support import hf_model

import qrotary_bench as qr
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench import launcher
from qrotary_bench.bench.comparison import code_digests
from qrotary_bench.reports.records import read_records

PLAN = {"*.0.mlp.down_proj": "dense", "*.self_attn.*": "bnb-nf4", "*": "fp16"}
SHAPE = {"seq_len": 32, "device": "cpu", "interval": 2, "master": "host"}
RUN = {**SHAPE, "model": "tiny", "steps": 2, "eval_sequences": 2, "timing_runs": 1}


def test_a_map_follows_its_files_content_and_is_estimated(cli, forked_workers):
    Path("plan.json").write_text(json.dumps(PLAN))
    options = {**RUN, "backends": "plan.json", "no_reference": True, "out": "out"}
    (row,) = qr.compare(**options).summary.to_dict("records")
    (guess,) = qr.estimate("tiny", backends=PLAN, **SHAPE).to_dict("records")
    assert (row["backend"], guess["backend"]) == ("plan.json", "dense+bnb-nf4+fp16")
    assert guess["peak_device_bytes"] == pytest.approx(row["peak_device_bytes"], rel=0.05)
    for same in ("frozen_bytes_per_param", "master_bytes", "engine"):
        assert guess[same] == pytest.approx(row[same])
    (first,) = read_records(Path("out"))
    for layer in (layer for layer in first.layers if ".layers." in layer.layer):
        name, error = layer.layer, layer.weight_error
        assert (
            error == 0 if "0.mlp.down" in name else error > 0.05 if "attn" in name else error < 1e-3
        )

    Path("plan.json").write_text(json.dumps(PLAN, indent=4))
    qr.compare(**options)
    assert read_records(Path("out")) == [first]

    Path("plan.json").write_text(json.dumps({"*.mlp.*": "fp16", "*": "bf16"}))
    assert list(qr.compare(**options).summary["frozen_bytes_per_param"]) == [2]
    assert read_records(Path("out/earlier/1")) == [first]

    Path("plan.json").unlink()
    merged = qr.load_report("out", "out/earlier/1").summary
    assert list(merged["backend"]) == ["plan.json", "plan.json#2"]
    page = Path("out/report.md").read_text()
    command = next(line for line in page.splitlines() if "qrotary-bench compare" in line)
    status = cli(*shlex.split(command.strip(" `"))[1:], "--timing-runs", 1, "--out", "out")[0]
    assert (
        status == 0 and not Path("out/earlier/2").exists() and len(read_records(Path("out"))) == 1
    )


@pytest.mark.parametrize(
    "words", ["compare", "compare --dry-run", "train", "train --dry-run", "estimate", "pick"]
)
def test_a_glob_that_matches_nothing_stops_a_command_before_any_work(words, cli, monkeypatch):
    monkeypatch.delattr(launcher, "start_worker")
    Path("plan.json").write_text('{"*.dwn_proj": "int8", "*": "fp16"}')
    flag = "--backend" if "train" in words else "--backends"
    status, _, err = cli(*words.split(), "--model", "tiny", flag, "plan.json")
    assert status == 2 and "plan.json" in err and "'*.dwn_proj'" in err
    assert [path.name for path in Path().iterdir()] == ["plan.json"]


@pytest.mark.parametrize("from_file", [True, False])
def test_what_pick_prints_for_a_map_works(from_file, cli):
    plan = {"lm_head": "bf16", "*": "fp16"}  # It fits only where the embeddings are quantized.
    Path("my plan.json").write_text(json.dumps(plan))
    backends = "my plan.json" if from_file else plan
    choice = qr.pick_backend("tiny", "8GB", backends=backends, engine="emulated", **SHAPE)
    assert choice.embeddings == "packed" and (choice.backend == "my plan.json") == from_file
    status, out, _ = cli(*shlex.split(choice.command)[1:], "--dry-run", "--json")
    assert status == 0 and ("my plan.json" if from_file else "bf16+fp16") in out
    hf_model(num_hidden_layers=8).save_pretrained("tiny")
    scope = {}
    exec(choice.python, scope)
    assert "bf16+fp16" in repr(scope["rotation"])


def test_the_digest_covers_a_plug_in_inside_a_map(plugins):
    spec = '{"*.up_proj": "example-int8", "*": "fp16"}'
    before = code_digests(RunSpec.parse(spec))
    with (plugins / "qrotary_example.py").open("a") as file:
        file.write("CHANGED = True\n")
    assert code_digests(RunSpec.parse(spec)) != before
