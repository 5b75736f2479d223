"""The peak of a training step and a rotation, at the worst position, and what it is made of."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qrotary_bench import compilations
from qrotary_bench.bench.learner import Learner
from qrotary_bench.bench.ledger import Ledger, storage_bytes
from qrotary_bench.bench.settings import StepSettings
from qrotary_bench.workload.sequences import Batch

_BORN_IN = {
    "forward": "activations",
    "logits": "logits",
    "backward": "activations",
    "update": "optimizer_state",
    "rotation": "other",
}


def full_batches(settings: StepSettings, vocabulary_size: int) -> list[Batch]:
    """A step with no padding and a loss on every token: the most that any data can ask for."""
    shape = (settings.batch_size, settings.seq_len)
    rows = np.random.RandomState(0).randint(vocabulary_size, size=shape, dtype=np.int32)
    return [Batch.of(rows)] * min(settings.grad_accum, 2)


class Meter:
    """Follows a learner's phases, and tells the ledger what each tensor is."""

    def __init__(self, learner: Learner, ledger: Ledger) -> None:
        self.learner, self.ledger = learner, ledger
        self.optimizer_bytes_per_param: float | None = None
        self.frozen_bytes_per_param: float | None = None

    def steps(self, batches: Sequence[Batch], count: int, progress: Callable[[], None]) -> None:
        loss, idle = self.learner.loss, self.learner.loss.mark
        loss.mark = self._mark
        try:
            for _ in range(count):
                self.learner.step(batches)
                self._tag_weights()
                progress()
        finally:
            loss.mark = idle

    def _mark(self, phase: str) -> None:
        if phase == "forward":
            self._tag_weights()
        elif phase == "update":
            self.ledger.tag(self._gradients(), "gradients")
            self.ledger.tag(self.learner.method.calibration_tensors(), "other")
            tensors, weights = self.learner.method.frozen_tensors()
            if weights:
                self.frozen_bytes_per_param = storage_bytes(tensors, self.learner.device) / weights
        elif phase == "rotation":
            states = {p: state for p, state in self.learner.inner_optimizer.state.items() if state}
            tensors = [value for state in states.values() for value in state.values()]
            self.ledger.tag(tensors, "optimizer_state")
            weights = sum(parameter.numel() for parameter in states)
            self.optimizer_bytes_per_param = storage_bytes(tensors, self.learner.device) / weights
        self.ledger.component = _BORN_IN[phase]

    def _tag_weights(self) -> None:
        parameters = list(self.learner.method.model.parameters())
        self.ledger.tag((p for p in parameters if not p.requires_grad), "dense_weights")
        self.ledger.tag(self.learner.method.frozen_tensors()[0], "packed_weights")
        self.ledger.tag((p for p in parameters if p.requires_grad), "active_weights")

    def _gradients(self) -> Iterator[Tensor]:
        for parameter in self.learner.method.model.parameters():
            packed = getattr(parameter, "packed_grad", None)
            yield from (packed and packed.total) or ()
            if parameter.grad is not None:
                yield parameter.grad


def measure_memory(
    learner: Learner,
    batches: Sequence[Batch],
    steps: int,
    progress: Callable[[], None],
    compiled: bool = False,
) -> dict[str, Any]:
    """Trains on, so call it after everything else."""
    meters, peaks = [], None
    if learner.device.type == "cuda":  # Loading and evaluation are not part of this figure.
        torch.cuda.reset_peak_memory_stats(learner.device)
        if compiled:  # First, before uncompiled steps make the allocator reserve more.
            peaks = compiled_peaks(learner, batches, steps, progress)
    for count in learner.method.heavy_positions(steps):
        meters.append(Meter(learner, Ledger(learner.device)))
        meters[-1].ledger.add_existing()
        with meters[-1].ledger, _uncompiled() if compiled else contextlib.nullcontext():
            meters[-1].steps(batches, count, progress)
    meter = max(meters, key=lambda meter: sum(meter.ledger.peak().values()))
    parts = meter.ledger.peak()
    result: dict[str, Any] = {
        "peak_device_bytes": sum(parts.values()),
        "frozen_bytes_per_param": meter.frozen_bytes_per_param,
        "optimizer_bytes_per_param": meter.optimizer_bytes_per_param,
    }
    if learner.device.type == "cuda":  # The allocator also sees workspaces and rounding.
        peak, reserved = peaks or _allocator_peaks(learner.device)
        parts["other"] = max(0, parts.get("other", 0) + peak - result["peak_device_bytes"])
        result.update(peak_device_bytes=peak, peak_reserved_bytes=reserved)
    return {**result, "components": parts}


def compiled_memory_note(device: torch.device) -> str:
    figures = "The peak's components are" if device.type == "cuda" else "The peak of tensors is"
    return f"{figures} measured on uncompiled steps: compiled code hides its allocations."


def _uncompiled() -> Any:
    return torch.compiler.set_stance("force_eager")


def compiled_peaks(
    learner: Learner, batches: Sequence[Batch], steps: int, progress: Callable[[], None]
) -> tuple[int, int]:
    """The allocator's. Tuning a kernel takes memory too, so a round that compiled is made again."""
    for _ in range(2):
        compiled_before = compilations.count()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(learner.device)
        for count in learner.method.heavy_positions(steps):
            for _ in range(count):
                learner.step(batches)
                progress()
        if compilations.count() == compiled_before:
            break
    return _allocator_peaks(learner.device)


def _allocator_peaks(device: torch.device) -> tuple[int, int]:
    return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
