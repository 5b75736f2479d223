"""One run: load, evaluate, train against the clock, evaluate again, and measure memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from qrotary_bench.bench.fidelity import movement, packing_errors
from qrotary_bench.bench.job import Job
from qrotary_bench.bench.timing import probe_seconds
from qrotary_bench.errors import NonFiniteError
from qrotary_bench.machine import compilations
from qrotary_bench.machine.clock import timed
from qrotary_bench.machine.devices import Placement
from qrotary_bench.machine.environment import hardware
from qrotary_bench.machine.host import peak_rss_bytes
from qrotary_bench.memory.peak import compiled_memory_note, full_batches, measure_memory
from qrotary_bench.training.loop import History
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.run import TrainingRun


class MeasuredRun:
    """Fills `result` as it goes, so that a run that fails keeps what it had measured."""

    def __init__(
        self, job: Job, result: dict[str, Any], report: Callable[[str, float], None]
    ) -> None:
        self.job, self.result, self._report = job, result, report
        self.metrics: dict[str, Any] = result.setdefault("metrics", {})
        self._report("loading", 0.0)
        settings = job.settings
        placement = Placement.named(str(settings.device), str(settings.compute_dtype))
        placement.make_current()
        result["hardware"] = hardware(placement.device)
        task = job.task.open(placement.precision)
        update = UpdateSettings(optimizer=settings.optimizer, lr=job.lr)
        self.training = TrainingRun(task, job.method, settings, placement, update, job.seed)
        self.full_batches = full_batches(task, settings.batch_size, settings.grad_accum)
        result["engine"] = self.training.method.engine

    def measure(self) -> None:
        errors = self._before_training()
        self._train()
        self._after_training(errors)
        if self.job.settings.timing_runs > 1:
            self.probe_speed()
        self._measure_memory()

    def probe_speed(self) -> None:
        seconds = probe_seconds(
            self.training.step, self.full_batches[0], self._progress("timing", 0.85)
        )
        self.result["probe_seconds"] = [seconds]

    def _before_training(self) -> dict[str, float]:
        """Returns each matrix's packing error."""
        run = self.training
        run.method.freeze_all()
        errors, self.metrics["weight_error"] = packing_errors(run.method, run.task.weights)
        before = run.evaluate(reference=self._original, progress=self._progress("evaluating", 0.1))
        self.metrics.update(initial_loss=before.loss, kl=before.kl)
        run.method.resume()
        return errors

    def _train(self) -> None:
        history = History(self.result.setdefault("steps", []))
        compiled_before = compilations.count()
        seconds = timed(self.training.device, self.training.warm_up)[1]
        history.compile_seconds = seconds if compilations.count() != compiled_before else 0.0
        for record in self.training.train(history):
            phase = f"step {record['step']}, loss {record['loss']:.3f}"
            self._report(phase, 0.2 + 0.6 * history.done)
        if history.tokens_per_s:
            self.metrics["tokens_per_s"] = history.tokens_per_s
        if history.compile_seconds:
            self.metrics["compile_seconds"] = history.compile_seconds

    def _after_training(self, errors: dict[str, float]) -> None:
        run, method, metrics = self.training, self.training.method, self.metrics
        evaluate = functools.partial(run.evaluate, progress=self._progress("evaluating", 0.8))
        method.freeze_all()
        run.tidy()
        self.result["layers"], metrics["trained_fraction"] = movement(
            method, run.task.weights, errors
        )
        self.result.update(notes=method.notes(), **method.details())
        metrics["master_bytes"] = method.master_bytes()
        metrics["eval_loss"] = evaluate().loss
        exported = evaluate(method.shipped)
        before, after = metrics["initial_loss"], exported.loss
        metrics["export_loss"] = after
        self.result["heldout"] = {"tokens": exported.terms, "export_loss_sums": exported.sums}
        if self.job.validate:
            metrics["validation_loss"] = evaluate(method.shipped, split="validation").loss
        if after > 2 * before:
            raise NonFiniteError(
                f"The held-out loss rose from {before:.3g} to {after:.3g}. Lower --lr."
            )

    def _measure_memory(self) -> None:
        step, compiled = self.training.step, self.job.settings.compile
        progress, steps = self._progress("measuring memory", 0.9), len(self.result["steps"])
        memory = measure_memory(step, self.full_batches, steps, progress, compiled)
        self.result["memory"] = memory.pop("components")
        self.metrics.update(memory, peak_rss_bytes=peak_rss_bytes())
        self.result["notes"] += step.loss.notes()
        if compiled:
            self.result["notes"].append(compiled_memory_note(step.device))

    def _original(self, name: str) -> torch.Tensor:
        """Before training, a dense embedding is the original and need not be read again."""
        values = self.training.method.unchanged(name)
        return self.training.task.weights.read(name) if values is None else values

    def _progress(self, phase: str, fraction: float) -> Callable[[], None]:
        return functools.partial(self._report, phase, fraction)
