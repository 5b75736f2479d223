"""The steps of `train`: evaluations and checkpoints between them, and after errors and signals."""

import contextlib
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch

from qrotary_bench.errors import InputError, NonFiniteError
from qrotary_bench.files import atomic_rename, train_outputs
from qrotary_bench.finetune import results
from qrotary_bench.finetune.checkpoints import (
    DIVERGED,
    Checkpoints,
    RunFolder,
    read_snapshot,
    write_snapshot,
)
from qrotary_bench.finetune.settings import TrainSettings
from qrotary_bench.finetune.trackers import TrackedRun, Trackers
from qrotary_bench.machine import environment
from qrotary_bench.machine.devices import DTYPES, get_rng_states, set_rng_states
from qrotary_bench.machine.distributed import (
    LostRankError,
    Ranks,
    destroy_distributed,
    detect_lost_rank,
)
from qrotary_bench.machine.host import peak_rss_bytes
from qrotary_bench.migrations import CURRENT_DEFAULTS, RECORD_VERSION, upgrade_train_record
from qrotary_bench.models.export import Origin
from qrotary_bench.models.pretrained_weights import PretrainedWeights, ReinitializedWeights
from qrotary_bench.models.served.plan import (
    ServingPlan,
    container_of,
    live_matrices,
    suggest_format,
)
from qrotary_bench.models.served.weights import CodeFolder, keep_codes, keep_own_codes
from qrotary_bench.progress import ProgressListener
from qrotary_bench.reports.records import TrainRecord
from qrotary_bench.rotary.model import check_ranks_start_equal
from qrotary_bench.rotary.rotation import RotationDriver
from qrotary_bench.rotary.sharding import at_first_rank
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.loop import History, TrainingStep, format_step
from qrotary_bench.training.methods.rotary import RotaryMethod
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.run import NonFiniteStartCheck, TrainingRun
from qrotary_bench.training.tasks.causal_lm import CausalLm, CausalLmInputs

_SAVE_SECONDS = 600
# After an error: how long to wait for ranks that have met it too, and for those still in a step.
_FAILED_SECONDS, _WORKING_SECONDS = 2, 20
# A closed terminal sends SIGHUP, and schedulers warn with the last four.
_SIGNAL_NAMES = ("INT", "TERM", "HUP", "QUIT", "BREAK", "USR1", "USR2", "ALRM", "XCPU")
_SIGNALS = [getattr(signal, f"SIG{n}") for n in _SIGNAL_NAMES if hasattr(signal, f"SIG{n}")]
# It takes the error, and whether this rank's weights match its history. They do not if it has made
# an update that another rank's error kept out of the history.
_Save = Callable[[Exception, bool], None]


class StoppedError(Exception):
    """The run was asked to stop, and has saved."""


