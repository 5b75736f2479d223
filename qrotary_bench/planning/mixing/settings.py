"""The options of `mix`. This module does not import torch."""

import dataclasses

from qrotary_bench.backends.maps.spec import read_specs
from qrotary_bench.options import option, option_of
from qrotary_bench.training.settings import DataSettings, RunSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixSettings(DataSettings):
    backends: tuple[str, ...] = option(
        ("bnb-nf4", "bnb-blockwise"), "Two or more names with options, or all.", read=read_specs
    )
    bytes_per_weight: float | None = option(None, "The budget, as a mean over the packed weights.")
    out: str | None = option(None, "The .json file to write. Default: one under qrotary-results/.")
    sequences: int = option(8, "Training sequences to measure each matrix on.")
    seed: int = option(0, "Which sequences those are.", minimum=0)
    eval_data: str | None = option_of(RunSettings, "eval_data")
    eval_sequences: int = option_of(RunSettings, "eval_sequences")
    batch_size: int = option_of(RunSettings, "batch_size")
    embeddings: str = option_of(RunSettings, "embeddings")
    skip: tuple[str, ...] = option_of(RunSettings, "skip")
    engine: str = option_of(RunSettings, "engine")
    device: str | None = option_of(RunSettings, "device")
    compute_dtype: str | None = option_of(RunSettings, "compute_dtype")
    master_dir: str | None = option(None, "The folder for scratch files.")
