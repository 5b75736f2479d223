"""One training run, as both `compare` and `train` make it.

`TrainingRun` loads a task's model under a `Method`, and gives it to a `TrainingStep`, which has the
optimizer. `train` then feeds that the task's batches through `loop.training_steps`.
"""

import contextlib
import dataclasses
import functools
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
from qrotary_bench.rotary.model import rotary_model
from qrotary_bench.training.checkpointing import offloading_checkpoint
from qrotary_bench.training.inputs import resolve_adapter_lr, with_overrides
from qrotary_bench.training.loop import (
    Evaluation,
    History,
    NonFiniteStartError,
    TrainingStep,
    clone_buffers,
    evaluate,
    set_buffers,
    training_steps,
)
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.methods.rotary import RotaryMethod, ShardedMethod
from qrotary_bench.training.offloading import Offloader
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.spec import TaskSpec, baseline_class
from qrotary_bench.training.tasks.base import Loss, Memo, Task, TaskBatch

# Returns the values of the model's Parameter of that name.
WeightReader = Callable[[str], torch.Tensor]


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
        shard_size: int | None = None,
        auto_compiled: bool = False,
        uses_legacy_lora: bool = False,
    ) -> None:
        """Load the model and build its optimizer. `PreparedInputs` explains the last two flags.

        With a `shard_size`, that many of the `ranks` share each copy of the model.
        """
        self.task, self.device, self._settings, self._seed = task, placement.device, settings, seed
        self.adapter_lr: float | None = None  # Set only for rotation with LoRA.
        self._uses_legacy_lora = uses_legacy_lora
        torch.manual_seed(seed)
        if spec.is_baseline:
            self.method: Method = self._load_baseline(spec, placement.precision.dtype)
        else:
            self.method = self._load_rotary(
                spec, update.lr, ranks if shard_size else None, shard_size
            )
        offloader = Offloader(settings.master_dir) if settings.offload_activations else None
        self.step = TrainingStep(
            self.method, task, update, settings.checkpointing, ranks, placement.precision, offloader
        )
        self.compile_failure: str | None = None  # A note on why the run fell back to eager mode.
        if settings.compile:
            self._compile(can_fall_back=auto_compiled)

    @property
    def compiled(self) -> bool:
        return bool(self._settings.compile) and not self.compile_failure

    def batches(self, steps_done: int) -> list[TaskBatch]:
        """Return this rank's micro-batches for a step: its slices of the global batches."""
        size, accum, ranks = self._settings.batch_size, self._settings.grad_accum, self.step.ranks
        indices = range(steps_done * accum, (steps_done + 1) * accum)
        starts = ((index * ranks.world_size + ranks.rank) * size for index in indices)
        return [self.task.training_batch(self._seed, start, size) for start in starts]

    def train(self, history: History) -> Iterator[dict[str, Any]]:
        """Train from the end of `history` to the end of the run, and yield each step's record."""
        steps, time_budget = self._settings.steps, self._settings.time_budget
        return training_steps(self.step, self.batches, history, steps, time_budget)

    def warm_up(self) -> None:
        """Run forward and backward without an update, so that first-call costs are not timed."""
        self.step.accumulate_gradients(self.batches(0))
        self.step.discard_gradients()
        self.reseed()

    def reseed(self) -> None:
        """Reset torch's seed, so that dropout does not depend on what ran before step 1."""
        torch.manual_seed(self._seed)

    def uncompiled(self) -> contextlib.AbstractContextManager[Any]:
        if self.compiled:
            return torch.compiler.set_stance("force_eager")
        return contextlib.nullcontext()

    def evaluate(
        self,
        weights: WeightReader | None = None,
        reference: WeightReader | None = None,
        split: str = "heldout",
        progress: Callable[[], None] = lambda: None,
        memo: Memo | None = None,
        batch_size: int | None = None,
    ) -> Evaluation:
        """Evaluate the live model, or an unmodified one with `weights`. Training is not affected.

        With `reference`, also measure the KL from an unmodified model with those weights. `memo`
        caches the reference's forward passes, or without one, those of the evaluated model.
        """
        batches = self.task.held_out(split, batch_size or self._settings.batch_size)
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            loss = self.streamed_loss(weights) if weights else self.step.loss
            if weights == self.method.exported_weight:  # Buffers are exported too, as in BatchNorm.
                set_buffers(loss.model, clone_buffers(self.method.model))
            reference_loss = self.streamed_loss(reference) if reference else None
            (reference_loss or loss).memo = memo
            try:
                result = evaluate(loss, batches, progress, reference_loss)
            finally:
                loss.memo = None
            del loss, reference_loss
        self.free_memory()
        return result

    def free_memory(self) -> None:
        self.task.weights.close()
        gc.collect()
        release_freed_memory()

    def streamed_loss(self, read: WeightReader, trained: Sequence[str] = ()) -> Loss:
        """Return the loss on an unmodified model that reads its weights a block at a time."""
        empty_model = self.task.reference_model(self.device)
        checkpoint = functools.partial(offloading_checkpoint, self.step.offloader)
        model = streamed_model(empty_model, read, self.device, trained, checkpoint=checkpoint)
        return self.task.loss(model)

    def _load_rotary(
        self, spec: RunSpec, lr: float, shard_ranks: Ranks | None, shard_size: int | None
    ) -> Method:
        settings = with_overrides(spec, self._settings)
        weights, calibration = self.task.weights, None
        self.adapter_lr = resolve_adapter_lr(settings, lr, self._uses_legacy_lora)
        settings = dataclasses.replace(settings, adapter_lr=self.adapter_lr or settings.adapter_lr)
        backends = build_backend_map(spec.backend, settings.engine)
        rank, world_size = (shard_ranks.rank, shard_ranks.world_size) if shard_ranks else (0, 1)
        if backends.first_calibrating():
            calibration = self.task.calibration(self._seed, settings.batch_size, rank, world_size)
        empty_model, rotation = weights.empty_model(self.device), settings.rotation(seed=self._seed)
        rotary = rotary_model(empty_model, backends, rotation, shard_ranks, shard_size)
        if self._uses_legacy_lora:  # Legacy: experts had no LoRA adapters.
            rotary.remove_expert_adapters()
        return (ShardedMethod if rotary.shard else RotaryMethod)(rotary, weights, calibration)

    def _load_baseline(self, spec: RunSpec, dtype: torch.dtype) -> Method:
        return baseline_class(spec).load(
            weights=self.task.weights,
            device=self.device,
            dtype=dtype,
            interval=self._settings.interval,
            checkpointing=self._settings.checkpointing,
            seed=self._seed,
            adapts_experts=not self._uses_legacy_lora,  # Legacy: experts had no LoRA adapters.
            alpha=self._settings.adapter_alpha,
            dropout=self._settings.adapter_dropout,
            targets=self._settings.adapter_targets,
            **{"rank": self._settings.adapter_rank or None, **spec.given.options},
        )

    def _compile(self, can_fall_back: bool) -> None:
        self.step.before_retry = self._fall_back_to_eager if can_fall_back else None
        try:
            compile_blocks(self.method.model)
        except (InputError, UnavailableError) as error:
            if not can_fall_back:
                raise
            self._fall_back_to_eager(error)

    def _fall_back_to_eager(self, error: Exception) -> None:
        """Undo compiling after any error. One that was not the compiler's recurs on the retry."""
        uncompile_blocks(self.method.model)
        self.step.before_retry = None
        self.compile_failure = f"Compiling failed, so the run is uncompiled: {one_line(error)}"
        compat.COMPILE_FAILURES.append(self.compile_failure)


