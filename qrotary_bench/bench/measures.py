"""A run's measurements: quantization error, gradient error, step timing and the noise floor."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qrotary_bench.bench.job import Job
from qrotary_bench.data.corpus import EXTRA
from qrotary_bench.errors import NonFiniteError
from qrotary_bench.machine.devices import Placement, pause_timer, timed
from qrotary_bench.machine.host import disk_shortfall
from qrotary_bench.models.empty import streamed_model
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.rotary.weights.gradients import get_gradient
from qrotary_bench.training.loop import Evaluation, History, TrainingStep, evaluate
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.methods.rotary import RotaryMethod
from qrotary_bench.training.optimizers import initial_loss_scale
from qrotary_bench.training.run import TrainingRun, WeightReader
from qrotary_bench.training.sensitivity import MatrixMetrics, measure_sensitivities
from qrotary_bench.training.tasks.base import Loss, TaskBatch, Weights

_CACHE_BYTES = 2**30  # Beyond this, each run computes the remaining references itself.
_NUM_SEQUENCES = 4  # For the sensitivities, the gradient error and the original losses.
_BUCKETS = 16_381  # A prime, so that no column of a matrix falls into a single bucket.
_BUDGET_ROUNDS = 20
_BLOCKS_PER_BATCH, _MAX_BATCH_FACTOR = 4, 6
# On a shared machine, time slices of this length had a third of the noise of one-second ones.
_SLICE_SECONDS = 0.2
_FIXED_STEP_SECONDS = 0.5
# As in FP8. With 7 bits, the noise-floor run often stayed close to dense at learning rates where
# 8-bit formats had drifted from it.
_SIGNIFICANT_BITS = 4


class ReferenceCache:
    """The original model's outputs, which the first run computes and the others read from disk.

    They lie in the comparison's scratch folder. Each interpreter has its own.
    """

    def __init__(self, job: Job, device: torch.device) -> None:
        settings = dataclasses.replace(job.settings, master_dir=None, device=device.type)
        digest = hashlib.sha256(ascii([sys.executable, job.task, settings]).encode()).hexdigest()
        self._folder, self._device = Path(job.scratch) / f"references-{digest[:16]}", device
        self._folder.mkdir(exist_ok=True)

    def get(self, key: str, make: Callable[[], Tensor]) -> Tensor:
        path = self._folder / hashlib.sha256(key.encode()).hexdigest()
        if path.exists():
            return torch.load(path, map_location=self._device, weights_only=True)
        values = make()
        with contextlib.suppress(OSError, RuntimeError):  # The cache only saves time.
            self._store(values, path)
        return values

    def _store(self, values: Tensor, path: Path) -> None:
        used = sum(file.stat().st_size for file in self._folder.iterdir())
        if used + values.nbytes < _CACHE_BYTES and not disk_shortfall(self._folder, _CACHE_BYTES):
            partial = path.with_suffix(f".{os.getpid()}")  # A run on another device may be reading.
            torch.save(values, partial)
            partial.replace(path)


def original_losses(job: Job, progress: Callable[[], None]) -> list[float]:
    """Return the unquantized model's fp32 loss on a few held-out sequences, a block at a time."""
    placement = Placement.from_name(str(job.settings.device), "fp32")
    placement.make_current()
    task, device = job.task.open(placement.precision), placement.device
    model = streamed_model(task.reference_model(device), task.weights.read, device)
    scores = evaluate(task.loss(model), task.held_out("heldout", 1)[:_NUM_SEQUENCES], progress)
    return [total / terms for total, terms in zip(scores.sums, scores.num_loss_terms, strict=True)]


def quantization_errors(method: Method, weights: Weights) -> tuple[dict[str, float], float | None]:
    """Return the relative Frobenius error of each quantized matrix, and of all together."""
    errors, squares = {}, [0.0, 0.0]
    for name in weights.names:
        if (dequantized := method.frozen_weight(name)) is not None:
            error, norm = _distance(dequantized, weights.read(name))
            errors[name] = error / norm if norm else error
            squares = [squares[0] + error**2, squares[1] + norm**2]
    return errors, math.sqrt(squares[0] / squares[1]) if squares[1] else None


def matrix_sensitivities(
    run: TrainingRun, original: WeightReader, seed: int, progress: Callable[[], None]
) -> dict[str, MatrixMetrics]:
    """Return each frozen matrix's sensitivity, underflow and saturation. A baseline has none."""
    if not isinstance(run.method, RotaryMethod):
        return {}
    loss = functools.partial(run.streamed_loss, original)
    figures = measure_sensitivities(
        run.method.rotary, loss, run.task, seed, _NUM_SEQUENCES, progress
    )
    run.free_memory()
    return figures


