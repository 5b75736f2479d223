"""A task's model loaded under one method, with its optimizer and its batches."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from qrotary_bench.backends.registry import build_backend_map
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.errors import InputError, NonFiniteError, UnavailableError, one_line
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import FP32, Placement, Precision
from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.models.empty import streamed_model
from qrotary_bench.rotary.compiling import compile_blocks, uncompile_blocks
from qrotary_bench.rotary.sharding.model import rotary_model
from qrotary_bench.training.inputs import settled_adapter_rate, with_overrides
from qrotary_bench.training.loop import (
    BadStartError,
    History,
    Scores,
    TrainingStep,
    copied_buffers,
    evaluate,
    set_buffers,
    training_steps,
)
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.methods.rotary import RotaryMethod, ShardedMethod
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.spec import TaskSpec, baseline_class
from qrotary_bench.training.tasks.base import Loss, Memo, Task, TaskBatch

# A task's model loaded under one method, with its optimizer and its batches.

# Gives the values of one of the model's Parameters.
Read = Callable[[str], torch.Tensor]


class TrainingRun:
    def __init__(
        self,
        task: Task,
        spec: RunSpec,
        settings: RunSettings,
        placement: Placement,
        update: UpdateSettings,
        seed: int,
        ranks: Ranks | None = None,
        shard: bool = False,
        compiles_unasked: bool = False,
        begun_early: bool = False,
    ) -> None:
        self.task, self.device, self._settings, self._seed = task, placement.device, settings, seed
        self.adapter_lr: float | None = None  # Beside a rotation.
        self._begun_early = begun_early
        torch.manual_seed(seed)
        if spec.is_baseline:
            self.method: Method = self._baseline(spec, placement.precision.dtype)
        else:
            self.method = self._rotation(spec, update.lr, ranks if shard else None)
        self.step = TrainingStep(
            self.method, task, update, settings.checkpointing, ranks, placement.precision
        )
        self.compile_failure: str | None = None  # A note on why it went on uncompiled.
        if settings.compile:
            self._compile(compiles_unasked)

    @property
    def compiled(self) -> bool:
        return bool(self._settings.compile) and not self.compile_failure

    def batches(self, steps_done: int) -> list[TaskBatch]:
        """The ranks' batches side by side are those of one process with a larger batch."""
        size, count, ranks = self._settings.batch_size, self._settings.grad_accum, self.step.ranks
        turns = range(steps_done * count, (steps_done + 1) * count)
        starts = ((turn * ranks.world_size + ranks.rank) * size for turn in turns)
        return [self.task.training_batch(self._seed, start, size) for start in starts]

    def train(self, history: History) -> Iterator[dict[str, Any]]:
        """Go on from `history` to the end, and yield each step's record."""
        length = self._settings.steps, self._settings.time_budget
        return training_steps(self.step, self.batches, history, *length)

    def warm_up(self) -> None:
        """A forward and a backward that update nothing, so that first-call costs are not timed."""
        self.step.accumulate(self.batches(0))
        self.step.discard_gradients()
        self.reseed()

    def reseed(self) -> None:
        """So that every run of a seed draws the same dropout, whatever it did before step 1."""
        torch.manual_seed(self._seed)

    def uncompiled(self) -> contextlib.AbstractContextManager[Any]:
        if self.compiled:
            return torch.compiler.set_stance("force_eager")
        return contextlib.nullcontext()

    def evaluate(
        self,
        weights: Read | None = None,
        reference: Read | None = None,
        split: str = "heldout",
        progress: Callable[[], None] = lambda: None,
        memo: Memo | None = None,
    ) -> Scores:
        """Of the model as it stands, or of the stock model with those `weights`.

        KL is from the stock model with the weights of `reference`. `memo` keeps that model's
        forward passes, or without one those of the model that is scored. The run is left as it is.
        """
        batches = self.task.held_out(split, self._settings.batch_size)
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            loss = self.stock_loss(weights) if weights else self.step.loss
            if weights == self.method.shipped:  # Such as BatchNorm's statistics, which ship too.
                set_buffers(loss.model, copied_buffers(self.method.model))
            exact = self.stock_loss(reference) if reference else None
            (exact or loss).memo = memo
            try:
                scores = evaluate(loss, batches, progress, exact)
            finally:
                loss.memo = None
            del loss, exact
        self.tidy()
        return scores

    def tidy(self) -> None:
        self.task.weights.close()
        gc.collect()
        release_freed_memory()

    def stock_loss(self, read: Read, trained: Sequence[str] = ()) -> Loss:
        """On the stock model, a block at a time. Backward gives the gradients of `trained`."""
        skeleton = self.task.weights.empty_model(self.device)
        return self.task.loss(streamed_model(skeleton, read, self.device, trained))

    def _compile(self, unasked: bool) -> None:
        self.step.before_retry = self._go_on_uncompiled if unasked else None
        try:
            compile_blocks(self.method.model)
        except (InputError, UnavailableError) as error:
            if not unasked:
                raise
            self._go_on_uncompiled(error)

    def _go_on_uncompiled(self, error: Exception) -> None:
        """Whatever the error is. If it was not the compiler's, it comes again, and ends the run."""
        uncompile_blocks(self.method.model)
        self.step.before_retry = None
        self.compile_failure = f"Compiling failed, so the run went on uncompiled: {one_line(error)}"
        compat.COMPILE_FAILURES.append(self.compile_failure)

    def _baseline(self, spec: RunSpec, dtype: torch.dtype) -> Method:
        return baseline_class(spec).load(
            weights=self.task.weights,
            device=self.device,
            dtype=dtype,
            interval=self._settings.interval,
            checkpointing=self._settings.checkpointing,
            seed=self._seed,
            adapts_experts=not self._begun_early,
            **{"rank": self._settings.adapter_rank or None, **spec.given.options},
        )

    def _rotation(self, spec: RunSpec, lr: float, over: Ranks | None) -> Method:
        settings, weights, calibration = (
            with_overrides(spec, self._settings),
            self.task.weights,
            None,
        )
        self.adapter_lr = settled_adapter_rate(settings, lr, self._begun_early)
        settings = dataclasses.replace(settings, adapter_lr=self.adapter_lr or settings.adapter_lr)
        backends = build_backend_map(spec.backend, settings.engine)
        rank, count = (over.rank, over.world_size) if over else (0, 1)
        if backends.calibrating():
            calibration = self.task.calibration(self._seed, settings.batch_size, rank, count)
        skeleton, rotation = weights.empty_model(self.device), settings.rotation(seed=self._seed)
        rotary = rotary_model(skeleton, backends, rotation, over)
        if self._begun_early:
            rotary.remove_expert_adapters()
        return (ShardedMethod if rotary.shard else RotaryMethod)(rotary, weights, calibration)


