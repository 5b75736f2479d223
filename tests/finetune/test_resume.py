"""However a run is cut off, it goes on to the same weights, bit for bit."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from forked import command_line, fill_the_disk_after_a_checkpoint, outcome, signal_at, started
from safetensors.torch import load_file
from support import wait_for

RECIPE = ["--warmup-steps", "2", "--schedule", "cosine", "--clip", "0.5", "--weight-decay", "0.1"]
BACKWARD = "torch:Tensor.backward"
# Where a process may be when it is killed, and how many such calls may come first.
MOMENTS = [
    (BACKWARD, 8),
    ("qrotary_bench.rotary.weights.weight:RotaryWeight.prepare", 20),
    ("qrotary_bench.finetune.checkpoints.save_tensors", 3),
    ("qrotary_bench.finetune.checkpoints.atomic_rename", 3),
    ("qrotary_bench.finetune.checkpoints:RunFolder.discard", 3),
]


def weights(out):
    return Path(out, "model/model.safetensors").read_bytes()


def ended(words, *first):
    return outcome(started(*[first] * bool(first), (command_line, *words)))


def test_killed_at_random_moments(command):
    command = [*command, *RECIPE, "--steps", 60, "--save-every", 2, "--resume"]
    command += ["--backend", "msamp-fp8:scaling=delayed", "--master-dir", "masters"]
    assert ended([*command, "--out", "whole"])[0] == 0
    draw, cut = random.Random(0), [*command, "--out", "cut"]
    for target, most in MOMENTS:
        assert ended(cut, signal_at, target, draw.randint(2, most), signal.SIGKILL)[0] == -9
    for _ in range(3):  # And from outside, wherever it happens to be.
        before, process = set(Path("cut/checkpoints").iterdir()), started((command_line, *cut))
        wait_for(lambda before=before: set(Path("cut/checkpoints").iterdir()) - before)
        time.sleep(draw.uniform(0, 0.05))
        process.kill()
        process.join()
    exporting = "qrotary_bench.finetune.results.write_results"
    assert ended(cut, signal_at, exporting, 1, signal.SIGKILL)[0] == -9
    status, log = ended(cut)
    assert status == 0 and "step-000060" in log
    assert weights("cut") == weights("whole")
    steps = [pd.read_csv(f"{out}/steps.csv").drop(columns="seconds") for out in ("cut", "whole")]
    pd.testing.assert_frame_equal(*steps)
    assert not list(Path("masters").iterdir()) and not list(Path("cut").glob(".*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_first(command, number):
    command = [*command, "--out", "out"]
    status, log = ended(command, signal_at, BACKWARD, 5, number)
    assert status == 130 and "out/checkpoints/step-000005" in log and "--resume" in log
    if number == signal.SIGTERM:  # They all leave the same checkpoint.
        assert ended([*command, "--resume"])[0] == ended([*command, "--out", "whole"])[0] == 0
        assert weights("out") == weights("whole")


def test_a_full_disk_leaves_the_last_checkpoint(command):
    command = [*command, "--save-every", 4, "--keep", 1, "--out", "out", "--resume"]
    status, log = ended(command, fill_the_disk_after_a_checkpoint)
    assert status == 1 and "Traceback" not in log
    assert "step-000008: File too large" in log and "from out/checkpoints/step-000004" in log
    assert ended(command)[0] == ended([*command, "--out", "whole"])[0] == 0
    assert weights("out") == weights("whole")


def test_a_second_process_is_refused(cli, command):
    command = [*command, "--out", "out", "--resume", "--save-every", 1]
    first = started((signal_at, BACKWARD, 3, signal.SIGSTOP), (command_line, *command))
    try:
        wait_for(Path("out/checkpoints/step-000002").exists)
        status, _, err = cli(*command)
        assert status == 2 and "process" in err and "--out" in err
    finally:
        with contextlib.suppress(ProcessLookupError):  # It may end between two signals.
            wait_for(
                lambda: (
                    os.kill(first.pid, signal.SIGCONT) or first.join(0.2) or not first.is_alive()
                )
            )
    first.join(30)
    assert first.exitcode == 0


def back_to(step, out="out"):
    """As if the run had been killed after that checkpoint."""
    shutil.rmtree(f"{out}/model")
    for path in Path(out, "checkpoints").iterdir():
        if int(path.name[5:]) > step:
            shutil.rmtree(path)


@pytest.mark.filterwarnings("error:.*no calibration data")
@pytest.mark.parametrize(
    "options",
    [
        "--backend dense --embeddings rotate --grad-accum 2 --checkpointing",
        "--backend gptq-int4 --order random --active-blocks 2 --churn 0.5",
        "--backend bnb-nf4 --master none --embeddings packed",
        "--backend te-fp8:scaling=delayed --active-precision fp8 --optimizer adamw-fp8",
        "--backend int8 --optimizer adamw-8bit --embeddings rotate --master host",
    ],
)
def test_every_kind_of_state_is_kept(cli, command, options):
    command = [*command, *RECIPE, *options.split(), "--out", "out", "--steps", 14]
    assert cli(*command, "--save-every", 1, "--keep", 99)[0] == 0
    whole = weights("out")
    for step in (10, 6):  # Within an active period, and at a rotation.
        back_to(step)
        status, _, err = cli(*command, "--resume", "--keep", 99)
        assert status == 0 and f"step-{step:06d}" in err and weights("out") == whole


def test_damage_changed_settings_and_a_finished_run(cli, command):
    command = [*command, "--steps", 9, "--save-every", 3, "--keep", 3, "--out", "out"]
    assert cli(*command)[0] == 0
    whole = weights("out")
    status, _, err = cli(*command)
    assert status == 2 and "--resume" in err
    status, out, err = cli(*command, "--resume")
    assert status == 0 and "step-" not in err and "out/model" in out

    record = Path("out/run.json").read_text()
    Path("out/run.json").write_text(record.replace('"format_version": 2', '"format_version": 3'))
    assert re.search(r"run\.json.*version 3", cli(*command, "--resume")[2])

    back_to(9)
    status, _, err = cli(*command, "--resume", "--batch-size", 3, "--backend", "fp16", "--seed", 1)
    assert status == 2
    assert (
        "batch_size (2 and 3)" in err
        and "backend (bnb-blockwise and fp16)" in err
        and "seeds" in err
    )
    Path("other.csv").write_text(Path("rows.csv").read_text().replace("#", "*"))
    assert "--accept-changed-data" in cli(*command, "--resume", "--data", "other.csv")[2]

    config = json.loads(Path("base/config.json").read_text())
    Path("other.json").write_text(json.dumps({**config, "rms_norm_eps": 0.1}))
    assert "config" in cli(*command, "--resume", "--model", "other.json")[2]

    newest, middle, oldest = (Path(f"out/checkpoints/step-00000{n}") for n in (9, 6, 3))
    masters = newest / "masters-00001.safetensors"
    masters.write_bytes(masters.read_bytes()[:-1] + b"!")
    (middle / "checkpoint.json").write_text("{")
    Path("rows.csv").rename("moved.csv")
    command += ["--resume", "--data", "moved.csv"]
    status, _, err = cli(*command)
    assert (status, weights("out")) == (0, whole)
    assert re.findall(r"step-\d+", err) == [path.name for path in (newest, middle, oldest)]

    back_to(3)
    manifest = json.loads((oldest / "checkpoint.json").read_text())
    (oldest / "checkpoint.json").write_text(json.dumps({**manifest, "format_version": 3}))
    assert "version 3" in cli(*command)[2]
    (oldest / "checkpoint.json").unlink()
    status, _, err = cli(*command)
    assert status == 2 and "out/checkpoints " in err and oldest.exists()


def test_format_1_resumes_to_the_weights_that_it_led_to(cli):
    shutil.copytree(Path(__file__).with_name("format-1"), ".", dirs_exist_ok=True)
    command = ["train", "--config", "train.toml", "--resume"]
    assert re.search("4.1640.*4.0882", cli(*command)[1])
    Path("out/model").rename("then")
    status, _, err = cli(*command)
    assert status == 0 and "step-000004" in err
    now, then = (load_file(f"{folder}/model.safetensors") for folder in ("out/model", "then"))
    torch.testing.assert_close(now, then, atol=1e-3, rtol=0)  # Another CPU may round otherwise.
