"""The steps of `train`, with evaluations and checkpoints between them."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from qrotary_bench.bench import environment, quality
from qrotary_bench.bench.job import Entry
from qrotary_bench.bench.learner import Recipe
from qrotary_bench.bench.loop import Progress, training_steps
from qrotary_bench.bench.observer import Observer
from qrotary_bench.bench.rotary_method import RotaryMethod
from qrotary_bench.bench.trainee import Trainee
from qrotary_bench.bench.workspace import Workspace
from qrotary_bench.errors import InputError
from qrotary_bench.host import peak_rss_bytes
from qrotary_bench.integrations.distributed import check_equal_start
from qrotary_bench.training import results
from qrotary_bench.training.checkpoints import Checkpoints
from qrotary_bench.training.folder import TrainingFolder
from qrotary_bench.training.settings import TrainSettings
from qrotary_bench.training.snapshot import read_snapshot, write_snapshot
from qrotary_bench.training.stops import DeferredStop, StoppedError
from qrotary_bench.workload.checkpoint import Checkpoint

_SAVE_SECONDS = 600


class FineTune:
    """Rank 0 alone evaluates, logs and exports."""

    def __init__(
        self,
        workspace: Workspace[TrainSettings],
        scratch: Path,
        checkpoints: Checkpoints,
        observer: Observer,
    ) -> None:
        self.settings = settings = workspace.settings
        self._shared, self._checkpoints, self._observer = workspace.shared, checkpoints, observer
        self._source = workspace.model
        entry, (seed,), (lr,) = Entry("", settings.backend, False), settings.seeds, settings.lr
        recipe = Recipe(settings.clip, settings.weight_decay, parallel=True)
        self.trainee = Trainee(settings, entry, seed, lr, workspace.model_folder, scratch, recipe)
        self.learner, self.method = self.trainee.learner, cast(RotaryMethod, self.trainee.method)
        self.ranks, self.progress = self.learner.ranks, Progress()
        if self.ranks.count > 1:
            check_equal_start(self.method.rotation, self.ranks)
        torch.manual_seed(seed + self.ranks.rank * 2**20)

    def resume(self, checkpoint: Path) -> None:
        self.progress = read_snapshot(checkpoint, self.learner, self.method.rotation)
        if self.ranks.differing({"step": len(self.progress.steps)}):
            raise InputError(f"The ranks find different checkpoints in {checkpoint.parent}. Retry.")
        self.trainee.tidy()
        self._observer.say(f"Going on from {checkpoint}.")

    def train(self, logs: Path) -> None:
        """To the end, which is always a checkpoint: a failed export then loses nothing."""
        first, writer = len(self.progress.steps), None
        if self.ranks.rank == 0:  # Steps that a killed run logged after its checkpoint are hidden.
            writer = SummaryWriter(str(logs), purge_step=first + 1 if first else 0, flush_secs=10)
        try:
            if writer and not first:
                self.progress.initial_loss = self._held_out_loss(self.method.shipped)
                writer.add_scalar("eval/export_loss", self.progress.initial_loss, 0)
            with DeferredStop() as stop:
                self._steps(writer, stop)
        finally:
            if writer:
                writer.close()

    def finish(self, folder: TrainingFolder) -> dict[str, Any]:
        """The model comes last, so a folder that has one has everything."""
        self._observer.progress(1, 1, "exporting")
        self.method.freeze_all()
        self.trainee.tidy()
        partial, progress = folder.partial / "model", self.progress
        results.export(self.method.model, self._source, partial, self.settings.export_dtype)
        written = Checkpoint(partial, trust_remote_code=self.settings.trust_remote_code)
        metrics = {
            "initial_loss": progress.initial_loss,
            "export_loss": self._held_out_loss(written.read),
            "steps": len(progress.steps),
            "tokens": progress.tokens,
            "tokens_per_s": progress.tokens_per_s,
            "compile_seconds": progress.compile_seconds or None,
            "peak_rss_bytes": peak_rss_bytes(),
        }
        written.files.close()
        record = {"backend": self.settings.backend, "engine": self.method.engine, **self._shared}
        notes = self.method.notes() + self.learner.loss.notes()
        record.update(metrics=metrics, notes=notes, versions=environment.versions())
        record["export_dtype"] = self.settings.export_dtype
        record["hardware"] = environment.hardware(self.trainee.device)
        results.write_results(folder.path, self.trainee, record, progress.steps)
        folder.publish(partial, folder.model)
        return record

    def _steps(self, writer: SummaryWriter | None, stop: DeferredStop) -> None:
        settings, saved_at = self.settings, time.monotonic()
        rate = self._set_rate()
        for record in training_steps(self.trainee, self.progress):
            step, last = record["step"], self.progress.done >= 1
            record["lr"], rate = rate, self._set_rate()
            if writer:
                self._log(writer, record, last or _due(step, settings.eval_every))
            late = not settings.save_every and time.monotonic() - saved_at > _SAVE_SECONDS
            stopping, overdue = self.ranks.highest(stop.asked, late)
            if stopping or overdue or last or _due(step, settings.save_every):
                if writer:
                    writer.flush()
                path = self._checkpoints.save(step, self._shared, self._write)
                saved_at = time.monotonic()
                if self.ranks.highest(stop.asked)[0]:
                    raise StoppedError(f"Stopped, and saved {path}.")

    def _log(self, writer: SummaryWriter, record: dict[str, Any], evaluate: bool) -> None:
        step, loss = record["step"], record["loss"]
        writer.add_scalar("train/loss", loss, step)
        writer.add_scalar("train/lr", record["lr"], step)
        if not record["compiled"]:
            writer.add_scalar("train/tokens_per_s", record["tokens"] / record["seconds"], step)
        self._observer.progress(self.progress.done, 1, f"step {step}, loss {loss:.3f}")
        if evaluate:
            record["export_loss"] = self._held_out_loss(self.method.shipped)
            writer.add_scalar("eval/export_loss", record["export_loss"], step)
            self._observer.say(f"Step {step}: held-out loss {record['export_loss']:.4f}")

    def _set_rate(self) -> float:
        rate = self.settings.lr[0] * self.settings.rate_factor(len(self.progress.steps))
        for group in self.learner.inner_optimizer.param_groups:
            group["lr"] = rate
        return rate

    def _write(self, folder: Path) -> None:
        write_snapshot(folder, self.learner, self.method.rotation, self.progress)

    def _held_out_loss(self, read: Callable[[str], Tensor]) -> float:
        """Of the exact weights in a stock model, so it leaves the rotation as it is."""
        device = self.trainee.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            batches = self.trainee.split("heldout").in_order(self.settings.batch_size)
            loss = quality.evaluate(self.trainee.streamed(read), batches, lambda: None).loss
        self.trainee.tidy()
        return loss


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
