"""`estimate` beside the measured `peak_device_bytes`, on real models.

Usage: estimates.py [baselines]
"""

import gc
import itertools
import sys
import tempfile
from pathlib import Path

import pandas as pd

import qrotary_bench as qr
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.memory import measure_memory, worst_case_batches
from qrotary_bench.training.inputs import prepare, resolve_placement
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.run import TrainingRun
from qrotary_bench.training.settings import RunSettings

MODELS = ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "EleutherAI/pythia-70m"]
BACKENDS = ["fp16", "bnb-blockwise", "msamp-fp8", "bnb-nf4"]
SHAPES = [(1, 128), (2, 256)]


def measured(backend, baseline, **options):
    """Measure the peak as the last phase of a run does."""
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        inputs = prepare(
            *resolve_placement(RunSettings(interval=50, steps=1, **options)), Path(folder)
        )
        settings, placement = inputs.settings, inputs.placement
        task, spec = inputs.task.open(placement.precision), RunSpec.parse(backend, baseline)
        update = UpdateSettings(optimizer=settings.optimizer, lr=1e-4)
        step = TrainingRun(task, spec, settings, placement, update, seed=0).step
        batches = worst_case_batches(task, settings.batch_size, settings.grad_accum)
        return measure_memory(step, batches, 0, lambda: None)["peak_device_bytes"]


def rows(baselines):
    asked = {"backends": [], "baselines": True} if baselines else {"backends": BACKENDS}
    for model, (size, length), checkpointing in itertools.product(MODELS, SHAPES, (False, True)):
        case = {"model": model, "batch_size": size, "seq_len": length}
        case.update(checkpointing=checkpointing, adapter_rank=0)
        for row in qr.estimate(**asked, **case).itertuples():
            real, guess = measured(row.backend, baselines, **case), row.peak_device_bytes
            figures = {"measured MiB": real / 2**20, "estimated MiB": guess / 2**20}
            yield {**case, "backend": row.backend, **figures, "error %": 100 * (guess / real - 1)}


if __name__ == "__main__":
    print(pd.DataFrame(rows("baselines" in sys.argv)).to_markdown(index=False, floatfmt=".1f"))
