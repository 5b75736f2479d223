"""What the parent asks of a worker. It travels as JSON."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.options import build
from qrotary_bench.training.methods.registry import MethodSpec
from qrotary_bench.training.tasks.spec import TaskSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    settings: CompareSettings  # With its own device, and every default settled.
    method: MethodSpec
    task: TaskSpec
    seed: int
    lr: float
    scratch: str
    checks: Sequence[Any] = ()  # The fields of their `Work`, if any are asked for.
    compiles_unasked: bool = False
    begun_early: bool = False  # As `PreparedInputs` has it.
    validate: bool = False
    probe: bool = False  # Also time one fixed step, to show how the machine drifts.
    only_timing: bool = False  # Do nothing but that.
    only_original: bool = False  # Only give the losses that show which model this is.
    twin: bool = False  # Afterwards, train the twin that shows training noise.
    in_turns: bool = False  # Work only when the parent says so.

    def to_json(self) -> str:
        settings = dataclasses.replace(self.settings, task=None)  # A worker goes by `self.task`.
        return json.dumps(dataclasses.asdict(dataclasses.replace(self, settings=settings)))

    @classmethod
    def from_json(cls, text: str) -> "Job":
        fields = json.loads(text)
        fields["settings"] = build(CompareSettings, fields["settings"])
        fields.update(method=MethodSpec(*fields["method"]), task=TaskSpec(*fields["task"]))
        return cls(**fields)
