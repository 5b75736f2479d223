"""What a run measures beside its loss: quantization error, gradient error, timing and the noise
floor."""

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
from qrotary_bench.errors import NonFiniteError
from qrotary_bench.machine.devices import pause_timer, timed
from qrotary_bench.machine.host import disk_shortfall
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.rotary.weights.gradients import get_gradient
from qrotary_bench.training.loop import History, TrainingStep
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.methods.rotary import RotaryMethod
from qrotary_bench.training.optimizers import starting_scale
from qrotary_bench.training.run import Read, TrainingRun
from qrotary_bench.training.sensitivity import Figures, sensitivities
from qrotary_bench.training.tasks.base import Loss, TaskBatch, Weights

# What the original model gives, worked out by the first run and kept for the rest.

_MOST_BYTES = 2**30  # Beyond this each run works the rest out for itself.


class References:
    """Tensors in the comparison's scratch folder. Another interpreter has its own."""

    def __init__(self, job: Job, device: torch.device) -> None:
        settings = dataclasses.replace(job.settings, master_dir=None, device=device.type)
        alike = hashlib.sha256(ascii([sys.executable, job.task, settings]).encode()).hexdigest()
        self._folder, self._device = Path(job.scratch) / f"references-{alike[:16]}", device
        self._folder.mkdir(exist_ok=True)

    def get(self, key: str, make: Callable[[], Tensor]) -> Tensor:
        path = self._folder / hashlib.sha256(key.encode()).hexdigest()
        if path.exists():
            return torch.load(path, map_location=self._device, weights_only=True)
        values = make()
        with contextlib.suppress(OSError, RuntimeError):  # Keeping it only saves time.
            self._keep(values, path)
        return values

    def _keep(self, values: Tensor, path: Path) -> None:
        kept = sum(file.stat().st_size for file in self._folder.iterdir())
        if kept + values.nbytes < _MOST_BYTES and not disk_shortfall(self._folder, _MOST_BYTES):
            partial = path.with_suffix(f".{os.getpid()}")  # A run on another device may be reading.
            torch.save(values, partial)
            partial.replace(path)


# What packing and training did to each matrix.

_KL_SEQUENCES = 4


def packing_errors(method: Method, weights: Weights) -> tuple[dict[str, float], float | None]:
    """The relative Frobenius error of each frozen matrix, and of all together."""
    errors, squares = {}, [0.0, 0.0]
    for name in weights.names:
        packed = method.as_packed(name)
        if packed is not None:
            error, norm = _distance(packed, weights.read(name))
            errors[name] = error / norm if norm else error
            squares = [squares[0] + error**2, squares[1] + norm**2]
    return errors, math.sqrt(squares[0] / squares[1]) if squares[1] else None


def rounding_figures(
    run: TrainingRun, original: Read, seed: int, progress: Callable[[], None]
) -> dict[str, Figures]:
    """Each frozen matrix's sensitivity, and its operands' lost values. A baseline has none."""
    if not isinstance(run.method, RotaryMethod):
        return {}
    stock = functools.partial(run.stock_loss, original)
    found = sensitivities(run.method.rotary, stock, run.task, seed, _KL_SEQUENCES, progress)
    run.tidy()
    return found


def movement(
    method: Method, weights: Weights, errors: dict[str, Figures]
) -> tuple[list[dict[str, Any]], float]:
    """A record for each matrix, and the share of all parameters in tensors that changed."""
    layers, moved, total = [], 0, 0
    for name in weights.names:
        original = weights.read(name)
        size, is_matrix = original.numel(), original.dim() > 1
        distance, norm = _distance(method.shipped(name), original)
        if not math.isfinite(distance):
            raise NonFiniteError(f"{name} is not finite after training. Lower the learning rate.")
        moved, total = moved + size * (distance > 0 and method.trained(name)), total + size
        if is_matrix:
            record = {"layer": name, "parameters": size, "weight_error": None}
            record.update(errors.get(name, {}))
            layers.append({**record, "distance": distance / norm if norm else distance})
    return layers, moved / total


def _distance(values: Tensor, original: Tensor) -> tuple[float, float]:
    """The norms of the difference and of the original, which is overwritten."""
    original = original.to(values.device)
    norm = _norm(original)
    return _norm(original.sub_(values)), norm


def _norm(values: Tensor) -> float:
    # By rows first: one fp32 sum over millions of values loses digits.
    return torch.linalg.vector_norm(torch.atleast_2d(values), dim=-1).double().norm().item()


# How far a format bends the active blocks' gradient from the stock dense model's.

_GRADIENT_SEQUENCES = 4
_BUCKETS = 16_381  # A prime, so that no column of a matrix falls into one bucket.


