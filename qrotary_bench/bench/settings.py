"""The options of `compare`. This module does not import torch."""

import dataclasses

from qrotary_bench.backends.spec import (
    RunSpec,
    read_backends,
)
from qrotary_bench.options import option
from qrotary_bench.reports.records import TOLERANCE
from qrotary_bench.training.settings import DataSettings, RunSettings
from qrotary_bench.training.spec import BASELINES, read_baselines

DEFAULT_BACKENDS = tuple(read_backends("fp16,bnb-blockwise,msamp-fp8"))
# The options of the language model's task, which mean nothing for the user's own.
LANGUAGE_OPTIONS = (
    *(field.name for field in dataclasses.fields(DataSettings)),
    *("batch_size", "eval_data", "eval_sequences", "exact_match", "general_data", "forgetting"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareSettings(RunSettings):
    task: str | None = option(
        None,
        "Your own model, batches and loss: module:f or file.py:f, where f(seed) gives a qr.Task.",
        recorded=False,  # Only a task's records have it.
        replaces=LANGUAGE_OPTIONS,
    )
    backends: tuple[RunSpec, ...] = option(
        DEFAULT_BACKENDS,
        "Names with options (bnb-nf4:double_quant=true), .json files of {glob: backend}, or all.",
        recorded=False,
        read=read_backends,
    )
    no_reference: bool = option(
        False, "Leave out dense, the uncompressed reference.", recorded=False
    )
    baselines: tuple[RunSpec, ...] = option(
        (), f"Any of {', '.join(BASELINES)}.", recorded=False, read=read_baselines
    )
    tolerance: float = option(
        TOLERANCE, "Losses within this share of dense's gain are equivalent.", recorded=False
    )
    forgetting: bool = option(
        False, "Report the rise in loss on general text. --general-data implies it.", recorded=False
    )
    no_turns: bool = option(
        False, "Make the runs one after another, and not a step each in turn.", recorded=False
    )
    timing_runs: int = option(
        2,
        "Processes that time a step of a row that takes no turns. 1: time nothing twice.",
        recorded=False,
    )
    devices: tuple[str, ...] = option(
        (), "Spread the runs over these, such as cuda:0,cuda:1.", recorded=False
    )
    python: tuple[str, ...] = option(
        (), "BACKEND=PATH runs that backend in another interpreter.", recorded=False
    )

    @property
    def is_language_model(self) -> bool:
        return not self.task

    @property
    def may_compile_unasked(self) -> bool:
        return not self.python  # Another interpreter's torch may be too old for it.

    @property
    def may_join_rows(self) -> bool:
        return not self.python  # Likewise, and only that row would then pay for padding.
