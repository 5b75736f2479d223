"""`--report-to`, with each tracker's own client writing to local files."""

import errno
import json
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from qrotary_bench.finetune import trackers
from qrotary_bench.finetune.trackers import TrackedRun, Trackers
from qrotary_bench.machine.devices import import_unavailable_reason

SECRET = "zebra-crossing"


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    variables = {"WANDB_MODE": "offline", "MLFLOW_ALLOW_FILE_STORE": "true"}
    variables["MLFLOW_TRACKING_URI"] = (tmp_path / "store").as_uri()
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in {**variables, **trackers._NO_TELEMETRY}.items():
        monkeypatch.setenv(name, value)
    yield
    import_unavailable_reason.cache_clear()
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def wandb_records(folder):
    """Read the records of an offline run: a header, and then blocks with a LevelDB log's frames."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("*.wandb")
    data, at, payload = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 2**15) and left < 7:
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        payload, at = payload + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or its last part.
            yield Record.FromString(payload)
            payload = b""


def test_each_tracker_gets_the_settings_and_the_steps_and_no_row(cli, command):
    mlflow, _ = pytest.importorskip("mlflow"), pytest.importorskip("wandb")
    rows = "".join(f"{SECRET} {n},{SECRET}\n" for n in range(60))
    Path("rows.csv").write_text(f"prompt,answer\n{rows}")
    command += ["--report-to", "TensorBoard,wandb", "--report-to", "mlflow", "--out", "out"]
    command += ["--seq-len", 48, "--resume", "--samples", 1]
    for steps in (3, 5):
        status, out, err = cli(*command, "--steps", steps)
        assert status == 0 and SECRET in out and "cannot log" not in err

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("qrotary-bench").experiment_id])
    assert (run.info.status, run.data.params["lr"]) == ("FINISHED", "[0.003]")
    assert (run.data.params["steps"], run.data.tags["steps"]) == ("3", "5")
    sessions = sorted(Path("out/logs/wandb").glob("offline-run-*"))
    records = [record for folder in sessions for record in wandb_records(folder)]
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    config = {item.key: item.value_json for record in records for item in record.config.update}
    assert config["steps"] == "5"
    history = pd.DataFrame(
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
    )
    events, steps = EventAccumulator("out/logs").Reload(), pd.read_csv("out/steps.csv")
    steps["tokens_per_s"] = steps["tokens"] / steps["seconds"]

    def logged(tag):
        yield [event.value for event in events.Scalars(tag)]
        yield list(history[tag].dropna())
        metrics = client.get_metric_history(run.info.run_id, tag)
        yield [metric.value for metric in sorted(metrics, key=lambda metric: metric.step)]

    for name in ("loss", "lr", "grad_norm", "tokens_per_s"):
        assert list(logged(f"train/{name}")) == [pytest.approx(list(steps[name]))] * 3
    assert all(len(peaks) == 5 and min(peaks) > 2**27 for peaks in logged("memory/peak_rss_bytes"))
    text = events.Tensors("settings")[-1].tensor_proto.string_val[0]
    assert json.loads(text) == json.loads(Path("out/run.json").read_bytes())["settings"]
    files = [p for folder in ("out/logs", "store") for p in Path(folder).rglob("*") if p.is_file()]
    assert not [file for file in files if SECRET.encode() in file.read_bytes()]
    assert not any(r.HasField("output_raw") or r.HasField("stats") for r in records)


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_tracker_matters_only_if_it_is_named(cli, command, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    import_unavailable_reason.cache_clear()
    command += ["--steps", 1, "--out", "out"]
    status, _, err = cli(*command, "--report-to", name)
    assert status == 2 and f"pip install {name}" in err and not Path("out").exists()
    assert cli(*command, "--report-to", f"{name},none")[0] == 2
    assert cli(*command, "--report-to", "none")[0] == 0 and not Path("out/logs").exists()


@pytest.mark.parametrize("method", ["__init__", "send", "end"])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_tracker_that_fails_or_hangs_costs_one_warning(tmp_path, monkeypatch, method, hangs):
    released = threading.Event()

    def broken(*arguments):
        released.wait(60 * hangs)
        raise ConnectionError("the server is gone")

    methods = {"id": "1", **dict.fromkeys(("__init__", "send", "end"), lambda *_: None)}
    monkeypatch.setitem(
        trackers._CLIENTS, "mlflow", type("Client", (), {**methods, method: broken})
    )
    monkeypatch.setattr(trackers, "_WAIT_SECONDS", 0.2)
    run, warnings = TrackedRun("name", tmp_path, {}, 0), []
    logs = Trackers(["mlflow", "tensorboard"], run, warnings.append)
    for step in range(3):
        logs.log(step, {"loss": step})
    logs.close(finished=True)
    released.set()
    assert len(warnings) == 1 and "mlflow" in warnings[0]
    assert [e.value for e in EventAccumulator(str(tmp_path)).Reload().Scalars("loss")] == [0, 1, 2]


def test_events_that_cannot_be_written_catch_up(tmp_path, monkeypatch):
    def full(path, mode):
        with open(path, "ab") as file:  # noqa: PTH123
            file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    logs = Trackers(["tensorboard"], TrackedRun("name", tmp_path, {}, 0), (warnings := []).append)
    for step in range(30):
        with monkeypatch.context() as patch:
            if 2 < step < 28:
                patch.setattr(Path, "open", full)
            logs.log(step, {"loss": step / 2})
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.value for event in events] == [n / 2 for n in range(30)] and len(warnings) == 1
