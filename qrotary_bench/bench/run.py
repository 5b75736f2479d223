"""One run in a worker: load, evaluate, train and time, evaluate again, and measure memory."""

import dataclasses
import functools
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qrotary_bench.bench import measures
from qrotary_bench.bench.job import Job, Phase, Supervisor
from qrotary_bench.bench.measures import ReferenceCache, StepPacer, quantization_errors
from qrotary_bench.bench.scheduling import EVALUATING, LOADING, MEASURING, REPEATS, TRAINING
from qrotary_bench.bench.serving import measure_served
from qrotary_bench.data.corpus import EXTRA
from qrotary_bench.errors import NonFiniteError
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import Placement, timed
from qrotary_bench.machine.environment import describe_hardware
from qrotary_bench.machine.host import RssMeter
from qrotary_bench.memory import (
    compiled_memory_note,
    frozen_bytes_per_param,
    measure_memory,
    worst_case_batches,
)
from qrotary_bench.reports.records import INTERRUPTED
from qrotary_bench.training.generation import CheckRunner, CheckWork
from qrotary_bench.training.loop import History, format_step, preserve_buffers
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.run import NonFiniteStartCheck, TrainingRun
from qrotary_bench.training.sensitivity import MatrixMetrics
from qrotary_bench.training.settings import RunSettings


