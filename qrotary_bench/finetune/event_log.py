"""A run's scalars for TensorBoard, written so that a full disk costs only the scalars."""

import contextlib
import io
import os
import time
from collections.abc import Callable
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class EventLog:
    """`SummaryWriter` cannot serve: once a write has ended its thread, it raises or blocks.

    Whatever an earlier process logged from `first_step` on is hidden.
    """

    def __init__(self, folder: Path, first_step: int, say: Callable[[str], None]) -> None:
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self._say, self._has_failed = say, False
        self._waiting, self._written = io.BytesIO(), 0
        self._add(Event(file_version="brain.Event:2"))
        self._add(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        self._add(Event(step=step, summary=summary))

    def flush(self) -> None:
        """What cannot be written waits for the next call, which writes over any part of it."""
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("r+b" if self._written else "wb") as file:
                file.seek(self._written)
                file.write(self._waiting.getvalue())
        except OSError as error:
            with contextlib.suppress(OSError):
                os.truncate(self._path, self._written)
            if not self._has_failed:
                self._say(f"Warning: cannot log to {self._path.parent}: {error.strerror}.")
            self._has_failed = True
        else:
            self._waiting, self._written = io.BytesIO(), self._written + self._waiting.tell()

    def _add(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(self._waiting).write(event.SerializeToString())
