"""`train --compute-dtype fp16`, with an overflow put in."""

import json
import math
import re
import signal
from pathlib import Path

import pandas as pd
import pytest
from forked import command_line, outcome, overflow_at, ranks, signal_at, started

BACKWARD = "torch:Tensor.backward"


@pytest.mark.parametrize("stop", [3, 5])  # Just after the skipped step, and a period later.
def test_a_skipped_step_is_shown_and_the_run_resumes_bit_for_bit(command, stop):
    command = [*command, "--compute-dtype", "float16", "--steps", 10, "--clip", 0.5, "--resume"]
    whole, cut = ((command_line, *command, "--out", out) for out in ("whole", "cut"))
    assert outcome(started((overflow_at, 3), whole))[0] == 0
    status, log = outcome(
        started((overflow_at, 3), (signal_at, BACKWARD, stop, signal.SIGINT), cut)
    )
    assert status == 130 and f"step-{stop:06d}" in log
    assert outcome(started(cut))[0] == 0

    assert len({Path(o, "model/model.safetensors").read_bytes() for o in ("whole", "cut")}) == 1
    steps, resumed = (
        pd.read_csv(f"{o}/steps.csv").drop(columns="seconds") for o in ("whole", "cut")
    )
    pd.testing.assert_frame_equal(steps, resumed)
    assert list(steps["step"][steps["skipped"]]) == [3]
    assert list(steps["loss_scale"] / steps["loss_scale"][0]) == [1] * 3 + [0.5] * 7
    assert list(steps.groupby("active", sort=False).size()) == [4, 3, 3]
    record = json.loads(Path("cut/run.json").read_text())
    assert record["metrics"]["skipped_steps"] == 1
    assert any(re.search(r"\b1\b.*\b10\b.*fp16", note) for note in record["notes"])


def test_an_overflow_on_one_rank_is_skipped_by_all(command):
    call = (command_line, *command, "--compute-dtype", "fp16", "--steps", 5, "--out", "out")
    assert [status for status, _ in ranks([call], [(overflow_at, 2), call])] == [0, 0]
    assert list(pd.read_csv("out/steps.csv")["skipped"]) == [False, True, False, False, False]
    assert math.isfinite(pd.read_csv("out/summary.csv")["export_loss"][0])
