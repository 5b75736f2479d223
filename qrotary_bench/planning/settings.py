"""The options of `estimate` and `pick`. This module does not import torch."""

import dataclasses
import re

from qrotary_bench.bench.options import option
from qrotary_bench.bench.settings import StepSettings
from qrotary_bench.errors import InputError
from qrotary_bench.rotary.settings import EMBEDDINGS


@dataclasses.dataclass(frozen=True, kw_only=True)
class EstimateSettings(StepSettings):
    backends: tuple[str, ...] = option(("all",), "Names with options, or all.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PickSettings(EstimateSettings):
    active_blocks: int | None = option(None, "Blocks that train at once. Default: searched.")
    embeddings: str | None = option(None, "Default: searched.", choices=EMBEDDINGS)  # type: ignore[assignment]
    checkpointing: bool | None = option(None, "Recompute activations. Default: searched.")  # type: ignore[assignment]
    memory: str | None = option(None, "The budget, such as 24GB or 24GiB. Default: what is free.")
    prefer: str = option("loss", "What decides among those that fit.", choices=("loss", "speed"))
    report: str | None = option(None, "A results' folder to rank by. Default: a quick probe.")


def parse_size(text: str) -> int:
    """`GB` is a power of 1000. `GiB` and `g`, as in Docker, are powers of 1024."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d+)?) *(?:([kmgt])(i?b?)|b)?", text.strip().lower())
    if match:
        base, power = 1000 if match[3] == "b" else 1024, " kmgt".index(match[2] or " ")
        nbytes = float(match[1]) * base**power
        if 0 < nbytes < 2**63 and (match[2] or nbytes >= 10**6):
            return int(nbytes)
    raise InputError(
        f"Cannot read the budget {text!r}. Write it with a unit, such as 24GB or 1.5GiB."
    )
