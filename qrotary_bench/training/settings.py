"""The options of a step and of a run. This module does not import torch."""

import dataclasses
from typing import Any

from qrotary_bench.data.reading import ReadOptions
from qrotary_bench.options import option, shared_fields
from qrotary_bench.rotary.schedule import RotationOptions, RotationSettings

SCHEDULES = ("constant", "linear", "cosine")
OPTIMIZERS = ("adamw", "adamw-8bit", "adamw-fp8")
ADAPTER_RANK, CLIP = 16, 1.0
TEXT_LEN, _SHORT_TEXT_LEN = 1024, 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model: str = option(
        "HuggingFaceTB/SmolLM2-135M",
        "A Hub name, a folder, a config.json (random weights), or tiny (built in, offline).",
    )
    revision: str | None = option(None, "A Hub model's branch, tag or commit. Default: main.")
    trust_remote_code: bool = option(False, "Run code that comes with the model.")
    seq_len: int = option(  # 0 until it is resolved from the data or the model.
        0,
        "Truncate prompts and chats at this many tokens, and split plain text at it. Default: "
        f"prompts and chats stay whole; plain text and memory estimates use {TEXT_LEN:,} (compare "
        f"and mix on a CPU: {_SHORT_TEXT_LEN}).",
        minimum=2,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(ReadOptions, ModelSettings):
    data: str | None = option(
        None,
        "File, folder or Hub data set. Default: built-in prompts and answers, or built-in plain "
        "text with --seq-len or random weights.",
    )

    def read_options(self) -> ReadOptions:
        return ReadOptions(**shared_fields(self, ReadOptions))

    @property
    def text_len(self) -> int:
        """The length of a plain-text sequence if `--seq-len` is not given."""
        return TEXT_LEN

    @property
    def fine_tunes(self) -> bool:
        """Whether the data is for a fine-tune, so that it may default to prompts and answers."""
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepSettings(RotationOptions, ModelSettings):
    """The options that decide a step's memory and time."""

    adapter_rank: int | None = option(
        None,
        f"The LoRA rank; 0 for rotation alone. Default: {ADAPTER_RANK}, or 0 for a custom task.",
        minimum=0,
        maximum=2**14,
    )
    engine: str = option(
        "auto", "The code that runs the backends, such as triton. See `qrotary-bench backends`."
    )
    batch_size: int = option(2, "Sequences per micro-batch.", maximum=2**16)
    grad_accum: int = option(1, "Micro-batches per optimizer step.", maximum=2**16)
    optimizer: str = option("adamw", "The optimizer of every run.", choices=OPTIMIZERS)
    checkpointing: bool = option(False, "Use gradient (activation) checkpointing.")
    offload_activations: bool = option(
        False,
        "Keep the checkpointed activations in host memory, or on a CPU on disk. Implies "
        "--checkpointing.",
    )
    device: str | None = option(None, "cpu, cuda or cuda:N. Default: cuda if there is one.")
    compute_dtype: str | None = option(
        None,
        "fp16 uses loss scaling. Default: the first of bf16, fp16, fp32 that the GPU is fast in.",
        choices=("fp32", "bf16", "fp16"),
    )

    @property
    def is_language_model(self) -> bool:
        """False for a custom task, which does not get a language model's defaults."""
        return True

    def rotation(self, **more: Any) -> RotationSettings:
        values = shared_fields(self, RotationSettings)
        return RotationSettings(**{k: v for k, v in values.items() if v is not None}, **more)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(StepSettings, DataSettings):
    """The options that `compare` and `train` share."""

    steps: int | None = option(None, "Optimizer steps. Default: about 20, making one pass.")
    time_budget: float | None = option(None, "Seconds to train for, instead of --steps.")
    lr: tuple[float, ...] = option((), "Learning rate, or several to sweep. Default: by method.")
    # These three are None until they are resolved, because a resumed run keeps its stored values.
    warmup_steps: int | None = option(
        None, "Steps of linear learning rate warm-up. Default: 0.", minimum=0
    )
    schedule: str | None = option(
        None, "The learning rate schedule after warm-up. Default: constant.", choices=SCHEDULES
    )
    clip: float | None = option(
        None, f"Clip the gradient norm at this; 0 for no clipping. Default: {CLIP:g}.", minimum=0
    )
    seeds: tuple[int, ...] = option((0,), "One run per seed.", minimum=0)
    compile: bool | None = option(
        None, "Use torch.compile on each block, in baselines too. Default: for long runs on CUDA."
    )
    no_compile: bool = option(False, "Do not compile, however long the run.", recorded=False)
    eval_data: str | None = option(None, "Held-out data. Default: split off from --data.")
    eval_sequences: int = option(
        12,
        "The number of held-out sequences. compare takes more where they leave a loss undecided.",
    )
    exact_match: str | bool = option(
        False,
        "Report the share of held-out answers that greedy decoding gets right. With a regular "
        "expression, its last match (or that match's first group) is the answer.",
        recorded=False,
    )
    general_data: str | None = option(
        None, "Text to measure forgetting on. Default: Python's help topics.", recorded=False
    )
    master_dir: str | None = option(
        None, "The folder for master weights on disk, and other scratch files.", recorded=False
    )
    timeout: float = option(
        3600.0, "Seconds of silence after which a worker is stopped.", recorded=False
    )
    dry_run: bool = option(
        False, "List the runs with their predicted memory, and start none.", recorded=False
    )
    out: str | None = option(
        None, "The folder for the results. Default: one under qrotary-results/.", recorded=False
    )

    def ignored_options(self) -> list[str]:
        """Return the given options that have no effect because no block is active."""
        names = ["interval", "order", "churn", *["lr"] * bool(self.adapter_lr)]
        given = [name for name in names if getattr(self, name) != getattr(RunSettings, name)]
        return [] if self.mode.rotates else given

    @property
    def text_len(self) -> int:
        return _SHORT_TEXT_LEN if self.device == "cpu" else TEXT_LEN

    @property
    def can_auto_compile(self) -> bool:
        """Whether every run can compile, and can fall back to eager mode if that fails."""
        return True

    @property
    def can_be_padding_free(self) -> bool:
        """Whether every run can use padding-free batches."""
        return True

    @property
    def can_sweep_lr(self) -> bool:
        """Whether the command can sweep learning rates, and so needs a validation split."""
        return True
