"""`estimate` beside the measured `peak_device_bytes`, on real models. Usage: estimates.py"""

import gc
import itertools

import pandas as pd

import qrotary_bench as qr
from qrotary_bench.backends.registry import get_backend
from qrotary_bench.bench.defaults import with_device, with_rotation
from qrotary_bench.bench.learner import Learner
from qrotary_bench.bench.memory import full_batches, measure_memory
from qrotary_bench.bench.rotary_method import RotaryMethod
from qrotary_bench.bench.settings import StepSettings
from qrotary_bench.rotary.assembly import Assembly
from qrotary_bench.workload.checkpoint import Checkpoint
from qrotary_bench.workload.hub import model_folder

MODELS = ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "EleutherAI/pythia-70m"]
BACKENDS = ["fp16", "bnb-blockwise", "msamp-fp8", "bnb-nf4"]
SHAPES = [(1, 128), (2, 256)]


def measured(backend, **options):
    """As the last phase of a run measures it."""
    gc.collect()
    checkpoint = Checkpoint(model_folder(options["model"]))
    settings = with_device(StepSettings(**options))
    skeleton = checkpoint.skeleton(settings.device)
    settings = with_rotation(settings, skeleton)[0]
    assembly = Assembly(skeleton, get_backend(backend), settings.rotation())
    learner = Learner(RotaryMethod(assembly, checkpoint, None), settings, 1e-4)
    batches = full_batches(settings, checkpoint.config.vocab_size)
    return measure_memory(learner, batches, 0, lambda: None)["peak_device_bytes"]


def rows():
    for model, (size, length), checkpointing in itertools.product(MODELS, SHAPES, (False, True)):
        case = {"model": model, "batch_size": size, "seq_len": length}
        case["checkpointing"] = checkpointing
        for row in qr.estimate(backends=BACKENDS, **case).itertuples():
            real, guess = measured(row.backend, **case), row.peak_device_bytes
            figures = {"measured MiB": real / 2**20, "estimated MiB": guess / 2**20}
            yield {**case, "backend": row.backend, **figures, "error %": 100 * (guess / real - 1)}


if __name__ == "__main__":
    print(pd.DataFrame(rows()).to_markdown(index=False, floatfmt=".1f"))
