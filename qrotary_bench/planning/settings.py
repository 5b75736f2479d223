"""The options of `estimate`, `pick` and `mix`. This module does not import torch."""

import dataclasses
from typing import Any

from qrotary_bench.backends.spec import (
    ALL_BACKENDS,
    RunSpec,
    read_backends,
)
from qrotary_bench.options import option, reuse_option, split_list
from qrotary_bench.rotary.schedule import EMBEDDINGS
from qrotary_bench.training.settings import DataSettings, RunSettings, StepSettings
from qrotary_bench.training.spec import read_baselines

# The options of `estimate` and `pick`. This module does not import torch.

PREDICTED_BASELINES = ("full", "lora", "qlora")


def _read_baselines(value: Any) -> list[Any]:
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
        "Names with options, .json files of {glob: backend}, or all.",
        read=read_backends,
    )
    baselines: tuple[RunSpec, ...] = option(
        (), "Also predict full, lora and qlora, or those named.", read=_read_baselines, bare=True
    )
    gpu: str | None = option(None, "Plan for this card, such as T4, 4090 or 'A100 80GB'.", read=str)
    ranks: int = option(
        1, "Plan for train --shard on this many devices of one machine.", maximum=2**12
    )
    host_memory: str | None = option(None, "A budget for the host's memory, such as 32GB.")
    disk: str | None = option(None, "A budget for the masters on disk, such as 100GB.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PickSettings(EstimateSettings):
    active_blocks: int | None = option(
        None, "Blocks that train at once. Default: searched.", minimum=0
    )
    embeddings: str | None = option(None, "Default: searched.", choices=EMBEDDINGS)  # type: ignore[assignment]
    checkpointing: bool | None = option(None, "Recompute activations. Default: searched.")  # type: ignore[assignment]
    baselines: tuple[RunSpec, ...] = option(
        PREDICTED_BASELINES, "Those to show beside it, or none.", read=_read_baselines, bare=True
    )
    memory: str | None = option(
        None, "The device's budget, such as 24GB or 24GiB. Default: the card's, or what is free."
    )
    prefer: str = option("loss", "What decides among those that fit.", choices=("loss", "speed"))
    report: str | None = option(None, "A results' folder to rank by. Default: a quick probe.")


# The options of `mix`. This module does not import torch.


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixSettings(DataSettings):
    backends: tuple[RunSpec, ...] = option(
        tuple(read_backends("bnb-nf4,bnb-blockwise")),
        "Two or more names with options, or all.",
        read=read_backends,
    )
    bytes_per_weight: float | None = option(None, "The budget, as a mean over the packed weights.")
    out: str | None = option(None, "The .json file to write. Default: one under qrotary-results/.")
    sequences: int = option(8, "Training sequences to measure each matrix on.")
    seed: int = option(0, "Which sequences those are.", minimum=0)
    eval_data: str | None = reuse_option(RunSettings, "eval_data")
    eval_sequences: int = reuse_option(RunSettings, "eval_sequences")
    batch_size: int = reuse_option(RunSettings, "batch_size")
    embeddings: str = reuse_option(RunSettings, "embeddings")
    skip: tuple[str, ...] = reuse_option(RunSettings, "skip")
    engine: str = reuse_option(RunSettings, "engine")
    device: str | None = reuse_option(RunSettings, "device")
    compute_dtype: str | None = reuse_option(RunSettings, "compute_dtype")
    master_dir: str | None = option(None, "The folder for scratch files.")
