"""The options of `estimate`, `pick` and `mix`. This module does not import torch."""

import dataclasses
from typing import Any

from qrotary_bench.backends.spec import ALL_BACKENDS, RunSpec, read_backends
from qrotary_bench.options import option, reuse_option, split_list
from qrotary_bench.rotary.schedule import EMBEDDINGS
from qrotary_bench.training.settings import DataSettings, RunSettings, StepSettings
from qrotary_bench.training.spec import read_baselines

PREDICTED_BASELINES = ("full", "lora", "qlora")
SERVERS = ("vllm", "llama.cpp", "transformers")


def _read_baselines(value: Any) -> list[Any]:
    """Read `--baselines`, which here may also be a bare flag, a bool, `all` or `none`."""
    if isinstance(value, bool):
        return read_baselines(PREDICTED_BASELINES * value)
    names = split_list(value)
    word = str(names[0]).strip().lower() if len(names) == 1 else None
    names = [*PREDICTED_BASELINES] if word in ("", "all") else [] if word == "none" else names
    return read_baselines(names)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EstimateSettings(StepSettings):
    backends: tuple[RunSpec, ...] = option(
        (RunSpec.of(ALL_BACKENDS),),
        "Backend names with options, backend maps (.json files of {glob: backend}), or all. "
        "Default: a quantized checkpoint's own format, or else all.",
        read=read_backends,
    )
    baselines: tuple[RunSpec, ...] = option(
        (), "Also predict full, lora and qlora, or those named.", read=_read_baselines, bare=True
    )
    gpu: str | None = option(None, "Plan for this GPU, such as T4, 4090 or 'A100 80GB'.", read=str)
    ranks: int = option(
        1, "Plan for train --shard on this many devices of one machine.", maximum=2**12
    )
    host_memory: str | None = option(None, "A budget for host memory (RAM), such as 32GB.")
    disk: str | None = option(None, "A budget for scratch files on disk, such as 100GB.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PickSettings(EstimateSettings):
    """The options of `pick`. It searches over the first four, unless they are given."""

    active_blocks: int | None = option(
        None, "How many blocks train at once. Default: searched.", minimum=0
    )
    embeddings: str | None = option(  # type: ignore[assignment]
        None,
        "Leave the embedding and head unquantized (dense), quantize them (packed), or train them "
        "too (rotate). Default: searched.",
        choices=EMBEDDINGS,
    )
    checkpointing: bool | None = option(None, "Use gradient checkpointing. Default: searched.")  # type: ignore[assignment]
    offload_activations: bool | None = option(  # type: ignore[assignment]
        None, "Offload the checkpointed activations. Default: where nothing else would fit."
    )
    baselines: tuple[RunSpec, ...] = option(
        tuple(read_baselines(PREDICTED_BASELINES)),
        "Baselines to predict too, or none.",
        read=_read_baselines,
        bare=True,
    )
    memory: str | None = option(
        None, "A budget for the device, such as 24GB or 24GiB. Default: --gpu's, or what is free."
    )
    prefer: str = option("loss", "What to optimize within the budgets.", choices=("loss", "speed"))
    report: str | None = option(
        None, "A results folder from compare, to rank backends by. Default: a test of one layer."
    )
    serve: str | None = option(
        None, "Choose only formats that this program loads after `export`.", choices=SERVERS
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixSettings(DataSettings):
    data: str | None = option(None, "File, folder or Hub data set. Default: built-in plain text.")
    backends: tuple[RunSpec, ...] = option(
        (RunSpec.parse("bnb-nf4"), RunSpec.parse("bnb-blockwise")),
        "Two or more backend names with options, or all. Default: bnb-nf4,bnb-blockwise, or with "
        "--serve a 4-bit and an 8-bit format that it loads.",
        read=read_backends,
    )
    bytes_per_weight: float | None = option(None, "The budget, as a mean over quantized weights.")
    serve: str | None = reuse_option(PickSettings, "serve")
    out: str | None = option(None, "The .json file to write. Default: one under qrotary-results/.")
    sequences: int = option(8, "How many training sequences to measure each matrix on.")
    seed: int = option(0, "The seed that chooses the training sequences.", minimum=0)
    eval_data: str | None = reuse_option(RunSettings, "eval_data")
    eval_sequences: int = reuse_option(RunSettings, "eval_sequences")
    batch_size: int = reuse_option(RunSettings, "batch_size")
    embeddings: str = reuse_option(RunSettings, "embeddings")
    skip: tuple[str, ...] = reuse_option(RunSettings, "skip")
    engine: str = reuse_option(RunSettings, "engine")
    device: str | None = reuse_option(RunSettings, "device")
    compute_dtype: str | None = reuse_option(RunSettings, "compute_dtype")
    master_dir: str | None = option(None, "The folder for scratch files.")

    @property
    def fine_tunes(self) -> bool:
        return False
