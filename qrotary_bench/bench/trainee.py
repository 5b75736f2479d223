"""A model loaded under one method, with its optimizer and its batches."""

import gc
import math
from collections.abc import Callable
from pathlib import Path

import torch

from qrotary_bench.backends.registry import build_backend
from qrotary_bench.bench.baselines import load_baseline
from qrotary_bench.bench.job import Entry
from qrotary_bench.bench.learner import PLAIN, Learner, Recipe
from qrotary_bench.bench.method import Method
from qrotary_bench.bench.rotary_method import RotaryMethod
from qrotary_bench.bench.settings import RunSettings
from qrotary_bench.bench.streamed import streamed_model
from qrotary_bench.host import release_freed_memory
from qrotary_bench.loss import NextTokenLoss
from qrotary_bench.rotary.assembly import Assembly
from qrotary_bench.rotary.compiling import compile_blocks
from qrotary_bench.workload.checkpoint import Checkpoint
from qrotary_bench.workload.sequences import Batch, Sequences

_CALIBRATION_TOKENS = 4096


class Trainee:
    def __init__(
        self,
        settings: RunSettings,
        entry: Entry,
        seed: int,
        lr: float,
        model_folder: Path,
        data_folder: Path,
        recipe: Recipe = PLAIN,
    ) -> None:
        self.settings, self.seed, self._data_folder = settings, seed, data_folder
        self.device = torch.device(str(settings.device))
        if self.device.index is not None:
            torch.cuda.set_device(self.device)
        self.training = self.split("train")
        self.method = self._load(entry, model_folder)
        self.learner = Learner(self.method, settings, lr, recipe=recipe)
        if settings.compile:
            compile_blocks(self.method.model)

    def batches(self, step: int) -> list[Batch]:
        """The ranks' batches side by side are those of one process with a larger batch."""
        size, count, ranks = self.settings.batch_size, self.settings.grad_accum, self.learner.ranks
        turns = range(step * count, (step + 1) * count)
        starts = ((turn * ranks.count + ranks.rank) * size for turn in turns)
        return [self.training.shuffled(self.seed, start, size) for start in starts]

    def split(self, name: str) -> Sequences:
        return Sequences(self._data_folder / name, self.settings.seq_len)

    def streamed(self, read: Callable[[str], torch.Tensor]) -> NextTokenLoss:
        model = streamed_model(self.checkpoint, read, self.device)
        return NextTokenLoss(model, self.settings.compute_dtype, self.learner.loss.chunked)

    def tidy(self) -> None:
        self.checkpoint.files.close()
        gc.collect()
        release_freed_memory()

    def _load(self, entry: Entry, folder: Path) -> Method:
        settings = self.settings
        backend = None if entry.baseline else build_backend(entry.spec, settings.engine)
        if backend:
            backend.engine_on(self.device)
        self.checkpoint = Checkpoint(folder, trust_remote_code=settings.trust_remote_code)
        torch.manual_seed(self.seed)
        if backend is None:
            return load_baseline(entry.spec, self.checkpoint, settings)
        calibration = None
        if backend.calibrates:
            size = settings.batch_size
            sequences = min(_CALIBRATION_TOKENS / settings.seq_len, len(self.training))
            starts = range(0, math.ceil(sequences), size)
            calibration = [self.training.shuffled(self.seed, start, size).ids for start in starts]
        skeleton, rotation = (
            self.checkpoint.skeleton(self.device),
            settings.rotation(seed=self.seed),
        )
        return RotaryMethod(Assembly(skeleton, backend, rotation), self.checkpoint, calibration)
