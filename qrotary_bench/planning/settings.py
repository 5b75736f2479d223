"""The options of `estimate` and `pick`. This module does not import torch."""

import dataclasses

from qrotary_bench.backends.maps.spec import read_specs
from qrotary_bench.options import option
from qrotary_bench.rotary.settings import EMBEDDINGS
from qrotary_bench.training.settings import StepSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class EstimateSettings(StepSettings):
    backends: tuple[str, ...] = option(
        ("all",), "Names with options, .json files of {glob: backend}, or all.", read=read_specs
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PickSettings(EstimateSettings):
    active_blocks: int | None = option(
        None, "Blocks that train at once. Default: searched.", minimum=0
    )
    adapter_rank: int | None = option(
        None,
        "The adapters' rank; 0 for none. Default: 16, if no rotation fits.",
        minimum=0,
        maximum=2**14,
    )
    embeddings: str | None = option(None, "Default: searched.", choices=EMBEDDINGS)  # type: ignore[assignment]
    checkpointing: bool | None = option(None, "Recompute activations. Default: searched.")  # type: ignore[assignment]
    memory: str | None = option(None, "The budget, such as 24GB or 24GiB. Default: what is free.")
    prefer: str = option("loss", "What decides among those that fit.", choices=("loss", "speed"))
    report: str | None = option(None, "A results' folder to rank by. Default: a quick probe.")
