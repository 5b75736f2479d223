"""Every option of the commands. This module does not import torch."""

import dataclasses
from typing import TYPE_CHECKING, Any

from qrotary_bench.bench.options import option
from qrotary_bench.errors import InputError
from qrotary_bench.rotary.settings import EMBEDDINGS, MASTERS, ORDERS, PRECISIONS, RotationSettings
from qrotary_bench.workload.data.options import ReadOptions

if TYPE_CHECKING:
    import torch

OPTIMIZERS = ("adamw", "adamw-8bit", "adamw-fp8")
DEFAULT_BACKENDS = ("fp16", "bnb-blockwise", "msamp-fp8")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model: str = option(
        "HuggingFaceTB/SmolLM2-135M",
        "Hub name, folder, a config.json (random weights), or tiny (built in, offline).",
    )
    trust_remote_code: bool = option(False, "Run code that comes with the model.")
    seq_len: int = option(128, "Tokens per sequence.", minimum=2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(ModelSettings):
    data: str | None = option(None, "File, folder or Hub data set. Default: Python's help topics.")
    encoding: str | None = option(None, "The files' encoding. Default: detected.")
    text_column: str | None = option(None, "The column of plain text.")
    prompt_column: str | None = option(None, "The column of prompts.")
    answer_column: str | None = option(None, "The column of answers.")
    messages_column: str | None = option(None, "The column of chats.")
    loss_on: str = option(
        "answers", "The tokens that the loss falls on.", choices=("answers", "all")
    )
    no_chat_template: bool = option(False, "Do not use the tokenizer's chat template.")

    def read_options(self) -> ReadOptions:
        if bool(self.prompt_column) != bool(self.answer_column):
            raise InputError("Give --prompt-column and --answer-column together.")
        if sum(map(bool, (self.text_column, self.prompt_column, self.messages_column))) > 1:
            raise InputError(
                "Give only one of --text-column, --prompt-column and --messages-column."
            )
        return ReadOptions(**shared_fields(self, ReadOptions))


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepSettings(ModelSettings):
    """All that decides the memory and the time of a step."""

    engine: str = option("auto", "auto, triton, fused, vendor, scaled-mm, int-mm or emulated.")
    batch_size: int = option(2, "Sequences per forward pass.")
    grad_accum: int = option(1, "Forward passes per optimizer step.")
    optimizer: str = option("adamw", "The optimizer of every run.", choices=OPTIMIZERS)
    active_blocks: int | None = option(None, "Blocks that train at once. Default: a tenth of them.")
    active_params: int | None = option(
        None, "Instead, a ceiling on their parameters, such as 300M."
    )
    interval: int | None = option(None, "Steps between rotations. Default: --steps makes a pass.")
    order: str = option("shuffled", "The order of the visits.", choices=ORDERS)
    churn: float = option(1.0, "The share of the active blocks that a rotation replaces.")
    master: str = option("auto", "Where the exact weights are kept.", choices=MASTERS)
    embeddings: str = option(
        "dense", "How the embedding and the head are held.", choices=EMBEDDINGS
    )
    active_precision: str = option("full", "The active layers' arithmetic.", choices=PRECISIONS)
    skip: tuple[str, ...] = option((), "Globs of modules to leave unpacked.")
    checkpointing: bool = option(False, "Recompute activations in backward.")
    device: str | None = option(None, "cpu, cuda or cuda:N. Default: cuda if there is one.")
    compute_dtype: str | None = option(
        None, "Default: bf16 on a GPU that has it, else fp32.", choices=("fp32", "bf16")
    )

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return torch.bfloat16 if self.compute_dtype == "bf16" else torch.float32

    def rotation(self, **more: Any) -> RotationSettings:
        values = shared_fields(self, RotationSettings)
        return RotationSettings(**{k: v for k, v in values.items() if v is not None}, **more)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(StepSettings, DataSettings):
    """What `compare` and `train` share."""

    steps: int | None = option(None, "Optimizer steps. Default: one pass, of about 20.")
    time_budget: float | None = option(None, "Instead, train for this many seconds.")
    lr: tuple[float, ...] = option((), "Several rates make a sweep. Default: one per method.")
    seeds: tuple[int, ...] = option((0,), "One run per seed.", minimum=0)
    compile: bool = option(False, "Compile each block with torch.compile, in baselines too.")
    eval_data: str | None = option(None, "Held-out data. Default: set apart from --data.")
    eval_sequences: int = option(12, "Held-out sequences.")
    master_dir: str | None = option(None, "The folder for disk masters and other scratch files.")
    timeout: float = option(3600.0, "Seconds of silence after which a worker is stopped.")
    out: str | None = option(None, "The results' folder. Default: one under qrotary-results/.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareSettings(RunSettings):
    backends: tuple[str, ...] = option(
        DEFAULT_BACKENDS, "Names with options (bnb-nf4:double_quant=true), or all."
    )
    no_reference: bool = option(False, "Leave out dense, the uncompressed reference.")
    baselines: tuple[str, ...] = option((), "Any of full, lora, qlora, lora-torchao and badam.")
    timing_runs: int = option(2, "Processes per row that time a step, to measure drift.")
    devices: tuple[str, ...] = option((), "Spread the runs over these, such as cuda:0,cuda:1.")
    python: tuple[str, ...] = option((), "BACKEND=PATH runs that backend in another interpreter.")


def shared_fields(settings: Any, cls: Any) -> dict[str, Any]:
    """The values of `settings` that `cls` has a field for."""
    names = [field.name for field in dataclasses.fields(cls)]
    return {name: getattr(settings, name) for name in names if hasattr(settings, name)}
