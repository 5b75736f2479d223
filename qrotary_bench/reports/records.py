"""The stored records of runs: their types, and reading them.

Every later release must go on reading them: `migrations` upgrades the JSON, and the types below
then validate it. Workers import this module, so it needs no pandas.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from qrotary_bench import migrations
from qrotary_bench.backends.spec import (
    RunSpec,
    unused_label,
)
from qrotary_bench.errors import InputError
from qrotary_bench.files import BUILT_IN_TEXT
from qrotary_bench.migrations import CURRENT_DEFAULTS, RECORD_VERSION, Json
from qrotary_bench.reports.stored import (
    DamagedError,
    Stored,
    parse_key,
    parse_value,
    read_stored,
    require,
)

REFERENCE = "dense"
TOLERANCE = 0.05
INTERRUPTED = "interrupted"  # The status of a run whose remaining phases the same command will do.
RESULTS = Path("qrotary-results")
# The `metrics` that each check adds.
CHECK_FIGURES = {
    "exact_match": [
        f"{when}exact_match{end}" for when in ("initial_", "") for end in ("", "_low", "_high")
    ],
    "forgetting": ["initial_general_loss", "general_loss", "forgetting"],
}
# The settings that code reads by name. Any others are only compared and printed.
_SETTING_TYPES = {
    "model data eval_data": str | None,
    "compute_dtype engine master schedule": str,
    "seq_len batch_size eval_sequences steps active_blocks active_params": int | None,
    "grad_accum interval adapter_rank warmup_steps": int,
    "time_budget adapter_lr adapter_alpha adapter_dropout clip": float | None,
    "adapter_targets": list[str],
    "compile checkpointing offload_activations": bool,
    "lr seeds": list[float],
}

# The parts of a finished run that enter the statistics, which would overflow on larger numbers.
# A diverged run, or a custom task's own metric, may hold any finite number.
_IN_STATISTICS = ["metrics", "steps", "layers", "heldout", "memory", "gradient_errors"]
_IN_STATISTICS += ["served", "twin"]
_LARGEST_FIGURE = 1e100

Magnitude = Annotated[float, 0, 1e308]
Positive = Annotated[float, 1e-9, 1e15]
Count = Annotated[int, 0, 1e15]


@dataclass(frozen=True, kw_only=True)
class ModelIdentity(Stored):
    digest: str
    parameters: Count
    pretrained: bool | None  # None for a custom task, where only the user knows.
    byte_tokens: bool = False  # It has no tokenizer, so text was read as bytes.
    config_digest: str | None = None
    commit: str | None = None  # Only a Hub model has one.
    renewed_tokens: list[int] = field(default_factory=list)  # They got new rows in the head.
    # The rest is a custom task's.
    class_: str = ""
    packed_parameters: Count | None = None
    heads: list[str] = field(default_factory=list)  # Modules that train at every step.
    fixed: list[str] = field(default_factory=list)  # Modules that a rotation never trains.


@dataclass(frozen=True, kw_only=True)
class TaskDigests(Stored):
    task: str  # Of everything but the training batches.
    train: str


@dataclass(frozen=True, kw_only=True)
class DataRead(Stored):
    """How much of one source was used."""

    whole: bool = False  # It was read to its end.
    rows: Count = 0  # A text file counts as one.
    skipped: Count = 0
    cut: Count = 0
    columns: list[str] = field(default_factory=list)  # Empty for a text file.


@dataclass(frozen=True, kw_only=True)
class DataIdentity(DataRead):
    digest: str
    source: str
    rules: int  # The version of the rules by which it was read and split.
    sequences: dict[str, Count]  # By split.
    longest: Count | None = None  # Set only if rows were not cut to a --seq-len.
    text_len: Count | None = None
    pool: Count | None = None
    special_tokens: list[Count] = field(default_factory=list)
    date: str | None = None  # What the chat template took for today.
    heldout_source: str | None = None
    heldout: DataRead = field(default_factory=DataRead)
    guessed_encodings: list[str] = field(default_factory=list)
    # The rest is a custom task's, whose model and data may differ by seed.
    by_seed: dict[str, TaskDigests] = field(default_factory=dict)
    examples: dict[str, Count] = field(default_factory=dict)
    metrics: list[str] = field(default_factory=list)
    doubtful_examples: bool = False
    trains_on_heldout: bool = False


@dataclass(frozen=True, kw_only=True)
class Hardware(Stored):
    """Times are compared only on equal hardware. It is all defaults for a run that died early."""

    cpu: str = ""
    instructions: str = ""
    cores: int | None = None
    threads: int = 0
    gpu: str | None = None

    def __str__(self) -> str:
        cpu = f"{self.cpu} ({self.instructions}, {self.threads} threads)" if self.threads else ""
        return f"{self.gpu}, with {cpu}" if self.gpu else cpu


@dataclass(frozen=True, kw_only=True)
class Sample(Stored):
    prompt: str
    reference: str
    before: str
    after: str
    cut: list[str]  # The names of the texts that were truncated.


@dataclass(frozen=True, kw_only=True)
class Check(Stored):
    """What exact match, forgetting or the samples covered. Their figures are in `metrics`."""

    asked: str | bool | int | None = None  # Equal wherever the same thing was measured.
    notes: list[str] = field(default_factory=list)
    failed: bool = False
    answers: int = 0
    sequences: int = 0
    source: str = ""
    given: str | None = None  # --general-data
    shown: list[Sample] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class StepRecord(Stored):
    step: Count
    loss: float | None  # A step that overflowed in fp16 may have none.
    seconds: Positive
    tokens: Count
    active: list[str]
    compiled: bool
    grad_norm: Magnitude | None = None  # Before clipping.
    round: Count = 0  # Of interleaved timing, from 1.
    loss_scale: Magnitude | None = None  # This and the next are set only under fp16.
    skipped: bool | None = None


@dataclass(frozen=True, kw_only=True)
class LayerRecord(Stored):
    layer: str
    parameters: Count
    weight_error: Magnitude | None
    distance: Magnitude
    sensitivity: float | None = None
    input_underflow: Magnitude | None = None
    input_saturation: Magnitude | None = None
    gradient_underflow: Magnitude | None = None
    gradient_saturation: Magnitude | None = None


@dataclass(frozen=True, kw_only=True)
class HeldOutSums(Stored):
    """Each list has an item for each held-out sequence, by which runs' losses are paired."""

    tokens: list[Count] = field(default_factory=list)
    initial_loss_sums: list[float] = field(default_factory=list)
    export_loss_sums: list[float] = field(default_factory=list)
    # The exported weights on more sequences: for the reference, and for a run that was undecided.
    extra_tokens: list[Count] = field(default_factory=list)
    extra_loss_sums: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ServedSums(Stored):
    """Each held-out sequence's loss under the trained weights in one format, or why not."""

    loss_sums: list[float] = field(default_factory=list)
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Served(ServedSums):
    """Those of a run in its own format. The reference also has them in the other rows' formats."""

    afterwards: dict[str, ServedSums] = field(default_factory=dict)  # By the spec's `content`.


