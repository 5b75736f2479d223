"""One run: load, evaluate, train against the clock, evaluate again, and measure memory."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from qrotary_bench import compilations
from qrotary_bench.bench import quality
from qrotary_bench.bench.clock import timed
from qrotary_bench.bench.job import Job
from qrotary_bench.bench.loop import Progress, training_steps
from qrotary_bench.bench.memory import compiled_memory_note, full_batches, measure_memory
from qrotary_bench.bench.probe import probe_seconds
from qrotary_bench.bench.trainee import Trainee
from qrotary_bench.errors import NonFiniteError
from qrotary_bench.host import peak_rss_bytes


class Run(Trainee):
    """Fills `result` as it goes, so that a run that fails keeps what it had measured."""

    def __init__(
        self, job: Job, result: dict[str, Any], report: Callable[[str, float], None]
    ) -> None:
        self.job, self.result, self._report = job, result, report
        self.metrics: dict[str, Any] = result.setdefault("metrics", {})
        self._progress("loading", 0.0)()
        folders = Path(job.model_folder), Path(job.data_folder)
        super().__init__(job.settings, job.entry, job.seed, job.lr, *folders)
        size = self.checkpoint.config.get_text_config().vocab_size
        self.full_batches = full_batches(self.settings, size)
        result["engine"] = self.method.engine

    def measure(self) -> None:
        heldout, metrics = self.split("heldout").in_order(self.settings.batch_size), self.metrics
        self.method.freeze_all()
        errors, metrics["weight_error"] = quality.packing_errors(self.method, self.checkpoint)
        dense = self.streamed(self._original)
        before = quality.evaluate(
            self.learner.loss, heldout, self._progress("evaluating", 0.1), dense
        )
        metrics.update(initial_loss=before.loss, kl=before.kl)
        del dense
        self.tidy()
        self.method.resume()

        self._train()

        progress = self._progress("evaluating", 0.8)
        self.method.freeze_all()
        self.tidy()
        self.result["layers"], metrics["trained_fraction"] = quality.movement(
            self.method, self.checkpoint, errors
        )
        self.result.update(notes=self.method.notes(), **self.method.details())
        metrics["master_bytes"] = self.method.master_bytes()
        metrics["eval_loss"] = quality.evaluate(self.learner.loss, heldout, progress).loss
        shipped = self.streamed(self.method.shipped)
        exported = quality.evaluate(shipped, heldout, progress)
        metrics["export_loss"] = exported.loss
        self.result["heldout"] = {"tokens": exported.tokens, "export_loss_sums": exported.sums}
        if self.job.validate:
            validation = self.split("validation").in_order(self.settings.batch_size)
            metrics["validation_loss"] = quality.evaluate(shipped, validation, progress).loss
        del shipped
        self.tidy()
        if exported.loss > 2 * before.loss:
            raise NonFiniteError(
                f"The held-out loss rose from {before.loss:.3g} to {exported.loss:.3g}. Lower --lr."
            )

        if self.job.settings.timing_runs > 1:
            self.probe_speed()
        progress, steps = self._progress("measuring memory", 0.9), len(self.result["steps"])
        memory = measure_memory(
            self.learner, self.full_batches, steps, progress, self.settings.compile
        )
        self.result["memory"] = memory.pop("components")
        metrics.update(memory, peak_rss_bytes=peak_rss_bytes())
        self.result["notes"] += self.learner.loss.notes()
        if self.settings.compile:
            self.result["notes"].append(compiled_memory_note(self.device))

    def probe_speed(self) -> None:
        progress = self._progress("timing", 0.85)
        seconds = probe_seconds(self.learner, self.full_batches[0], progress)
        self.result["probe_seconds"] = [seconds]

    def warm_up(self) -> None:
        """A forward and a backward that update nothing, so that first-call costs are not timed."""
        self.learner.accumulate(self.batches(0))
        self.learner.discard_gradients()
        torch.manual_seed(self.job.seed)

    def _train(self) -> None:
        progress = Progress(self.result.setdefault("steps", []))
        compiled_before = compilations.count()
        seconds = timed(self.device, self.warm_up)[1]
        progress.compile_seconds = seconds if compilations.count() != compiled_before else 0.0
        for record in training_steps(self, progress):
            phase = f"step {record['step']}, loss {record['loss']:.3f}"
            self._report(phase, 0.2 + 0.6 * progress.done)
        if progress.tokens_per_s:
            self.metrics["tokens_per_s"] = progress.tokens_per_s
        if progress.compile_seconds:
            self.metrics["compile_seconds"] = progress.compile_seconds

    def _original(self, name: str) -> torch.Tensor:
        """Before training, a dense embedding is the original and need not be read again."""
        values = self.method.unchanged(name)
        return self.checkpoint.read(name) if values is None else values

    def _progress(self, phase: str, fraction: float) -> Callable[[], None]:
        return functools.partial(self._report, phase, fraction)
