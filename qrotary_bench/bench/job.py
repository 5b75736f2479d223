"""What a launcher and a worker send each other, as lines of JSON. This module needs no torch."""

import dataclasses
import enum
import json
from collections.abc import Sequence
from typing import Any, get_args

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.options import build_settings
from qrotary_bench.training.spec import TaskSpec


class Phase(str, enum.Enum):
    """A part of a run whose results are kept, and that the same command does not repeat."""

    QUANTIZATION = "quantization"  # All that is measured before training.
    TRAINING = "training"  # With all that needs the trained weights, since those are not stored.
    MEMORY = "memory"


class JobKind(str, enum.Enum):
    TRAIN = "train"  # Train, and measure everything.
    TIME_STEP = "time_step"  # Only time one fixed step, to show how the machine's speed drifts.
    CHECK_MODEL = "check_model"  # Only return a few losses, which identify the original model.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """The work of one worker process."""

    settings: CompareSettings  # With the worker's own device, and every default resolved.
    spec: RunSpec
    task: TaskSpec
    seed: int
    lr: float
    scratch: str  # The folder that all of one launcher's workers share, and no other process.
    kind: JobKind = JobKind.TRAIN
    checks: Sequence[Any] = ()  # The fields of `CheckPlan.work`, for exact match or forgetting.
    quantize_afterwards: Sequence[str] = ()  # Specs in which to evaluate its weights too.
    auto_compiled: bool = False
    uses_legacy_lora: bool = False  # As `PreparedInputs` has it.
    validate: bool = False  # Also evaluate on the validation split, for a learning rate sweep.
    also_time_step: bool = False
    also_noise_floor: bool = False  # Afterwards, train the noise-floor run.
    has_extra: bool = (
        False  # There are extra held-out sequences, which it may be asked to evaluate.
    )
    interleaved: bool = False  # Work only when the launcher allows it.
    one_torch: bool = True  # All runs have this interpreter, and so can take its fastest matmul.
    resumed: dict[str, Any] | None = None  # The result of the phases that an earlier worker did.
    # When standard input closes, the launcher has died: delete `scratch` and exit.
    ends_with_launcher: bool = False

    def to_json(self) -> str:
        # A worker reads `self.task` and `self.spec`, so the options that they came from stay here.
        settings = dataclasses.replace(
            self.settings, task=None, backends=(), baselines=(), slurm=()
        )
        spec = str(self.spec), self.spec.is_baseline, self.spec.label
        return json.dumps({**vars(self), "settings": dataclasses.asdict(settings), "spec": spec})

    @classmethod
    def from_json(cls, text: str) -> "Job":
        fields = json.loads(text)
        fields.update(
            settings=build_settings(CompareSettings, fields["settings"]),
            spec=RunSpec.parse(*fields["spec"]),
            task=TaskSpec(*fields["task"]),
            kind=JobKind(fields["kind"]),
        )
        return cls(**fields)


class Supervisor:
    """What a run reports to and asks. This base class suits a run that nothing depends on.

    In a worker, each call becomes a `Message`, and the launcher calls the parent's supervisor.
    """

    @property
    def is_at_stake(self) -> bool:
        """Whether stopping the worker now would waste a finished training."""
        return False

    def progress(self, phase: str, fraction: float) -> None:
        pass

    def wait(self, stage: int, round: float) -> bool:
        """Block until an interleaved run may work. Return False to skip a repeat of the timing."""
        return False

    def hold_weights(self, holds: bool) -> None:
        """Learn whether the run has trained weights that it has yet to evaluate."""

    def keep(self, result: dict[str, Any]) -> None:
        """Store the result so far."""

    def wants_extra(self) -> bool:
        """Return whether to evaluate the extra held-out sequences, given what was last kept."""
        return False


@dataclasses.dataclass(frozen=True)
class Progress:
    phase: str
    fraction: float


@dataclasses.dataclass(frozen=True)
class HoldsWeights:
    holds: bool


# After each of the next three, the worker sleeps until the launcher answers with `YES` or `NO`.


@dataclasses.dataclass(frozen=True)
class Waiting:
    stage: int
    round: float


@dataclasses.dataclass(frozen=True)
class Keep:
    result: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class OffersExtra:
    pass


@dataclasses.dataclass(frozen=True)
class Finished:
    result: dict[str, Any]  # The worker's part of the run's record.


Message = Progress | HoldsWeights | Waiting | Keep | OffersExtra | Finished
YES, NO = b"y", b"n"


def encode_message(message: Message) -> str:
    return json.dumps([type(message).__name__, vars(message)])


def decode_message(line: bytes) -> Message | None:
    """Parse a worker's line. Return None if it is no message, such as a wrapper script's banner."""
    try:
        name, fields = json.loads(line)
        return {kind.__name__: kind for kind in get_args(Message)}[name](**fields)
    except (ValueError, TypeError, KeyError):
        return None
