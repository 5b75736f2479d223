"""What `compare` and `train` print: `--dry-run`, `--json`, `--quiet`, and the time left."""

import json
import time
from pathlib import Path

import pandas as pd
import pytest

from qrotary_bench.cli.common import ProgressBar

pytestmark = pytest.mark.usefixtures("forked_workers")
QUICK = ["--model", "tiny", "--steps", 4, "--seq-len", 16, "--device", "cpu", "--out", "out"]


def test_a_dry_run_lists_the_runs_and_json_then_gives_their_results(cli, monkeypatch):
    command = ["compare", *QUICK, "--backends", "fp16", "--baselines", "full", "--timing-runs", 1]
    with monkeypatch.context() as patch:
        patch.delattr("qrotary_bench.bench.launcher.start_worker")
        status, out, _ = cli(*command, "--dry-run", "--seeds", "0,1", "--lr", "1e-4,1e-3")
        assert status == 0 and (out.count("fp16"), out.count("best")) == (3, 3)
        runs = json.loads(cli(*command, "--dry-run", "--json")[1])["runs"]
    assert not list(Path().iterdir())

    with monkeypatch.context() as patch:
        patch.setenv("FORCE_COLOR", "1")  # The bar, as on a terminal.
        status, out, err = cli(*command, "--json", "--order", "random", "--tolerance", 0.5)
    result, table = json.loads(out), pd.read_csv("out/summary.csv")
    assert status == 0 and "\x1b[" in err and "random" in result["verdict"]
    assert [list(row) for row in result["summary"]] == [list(table)] * 3
    assert [row["export_loss"] for row in result["summary"]] == pytest.approx(table["export_loss"])
    for run, row, error in zip(runs, result["summary"], (0.05, 0.05, 0.3), strict=True):
        assert run["peak_device_bytes"] == pytest.approx(row["peak_device_bytes"], rel=error)
    assert list(table["detail"].str.contains("--order", na=False)) == [0, 0, 1]

    status, out, _ = cli("report", "out")
    assert "--tolerance 0.5" in Path("out/report.md").read_text()
    assert max(map(len, out.partition("\n\n")[0].splitlines())) <= 80


def test_train_takes_dry_run_json_and_quiet(cli, monkeypatch):
    command = ["train", *QUICK, "--backend", "fp16", "--samples", 0, "--json"]
    (run,) = json.loads(cli(*command, "--dry-run", "--quiet")[1])["runs"]
    assert (run["backend"], run["steps"]) == ("fp16", 4) and not list(Path().iterdir())
    monkeypatch.setenv("FORCE_COLOR", "1")
    status, out, _ = cli(*command)
    result, stored = json.loads(out), json.loads(Path("out/run.json").read_text())
    assert status == 0 and (Path(result["model"]) / "config.json").is_file()
    assert result["summary"][0]["export_loss"] == stored["metrics"]["export_loss"]


@pytest.mark.parametrize(("quiet", "line"), [(False, "[75%, about 2 min left] b\n"), (True, "")])
def test_the_time_left_leaves_out_a_resumed_runs_past(capsys, monkeypatch, quiet, line):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with ProgressBar(quiet) as bar:
        bar.progress(50, 100, "a")
        now[0] = 120.0
        bar.progress(75, 100, "b")
    assert capsys.readouterr() == ("", line)
