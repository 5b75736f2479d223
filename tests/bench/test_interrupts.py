"""What an interrupted comparison keeps, with real workers and a real SIGINT."""

import json
import os
import re
import signal
import time
from signal import signal as set_handler  # The `cli` fixture replaces it in its module.

import pytest

import qrotary_bench as qr
from qrotary_bench.cli.common import ProgressBar
from qrotary_bench.reports.records import read_records, record_paths

pytestmark = pytest.mark.usefixtures("forked_workers")
COMMAND = ["compare", "--model", "tiny", "--steps", 4, "--seq-len", 16, "--eval-sequences", 3]
COMMAND += ["--backends", "msamp-fp8:scaling=delayed", "--device", "cpu", "--timing-runs", 1]
FP8 = COMMAND[-5]
SAME = ["export_loss", "eval_loss", "loss_delta_low", "kl", "gradient_error", "peak_device_bytes"]


@pytest.fixture
def compare(cli, monkeypatch):
    """Run the command, interrupting it at each of the `phases`. Also return all that it showed."""
    previous = set_handler(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.

    def run(out, *phases, more=()):
        seen, left = [], list(phases)

        def progress(bar, done, total, description):
            seen.append(description)
            if left and description.startswith(left[0]) and (left[0] in EARLY or trained(seen)):
                left.pop(0)
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.3)  # The main thread acts before this worker goes on.

        monkeypatch.setattr(ProgressBar, "progress", progress)
        status, _, err = cli(*COMMAND, *more, "--out", out)
        return status, err, seen

    yield run
    set_handler(signal.SIGINT, previous)


EARLY = ("dense: loading", "dense: step 2")


def trained(seen):
    return {line.partition(": step")[0] for line in seen if ": step " in line}


def states(folder):
    return [(record.status, record.phases) for record in read_records(folder)]


def test_each_finished_phase_is_kept_and_the_figures_are_those_of_one_go(compare, tmp_path):
    assert compare("whole")[0] == 0
    status, err, _ = compare("parts", "dense: loading")
    assert status == 130 and "nothing was kept" in err and not states(tmp_path / "parts")

    status, err, _ = compare("parts", "dense: step 2")
    assert status == 130 and f"from step 1: dense, {FP8}." in err
    assert states(tmp_path / "parts") == [("interrupted", ["quantization"])] * 2

    status, err, seen = compare("parts", "dense: evaluating")
    assert status == 130 and trained(seen) == {"dense", FP8} and f"measure: dense, {FP8}." in err
    assert not any("gradient error" in line or "memory" in line for line in seen)
    assert states(tmp_path / "parts") == [("interrupted", ["quantization", "training"])] * 2
    assert set(qr.load_report("parts").summary["status"]) == {"interrupted"}

    status, _, seen = compare("parts")
    assert status == 0 and not trained(seen) and states(tmp_path / "parts") == [("ok", [])] * 2
    whole, parts = (qr.load_report(name) for name in ("whole", "parts"))
    assert whole.summary[SAME].equals(parts.summary[SAME]) and whole.layers.equals(parts.layers)
    assert list(whole.steps["loss"]) == list(parts.steps["loss"])
    first, second = read_records(tmp_path / "parts")
    assert first.turns == second.turns is not None and parts.summary["speed_ratio"].notna().all()


def test_a_run_that_is_alone_keeps_its_training_too(compare, tmp_path):
    status, err, _ = compare("out", f"{FP8}: measuring memory", more=["--no-turns"])
    assert status == 130 and "Finished: dense." in err
    status, _, seen = compare("out", more=["--no-turns"])
    assert status == 0 and not trained(seen)
    assert not any(line.startswith("dense") or "evaluating" in line for line in seen)


def test_a_second_interrupt_does_not_wait_and_says_what_was_lost(compare, tmp_path):
    status, err, _ = compare("out", "dense: evaluating", "dense: evaluating")
    assert status == 130 and re.search(f"from step 1: (dense, )?{FP8}", err)
    assert states(tmp_path / "out")[1] == ("interrupted", ["quantization"])


def test_a_reference_that_lost_its_extra_sequences_still_finishes(compare, tmp_path):
    compare("out", "dense: evaluating")
    record = json.loads((path := record_paths(tmp_path / "out")[0]).read_text())
    del record["heldout"]["extra_tokens"], record["heldout"]["extra_loss_sums"]  # As a kill would.
    path.write_text(json.dumps(record))
    status, _, seen = compare("out")
    assert status == 0 and "dense" not in trained(seen)
