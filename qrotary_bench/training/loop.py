"""The optimizer step, the training loop and evaluation, for every method and task.

`training_steps` sets the learning rate and times `TrainingStep.take`, which runs forward and
backward, sums the gradients over the ranks, clips them and steps the optimizer. Nothing here
rotates: `Method.attach` hooks that to the end of `optimizer.step()`.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qrotary_bench.errors import NonFiniteError
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import FP32, Precision, get_rng_states, set_rng_states, timed
from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.rotary.weights import gradients
from qrotary_bench.rotary.weights.calibration import evaluating
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.offloading import Offloader
from qrotary_bench.training.optimizers import (
    LossScale,
    UpdateSettings,
    make_optimizer,
    record_lr_factors,
    set_lr,
)
from qrotary_bench.training.tasks.base import Loss, Task, TaskBatch


class StepResult(NamedTuple):
    loss: Tensor  # This rank's part of the mean loss.
    grad_norm: Tensor | None  # Over all ranks, before clipping. None for a skipped step.
    scaling: dict[str, Any]  # `loss_scale` and `skipped`, for the step's record. Empty unless fp16.


class NonFiniteStartError(NonFiniteError):
    """A NaN or infinity came before any update. `batches` are this rank's for that step."""

    def __init__(self, what: str, batches: Sequence[TaskBatch]) -> None:
        super().__init__(f"The {what} is not finite before the first update.")
        self.batches = batches


