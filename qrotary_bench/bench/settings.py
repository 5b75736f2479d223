"""The options of `compare`. This module does not import torch."""

import dataclasses

from qrotary_bench.backends.spec import RunSpec, read_backends
from qrotary_bench.bench.slurm.options import read_pairs
from qrotary_bench.options import option
from qrotary_bench.reports.records import TOLERANCE
from qrotary_bench.training.settings import DataSettings, RunSettings
from qrotary_bench.training.spec import BASELINES, read_baselines

DEFAULT_BACKENDS = tuple(read_backends("fp16,bnb-blockwise,msamp-fp8"))
# The options that only a language model has, and that mean nothing for a custom task.
LANGUAGE_OPTIONS = (
    *(field.name for field in dataclasses.fields(DataSettings)),
    *("batch_size", "eval_data", "eval_sequences", "exact_match", "general_data", "forgetting"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareSettings(RunSettings):
    task: str | None = option(
        None,
        "A custom model, data and loss: module:f or file.py:f, where f(seed) returns a qr.Task.",
        recorded=False,  # It is added to a custom task's records only.
        replaces=LANGUAGE_OPTIONS,
    )
    backends: tuple[RunSpec, ...] = option(
        DEFAULT_BACKENDS,
        "The quantization formats to compare: names with options (bnb-nf4:double_quant=true), "
        ".json files of {glob: backend}, or all. Default: a quantized checkpoint's own format, or "
        f"else {','.join(map(str, DEFAULT_BACKENDS))}.",
        recorded=False,
        read=read_backends,
    )
    no_reference: bool = option(False, "Omit dense, the unquantized reference.", recorded=False)
    baselines: tuple[RunSpec, ...] = option(
        (), f"Other methods to run: {', '.join(BASELINES)}.", recorded=False, read=read_baselines
    )
    tolerance: float = option(
        TOLERANCE,
        "Two losses are equivalent if they differ by at most this share of dense's fall in loss.",
        recorded=False,
    )
    forgetting: bool = option(
        False, "Report the rise in loss on general text. --general-data implies it.", recorded=False
    )
    no_turns: bool = option(
        False, "Run one configuration at a time, without interleaved timing.", recorded=False
    )
    timing_runs: int = option(
        2,
        "Processes that time each configuration that is not interleaved. 1 times nothing twice.",
        recorded=False,
    )
    devices: tuple[str, ...] = option(
        (), "Devices to spread the runs over, such as cuda:0,cuda:1.", recorded=False
    )
    python: tuple[str, ...] = option(
        (), "BACKEND=PATH runs that backend in another Python interpreter.", recorded=False
    )
    slurm: tuple[str, ...] = option(
        (),
        "Run as Slurm jobs, with these KEY=VALUE parameters of submitit or options of sbatch, as "
        "in partition=gpu,gpus_per_node=1,mem_gb=64,timeout_min=60.",
        recorded=False,
        read=read_pairs,
        bare=True,
    )

    @property
    def is_language_model(self) -> bool:
        return not self.task

    @property
    def can_auto_compile(self) -> bool:
        return not self.python  # Another interpreter's torch may be too old to compile.

    @property
    def can_be_padding_free(self) -> bool:
        return not self.python  # An old torch may need padding, so all runs pad, to be fair.