class NonFiniteStartCheck:
    """Explains a NaN or infinity before the first update, where the learning rate is not to blame.

    It runs the original model on the batches that failed: in fp32, then in the compute dtype.
    """

    def __init__(self, run: TrainingRun, task: TaskSpec, precision: Precision) -> None:
        self._device, self._ranks = run.device, run.step.ranks
        self._task, self._precision = task, precision

    @contextlib.contextmanager
    def evaluating(self, batch_size: int) -> Iterator[None]:
        """Wrap the evaluation of the untrained model, which one rank runs alone."""
        try:
            yield
        except NonFiniteError as error:
            batches = self._task.open(FP32).held_out("heldout", batch_size)
            cause = self._explain(batches, Ranks(self._device, alone=True), backward=False)
            raise InputError(f"The held-out loss is not finite before training. {cause}") from error

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Wrap the training steps. All ranks get the error together."""
        try:
            yield
        except NonFiniteStartError as error:
            cause = self._explain(error.batches, self._ranks, backward=True)
            raise InputError(f"{error} {cause}") from error

    def _explain(self, batches: Sequence[TaskBatch], ranks: Ranks, backward: bool) -> str:
        def fails(precision: Precision) -> bool:
            finite = _is_finite(self._task.open(precision), self._device, batches, backward)
            return bool(ranks.all_reduce_max(not finite)[0])

        if fails(FP32):
            weights = self._task.open(FP32).weights
            for name in weights.names:
                if not weights.read(name).isfinite().all():
                    return f"The original {name} contains NaN or infinity. Get the weights again."
            return (
                "The original model does the same on that data in fp32. Check the model's config, "
                "and check the data for values that the model cannot take."
            )
        name = self._precision.name
        others = "bf16 or fp32" if self._precision.scales_loss else "fp32"
        if self._precision != FP32 and fails(self._precision):
            return f"This model's values exceed the range of {name}. Use --compute-dtype {others}."
        remedy = "" if self._precision == FP32 else f", or --compute-dtype {others}"
        return (
            "The original model is finite on that data, so the cause is this run's quantization "
            f"or arithmetic. Use another backend{remedy}."
        )


def _is_finite(
    task: Task, device: torch.device, batches: Sequence[TaskBatch], backward: bool
) -> bool:
    """Return whether the original model has a finite loss and, with `backward`, gradients."""
    empty_model = task.reference_model(device)
    # Norms and biases lie at every depth, and their gradients take next to no memory.
    small = [n for n, p in empty_model.named_parameters() if p.dim() < 2 and p.requires_grad]
    model = streamed_model(empty_model, task.weights.read, device, small if backward else ())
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
