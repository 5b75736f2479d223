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
        "Hub name, folder, a config.json (random weights), or tiny (built in, offline).",
    )
    revision: str | None = option(None, "A Hub model's branch, tag or commit. Default: main.")
    trust_remote_code: bool = option(False, "Run code that comes with the model.")
    seq_len: int = option(  # 0 until it is settled, by the data or by the model.
        0,
        "Cut prompts and chats at this many tokens, and split plain text so. Default: they stay "
        f"whole, and plain text and plans take {TEXT_LEN:,} (compare and mix on a CPU: "
        f"{_SHORT_TEXT_LEN}).",
        minimum=2,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(ReadOptions, ModelSettings):
    data: str | None = option(None, "File, folder or Hub data set. Default: Python's help topics.")

    def read_options(self) -> ReadOptions:
        return ReadOptions(**shared_fields(self, ReadOptions))

    @property
    def text_len(self) -> int:
        """The tokens in a sequence of plain text, without `--seq-len`."""
        return TEXT_LEN


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepSettings(RotationOptions, ModelSettings):
    """All that decides the memory and the time of a step."""

    adapter_rank: int | None = option(
        None,
        f"The rank of LoRA adapters; 0 for rotation alone. Default: {ADAPTER_RANK}, for a language "
        "model.",
        minimum=0,
        maximum=2**14,
    )
    engine: str = option(
        "auto", "auto, or one that `qrotary-bench backends` lists, such as triton."
    )
    batch_size: int = option(2, "Sequences per forward pass.", maximum=2**16)
    grad_accum: int = option(1, "Forward passes per optimizer step.", maximum=2**16)
    optimizer: str = option("adamw", "The optimizer of every run.", choices=OPTIMIZERS)
    checkpointing: bool = option(False, "Recompute activations in backward.")
    device: str | None = option(None, "cpu, cuda or cuda:N. Default: cuda if there is one.")
    compute_dtype: str | None = option(
        None,
        "fp16 scales the loss. Default: the first of bf16, fp16 and fp32 that the GPU is fast in.",
        choices=("fp32", "bf16", "fp16"),
    )

    @property
    def is_language_model(self) -> bool:
        """Or else it is the user's own task, to which the defaults for one do not apply."""
        return True

    def rotation(self, **more: Any) -> RotationSettings:
        values = shared_fields(self, RotationSettings)
        return RotationSettings(**{k: v for k, v in values.items() if v is not None}, **more)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(StepSettings, DataSettings):
    """What `compare` and `train` share."""

    steps: int | None = option(None, "Optimizer steps. Default: one pass, of about 20.")
    time_budget: float | None = option(None, "Instead, train for this many seconds.")
    lr: tuple[float, ...] = option((), "Several rates make a sweep. Default: one per method.")
    # These three are None until they are settled, as a run that goes on keeps its own.
    warmup_steps: int | None = option(
        None, "Steps over which the learning rate rises. Default: 0.", minimum=0
    )
    schedule: str | None = option(
        None, "How it goes on after that. Default: constant.", choices=SCHEDULES
    )
    clip: float | None = option(
        None, f"A ceiling on the gradients' norm; 0 for none. Default: {CLIP:g}.", minimum=0
    )
    seeds: tuple[int, ...] = option((0,), "One run per seed.", minimum=0)
    compile: bool | None = option(
        None, "Compile each block, in baselines too. Default: on CUDA, if the run is long enough."
    )
    no_compile: bool = option(False, "Do not compile, however long the run.", recorded=False)
    eval_data: str | None = option(None, "Held-out data. Default: set apart from --data.")
    eval_sequences: int = option(12, "Held-out sequences.")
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
        None, "The folder for disk masters and other scratch files.", recorded=False
    )
    timeout: float = option(
        3600.0, "Seconds of silence after which a worker is stopped.", recorded=False
    )
    dry_run: bool = option(
        False, "List the runs with their predicted memory, and start none.", recorded=False
    )
    out: str | None = option(
        None, "The results' folder. Default: one under qrotary-results/.", recorded=False
    )

    def idle_options(self) -> list[str]:
        """Those that were given, and do nothing because no block is active."""
        names = ["interval", "order", "churn", *["lr"] * bool(self.adapter_lr)]
        given = [name for name in names if getattr(self, name) != getattr(RunSettings, name)]
        return [] if self.mode.rotates else given

    @property
    def text_len(self) -> int:
        return _SHORT_TEXT_LEN if self.device == "cpu" else TEXT_LEN

    @property
    def may_compile_unasked(self) -> bool:
        """Whether every run can compile, and can go on uncompiled if that fails."""
        return True

    @property
    def may_join_rows(self) -> bool:
        """Whether every run can do without padding."""
        return True

    @property
    def sweeps_rates(self) -> bool:
        """Whether the command can, for which it sets validation data apart."""
        return True
