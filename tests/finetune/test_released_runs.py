"""Folders of `train` as release bbff008 wrote them. Never make them again.

Their model and rows are those of `format-1`.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from forked import command_line, ranks
from safetensors.torch import load_file

from qrotary_bench.finetune.fine_tune import FineTune
from qrotary_bench.migrations import is_old_card
from qrotary_bench.models.files import load_tree

OLDER, RELEASED = (Path(__file__).with_name(name) for name in ("format-1", "format-1-bbff008"))


@pytest.fixture(autouse=True)
def _copied(cli):
    shutil.copytree(OLDER / "base", "base")
    shutil.copy(OLDER / "rows.csv", ".")
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)


@pytest.fixture
def reopened(monkeypatch):
    """A folder that gets what a run holds once it has resumed, before its first step."""
    original, folder = FineTune.resume, Path("reopened")

    def resume(run, *arguments):
        original(run, *arguments)
        folder.mkdir()
        run._write(folder)

    monkeypatch.setattr(FineTune, "resume", resume)
    return folder


def merged(folder, pattern, read):
    return {name: value for path in folder.glob(pattern) for name, value in read(path).items()}


def assert_whole(reopened, stored):
    for pattern, read in (("masters*", load_file), ("optimizer*", load_tree)):
        now, then = (merged(folder, pattern, read) for folder in (reopened, stored))
        assert then
        torch.testing.assert_close(now, then, atol=0, rtol=0)
    now, then = (load_tree(each / "rank-0.safetensors")["rotation"] for each in (reopened, stored))
    place = ("active", "waiting", "laps", "visits", "steps") if then["active"] else ()
    for key in ("schedule", *place):
        assert now[key] == then[key]
    return now, then


def assert_went_on(out, stored, steps):
    before, table = json.loads((stored / "progress.json").read_text()), f"{out}/steps.csv"
    losses = list(pd.read_csv(table)["loss"])
    assert len(losses) == steps
    assert losses[: len(before["steps"])] == pytest.approx([s["loss"] for s in before["steps"]])
    metrics = json.loads(Path(out, "run.json").read_text())["metrics"]
    slack = 1e-3 * (out == "sharded-fp8")  # It has no master weights, so that is measured again.
    assert metrics["initial_loss"] == pytest.approx(before["initial_loss"], abs=slack)
    assert metrics["export_loss"] < metrics["initial_loss"]


def test_a_finished_run_with_adapters_and_a_map_is_exported_again_and_made_longer(cli):
    command = ["train", "--config", "adapters.toml", "--resume"]
    status, out, err = cli(*command)
    assert status == 0 and "step-" not in err and "4.1640" in out and "4.1282" in out
    card, old = Path("adapters/model/README.md"), RELEASED / "adapters/model/README.md"
    assert not is_old_card(old.read_bytes() + b"My own words.\n")
    assert cli(*command, "--samples", 2)[0] == 0
    assert "10+10" in Path("adapters/samples.md").read_text() and "10+10" not in card.read_text()
    assert Path("adapters/earlier/model-card.md").read_bytes() == old.read_bytes()
    shutil.rmtree("adapters/model")
    assert cli(*command)[0] == 0
    for name in ("model/model.safetensors", "adapter/adapter_model.safetensors"):
        now, then = (load_file(Path(root, "adapters", name)) for root in (".", RELEASED))
        torch.testing.assert_close(now, then)


@pytest.mark.parametrize(
    ("name", "step", "options"),
    [
        ("adapters", 6, "--steps 8"),
        ("fp8", 4, "--steps 8"),
        ("sharded", 4, "--steps 8 --batch-size 4"),
        ("sharded-fp8", 4, "--steps 8 --batch-size 4"),
    ],
)
def test_one_process_opens_a_checkpoint_whole_and_goes_on(cli, reopened, name, step, options):
    status, _, err = cli("train", "--config", f"{name}.toml", "--resume", *options.split())
    assert status == 0, err
    stored = RELEASED / name / f"checkpoints/step-{step:06d}"
    now, then = assert_whole(reopened, stored)
    delayed = {weight: s["windows"] for weight, s in then["weights"].items() if "windows" in s}
    assert len(delayed) == 14 * (name == "fp8")
    for weight, windows in delayed.items():  # Any after the first two are an active layer's.
        kept = now["weights"][weight]["windows"]
        torch.testing.assert_close(kept[:2], windows[:2], atol=0, rtol=0)
    assert_went_on(name, stored, 8)


def test_a_run_keeps_its_length_method_and_clipping_where_the_defaults_have_changed(cli):
    lines = Path("fp8.toml").read_text().splitlines()
    Path("fp8.toml").write_text("\n".join(line for line in lines if "seq-len" not in line))
    assert cli("train", "--config", "fp8.toml", "--resume")[0] == 0
    now = json.loads(Path("fp8/run.json").read_text())
    then = json.loads((RELEASED / "fp8/checkpoints/step-000004/checkpoint.json").read_text())
    assert [now["settings"][name] for name in ("seq_len", "adapter_rank", "clip")] == [16, 0, 0]
    assert now["data"]["digest"] == then["data"]["digest"]


def test_and_so_does_a_comparison(cli, forked_workers):
    shutil.copytree(OLDER.parents[1] / "reports/format-1-bbff008/runs", "out/runs")
    (then,) = (json.loads(path.read_text()) for path in Path("out/runs").glob("*-dense-*"))
    words = "compare --model base --data rows.csv --device cpu --steps 4 --lr 1e-2 --out out"
    status, _, err = cli(*words.split(), "--backends", "dense", "--timing-runs", 1)
    assert status == 0, err
    (now,) = (json.loads(path.read_text()) for path in Path("out/runs").glob("*-dense-*"))
    assert now["code"] != then["code"] and now["data"]["digest"] == then["data"]["digest"]
    assert now["metrics"]["export_loss"] == pytest.approx(then["metrics"]["export_loss"], rel=1e-4)


def test_a_run_goes_on_in_its_own_dtype_where_the_default_is_now_fp16(cli, monkeypatch):
    monkeypatch.setattr("qrotary_bench.machine.devices._default_dtype", lambda device: "fp16")
    command = ["train", "--config", "fp8.toml", "--resume"]
    assert "compute_dtype (fp32 and fp16)" in cli(*command, "--compute-dtype", "fp16")[2]
    for out, dtype in (("fp8", "fp32"), ("new", "fp16")):
        assert cli(*command, "--out", out)[0] == 0
        assert json.loads(Path(out, "run.json").read_text())["settings"]["compute_dtype"] == dtype
        assert ("loss_scale" in pd.read_csv(f"{out}/steps.csv")) == (dtype == "fp16")


@pytest.mark.parametrize(
    ("name", "count", "loss"), [("sharded-fp8", 2, 4.0603), ("sharded", 4, None)]
)
def test_ranks_go_on_from_a_sharded_checkpoint(name, count, loss):
    """With as many ranks as then, dropout draws the same, and the run ends as it did."""
    run = (command_line, "train", "--config", f"{name}.toml", "--resume", "--shard")
    for status, log in ranks(*[[(*run, "--batch-size", 4 // count)]] * count):
        assert status == 0, log
    assert_went_on(name, RELEASED / name / "checkpoints/step-000004", 6)
    ended = json.loads(Path(name, "run.json").read_text())["metrics"]["export_loss"]
    assert loss is None or ended == pytest.approx(loss, abs=5e-4)