class MeasuredRun:
    """A run that fills `result` as it goes, so that a failure keeps what was already measured.

    The supervisor stores it after each `Phase`. A job that is `resumed` does only the other phases.
    """

    def __init__(
        self, job: Job, result: dict[str, Any], supervisor: Supervisor | None = None
    ) -> None:
        self.job, self.result, self._supervisor = job, result, supervisor or Supervisor()
        self._report, self._wait = self._supervisor.progress, self._supervisor.wait
        self._wait(LOADING, 0)
        self._report("loading", 0.0)
        settings = job.settings
        self._placement = Placement.from_name(str(settings.device), str(settings.compute_dtype))
        self._placement.make_current()
        result["hardware"] = describe_hardware(self._placement.device)
        if job.resumed and job.resumed["hardware"] == result["hardware"]:  # Or it starts afresh.
            result.update(job.resumed)
        self._rss = RssMeter()
        self._done = [*map(Phase, result.pop("phases", ()))]
        self.metrics: dict[str, Any] = result.setdefault("metrics", {})
        self.training = self._load(settings)
        task = self.training.task
        self.largest_batches = worst_case_batches(task, settings.batch_size, settings.grad_accum)
        result.update(engine=self.training.method.engine, emulated=self.training.method.is_emulated)

    def measure(self) -> None:
        if Phase.TRAINING in self._done:
            self.training.method.freeze_all()
        else:
            self._train_and_evaluate()
        if Phase.MEMORY not in self._done:
            if self.job.also_time_step:
                self.time_step()
            self._measure_memory()
            self._keep(Phase.MEMORY)
        if self.job.also_noise_floor:
            self._train_noise_floor()
        self._note_compile_failure()
        self._supervisor.keep(self.result)  # It is complete. Repeats only refine its speed.
        self._repeat_timing()

    def _train_and_evaluate(self) -> None:
        job, supervisor = self.job, self._supervisor
        start = NonFiniteStartCheck(self.training, job.task, self._placement.precision)
        if is_resumed := Phase.QUANTIZATION in self._done:
            self.training.method.freeze_all()  # Without master weights, this changes the weights.
        else:
            size = job.settings.batch_size
            with start.evaluating(size), preserve_buffers(self.training.method.model):
                self.result["matrix_errors"] = self._before_training()
            self._keep(Phase.QUANTIZATION)
        self.training.method.resume()
        with start.training():
            self._train(is_warm=not is_resumed)
        supervisor.hold_weights(True)
        self._wait(EVALUATING, 0)
        self._after_training(self.result.pop("matrix_errors"))
        if job.checks:
            self._run_checks()
        self._keep(Phase.TRAINING)
        if job.also_noise_floor:  # It goes first, since what is undecided depends on that.
            self._evaluate_extra()
            self._wait(MEASURING, 0)
        else:
            self._wait(MEASURING, 1)
            self._evaluate_extra()

    def _evaluate_extra(self) -> None:
        """Evaluate more held-out sequences if they are wanted, as the trained weights' last use."""
        if self.job.has_extra and self._supervisor.wants_extra():
            progress = self._phase("evaluating more sequences", 0.84)
            extra = measures.evaluate_export(self.training, self.job, progress, EXTRA)
            sums = {"extra_tokens": extra.num_loss_terms, "extra_loss_sums": extra.sums}
            self.result["heldout"].update(sums)
            self._keep()
        self._supervisor.hold_weights(False)

    def _keep(self, *finished: Phase) -> None:
        self._done += finished
        self._note_peak_rss()
        if Phase.TRAINING in self._done:
            self._note_compile_failure()
        self._supervisor.keep({**self.result, "status": INTERRUPTED, "phases": self._done})

    def _note_peak_rss(self) -> None:
        """Record the highest of the processes that the run has had."""
        peaks = self.metrics.get("peak_rss_bytes"), self._rss.peak()
        self.metrics["peak_rss_bytes"] = max(filter(None, peaks), default=None)

    def time_step(self) -> None:
        step, progress = self.training.step, self._phase("timing one step", 0.85)
        seconds = measures.time_fixed_step(step, self.largest_batches[0], progress)
        self.result["probe_seconds"] = [seconds]

    def _note_compile_failure(self) -> None:
        if (failure := self.training.compile_failure) and not self.result.get("compile_failure"):
            self.result["compile_failure"] = failure
            self.result["notes"].append(failure)

    def _load(self, settings: RunSettings) -> TrainingRun:
        job, task = self.job, self.job.task.open(self._placement.precision)
        update = UpdateSettings.of(settings, job.lr)
        if self.result.get("compile_failure"):  # A reloaded run stays uncompiled, like the first.
            settings = dataclasses.replace(settings, compile=False)
        arguments = task, job.spec, settings, self._placement, update, job.seed
        return TrainingRun(
            *arguments, auto_compiled=job.auto_compiled, uses_legacy_lora=job.uses_legacy_lora
        )

    def _before_training(self) -> dict[str, MatrixMetrics]:
        """Evaluate the untrained model. Return each matrix's quantization error and sensitivity."""
        run, references = self.training, ReferenceCache(self.job, self.training.device)
        run.method.freeze_all()
        errors, self.metrics["weight_error"] = quantization_errors(run.method, run.task.weights)
        before = run.evaluate(
            reference=self._read_original if run.task.has_kl and not run.method.is_exact else None,
            progress=self._phase("evaluating", 0.05),
            memo=references.get,
        )
        kl = 0.0 if run.task.has_kl and run.method.is_exact else before.kl
        self.metrics.update(initial_loss=before.loss, kl=kl)
        if before.metrics:
            self.result["task_metrics"] = {"before": before.metrics}
        self.result["heldout"] = {"tokens": before.num_loss_terms, "initial_loss_sums": before.sums}
        progress = self._phase("measuring sensitivity", 0.1)
        figures = measures.matrix_sensitivities(run, self._read_original, self.job.seed, progress)
        progress = self._phase("measuring gradient error", 0.15)
        gradient = measures.gradient_errors(run, self._read_original, references, progress)
        self.result["gradient_errors"] = gradient if all(map(math.isfinite, gradient)) else []
        return {name: {"weight_error": e, **figures.get(name, {})} for name, e in errors.items()}

    def _train(self, is_warm: bool) -> None:
        run, history = self.training, History(self.result.setdefault("steps", []))
        self._warm_up(history, is_warm)
        for record in self._paced_steps(TRAINING, run, history):
            self._report(format_step(record), 0.25 + 0.5 * history.done)
            if history.tokens_per_s != self.metrics.get("tokens_per_s"):
                self.metrics["tokens_per_s"] = history.tokens_per_s
                self.result["timed_steps"] = record["step"]
        self.metrics["padding_share"] = history.padding_share
        self.metrics["skipped_steps"] = history.skipped if run.step.loss_scale else None
        self.result.update(
            notes=history.notes(run.method.rotating_blocks()), adapter_lr=run.adapter_lr
        )
        if history.compile_seconds:
            self.metrics["compile_seconds"] = history.compile_seconds

    def _warm_up(self, history: History, is_warm: bool) -> None:
        """Warm up, unless measuring the gradient error did: on a CPU, uncompiled, without LoRA."""
        run, compiled_before = self.training, compat.num_compilations()
        eager_cpu = run.device.type == "cpu" and not self.job.settings.compile
        if is_warm and eager_cpu and run.method.probe_groups() and not run.method.merges_adapters:
            return run.reseed()
        with preserve_buffers(run.method.model):
            seconds = timed(run.device, run.warm_up)[1]
        history.compile_seconds = seconds if compat.num_compilations() != compiled_before else 0.0

    def _after_training(self, errors: dict[str, MatrixMetrics]) -> None:
        run, method, metrics = self.training, self.training.method, self.metrics
        progress = self._phase("evaluating", 0.8)
        evaluate_export = functools.partial(measures.evaluate_export, run, self.job, progress)
        method.freeze_all()
        run.free_memory()
        changes = measures.weight_changes(method, run.task.weights, errors)
        self.result["layers"], metrics["trained_fraction"] = changes
        self.result.update(notes=method.notes() + self.result["notes"], **method.details())
        metrics["master_bytes"] = method.master_bytes()
        metrics["frozen_bytes_per_param"] = frozen_bytes_per_param(run.step)
        frozen = run.evaluate(progress=progress)
        exported = frozen if method.is_exact and not method.merges_adapters else evaluate_export()
        before, after = metrics["initial_loss"], exported.loss
        metrics.update(eval_loss=frozen.loss, export_loss=after)
        self.result["heldout"]["export_loss_sums"] = exported.sums
        if exported.metrics:
            self.result["task_metrics"]["after"] = exported.metrics
        if self.job.validate:
            metrics["validation_loss"] = evaluate_export("validation").loss
        if after > before + abs(before):  # A custom task's loss may be negative.
            raise NonFiniteError(
                f"The held-out loss rose from {before:.3g} to {after:.3g}. Lower --lr."
            )
        with self._rss.aside():  # Or the reference's peak would depend on the other rows' formats.
            progress = self._phase("evaluating as served", 0.81)
            served = measure_served(run, self.job, exported, progress)
        self.result["notes"] += served.pop("notes", ())
        self.result["served"], sums = served, served.get("loss_sums")
        metrics["served_loss"] = exported._replace(sums=sums).loss if sums else None

    def _run_checks(self) -> None:
        """Collect the checks' outputs. The parent scores them, because it has the tokenizer."""
        job, run = self.job, self.training
        progress = self._phase("measuring exact match or forgetting", 0.82)
        examiner = CheckRunner(CheckWork(*job.checks), job.settings, self._placement, progress)
        self.result["check_outputs"] = [
            examiner.outputs(run.task, run.task.weights.read, ReferenceCache(job, run.device).get),
            examiner.outputs(run.task, run.method.exported_weight),
        ]

    def _measure_memory(self) -> None:
        step, compiled = self.training.step, self.training.compiled
        progress, steps = self._phase("measuring memory", 0.9), len(self.result["steps"])
        smallest = [self.training.task.smallest_batch()] if step.device.type == "cpu" else None
        memory = measure_memory(step, self.largest_batches, steps, progress, compiled, smallest)
        self.result["memory"] = memory.pop("components")
        self.metrics.update(memory)
        self.result["notes"] += step.notes()
        if self.training.compiled:
            self.result["notes"].append(compiled_memory_note(step.device))

    def _repeat_timing(self) -> None:
        """Train again while there is time, and average each step's time: short runs are noisy."""
        settings, steps, count = self.job.settings, self.result["steps"], 1
        wanted = settings.timing_runs > 1 and not (settings.time_budget or settings.compile)
        while wanted and "timed_steps" in self.result and self._wait(REPEATS + count - 1, 0):
            self._report("repeating the timing", 1.0)
            again = self._paced_steps(REPEATS + count - 1, self._reload(settings), History())
            count += 1
            for repeat, step in zip(again, steps, strict=True):
                step["seconds"] += (repeat["seconds"] - step["seconds"]) / count
            timed_steps = [s for s in steps[: self.result["timed_steps"]] if not s["compiled"]]
            tokens, seconds = (sum(s[key] for s in timed_steps) for key in ("tokens", "seconds"))
            self.metrics["tokens_per_s"], self.result["timings"] = tokens / seconds, count

    def _train_noise_floor(self) -> None:
        steps = len(self.result["steps"])
        settings = dataclasses.replace(self.job.settings, steps=steps, time_budget=None)
        has_extra = bool(self.result["heldout"].get("extra_tokens"))  # An interrupt may lose them.
        self.result["twin"] = measures.train_noise_floor(
            self._reload(settings),
            dataclasses.replace(self.job, has_extra=has_extra),
            lambda done: self._report("measuring training noise", 1 + done / 2),
        )

    def _reload(self, settings: RunSettings) -> TrainingRun:
        """Free the model, and load a fresh one. Call this only after memory has been measured."""
        del self.training
        gc.collect()
        self.training = self._load(settings)
        self.training.reseed()
        return self.training

    def _paced_steps(
        self, stage: int, run: TrainingRun, history: History
    ) -> Iterator[dict[str, Any]]:
        return StepPacer(functools.partial(self._wait, stage), self.job).steps(run, history)

    def _read_original(self, name: str) -> torch.Tensor:
        """Return an original weight, before training. An unquantized embedding is not reread."""
        values = self.training.method.original_copy(name)
        return self.training.task.weights.read(name) if values is None else values

    def _phase(self, phase: str, fraction: float) -> Callable[[], None]:
        return functools.partial(self._report, phase, fraction)
