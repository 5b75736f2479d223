"""The options of `train`. This module does not import torch."""

import dataclasses

from qrotary_bench.backends.spec import (
    DEFAULT_BACKEND,
    RunSpec,
    read_backend,
)
from qrotary_bench.data.reading import ReadOptions
from qrotary_bench.errors import InputError
from qrotary_bench.options import option, reuse_option, shared_fields
from qrotary_bench.training.settings import TEXT_LEN, RunSettings

DEFAULT_SAMPLES = 3
DEFAULT_KEEP = 2
TRACKERS = ("tensorboard", "wandb", "mlflow", "none")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings(RunSettings):
    backend: RunSpec = option(
        RunSpec.parse(DEFAULT_BACKEND),
        "A backend with options (bnb-nf4:double_quant=true), or a .json file of {glob: backend}. "
        f"Default: a quantized checkpoint's own format, or else {DEFAULT_BACKEND}.",
        read=read_backend,
    )
    epochs: float | None = option(None, "Epochs to train for. Default: 1.")
    steps: int | None = option(None, "Optimizer steps, instead of --epochs.")
    lr: tuple[float, ...] = option((), "The peak learning rate. Default: as in compare.")
    seeds: tuple[int, ...] = option((0,), "One seed.", minimum=0)
    weight_decay: float = option(0.0, "AdamW's weight decay, on matrices only.", minimum=0)
    eval_every: int | None = option(
        None, "Steps between evaluations. Default: only at the ends.", recorded=False
    )
    report_to: tuple[str, ...] = option(
        TRACKERS[:1], "The trackers to log each step to.", choices=TRACKERS, recorded=False
    )
    samples: int | None = option(
        None,
        f"Held-out prompts to answer before and after; 0 for none. Default: {DEFAULT_SAMPLES}.",
        minimum=0,
        recorded=False,
    )
    save_every: int | None = option(
        None, "Steps between checkpoints. Default: ten minutes' worth.", recorded=False
    )
    keep: int | None = option(
        None, f"Checkpoints to keep. Default: {DEFAULT_KEEP}, or a resumed run's.", recorded=False
    )
    resume: bool = option(
        False, "Resume from the newest intact checkpoint in --out, if any.", recorded=False
    )
    accept_changed_data: bool = option(
        False, "With --resume, continue even if the data gives other tokens.", recorded=False
    )
    export_dtype: str | None = option(
        None,
        "The dtype of OUT/model. Default: fp32, or a resumed run's.",
        choices=("fp32", "bf16", "fp16"),
        recorded=False,
    )
    shard: bool = option(
        False, "Under torchrun, give each rank only a share of the model.", recorded=False
    )
    shard_size: int | None = option(
        None,
        "With --shard, how many ranks share one copy of the model. Default: those of a machine if "
        "the run fits one, and otherwise all.",
        recorded=False,
    )
    timeout: float = option(
        3600.0, "Under torchrun, seconds to wait for another rank.", recorded=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lr", "seeds"):
            if len(getattr(self, name)) > 1:
                raise InputError(f"train makes one run. Give --{name} one value, or use compare.")
        if "none" in self.report_to and len(set(self.report_to)) > 1:
            raise InputError("--report-to names a tracker and none. Drop one of them.")
        if self.shard_size and not self.shard:
            raise InputError("--shard-size is for a sharded run. Add --shard.")
        if self.accept_changed_data and not self.resume:
            raise InputError("--accept-changed-data is for a resumed run. Add --resume.")

    @property
    def text_len(self) -> int:
        return TEXT_LEN

    @property
    def can_sweep_lr(self) -> bool:
        return False

    @property
    def can_auto_compile(self) -> bool:
        return not self.shard  # A rank cannot retry a step while the others wait inside it.

    def resolve_epochs(self) -> float | None:
        """Return the number of epochs, or None if steps or time set the length of the run."""
        if self.epochs and (self.steps or self.time_budget):
            raise InputError("Give --epochs, or --steps or --time-budget, but not both.")
        return None if self.steps or self.time_budget else self.epochs or 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings(ReadOptions):
    out: str | None = option(None, "The folder to write, which must be new or empty.")
    backend: RunSpec | None = option(
        None,
        "The format to serve: a backend, bf16 or fp16, or a .json map. Default: the run's or the "
        "checkpoint's own.",
        read=read_backend,
    )
    skip: tuple[str, ...] = option((), "Globs of more modules or parameters to leave unquantized.")
    export_dtype: str | None = option(
        None,
        "The dtype of the unquantized tensors. Default: fp16 for an fp16 model, or else bf16.",
        choices=("fp32", "bf16", "fp16"),
    )
    data: str | None = option(
        None,
        "Rows to calibrate GPTQ on. Without a run, also to hold out. Default: the run's, or "
        "built-in ones.",
    )
    eval_data: str | None = option(None, "Rows to measure on. Default: those that are held out.")
    eval_sequences: int | None = option(
        None, f"How many to measure on. Default: the run's, or {RunSettings.eval_sequences}."
    )
    seq_len: int = option(0, "Truncate rows at this many tokens. Default: as in train.", minimum=2)
    revision: str | None = reuse_option(RunSettings, "revision")
    trust_remote_code: bool = reuse_option(RunSettings, "trust_remote_code")
    device: str | None = reuse_option(RunSettings, "device")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backend and (options := self.backend.overrides):
            raise InputError(
                f"export trains nothing, so it takes no {', '.join(options)}. Drop it."
            )

    def read_options(self) -> ReadOptions:
        return ReadOptions(**shared_fields(self, ReadOptions))