class TrainingStep:
    """Takes optimizer steps on a method's model. Without `ranks`, it ignores any process group."""

    def __init__(
        self,
        method: Method,
        task: Task,
        update: UpdateSettings,
        checkpointing: bool = False,
        ranks: Ranks | None = None,
        precision: Precision = FP32,
        offloader: Offloader | None = None,
    ) -> None:
        self.method, self.update, self.offloader = method, update, offloader
        self.device = next(method.model.parameters()).device
        self.ranks, self._parameters = ranks or Ranks(self.device, alone=True), method.parameters()
        self.loss_scale = LossScale() if precision.scales_loss else None
        self._grad_scale = 1.0  # The loss scale that the current gradients carry.
        if checkpointing:
            task.enable_checkpointing(method.model, offloader)
        self.loss = task.loss(method.model)
        # This one has the state. `optimizer` is the same object, unless the method wraps it.
        self.inner_optimizer = make_optimizer(
            update.optimizer, self._parameters, update.lr, update.weight_decay
        )
        if self.loss_scale:
            self.inner_optimizer.register_step_pre_hook(self._unscale)
        self.inner_optimizer.register_step_post_hook(lambda *_: self.loss.mark("rotation"))
        self.optimizer = method.attach(self.inner_optimizer)
        record_lr_factors(self.inner_optimizer, update.lr)
        method.model.train()
        # If set, it is called with any error in forward or backward, and both are then retried.
        self.before_retry: Callable[[Exception], None] | None = None

    def take(self, batches: Sequence[TaskBatch], untrained: bool = False) -> StepResult:
        """Take one optimizer step. One that overflows in fp16 neither updates nor rotates.

        If the model is `untrained`, raise NonFiniteStartError for what no loss scale can cure.
        """
        loss = self.accumulate_gradients(batches)
        self.method.reduce_gradients(self._parameters, self.ranks)
        if untrained and not math.isfinite(self.ranks.all_reduce_sum(loss.item())[0]):
            raise NonFiniteStartError("loss", batches)
        if untrained and self._grad_scale <= 1 and not gradients.are_finite(self._parameters):
            raise NonFiniteStartError("gradient", batches)
        if self.loss_scale is None:
            return StepResult(loss, self._clip_and_step(), {})
        skipped = not gradients.are_finite(self._parameters)  # They are summed, so all ranks agree.
        norm = None if skipped else self._clip_and_step()
        self.discard_gradients()
        self.loss_scale.update(self._grad_scale, skipped)
        return StepResult(loss, norm, {"loss_scale": self._grad_scale, "skipped": skipped})

    def accumulate_gradients(self, batches: Sequence[TaskBatch]) -> Tensor:
        """Run forward and backward, and return this rank's part of the mean loss over all ranks."""
        num_terms = self.ranks.all_reduce_sum(sum(batch.num_loss_terms for batch in batches))[0]
        self._grad_scale = self.loss_scale.current(num_terms) if self.loss_scale else 1.0
        if self.before_retry:
            rng_states, buffers = get_rng_states(self.device), clone_buffers(self.method.model)
            try:
                return self._forward_backward(batches, num_terms)
            except Exception as error:
                self.before_retry(error)
            self.discard_gradients()
            set_rng_states(rng_states, self.device)
            set_buffers(self.method.model, buffers)
        return self._forward_backward(batches, num_terms)

    def take_for_profiling(self, batches: Sequence[TaskBatch]) -> None:
        """Take a step to measure memory. Never skip it, which would hide the optimizer's share.

        With no batches the gradients are zeros, which is enough to create the optimizer's state.
        """
        if batches:
            self.accumulate_gradients(batches)
        else:
            for parameter in (p for p in self._parameters if p.requires_grad):
                parameter.grad = torch.zeros_like(parameter)
        if self.loss_scale and not gradients.are_finite(self._parameters):
            gradients.zero_gradients(self._parameters)
        self._clip_and_step()

    def notes(self) -> list[str]:
        """Return the caveats of the steps that were taken."""
        return self.loss.notes() + (self.offloader.notes() if self.offloader else [])

    def discard_gradients(self) -> None:
        self.method.model.zero_grad()
        self.inner_optimizer.zero_grad()

    def _forward_backward(self, batches: Sequence[TaskBatch], num_terms: float) -> Tensor:
        losses = []
        for batch in batches:
            loss = self.loss.total(batch.to(self.device)) * (1 / num_terms)
            self.loss.mark("backward")  # Only a memory meter listens to these marks.
            (loss * self._grad_scale if self.loss_scale else loss).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _clip_and_step(self) -> Tensor:
        norm = gradients.clip_gradients(self._parameters, self.update.clip or 0, self._grad_scale)
        self.loss.mark("update")
        self.optimizer.step()  # At the end of an active period, its post-hook rotates.
        self.discard_gradients()
        return norm

    def _unscale(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        """Remove the loss scale. As a pre-hook, it runs after BAdam has upcast its gradients."""
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        gradients.scale_gradients(parameters, 1 / self._grad_scale)


@dataclasses.dataclass
class History:
    """A run's steps so far, whose number is also its position in the data. Checkpoints store it."""

    steps: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tokens: int = 0
    seconds: float = 0.0
    done: float = 0.0  # The fraction of the run that is over, by steps or by the time budget.
    # Measured over whole passes, because a step's time depends on how deep its active blocks lie.
    tokens_per_s: float | None = None
    initial_loss: float | None = None
    # Steps that compiled also load and tune kernels, so they count here, and neither in `seconds`
    # nor in the speed.
    compile_seconds: float = 0.0
    compile_tokens: int = 0
    skipped: int = 0  # Steps that overflowed in fp16, and made no update.

    def add_to_totals(self, tokens: int, seconds: float, compiled: bool) -> None:
        self.tokens += tokens
        if compiled:
            self.compile_tokens += tokens
            self.compile_seconds += seconds
        else:
            self.seconds += seconds

    def update_done(self, steps: int | None, time_budget: float | None) -> None:
        """Set `done`, for a run that ends after `steps` steps or `time_budget` seconds."""
        by_time = self.seconds / (time_budget or math.inf)
        self.done = min(1, max(len(self.steps) / (steps or math.inf), by_time))

    @property
    def padding_share(self) -> float | None:
        """The share of the computed positions that were padding. None if any step lacks a count."""
        if not self.steps or any("padding" not in step for step in self.steps):
            return None
        padding = sum(step["padding"] for step in self.steps)
        return padding / (padding + self.tokens)

    def notes(self, blocks: Sequence[str]) -> list[str]:
        """Return notes on skipped steps, and on any of the rotating `blocks` that never trained."""
        notes = []
        if self.skipped:
            notes.append(
                f"Skipped {self.skipped} of {len(self.steps)} steps, which overflowed in fp16: "
                "they made no update, and did not advance the rotation."
            )
        trained = {name for s in self.steps if not s.get("skipped") for name in s["active"]}
        if missed := [name for name in blocks if name not in trained]:
            notes.append(
                f"The run ended before {len(missed)} of the {len(blocks)} blocks were active, so "
                f"their base weights never trained: {', '.join(missed)}. Train for longer, or give "
                "a shorter --interval or more --active-blocks."
            )
        return notes


def training_steps(
    step: TrainingStep,
    get_batches: Callable[[int], Sequence[TaskBatch]],
    history: History,
    steps: int | None,
    time_budget: float | None,
) -> Iterator[dict[str, Any]]:
    """Train to the end, and yield each step's record. The caller's work in between is not timed."""
    method, ranks = step.method, step.ranks
    while history.done < 1:
        steps_done = len(history.steps)
        batches, active = get_batches(steps_done), method.active_blocks()
        passes_before = method.num_passes(steps_done, history.skipped)
        set_lr(step.inner_optimizer, step.update.lr_at(steps_done))
        compiled_before = compat.num_compilations()
        take = functools.partial(step.take, batches, untrained=steps_done == history.skipped)
        (local_loss, grad_norm, scaling), seconds = timed(step.device, take)

        counts = sum(b.tokens for b in batches), sum(b.padding or 0 for b in batches)
        loss, tokens, padding = ranks.all_reduce_sum(local_loss.item(), *counts)
        has_compiled = compat.num_compilations() != compiled_before
        seconds, compiled = ranks.all_reduce_max(seconds, has_compiled)
        if not math.isfinite(loss) and not scaling.get("skipped"):
            raise NonFiniteError(f"The loss is {loss} at step {steps_done + 1}. Lower --lr.")

        record = {"step": steps_done + 1, "loss": loss if math.isfinite(loss) else None}
        norm = math.nan if grad_norm is None else grad_norm.item()
        record["grad_norm"] = norm if math.isfinite(norm) else None
        record.update(seconds=seconds, tokens=int(tokens))
        if batches[0].padding is not None:
            record["padding"] = int(padding)
        history.steps.append({**record, "active": active, "compiled": bool(compiled), **scaling})
        history.skipped += scaling.get("skipped", 0)
        history.add_to_totals(int(tokens), seconds, bool(compiled))
        if method.num_passes(steps_done + 1, history.skipped) > passes_before and history.seconds:
            history.tokens_per_s = (history.tokens - history.compile_tokens) / history.seconds
        history.update_done(steps, time_budget)
        yield history.steps[-1]


def format_step(record: Mapping[str, Any]) -> str:
    """Return a step's record as text for a progress bar."""
    outcome = "skipped" if record.get("skipped") else f"loss {record['loss']:.3f}"
    return f"step {record['step']}, {outcome}"


class Evaluation(NamedTuple):
    sums: list[float]  # The summed loss of each example, so that runs can be paired.
    num_loss_terms: list[int]
    kl: float | None
    metrics: dict[str, float | None]  # The means of a custom task's metrics; None if not finite.

    @property
    def loss(self) -> float:
        return math.fsum(self.sums) / sum(self.num_loss_terms)


def evaluate(
    loss: Loss,
    batches: Sequence[TaskBatch],
    progress: Callable[[], None] = lambda: None,
    reference: Loss | None = None,
) -> Evaluation:
    """Measure the loss, and the mean KL from any `reference`, without affecting training."""
    sums, terms, divergences = [], [], []
    totals: dict[str, float] = collections.defaultdict(float)
    with evaluating(loss.model):
        for batch in batches:
            release_freed_memory()  # Or the heap grows with each batch, past what training took.
            scores = loss.scores(batch, reference)
            sums += scores.sums
            terms += scores.num_loss_terms
            divergences += scores.divergences
            for name, total in scores.metrics.items():
                totals[name] += total
            progress()
    if not all(map(math.isfinite, sums)):
        raise NonFiniteError("The held-out loss is not finite. Lower the learning rate.")
    kl = max(0.0, sum(divergences) / sum(terms)) if divergences else None
    means = {n: total / sum(terms) if math.isfinite(total) else None for n, total in totals.items()}
    return Evaluation(sums, terms, kl, means)


def clone_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer.detach().clone() for name, buffer in model.named_buffers()}


def set_buffers(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Set the buffers in place, so that tied ones stay tied. Skip any cache that changed size."""
    for name, buffer in model.named_buffers():
        if name in values and values[name].shape == buffer.shape:
            buffer.data = values[name]


@contextlib.contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    """Restore the buffers afterwards, so that BatchNorm learns nothing from a measurement."""
    values = clone_buffers(model)
    yield
    set_buffers(model, values)
