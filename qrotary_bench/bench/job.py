"""What the parent asks of a worker. It travels as JSON."""

import dataclasses
import json
from typing import NamedTuple

from qrotary_bench.bench.options import build
from qrotary_bench.bench.settings import CompareSettings


class Entry(NamedTuple):
    """One row of the comparison."""

    label: str
    spec: str
    baseline: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    settings: CompareSettings
    entry: Entry
    seed: int
    lr: float
    model_folder: str
    data_folder: str
    validate: bool = False
    only_timing: bool = False

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Job":
        fields = json.loads(text)
        settings, entry = (
            build(CompareSettings, fields.pop("settings")),
            Entry(*fields.pop("entry")),
        )
        return cls(settings=settings, entry=entry, **fields)