@dataclass(frozen=True, kw_only=True)
class NoiseFloorRun(Stored):
    """The reference run repeated with perturbed gradients, which shows the noise of training."""

    losses: list[float | None]
    export_loss_sums: list[float]
    extra_loss_sums: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RunIdentity(Stored):
    """What was run. Records and checkpoints begin with it."""

    settings: Json
    model: ModelIdentity
    data: DataIdentity

    @property
    def is_custom_task(self) -> bool:
        return bool(self.settings.get("task"))

    def validate(self) -> None:
        settings = self.settings
        for names, kind in _SETTING_TYPES.items():
            for name in names.split():
                parse_key(kind, settings, name, "settings.")
        parse_value(str | None, settings.get("task"), "settings.task")
        needed = ["interval", "time_budget" if settings["steps"] is None else "steps"]
        needed += ["active_params"] * (settings["active_blocks"] is None)
        needed += ["model", "seq_len", "batch_size", "eval_sequences"] * (not self.is_custom_task)
        for name in needed:
            require(settings[name], f"settings.{name}")
        require(self.model.parameters, "model.parameters")
        require(all(map(self.data.sequences.get, ("train", "heldout"))), "data.sequences")


@dataclass(frozen=True, kw_only=True)
class Record(RunIdentity):
    """What the records of `compare` and `train` have in common."""

    engine: str | None  # None for a run that died early.
    emulated: bool  # Its times are not those of hardware with this format.
    notes: list[str]
    metrics: dict[str, float | None]
    versions: dict[str, str]
    hardware: Hardware
    checks: dict[str, Check] = field(default_factory=dict)
    compile_failure: str | None = None
    # These two come from `migrations`.
    predates: list[str] = field(default_factory=list)  # Keys that the record is too old to have.
    implied_adapter_lr: float | None = None  # What the run used without --adapter-lr.

    def check(self, name: str) -> Check:
        return self.checks.get(name, Check())

    def repeat_options(self) -> Json:
        """Return the options that repeat this run under the current defaults."""
        options = dict(self.settings)
        # A length would cut longer rows. But without one, the built-in examples replace the text.
        if self.data.longest and not (self.data.source == BUILT_IN_TEXT and self.model.pretrained):
            options["seq_len"] = None
        options["adapter_lr"] = options["adapter_lr"] or self.implied_adapter_lr
        options.update({key: options[key] or None for key in ("warmup_steps", "adapter_dropout")})
        options["schedule"] = None if options["schedule"] == "constant" else options["schedule"]
        return {**options, "no_compile": bool(self.hardware.gpu) and not options["compile"]}