class _DeferredStop:
    """Holds back the signals that would end the process, until the step has ended and is saved.

    A second Ctrl-C stops at once. SIGTERM does not: a scheduler may send it more than once.
    """

    def __init__(self) -> None:
        self.requested = False

    def __enter__(self) -> "_DeferredStop":
        # A signal that is ignored, as under nohup, or that has a handler, would not end the run.
        caught = (n for n in _SIGNALS[2:] if signal.getsignal(n) == signal.SIG_DFL)
        self._handlers = {n: signal.signal(n, self._handle) for n in (*_SIGNALS[:2], *caught)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        if self.requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.requested = True


class _Rescue:
    """Saves the steps so far when an error ends the run."""

    def __init__(self, step: TrainingStep, driver: RotationDriver, save: _Save) -> None:
        self._step, self._save = step, save
        self._mark()
        self._failed_rotation: Exception | None = None
        driver.end_active_period = self._end_active_period
        step.inner_optimizer.register_step_post_hook(self._after_update)

    def after_step(self) -> None:
        self._mark()
        if self._failed_rotation:
            raise self._failed_rotation

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """On an error, roll the failed step back, so that a resumed run repeats it, and save."""
        self._mark()
        try:
            yield
        except StoppedError:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the step's memory.
            with contextlib.suppress(Exception):  # The first error is the one to show.
                self._roll_back()
                self._save(error, not self._updated)
            raise

    def _roll_back(self) -> None:
        self._step.discard_gradients()
        state = self._step.inner_optimizer.state
        for parameter in state.keys() - self._with_state:  # It may be half initialized.
            del state[parameter]
        set_rng_states(self._generators, self._step.device)

    def _after_update(self, *arguments: object) -> None:
        self._updated = True

    def _mark(self) -> None:
        """Remember the point to roll back to."""
        self._generators = get_rng_states(self._step.device)
        self._with_state, self._updated = set(self._step.inner_optimizer.state), False

    def _end_active_period(self, driver: RotationDriver) -> None:
        """Rotate, and hold any error back until the step, whose update is made, is recorded."""
        try:
            driver.advance()
        except Exception as error:
            self._failed_rotation = error


class FineTune:
    """One run. Rank 0 alone evaluates, logs and exports. Sharded ranks send it their weights."""

    def __init__(
        self,
        inputs: PreparedInputs[TrainSettings],
        ranks: Ranks,
        checkpoints: Checkpoints,
        listener: ProgressListener,
    ) -> None:
        self.settings = settings = inputs.settings
        self._checkpoints, self._listener = checkpoints, listener
        file_options = {"export_dtype": settings.export_dtype, "keep": settings.keep}
        self._shared = {**inputs.shared, **file_options, **CURRENT_DEFAULTS}
        self._source = cast(CausalLmInputs, inputs.source).model
        (seed,), (lr,) = settings.seeds, settings.lr
        update = UpdateSettings.of(settings, lr)
        task = inputs.task.open(inputs.placement.precision)
        self.run = TrainingRun(
            task,
            settings.backend,
            settings,
            inputs.placement,
            update,
            seed,
            ranks,
            settings.shard_size,
            inputs.auto_compiled,
        )
        self.method = cast(RotaryMethod, self.run.method)
        self.ranks, self.history, self._saved_step = ranks, History(), 0
        self._weights = cast(ReinitializedWeights, task.weights)
        self._origin = Origin(self._weights, self.method.model, self._source)
        self._inherited: list[str] = []
        self._start = NonFiniteStartCheck(self.run, inputs.task, inputs.placement.precision)
        self._rescue = _Rescue(self.run.step, self.method.driver, self._save_on_error)
        self._matrices = live_matrices(self.method.model)
        self._serve_as, self._unserved = suggest_format(self.method.model, self._matrices)
        if self._unserved and all(container_of(matrix.backend) for matrix in self._matrices):
            listener.log(f"Warning: this run cannot be served as it trains. {self._unserved}")
        if note := self.method.rotary.quantized_twice:
            listener.log(f"Warning: {note}")
        if ranks.world_size > 1:
            check_ranks_start_equal(self.method.rotary, ranks)
        torch.manual_seed(seed + ranks.rank * 2**20)

    def resume(self, checkpoint: Path, data_changed: bool) -> None:
        self.history, self._inherited = read_snapshot(checkpoint, self.run.step, self.method.driver)
        if self.ranks.mismatched_keys({"step": len(self.history.steps)}):
            raise InputError(f"The ranks find different checkpoints in {checkpoint.parent}. Retry.")
        self.run.free_memory()
        self._saved_step = len(self.history.steps)
        self.history.update_done(self.settings.steps, self.settings.time_budget)
        self._listener.log(f"Resuming from {checkpoint}.")
        if data_changed:
            self._listener.log(
                "Warning: the data gives other tokens than it did. The first loss is measured "
                "again, and some of what is held out may have been trained on."
            )
        # Legacy: without master weights, older checkpoints have the quantized model's loss.
        if data_changed or self.settings.master == "none":
            self.history.initial_loss = self._original_loss()

    def train(self, logs: Path) -> None:
        """Train to the end and save a checkpoint there, so that a failed export loses nothing."""
        first, names = len(self.history.steps), () if self.ranks.rank else self.settings.report_to
        tracked = TrackedRun(logs.resolve().parent.name, logs, self._shared["settings"], first)
        trackers = Trackers(names, tracked, self._listener.log)
        try:
            if not first:
                self.history.initial_loss = loss = self._original_loss()
                trackers.log(0, {"eval/export_loss": loss})
            with (
                self._start.training(),
                _DeferredStop() as stop,
                self._rescue.saving(),
                detect_lost_rank(),
            ):
                self._steps(trackers, stop)
        finally:
            trackers.close(finished=self.history.done >= 1)

    def finish(self, folder: RunFolder) -> TrainRecord | None:
        """Export, and return the record on rank 0. A folder with `model` lacks only the checks."""
        failures = (s["compile_failure"] for s in self.history.steps if "compile_failure" in s)
        failure = next(failures, self.run.compile_failure)
        peak, any_failed = map(int, self.ranks.all_reduce_max(peak_rss_bytes() or 0, bool(failure)))
        sharded = bool(self.method.rotary.shard)
        if not sharded:
            destroy_distributed()
        if self.ranks.rank and not sharded:
            return None
        self._listener.progress(1, 1, "exporting")
        self.method.freeze_all()
        self.run.free_memory()
        partial, history = folder.partial / "model", self.history
        stops, dtype = self._shared["data"].get("stop_tokens", ()), self._shared["export_dtype"]
        model, tokenizer = self.method.model, self._source.tokenizer()
        codes = CodeFolder(folder.partial / results.CODES)

        def export() -> list[str]:
            results.export(model, self._origin, tokenizer, stops, partial, dtype)
            if not self._serve_as:
                plan, exact = ServingPlan(model, self._matrices), self.method.exported_weight
                keep_codes(model, plan, codes, can_calibrate=True)
                keep_own_codes(self._weights, plan, exact, codes, self.run.device)
            if self.settings.mode.rotates:
                return []
            return results.export_adapter(
                model, self._source, self._weights, folder.partial / "adapter"
            )

        adapter_notes = at_first_rank(model, export)
        destroy_distributed()
        if self.ranks.rank:
            return None
        exported = PretrainedWeights(partial, trust_remote_code=self.settings.trust_remote_code)
        metrics = {
            "initial_loss": history.initial_loss,
            "export_loss": self.run.evaluate(exported.read).loss,
            "steps": len(history.steps),
            "tokens": history.tokens,
            "tokens_per_s": history.tokens_per_s,
            "padding_share": history.padding_share,
            "compile_seconds": history.compile_seconds or None,
            "peak_rss_bytes": max(peak, peak_rss_bytes() or 0) or None,
            "skipped_steps": history.skipped if self.run.step.loss_scale else None,
        }
        stamps = {m.name: results.stamp(m, exported) for m in self._matrices if m.name in codes}
        exported.close()
        result = {"format_version": RECORD_VERSION, "backend": self.settings.backend.label}
        result.update(serve_as=self._serve_as, unserved=self._unserved, served_codes=stamps)
        original = self._origin.stored_config.dtype
        result["original_dtype"] = next((n for n in DTYPES if DTYPES[n] == original), None)
        result.update(engine=self.method.engine, emulated=self.method.is_emulated)
        notes = self.method.notes() + self.run.step.notes()
        notes += history.notes(self.method.rotating_blocks()) + self._source.notes()
        if any_failed:
            failure = failure or "Compiling failed on another rank, which continued uncompiled."
            result["compile_failure"] = failure
            notes.append(failure)
        notes += adapter_notes or []
        result.update(
            self._shared, metrics=metrics, notes=notes, versions=environment.library_versions()
        )
        result.update(shard=sharded, hardware=environment.describe_hardware(self.run.device))
        result["model_files"] = sorted(path.name for path in partial.iterdir())
        record = TrainRecord.from_json(upgrade_train_record(result))
        if earlier := folder.archive_results(train_outputs(self.settings.mode.rotates)):
            self._listener.log(f"The earlier results have moved to {earlier}.")
        heldout = cast(CausalLm, self.run.task).held_out("heldout", 1)
        results.write_results(folder.path, heldout, record, history.steps)
        if not self.settings.mode.rotates:
            atomic_rename(folder.partial / "adapter", folder.path / "adapter")
        if codes.names:
            atomic_rename(codes.path, folder.path / results.CODES)
        atomic_rename(partial, folder.model)
        return record

    def _steps(self, trackers: Trackers, stop: _DeferredStop) -> None:
        settings, saved_at, failure = self.settings, time.monotonic(), None
        for record in self.run.train(self.history):
            if failure != self.run.compile_failure:
                record["compile_failure"] = failure = self.run.compile_failure  # For a resumed run.
                self._listener.log(f"Warning: {failure}")
            step, last = record["step"], self.history.done >= 1
            record["lr"] = self.run.step.update.lr_at(step - 1)
            self._rescue.after_step()
            self._log(trackers, record)
            if last or _is_due(step, settings.eval_every):
                self._evaluate(trackers, record)
            late = not settings.save_every and time.monotonic() - saved_at > _SAVE_SECONDS
            stopping, overdue = self.ranks.all_reduce_max(stop.requested, late)
            if stopping or overdue or last or _is_due(step, settings.save_every):
                path, saved_at = self._save(), time.monotonic()
                if self.ranks.all_reduce_max(stop.requested)[0]:
                    raise StoppedError(f"Stopped, and saved {path}.")

    def _log(self, trackers: Trackers, record: dict[str, Any]) -> None:
        values = {f"train/{n}": record.get(n) for n in ("loss", "lr", "grad_norm", "loss_scale")}
        if not record["compiled"]:
            values["train/tokens_per_s"] = record["tokens"] / record["seconds"]
        values["memory/peak_rss_bytes"] = peak_rss_bytes()
        if self.run.device.type == "cuda":
            values["memory/peak_device_bytes"] = torch.cuda.max_memory_allocated(self.run.device)
        trackers.log(record["step"], values)
        self._listener.progress(self.history.done, 1, format_step(record))

    def _evaluate(self, trackers: Trackers, record: dict[str, Any]) -> None:
        loss = self._export_loss()
        if loss is not None:
            record["export_loss"] = loss
            trackers.log(record["step"], {"eval/export_loss": loss})
            self._listener.log(f"Step {record['step']}: held-out loss {loss:.4f}")

    def _original_loss(self) -> float:
        """Evaluate the model's files, since without master weights a run has only rounded ones."""

        def measure() -> float:
            with self._start.evaluating(self.settings.batch_size):
                return 0 if self.ranks.rank else self.run.evaluate(self._weights.read_original).loss

        return self.ranks.all_reduce_sum(self.ranks.run_on_all(measure))[0]

    def _export_loss(self) -> float | None:
        """Return the held-out loss of the weights that would be exported, on rank 0."""
        method = self.method
        if self.ranks.rank and not method.rotary.shard:
            return None
        return at_first_rank(method.model, lambda: self.run.evaluate(method.exported_weight).loss)

    def _save(self) -> Path:
        self._saved_step = len(self.history.steps)  # A save that fails is not tried again.
        return self._checkpoints.save(self._saved_step, self._shared, self._write)

    def _save_on_error(self, error: Exception, matches_history: bool) -> None:
        steps, sharded = self.history.steps, bool(self.method.rotary.shard)
        if not steps:
            return
        step = len(steps) if matches_history and len(steps) > self._saved_step else None
        step = DIVERGED if isinstance(error, NonFiniteError) else step
        timeout = _FAILED_SECONDS if isinstance(error, LostRankError) else _WORKING_SECONDS
        timeout += 2 * steps[-1]["seconds"]
        path = self._checkpoints.save_on_error(step, self._shared, self._write, sharded, timeout)
        if path:
            self._listener.log(f"The run failed, and is saved in {path}. Add --resume to continue.")

    def _write(self, folder: Path, rank: int | None = None) -> None:
        state = self.run.step, self.method.driver, self.history, self._inherited
        write_snapshot(folder, *state, self.ranks.rank if rank is None else rank)


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
