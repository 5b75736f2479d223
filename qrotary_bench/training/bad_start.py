"""Why a loss or a gradient is not finite before any update, when the rate cannot be the cause."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from qrotary_bench.errors import InputError, NonFiniteError
from qrotary_bench.machine.precision import FP32, Precision
from qrotary_bench.machine.processes.ranks import Ranks
from qrotary_bench.models.streamed import streamed_model
from qrotary_bench.training.evaluation import evaluate
from qrotary_bench.training.run import TrainingRun
from qrotary_bench.training.step import BadStartError
from qrotary_bench.training.tasks.base import Task, TaskBatch
from qrotary_bench.training.tasks.spec import TaskSpec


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
            return bool(ranks.highest(not finite)[0])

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
    skeleton = task.weights.skeleton(device)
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
        mean = loss.total(batch.to(device)) / max(1, batch.terms)
        if not mean.isfinite():
            return False
        if mean.requires_grad:
            mean.backward()
    return all(p.grad is None or p.grad.isfinite().all() for p in model.parameters())