@dataclass(frozen=True, kw_only=True)
class TrainIdentity(RunIdentity):
    """What a fine-tune resumes from, in its record and in each checkpoint."""

    export_dtype: str
    keep: Count | None = None

    def validate(self) -> None:
        super().validate()
        require(self.export_dtype in ("fp32", "bf16", "fp16"), "export_dtype")
        parse_key(str, self.settings, "backend", "settings.")
        for name in ("ranks", "batch_size", "grad_accum"):
            parse_key(Annotated[int, 1, 1e15], self.settings, name, "settings.")


@dataclass(frozen=True, kw_only=True)
class TrainRecord(Record, TrainIdentity):
    """The `run.json` of a fine-tune."""

    backend: str
    shard: bool
    epochs: float | None
    model_files: list[str]
    original_dtype: str | None = None  # That of the checkpoint which the run began from.
    serve_as: str = ""  # The --backend to give `export`, if the run's own will not do.
    unserved: str | None = None  # Why not.
    # For each matrix in `served-codes/`, its format and the CRC-32 of its weights in `model/`.
    served_codes: dict[str, str] = field(default_factory=dict)

    def validate(self) -> None:
        super().validate()
        needed = ["initial_loss", "export_loss", "steps", "tokens"]
        for check in CHECK_FIGURES.keys() & self.metrics.keys():
            needed += CHECK_FIGURES[check]
        for name in needed:
            parse_key(float, self.metrics, name, "metrics.")


@dataclass(frozen=True, kw_only=True)
class RunRecord(Record):
    """One run of a comparison. Unless its `status` is "ok", it holds only what it got to."""

    label: str
    spec: str
    baseline: bool
    seed: int
    lr: float
    status: str
    detail: str
    steps: list[StepRecord]
    layers: list[LayerRecord]
    heldout: HeldOutSums
    memory: dict[str, float]  # The peak's bytes, by component.
    probe_seconds: list[Positive]  # Timings of one fixed step, each in its own process.
    gradient_errors: list[Magnitude] = field(default_factory=list)
    task_metrics: dict[str, dict[str, float | None]] = field(default_factory=dict)
    update_survival: float | None = None
    estimated_padding_share: float = 0.0  # From `migrations`, where none was measured.
    served: Served = field(default_factory=Served)
    twin: NoiseFloorRun | None = None
    turns: str | None = None  # Runs with the same value had interleaved timing.
    job: str | None = None  # The Slurm job that timed it. Times are compared only within one.
    lost_job: bool = False  # Its Slurm job ended before it did, and `status` says how.
    timed_steps: Count = 0  # The speed is that of the first so many steps.
    shared_device: bool = False
    own_interpreter: bool = False
    interval_given: bool | None = None  # If not, it was chosen for this short run. None if unknown.
    onednn: bool = False  # All its fp32 matmuls had oneDNN in place of MKL.
    # Only while it `is_resumable`: its finished phases, and what will go into `layers`.
    phases: list[str] = field(default_factory=list)
    matrix_errors: dict[str, dict[str, float | None]] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)  # Digests of our code and any plug-ins'.
    outdated: bool = False
    log: str = ""
    traceback: str = ""

    @functools.cached_property
    def run_spec(self) -> RunSpec:
        return RunSpec.parse(self.spec, self.baseline, self.label)

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def is_resumable(self) -> bool:
        """Whether it was stopped from outside, with some phases kept and others left to do."""
        return self.status == INTERRUPTED or (self.lost_job and bool(self.phases))

    @property
    def key(self) -> tuple[str, int, float]:
        return self.label, self.seed, self.lr

    @property
    def is_interleaved(self) -> bool:
        """Whether it has a speed from interleaved timing."""
        return self.ok and bool(self.turns and self.timed_steps)

    @property
    def is_padded(self) -> bool:
        """Whether padding took enough of the time to show in a speed."""
        return (self.metrics.get("padding_share") or self.estimated_padding_share) > 0.02

    @property
    def master_location(self) -> str | None:
        """`host` or `disk`, if the run stored master weights that its peak memory leaves out."""
        on_gpu, kind = bool(self.hardware.gpu), self.settings["master"]
        place = kind if kind in ("host", "disk") else "host" if on_gpu else "disk"
        return place if self.metrics.get("master_bytes") and (on_gpu or place == "disk") else None

    def validate(self) -> None:
        super().validate()
        try:
            require(self.run_spec, "spec")
        except InputError as error:
            raise DamagedError(f"spec cannot be parsed: {str(error).partition('. ')[0]}") from error
        if not self.ok:
            return
        for key in _IN_STATISTICS:
            _require_moderate(self.original.get(key), key)
        metrics, heldout, count = self.metrics, self.heldout, len(self.heldout.tokens)
        for name in ("initial_loss", "export_loss"):
            parse_key(float, metrics, name, "metrics.")
        parse_key(Positive, metrics, "peak_device_bytes", "metrics.")
        for name in ("tokens_per_s", "master_bytes"):
            parse_value(Positive | None, metrics.get(name) or None, f"metrics.{name}")
        require(self.steps, "steps")
        require(sum(heldout.tokens), "heldout.tokens")
        require(len(heldout.export_loss_sums) == count, "heldout.export_loss_sums")
        require(len(heldout.initial_loss_sums) in (0, count), "heldout.initial_loss_sums")
        for served in (self.served, *self.served.afterwards.values()):
            require(len(served.loss_sums) in (0, count), "served.loss_sums")
        is_served = metrics.get("served_loss") is not None
        require(is_served == bool(self.served.loss_sums), "metrics.served_loss")
        extra = len(heldout.extra_tokens)
        require(extra in (0, self.data.sequences.get("extra")), "heldout.extra_tokens")
        require(len(heldout.extra_loss_sums) == extra, "heldout.extra_loss_sums")
        if self.twin:
            require(len(self.twin.extra_loss_sums) in (0, extra), "twin.extra_loss_sums")
            require(len(self.twin.losses) == len(self.steps), "twin.losses")
            require(len(self.twin.export_loss_sums) == count, "twin.export_loss_sums")
        if self.is_interleaved:
            timed = self.steps[: self.timed_steps]
            rounds = [1, *(step.round for step in timed), len(self.steps) + 100]
            require(rounds == sorted(rounds), "steps[].round")
            require(any(step.tokens and not step.compiled for step in timed), "timed_steps")
            require(len(timed) == self.timed_steps, "timed_steps")
            require(metrics.get("tokens_per_s"), "metrics.tokens_per_s")