def weight_changes(
    method: Method, weights: Weights, errors: dict[str, MatrixMetrics]
) -> tuple[list[dict[str, Any]], float]:
    """Return each matrix's `errors` with how far training moved it, and the `trained_fraction`."""
    layers, moved, total = [], 0, 0
    for name in weights.names:
        original = weights.read(name)
        size, is_matrix = original.numel(), original.dim() > 1
        distance, norm = _distance(method.exported_weight(name), original)
        if not math.isfinite(distance):
            raise NonFiniteError(f"{name} is not finite after training. Lower the learning rate.")
        moved, total = moved + size * (distance > 0 and method.was_trained(name)), total + size
        if is_matrix:
            record = {"layer": name, "parameters": size, "weight_error": None}
            record.update(errors.get(name, {}))
            layers.append({**record, "distance": distance / norm if norm else distance})
    return layers, moved / total


def _distance(values: Tensor, original: Tensor) -> tuple[float, float]:
    """Return the norms of the difference and of `original`. This overwrites `original`."""
    original = original.to(values.device)
    norm = _norm(original)
    return _norm(original.sub_(values)), norm


def _norm(values: Tensor) -> float:
    # By rows first: one fp32 sum over millions of values loses digits.
    return torch.linalg.vector_norm(torch.atleast_2d(values), dim=-1).double().norm().item()


def gradient_errors(
    run: TrainingRun,
    original: WeightReader,
    references: ReferenceCache,
    progress: Callable[[], None],
) -> list[float]:
    """Return the relative error of the active blocks' gradient, for a few held-out sequences.

    The exact gradient is the original, unquantized model's. The list is empty if the method has no
    comparable gradient. Call this before training, with every block frozen.
    """
    batches = run.task.held_out("heldout", 1)[:_NUM_SEQUENCES]
    squares = torch.zeros(2, len(batches), dtype=torch.float64)
    scaled = run.step.loss_scale is not None  # The loss scale cancels in the ratio.

    def sketches(loss: Loss, names: Sequence[str]) -> Tensor:
        rows = []
        for batch in batches:
            scale = initial_loss_scale(batch.num_loss_terms) if scaled else 1
            _backward(loss, batch, run.device, scale)
            parameters = map(loss.model.get_parameter, names)
            rows.append(torch.cat([count_sketch(get_gradient(p)) for p in parameters]))
            loss.model.zero_grad()
            run.step.discard_gradients()
            progress()
        return torch.stack(rows)

    def method_sketches(names: Sequence[str]) -> Tensor:
        with run.method.temporarily_active(names, lambda: sketches(run.step.loss, names)):
            return sketches(run.step.loss, names)

    def original_sketches(names: Sequence[str]) -> Tensor:
        return sketches(run.streamed_loss(original, trained=names), names)

    depths = run.method.probe_groups()
    for names in depths:
        with run.uncompiled():  # Or another batch shape would change the graphs that are timed.
            key = f"gradient {names}"
            if run.method.is_exact:  # Computed even if cached, since this is also the warm-up.
                exact = actual = method_sketches(names)
                references.get(key, actual.clone)
            else:
                exact = references.get(key, functools.partial(original_sketches, names))
                run.free_memory()
                actual = method_sketches(names)
        squares += torch.stack([actual - exact, exact]).cpu().double().square().sum(2)
        run.free_memory()
    return [math.sqrt(gap / norm) for gap, norm in squares.t().tolist() if norm] if depths else []


def count_sketch(values: Tensor) -> Tensor:
    """Project `values` linearly onto at most `_BUCKETS` numbers, keeping the norm to about 1%.

    The whole gradients of a large model would take gigabytes for each sequence.
    """
    flat = values.detach().float().flatten()
    if len(flat) <= _BUCKETS:
        return flat.clone()
    random, rows = np.random.RandomState(0), flat.split(_BUCKETS)
    signs = torch.from_numpy(random.choice([-1.0, 1.0], 2 * _BUCKETS)).to(flat)
    total = flat.new_zeros(_BUCKETS)
    for row, start in zip(rows, random.randint(_BUCKETS, size=len(rows)).tolist(), strict=True):
        total[: len(row)].addcmul_(row, signs[start : start + len(row)])
    return total


