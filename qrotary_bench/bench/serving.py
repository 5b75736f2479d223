"""A run's served loss: its trained weights in its own format, and the reference's in the others."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch

from qrotary_bench.backends.registry import build_backend_map
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.job import Job
from qrotary_bench.bench.measures import export_batch_size
from qrotary_bench.errors import NonFiniteError, UnavailableError
from qrotary_bench.machine.host import scratch_folder
from qrotary_bench.models.choice import max_positions
from qrotary_bench.models.configs import StoredConfig
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.models.served.container import UnservableError
from qrotary_bench.models.served.plan import ServingPlan, planned_matrices
from qrotary_bench.models.served.weights import (
    ROUNDED_TWICE,
    CodeFolder,
    ServedWeights,
    joined_calibration,
    keep_codes,
    keep_own_codes,
    served_model,
)
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.training.inputs import with_overrides
from qrotary_bench.training.loop import Evaluation, evaluate
from qrotary_bench.training.methods.base import Baseline
from qrotary_bench.training.run import TrainingRun


def measure_served(
    run: TrainingRun, job: Job, exported: Evaluation, progress: Callable[[], None]
) -> dict[str, Any]:
    """Return the `served` entry of a run's record. `exported` is that of its exact weights."""
    if not isinstance(run.task.weights, PretrainedWeights):
        return {"reason": "Only a language model is exported."}
    method, notes = run.method, list[str]()

    def in_format(spec: RunSpec, is_own: bool) -> dict[str, Any]:
        try:
            result = _evaluate(run, job, spec, notes if is_own else None, progress) or exported
        except NonFiniteError:
            return {"reason": "In that format, the held-out loss is not finite."}
        except UnservableError as error:
            return {"reason": str(error)}
        except UnavailableError:
            return {"reason": "A library that the format needs cannot be imported in this worker."}
        except Exception as error:  # The training is worth keeping. The message may be private.
            return {"reason": f"Evaluating it in that format failed with {type(error).__name__}."}
        return {"loss_sums": result.sums}

    own = RunSpec.parse(method.served_as) if isinstance(method, Baseline) else job.spec
    others = {s.backend.content: s for s in map(RunSpec.parse, job.quantize_afterwards)}
    afterwards = {key: in_format(spec, is_own=False) for key, spec in others.items()}
    return {**in_format(own, is_own=True), "notes": notes, "afterwards": afterwards}


def _evaluate(
    run: TrainingRun, job: Job, spec: RunSpec, notes: list[str] | None, progress: Callable[[], None]
) -> Evaluation | None:
    """Evaluate the trained weights as `export` would write them, or return None if that is exact.

    `notes` is given for the run's own format, and gets its caveats.
    """
    weights, device, method = cast(PretrainedWeights, run.task.weights), run.device, run.method
    settings, empty = with_overrides(spec, job.settings), weights.empty_model(device)
    rotation = RotationSettings(skip=settings.skip, embeddings=settings.embeddings)
    backends = build_backend_map(spec.backend)
    matrices = planned_matrices(
        empty, backends, RotationSettings() if job.spec.is_baseline else rotation
    )
    if (plan := ServingPlan(empty, matrices)).is_exact:
        return None
    dtype = plan.dtype(StoredConfig.read(weights.folder / "config.json", {}).dtype)
    forked = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
    with scratch_folder(Path(job.scratch)) as scratch, forked:
        codes = CodeFolder(scratch)
        served = ServedWeights(plan, empty, method.exported_weight, dtype, device, [codes])
        if notes is not None:
            rounds_twice = keep_codes(method.model, plan, codes, can_calibrate=True)
            notes += [*plan.notes, *[ROUNDED_TWICE] * rounds_twice]
        keep_own_codes(weights, plan, method.exported_weight, codes, device)
        if served.uncalibrated():
            rows = run.task.calibration(job.seed, job.settings.batch_size)
            batches = joined_calibration(rows, max_positions(weights.config))
            served.calibrate(weights.empty_model(device), batches, progress)
        loss = run.task.loss(served_model(empty, plan, served.read, device))
        result = evaluate(loss, run.task.held_out("heldout", export_batch_size(run, job)), progress)
    del loss, served, empty
    run.free_memory()
    return result
