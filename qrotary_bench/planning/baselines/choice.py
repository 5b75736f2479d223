"""Which baseline a spec asks for, and which of the settings it takes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from qrotary_bench.backends.spec import parse_spec
from qrotary_bench.options import flag, shared_fields
from qrotary_bench.planning.baselines.traced import TracedFull, TracedLora
from qrotary_bench.planning.settings import PREDICTED_BASELINES
from qrotary_bench.planning.target import Target
from qrotary_bench.planning.trace import Habits, StandIns
from qrotary_bench.rotary.settings import RotationOptions
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.methods.registry import parse_baseline
from qrotary_bench.training.settings import StepSettings

# The backend that stores and multiplies as bitsandbytes' `Linear4bit` does under QLoRA.
QLORA_FORMAT = "bnb-nf4:double_quant=true:engine=vendor"
DENSE_EXPERTS = (
    "Its experts stay in float32, as in compare: bitsandbytes passes them over, and PEFT adds "
    "their adapters to a copy."
)
_LOST = {"embeddings": ("dense", None), "active_precision": ("full",), "skip": ((),)}


@dataclasses.dataclass(frozen=True)
class Baseline:
    name: str
    rank: int | None

    @classmethod
    def of(cls, spec: str, settings: StepSettings) -> "Baseline":
        kind, options = parse_baseline(spec)
        rank = options.get("rank", settings.adapter_rank or getattr(kind, "rank", None))
        return cls(parse_spec(spec)[0], rank if "rank" in kind.options else None)

    def traced(self, target: Target, model: Any, stand_in: StandIns) -> Method:
        if self.rank is None:
            return TracedFull(model)
        backend = stand_in(0, Habits()) if self.name == "qlora" else None
        return TracedLora(model, self.rank, target.dtype, backend, not target.on_cpu)


def predictable(specs: Sequence[str], say: Callable[[str], None]) -> list[str]:
    """The others are no error, since one config file serves `compare` too."""
    for spec in specs:
        parse_baseline(spec)
    known = [spec for spec in dict.fromkeys(specs) if parse_spec(spec)[0] in PREDICTED_BASELINES]
    if others := [spec for spec in specs if spec not in known]:
        say(f"Leaving out {', '.join(others)}: only full, lora and qlora can be predicted.")
    return known


def without_rotation(settings: StepSettings) -> StepSettings:
    rotary = {field.name for field in dataclasses.fields(RotationOptions)}
    values = shared_fields(settings, StepSettings)
    return StepSettings(**{name: value for name, value in values.items() if name not in rotary})


def lost_options(settings: StepSettings) -> list[str]:
    """A note on those that save our rows memory."""
    lost = [flag(name) for name, usual in _LOST.items() if getattr(settings, name) not in usual]
    return [f"It cannot take {', '.join(lost)}."] * bool(lost)