def _require_moderate(value: Any, key: str) -> None:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _require_moderate(item, f"{key}.{name}")
    elif isinstance(value, float) and abs(value) > _LARGEST_FIGURE:
        raise DamagedError(f"{key} cannot be {value}")


def identity_of(shared: Mapping[str, Any]) -> RunIdentity:
    """Return the typed form of `PreparedInputs.shared`."""
    return RunIdentity.from_json(migrations.upgrade_identity(shared))


def new_record(
    spec: RunSpec, seed: int, lr: float, shared: Json, result: Mapping[str, Any]
) -> RunRecord:
    """Build a record from a worker's `result`, which lacks whatever a failed run did not reach."""
    record = {"format_version": RECORD_VERSION, "label": spec.label, "spec": str(spec)}
    record |= {"baseline": spec.is_baseline, "seed": seed, "lr": lr}
    record |= {"engine": None, "emulated": False}
    record |= {key: {} for key in ("versions", "hardware", "metrics", "memory", "heldout")}
    record |= {key: [] for key in ("notes", "probe_seconds", "steps", "layers")}
    record |= {"adapter_lr": None, **CURRENT_DEFAULTS, **shared, **result}
    return RunRecord.from_json(migrations.upgrade_run_record(record))


def record_paths(folder: Path) -> list[Path]:
    """Return the files of a comparison's records, in the order in which the runs were planned."""
    return sorted((folder / "runs").glob("[!.]*.json"))


def read_records(folder: Path) -> list[RunRecord]:
    records = []
    for path in record_paths(folder):
        try:
            records.append(read_stored(path, RunRecord, migrations.upgrade_run_record))
        except DamagedError as error:
            raise InputError(
                f"{path} is damaged, or is not a run's record ({error}). Move it out of the "
                "folder, and run the comparison again to replace it."
            ) from error
    return records


def with_distinct_labels(records: Sequence[RunRecord]) -> list[RunRecord]:
    """Number the labels that stand for several specs, as two folders' `plan.json` may."""
    pairs = dict.fromkeys((record.label, record.spec) for record in records)
    labels: dict[tuple[str, str], str] = {}
    for label, spec in pairs:
        taken = {*labels.values(), *(other for other, _ in pairs if other != label)}
        labels[label, spec] = unused_label(label, taken)
    return [dataclasses.replace(r, label=labels[r.label, r.spec]) for r in records]


def best_learning_rate(records: Sequence[RunRecord]) -> float:
    """Return a configuration's learning rate with the lowest validation loss on its first seed."""
    losses = [(r, r.metrics.get("validation_loss")) for r in records if r.seed == records[0].seed]
    scores = {r.lr: (not r.ok, math.inf if loss is None else loss) for r, loss in losses}
    return min(scores, key=scores.__getitem__)