# Why a loss or a gradient is not finite before any update, when the rate cannot be the cause.


class StartCheck:
    """Tries the original model on the batches that failed: in fp32, then in the compute dtype."""

    def __init__(self, run: TrainingRun, task: TaskSpec, precision: Precision) -> None:
        self._device, self._ranks = run.device, run.step.ranks
        self._task, self._precision = task, precision

    @contextlib.contextmanager
    def evaluating(self, batch_size: int) -> Iterator[None]:
        """Around an evaluation of the untrained model, which one rank makes alone."""
        try:
            yield
        except NonFiniteError as error:
            batches = self._task.open(FP32).held_out("heldout", batch_size)
            cause = self._cause(batches, False, Ranks(self._device, alone=True))
            raise InputError(f"The held-out loss is not finite before training. {cause}") from error

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Around the steps. All ranks meet a bad start together."""
        try:
            yield
        except BadStartError as error:
            raise InputError(f"{error} {self._cause(error.batches, True, self._ranks)}") from error

    def _cause(self, batches: Sequence[TaskBatch], backward: bool, ranks: Ranks) -> str:
        def fails(precision: Precision) -> bool:
            finite = _is_finite(self._task.open(precision), self._device, batches, backward)
            return bool(ranks.all_reduce_max(not finite)[0])

        if fails(FP32):
            weights = self._task.open(FP32).weights
            for name in weights.names:
                if not weights.read(name).isfinite().all():
                    return f"The model's own {name} holds NaN or infinity. Get the weights again."
            return (
                "The original model does the same on that data in fp32. Check the model's config, "
                "and the data for values that it cannot take."
            )
        name = self._precision.name
        others = "bf16 or fp32" if self._precision.scales_loss else "fp32"
        if self._precision != FP32 and fails(self._precision):
            return f"This model's values are beyond {name}. Use --compute-dtype {others}."
        remedy = "" if self._precision == FP32 else f", or --compute-dtype {others}"
        return (
            "The original model is finite there, so it comes from how this run holds the weights "
            f"or computes. Take another backend{remedy}."
        )


def _is_finite(
    task: Task, device: torch.device, batches: Sequence[TaskBatch], backward: bool
) -> bool:
    skeleton = task.weights.empty_model(device)
    # Norms and biases lie at every depth, and their gradients take next to no memory.
    small = [n for n, p in skeleton.named_parameters() if p.dim() < 2 and p.requires_grad]
    model = streamed_model(skeleton, task.weights.read, device, small if backward else ())
    loss = task.loss(model)
    if not backward:
        with contextlib.suppress(NonFiniteError):
            return bool(evaluate(loss, batches))
        return False
    model.train()
    for batch in batches:
        mean = loss.total(batch.to(device)) / max(1, batch.num_loss_terms)
        if not mean.isfinite():
            return False
        if mean.requires_grad:
            mean.backward()
    return all(p.grad is None or p.grad.isfinite().all() for p in model.parameters())