def gradient_errors(
    run: TrainingRun, original: Read, references: References, progress: Callable[[], None]
) -> list[float]:
    """For each of a few held-out sequences, the distance over the norm of the dense gradient.

    Empty if the method has no such gradient. Call it before training, with everything frozen.
    """
    batches = run.task.held_out("heldout", 1)[:_GRADIENT_SEQUENCES]
    squares = torch.zeros(2, len(batches), dtype=torch.float64)
    scaled = run.step.scale is not None  # Both gradients alike, so their ratio is as it was.

    def sketches(loss: Loss, names: Sequence[str]) -> Tensor:
        rows = []
        for batch in batches:
            _backward(
                loss, batch, run.device, starting_scale(batch.num_loss_terms) if scaled else 1
            )
            rows.append(
                torch.cat([sketch(get_gradient(loss.model.get_parameter(n))) for n in names])
            )
            loss.model.zero_grad()
            run.step.discard_gradients()
            progress()
        return torch.stack(rows)

    def own(names: Sequence[str]) -> Tensor:
        with run.method.trial(names, lambda: sketches(run.step.loss, names)):
            return sketches(run.step.loss, names)

    def stock(names: Sequence[str]) -> Tensor:
        return sketches(run.stock_loss(original, trained=names), names)

    depths = run.method.depths()
    for names in depths:
        with run.uncompiled():  # Or another batch shape would change the graphs that are timed.
            key = f"gradient {names}"
            if run.method.is_exact:  # Made even if it is kept, since this is also the warm-up.
                exact = found = own(names)
                references.get(key, found.clone)
            else:
                exact = references.get(key, functools.partial(stock, names))
                run.tidy()
                found = own(names)
        squares += torch.stack([found - exact, exact]).cpu().double().square().sum(2)
        run.tidy()
    return [math.sqrt(gap / norm) for gap, norm in squares.t().tolist() if norm] if depths else []


def sketch(values: Tensor) -> Tensor:
    """At most `_BUCKETS` numbers, linear in `values`, whose norm is theirs to within about 1%.

    A count sketch: the whole gradients of a large model would take gigabytes for each sequence.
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
    """In training mode, for its checkpointing, and so with the same dropout in every model."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        loss.model.train()
        (loss.total(batch.to(device)) / batch.num_loss_terms * scale).backward()


# Where a training run hands the machine to the other rows.

_BUDGET_ROUNDS = 20
# On a shared machine, turns of this length left a third of the noise of turns of a second.
_TURN_SECONDS = 0.2


class Pacing:
    """A round is one step, or under a time budget a share of it.

    `wait(round)` returns when no other run is further behind.
    """

    def __init__(self, wait: Callable[[float], object], job: Job) -> None:
        self._wait, self._job = wait, job
        self._round, self._blocks_passed, self._since = 0, 0, 0.0

    def steps(self, run: TrainingRun, history: History) -> Iterator[dict[str, Any]]:
        """Those of `run.train`, each with its round."""
        # Only a CPU pauses between blocks too: a GPU would lose its queue of work.
        finely = self._job.interleaved and run.device.type == "cpu"
        blocks = find_blocks(run.method.model).values() if finely else ()
        hooks = [block.register_forward_hook(self._passed) for block in blocks]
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
        following = 1 + (int(history.done * _BUDGET_ROUNDS) if by_time else len(history.steps))
        if following > self._round:
            self._round, self._blocks_passed = following, 0
            self._pause()

    def _passed(self, block: nn.Module, args: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple | list) else output
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(self._between_blocks)
        self._between_blocks()

    def _between_blocks(self, grad: Tensor | None = None) -> None:
        self._blocks_passed += 1
        if time.perf_counter() - self._since > _TURN_SECONDS:
            self._pause()

    def _pause(self) -> None:
        with pause_timer():
            self._wait(self._round + 1 - 1 / (1 + self._blocks_passed))
        self._since = time.perf_counter()


# A short timing, repeated in several processes to show how the machine drifts.

_PROBE_SECONDS = 0.5


def probe_seconds(step: TrainingStep, batch: TaskBatch, progress: Callable[[], None]) -> float:
    """Time work that is the same in every process. How it varies between them is the drift."""
    step.method.fixed_position()
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < _PROBE_SECONDS:  # The first only warms up.
        seconds.append(timed(step.device, lambda: step.accumulate([batch]))[1])
        step.discard_gradients()
        progress()
    return statistics.fmean(seconds[1:])


# The reference's twin: the same run with other rounding. Their distance is training noise.

# FP8's. With 7 the twin often stayed close at rates where 8-bit formats had parted from dense.
_SIGNIFICANT_BITS = 4


def train_twin(run: TrainingRun, progress: Callable[[float], None]) -> dict[str, Any] | None:
    """Its loss at each step and on each held-out sequence; None if it diverged.

    Only backward is rounded. So each step's loss is exact for the twin's weights, on text that it
    has not seen, and says how far it has parted from the reference by then.
    """
    for block in find_blocks(run.method.model).values():
        block.register_forward_hook(_round_backward)
    history = History()
    try:
        for _ in run.train(history):
            progress(history.done)
        run.method.freeze_all()
        shipped = run.method.shipped if run.method.merges else None
        sums = run.evaluate(shipped, progress=lambda: progress(1.0)).sums
    except NonFiniteError:
        return None
    return {"losses": [step["loss"] for step in history.steps], "export_loss_sums": sums}


def _round_backward(block: nn.Module, args: Any, output: Any) -> None:
    hidden = output[0] if isinstance(output, tuple | list) else output
    if isinstance(hidden, Tensor) and hidden.requires_grad:
        hidden.register_hook(_rounded)


def _rounded(grad: Tensor) -> Tensor:
    fraction, exponent = torch.frexp(grad.float())
    levels = 2**_SIGNIFICANT_BITS
    return torch.ldexp(fraction.mul_(levels).round_().div_(levels), exponent).to(grad.dtype)
