"""Logging a fine-tune to TensorBoard, Weights & Biases or MLflow.

A tracker gets the run's settings and numbers, and nothing else. Its failure costs only its own log.
"""

import contextlib
import io
import json
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.machine.devices import import_unavailable_reason

Warn = Callable[[str], None]

_PROJECT = "qrotary-bench"
_WAIT_SECONDS = 60.0  # For a client to start, and to send what is left at the end.
# Without these, the clients would also report to their makers.
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class TrackedRun(NamedTuple):
    name: str
    folder: Path  # The run's `logs`.
    settings: Mapping[str, Any]
    steps_done: int  # By earlier processes.


class Point(NamedTuple):
    step: int
    values: Mapping[str, float]
    time: float


class _Log(Protocol):
    def add(self, point: Point) -> None: ...
    def close(self, finished: bool) -> None: ...


def check_installed(names: Sequence[str]) -> None:
    """Refuse a tracker whose client cannot be imported."""
    for name in filter(_CLIENTS.__contains__, names):
        for variable, value in _NO_TELEMETRY.items():
            os.environ.setdefault(variable, value)
        if reason := import_unavailable_reason(name):
            raise InputError(f"--report-to {name} needs that package. {reason}")


class Trackers:
    """Logs to each of the named trackers. `warn` is told of the first failure of each."""

    def __init__(self, names: Sequence[str], run: TrackedRun, warn: Warn) -> None:
        self._logs: list[_Log] = [
            _Background(name, run, warn) if name in _CLIENTS else EventLog(run, warn)
            for name in dict.fromkeys(names)
            if name != "none"
        ]

    def log(self, step: int, values: Mapping[str, float | None]) -> None:
        point = Point(step, {k: v for k, v in values.items() if v is not None}, time.time())
        for log in self._logs:
            log.add(point)

    def close(self, finished: bool) -> None:
        for log in self._logs:
            log.close(finished)


class EventLog:
    """Writes TensorBoard's events, hiding the steps that a killed run logged after its checkpoint.

    A full disk costs only the events. `SummaryWriter` would raise or block after a failed write.
    """

    def __init__(self, run: TrackedRun, warn: Warn) -> None:
        self._path = run.folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self._warn, self._has_failed = warn, False
        self._pending, self._written = io.BytesIO(), 0
        first = run.steps_done + 1 if run.steps_done else 0
        self._add(Event(file_version="brain.Event:2"))
        self._add(Event(step=first, session_log=SessionLog(status=SessionLog.START)))
        lines = json.dumps(run.settings, indent=1).splitlines()
        code = "\n".join(f"    {line}" for line in lines)  # TensorBoard renders Markdown.
        self._add(Event(step=first, summary=text_pb("settings", code)))

    def add(self, point: Point) -> None:
        values = [Summary.Value(tag=tag, simple_value=v) for tag, v in point.values.items()]
        self._add(Event(step=point.step, summary=Summary(value=values)))
        self._flush()

    def close(self, finished: bool) -> None:
        self._flush()

    def _flush(self) -> None:
        """Write the pending events. If that fails, the next call retries over any partial write."""
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("r+b" if self._written else "wb") as file:
                file.seek(self._written)
                file.write(self._pending.getvalue())
        except OSError as error:
            with contextlib.suppress(OSError):
                os.truncate(self._path, self._written)
            if not self._has_failed:
                self._warn(f"Warning: cannot log to {self._path.parent}: {error.strerror}.")
            self._has_failed = True
        else:
            self._pending, self._written = io.BytesIO(), self._written + self._pending.tell()

    def _add(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(self._pending).write(event.SerializeToString())


class _Wandb:
    def __init__(self, run: TrackedRun, earlier_id: str | None) -> None:
        import wandb

        # By default it uploads the terminal's output, which quotes rows, and the user's code. Its
        # monitor of the machine may also ask a cloud's metadata address.
        private = wandb.Settings(
            console="off",
            host="unnamed",
            disable_code=True,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            finish_timeout=_WAIT_SECONDS,
        )
        self.id = earlier_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            id=self.id,
            resume="allow" if earlier_id else None,
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", run.name),
            dir=os.environ.get("WANDB_DIR", run.folder),
            settings=private,
        )
        self._run.config.update(dict(run.settings), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # Its own steps cannot be repeated.

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            self._run.log({"step": point.step, **point.values})

    def end(self, finished: bool) -> None:
        self._run.finish(exit_code=int(not finished))


class _Mlflow:
    def __init__(self, run: TrackedRun, earlier_id: str | None) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag
        from mlflow.exceptions import MlflowException

        self._client, stored = MlflowClient(), None
        with contextlib.suppress(MlflowException):  # The store may be another one now.
            stored = self._client.get_run(earlier_id) if earlier_id else None
        if stored is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            found = self._client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else self._client.create_experiment(name)
            stored = self._client.create_run(experiment, run_name=run.name)
        self.id, known = stored.info.run_id, stored.data.params
        self._client.update_run(self.id, status="RUNNING")
        values = {key: str(value) for key, value in run.settings.items()}
        # A parameter cannot change, so what does on resuming, such as the steps, becomes a tag.
        params = [Param(key, value) for key, value in values.items() if key not in known]
        tags = [
            RunTag(key, value) for key, value in values.items() if known.get(key, value) != value
        ]
        self._client.log_batch(self.id, params=params, tags=tags)

    def send(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, int(point.time * 1000), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self.id, metrics)

    def end(self, finished: bool) -> None:
        self._client.set_terminated(self.id, "FINISHED" if finished else "KILLED")


_CLIENTS = {"wandb": _Wandb, "mlflow": _Mlflow}


class _Background:
    """Runs a tracker's client in a thread, because one may wait for its server for minutes."""

    def __init__(self, name: str, run: TrackedRun, warn: Warn) -> None:
        self._name, self._warn, self._has_failed = name, warn, False
        self._queue: queue.SimpleQueue[Point | bool] = queue.SimpleQueue()  # A bool ends it.
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._work, args=(run,), daemon=True)
        self._thread.start()
        self._started.wait(_WAIT_SECONDS)  # It may ask the user to log in.

    def add(self, point: Point) -> None:
        if self._thread.is_alive():
            self._queue.put(point)

    def close(self, finished: bool) -> None:
        self._queue.put(finished)
        self._thread.join(_WAIT_SECONDS)
        if self._thread.is_alive():
            self._fail(f"it did not answer within {_WAIT_SECONDS:g} s")

    def _work(self, run: TrackedRun) -> None:
        client = self._attempt(self._start, run)
        self._started.set()
        while client:
            items = [self._queue.get()]
            items += [self._queue.get() for _ in range(self._queue.qsize())]
            if points := [item for item in items if isinstance(item, Point)]:
                self._attempt(client.send, points)
            if isinstance(items[-1], bool):
                return self._attempt(client.end, items[-1])

    def _start(self, run: TrackedRun) -> Any:
        """Start the client. A resumed run continues its entry in the tracker."""
        run.folder.mkdir(exist_ok=True)
        file = run.folder / f"{self._name}-run-id.txt"
        earlier_id = file.read_text().strip() if run.steps_done and file.exists() else None
        client: Any = _CLIENTS[self._name](run, earlier_id)
        self._attempt(file.write_text, client.id)
        return client

    def _attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return work(*arguments)
        except (Exception, SystemExit) as error:
            self._fail(one_line(error))

    def _fail(self, cause: str) -> None:
        if not self._has_failed:
            self._warn(f"Warning: cannot log to {self._name} ({cause}). The run is not affected.")
        self._has_failed = True