def _backward(loss: Loss, batch: TaskBatch, device: torch.device, scale: float) -> None:
    """Backpropagate in training mode, which checkpointing needs, with a fixed dropout seed."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        loss.model.train()
        (loss.total(batch.to(device)) / batch.num_loss_terms * scale).backward()


class StepPacer:
    """Pauses a training run, so that the runs interleaved with it can take their steps.

    A round is one step, or under a time budget a share of that budget. `wait(round)` returns when
    no other run is further behind.
    """

    def __init__(self, wait: Callable[[float], object], job: Job) -> None:
        self._wait, self._job = wait, job
        self._round, self._blocks_passed, self._resumed_at = 0, 0, 0.0

    def steps(self, run: TrainingRun, history: History) -> Iterator[dict[str, Any]]:
        """Yield the step records of `run.train`, each with its round."""
        # Only a CPU pauses between blocks too: a GPU's queue of kernels would drain.
        per_block = self._job.interleaved and run.device.type == "cpu"
        blocks = find_blocks(run.method.model).values() if per_block else ()
        hooks = [block.register_forward_hook(self._after_block) for block in blocks]
        self._before_step(history)
        for record in run.train(history):
            record["round"] = self._round
            yield record
            if history.done < 1:
                self._before_step(history)
        for hook in hooks:
            hook.remove()

    def _before_step(self, history: History) -> None:
        by_time = self._job.settings.time_budget
        next_round = 1 + (int(history.done * _BUDGET_ROUNDS) if by_time else len(history.steps))
        if next_round > self._round:
            self._round, self._blocks_passed = next_round, 0
            self._pause()

    def _after_block(self, block: nn.Module, args: object, output: object) -> None:
        _hook_gradient(output, self._between_blocks)
        self._between_blocks()

    def _between_blocks(self, grad: Tensor | None = None) -> None:
        self._blocks_passed += 1
        if time.perf_counter() - self._resumed_at > _SLICE_SECONDS:
            self._pause()

    def _pause(self) -> None:
        with pause_timer():
            self._wait(self._round + 1 - 1 / (1 + self._blocks_passed))
        self._resumed_at = time.perf_counter()


def time_fixed_step(step: TrainingStep, batch: TaskBatch, progress: Callable[[], None]) -> float:
    """Time a step that is the same in every process, so that its variation shows the drift."""
    step.method.activate_fixed_blocks()
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < _FIXED_STEP_SECONDS:  # The first only warms up.
        seconds.append(timed(step.device, lambda: step.accumulate_gradients([batch]))[1])
        step.discard_gradients()
        progress()
    return statistics.fmean(seconds[1:])


def evaluate_export(
    run: TrainingRun, job: Job, progress: Callable[[], None], split: str = "heldout"
) -> Evaluation:
    """Evaluate the weights that would be exported, in the unmodified model."""
    size = export_batch_size(run, job)
    return run.evaluate(run.method.exported_weight, split=split, progress=progress, batch_size=size)


def export_batch_size(run: TrainingRun, job: Job) -> int:
    """Return the batch size for a model that reads all its weights again for each batch.

    It is larger where training has left room: that kept the activations of many blocks, and such a
    model keeps those of one.
    """
    has_room = getattr(run.step.loss, "chunked", False) and not job.settings.checkpointing
    factor = len(find_blocks(run.method.model)) // _BLOCKS_PER_BATCH if has_room else 1
    return job.settings.batch_size * min(max(1, factor), _MAX_BATCH_FACTOR)


def train_noise_floor(
    run: TrainingRun, job: Job, progress: Callable[[float], None]
) -> dict[str, Any] | None:
    """Repeat the reference run with rounded gradients. How far the two differ is training noise.

    Return the loss at each step and on each held-out sequence, or None if the run diverged. Only
    backward is rounded, so each step's loss is exact for this run's weights, on unseen text. It
    therefore shows how far the run has drifted from the reference by that step.
    """
    for block in find_blocks(run.method.model).values():
        block.register_forward_hook(lambda _, args, out: _hook_gradient(out, _round_significand))
    history = History()
    try:
        for _ in run.train(history):
            progress(history.done)
        run.method.freeze_all()
        exported = functools.partial(evaluate_export, run, job, lambda: progress(1.0))
        live = functools.partial(run.evaluate, progress=lambda: progress(1.0))
        sums = (exported if run.method.merges_adapters else live)().sums  # As for the reference.
        extra = exported(EXTRA).sums if job.has_extra else []
    except NonFiniteError:
        return None
    losses = [step["loss"] for step in history.steps]
    return {"losses": losses, "export_loss_sums": sums, "extra_loss_sums": extra}


def _hook_gradient(output: object, hook: Callable[[Tensor], Tensor | None]) -> None:
    """Register `hook` on the gradient of a block's hidden states, if they will have one."""
    hidden = output[0] if isinstance(output, tuple | list) else output
    if isinstance(hidden, Tensor) and hidden.requires_grad:
        hidden.register_hook(hook)


def _round_significand(grad: Tensor) -> Tensor:
    fraction, exponent = torch.frexp(grad.float())
    scale = 2**_SIGNIFICANT_BITS
    return torch.ldexp(fraction.mul_(scale).round_().div_(scale), exponent).to(grad.dtype)
