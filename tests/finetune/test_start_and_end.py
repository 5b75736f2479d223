"""What `train` starts from, why it cannot start, and what a finished run can still be told."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from runs import run_maker
from safetensors.torch import load_file
from support import hf_model

import qrotary_bench as qr
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.scheduling import with_stored_format_defaults
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.reports.records import read_records, with_distinct_labels


@pytest.fixture
def model(command):
    model = hf_model(vocab_size=257, initializer_range=0.3).eval()
    model.save_pretrained("base")
    return model


def record(out="out"):
    return json.loads(Path(out, "run.json").read_text())


def test_the_first_loss_is_that_of_the_weights_beside_the_config(cli, command, model):
    command += ["--backend", "mxfp4", "--master", "none", "--steps", 1, "--out", "out"]
    status, out, err = cli(*command)
    total = count = 0
    for row in map(json.loads, Path("out/heldout.jsonl").read_text().splitlines()):
        terms = sum(label != -100 for label in row["labels"][1:])
        total += terms * model(**{k: torch.tensor([v]) for k, v in row.items()}).loss.item()
        count += terms
    assert status == 0 and "random" not in out + err
    assert record()["metrics"]["initial_loss"] == pytest.approx(total / count, rel=1e-5)


def test_random_weights_are_announced_and_a_run_that_began_with_them_goes_on(cli, command):
    command += ["--backend", "dense", "--out", "out", "--resume", "--steps"]
    assert "random" in cli(*command, 1)[2]
    hf_model(vocab_size=257).save_pretrained("tiny")
    shutil.copy("tiny/model.safetensors", "base")
    assert cli(*command, 2)[0] == 0 and not record()["model"]["pretrained"]
    assert ModelChoice.find("tiny").folder == Path("tiny")
    with pytest.raises(qr.InputError, match=r"model\.safetensors"):
        ModelChoice.find(shutil.copy("tiny/config.json", "tiny/other.json"))


def spoil(model, cause):
    """The last cause lies in the embedding of `#`, which only the training rows have."""
    mlp = model.model.layers[0].mlp
    if cause == "fp16":
        mlp.up_proj.weight.data *= 3000
        mlp.gate_proj.weight.data *= 3000
    elif cause == "norm":
        model.model.norm.weight.data[0] = torch.nan
    else:
        model.model.embed_tokens.weight.data[ord("#") - ord("!")] = torch.inf
    model.save_pretrained("base")


@pytest.mark.parametrize("cause", ["fp16", "norm", "embed_tokens"])
def test_a_loss_that_is_not_finite_at_the_start_has_its_cause(cli, command, model, cause):
    spoil(model, cause)
    Path("held.csv").write_text("prompt,answer\na,b\n")
    command += ["--backend", "dense", "--compute-dtype", "fp16", "--eval-data", "held.csv"]
    status, _, err = cli(*command, "--steps", 2, "--out", "out")
    message = err.splitlines()[-1]
    assert status == 2 and cause in message and ("fp16" in message) == (cause == "fp16")
    assert "--lr" not in message and "rate" not in message


def test_and_so_it_has_in_compare(model, tmp_path, monkeypatch):
    spoil(model, "fp16")
    start = run_maker(tmp_path, "cpu", "base")
    with pytest.raises(qr.InputError, match="fp16"):
        start(compute_dtype="fp16").measure()
    run = start("bf16")
    next(w for w in run.training.method.rotary.weights.values() if w.frozen).packed[0][0].fill_(
        torch.nan
    )
    with pytest.raises(qr.InputError, match="backend"):
        run.measure()


def test_a_finished_run_is_exported_and_pruned_as_it_was_last_told(cli, command):
    def state(*flags):
        assert cli(*command, "--backend", "dense", "--out", "out", "--resume", *flags)[0] == 0
        (dtype,) = {t.dtype for t in load_file("out/model/model.safetensors").values()}
        return dtype, len(list(Path("out/checkpoints").iterdir()))

    assert state("--steps", 3, "--save-every", 1, "--keep", 4) == (torch.float32, 3)
    assert state("--steps", 3, "--export-dtype", "bf16") == (torch.bfloat16, 3)
    assert state("--steps", 4) == state("--steps", 4) == (torch.bfloat16, 4)
    assert state("--steps", 4, "--keep", 1) == (torch.bfloat16, 1)


def test_a_run_that_was_stored_under_plain_mxfp8_keeps_floor(cli, command):
    form = '{{"*.up_proj": "fp16", "*": "{}"}}'
    plain, floor = form.format("mxfp8"), form.format("mxfp8:scale_rule=floor")
    command += ["--resume", "--backend"]
    assert cli(*command, floor, "--steps", 1, "--out", "out")[0] == 0
    for path in (Path("out/run.json"), Path("out/checkpoints/step-000001/checkpoint.json")):
        stored = json.loads(path.read_text().replace(":scale_rule=floor", ""))
        del stored["format_defaults"]
        path.write_text(json.dumps(stored))
    for out, spec in (("out", plain), ("out", plain), ("whole", floor)):
        assert cli(*command, spec, "--steps", 2, "--out", out)[0] == 0
    assert record()["metrics"]["export_loss"] == record("whole")["metrics"]["export_loss"]


def test_such_a_row_of_a_comparison_stays_apart_from_a_new_one(tmp_path):
    source = next((Path(__file__).parents[1] / "reports/format-1-bbff008/runs").iterdir())
    old = {**json.loads(source.read_text()), "label": "mxfp8", "spec": "mxfp8"}
    (tmp_path / "runs").mkdir()
    for name, content in (("1", old), ("2", {**old, "format_defaults": 2})):
        (tmp_path / f"runs/{name}.json").write_text(json.dumps(content))
    rows = {r.label: r.spec for r in with_distinct_labels(read_records(tmp_path))}
    assert [qr.get_backend(spec).scale_rule for spec in rows.values()] == ["floor", "rceil"]
    begun = with_stored_format_defaults(RunSpec.parse("mxfp8"), read_records(tmp_path)[:1])
    assert qr.get_backend(str(begun)).scale_rule == "floor"
