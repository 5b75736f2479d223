"""Measured training runs, made in the test's own process."""

import copy
import dataclasses
import types

import torch

from qrotary_bench.backends.registry import as_backend_map
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.job import Job
from qrotary_bench.bench.run import MeasuredRun
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.machine.devices import FP32
from qrotary_bench.memory import worst_case_batches
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.options import build_settings
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.training.inputs import prepare, resolve_placement, resolve_rotation
from qrotary_bench.training.loop import TrainingStep
from qrotary_bench.training.methods.rotary import RotaryMethod
from qrotary_bench.training.offloading import Offloader
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.settings import StepSettings
from qrotary_bench.training.tasks.causal_lm import CausalLm, task_spec


def prepared(folder, **options):
    return prepare(
        *resolve_placement(build_settings(CompareSettings, {"clip": 0, **options})), folder
    )


def run_maker(folder, device, model="tiny"):
    """Return a function that builds a `MeasuredRun`, with any settings changed."""
    (folder / "rows.csv").write_text(
        "prompt,answer\n" + "".join(f"{n}+{n},{'#' * (n % 9)}{2 * n}\n" for n in range(200))
    )
    options = {"seq_len": 24, "steps": 8, "timing_runs": 1, "eval_sequences": 5}
    inputs = prepared(folder, model=model, data=folder / "rows.csv", device=device, **options)

    def make(spec="dense", baseline=False, lr=1e-3, model=None, **changes):
        job = Job(
            settings=dataclasses.replace(inputs.settings, **changes),
            spec=RunSpec.parse(spec, baseline),
            task=task_spec(model, folder, 24) if model else inputs.task,
            seed=0,
            lr=lr,
            scratch=str(folder),
        )
        return MeasuredRun(job, {})

    return make


def measured(run):
    run.measure()
    return run.result


def transformers_loss(model, run):
    """Return transformers' own held-out loss per token, a sequence at a time to avoid padding."""
    total = count = 0
    for batch in run.training.task.held_out("heldout", 1):
        labels = torch.full_like(batch.ids, -100)
        labels[0, batch.label_positions + 1] = batch.targets
        total += model(batch.ids, labels=labels).loss.item() * len(batch.targets)
        count += len(batch.targets)
    return total / count


def task_of(model, limit=24, **options):
    weights = types.SimpleNamespace(config=copy.deepcopy(model.config), trust_remote_code=False)
    return CausalLm(weights, limit, FP32, **options)


def rotary_step(folder, spec, **options):
    """Return a `TrainingStep` and its largest batches for a model's folder, without data."""
    settings, placement = resolve_placement(StepSettings(**options))
    weights = PretrainedWeights(folder)
    model, backends = weights.empty_model(placement.device), as_backend_map(spec)
    rotation = resolve_rotation(settings, model)[0].rotation()
    method = RotaryMethod(RotaryModel(model, backends, rotation), weights, None)
    task = CausalLm(weights, settings.seq_len, placement.precision)
    update = UpdateSettings(optimizer=settings.optimizer, lr=1e-3)
    offloader = Offloader(folder) if settings.offload_activations else None
    checkpointing = settings.checkpointing or settings.offload_activations
    step = TrainingStep(method, task, update, checkpointing, offloader=offloader)
    return step, worst_case_batches(task, settings.batch_size, settings.grad_accum)
