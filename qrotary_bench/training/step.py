"""One optimizer step, the same for every method and task."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from qrotary_bench.errors import NonFiniteError
from qrotary_bench.machine.generators import generator_states, restore_generators
from qrotary_bench.machine.loss_scale import LossScale
from qrotary_bench.machine.precision import FP32, Precision
from qrotary_bench.machine.processes.ranks import Ranks
from qrotary_bench.rotary.weights import gradients
from qrotary_bench.training.evaluation import copied_buffers, set_buffers
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.optimizers import UpdateSettings, make_optimizer, note_rate_factors
from qrotary_bench.training.tasks.base import Task, TaskBatch


class Outcome(NamedTuple):
    loss: torch.Tensor
    scaling: dict[str, Any]  # For the step's record: `loss_scale` and `skipped`, under fp16 alone.


class BadStartError(NonFiniteError):
    """Before any update, so the rate is not the cause. `batches` are this rank's of that step."""

    def __init__(self, what: str, batches: Sequence[TaskBatch]) -> None:
        super().__init__(f"The {what} is not finite before the first update.")
        self.batches = batches


class TrainingStep:
    """Without `ranks`, a process group that the caller has is left alone."""

    def __init__(
        self,
        method: Method,
        task: Task,
        update: UpdateSettings,
        checkpointing: bool = False,
        ranks: Ranks | None = None,
        precision: Precision = FP32,
    ) -> None:
        self.method, self.update = method, update
        self.device = next(method.model.parameters()).device
        self.ranks, self._parameters = ranks or Ranks(self.device, alone=True), method.parameters()
        self.scale, self._factor = LossScale() if precision.scales_loss else None, 1.0
        if checkpointing:
            task.enable_checkpointing(method.model)
        self.loss = task.loss(method.model)
        self.inner_optimizer = make_optimizer(
            update.optimizer, self._parameters, update.lr, update.weight_decay
        )
        if self.scale:
            self.inner_optimizer.register_step_pre_hook(self._unscale)
        self.inner_optimizer.register_step_post_hook(lambda *_: self.loss.mark("rotation"))
        self.optimizer = method.attach(self.inner_optimizer)
        note_rate_factors(self.inner_optimizer, update.lr)
        method.model.train()
        # If set, it hears of an error in a forward or a backward, which are then made again.
        self.before_retry: Callable[[Exception], None] | None = None

    def accumulate(self, batches: Sequence[TaskBatch]) -> torch.Tensor:
        """Gradients of the mean loss per term over all ranks' batches, times any loss scale."""
        terms = self.ranks.sum(sum(batch.terms for batch in batches))[0]
        self._factor = self.scale.factor(terms) if self.scale else 1.0
        if self.before_retry:
            generators, buffers = generator_states(self.device), copied_buffers(self.method.model)
            try:
                return self._backward(batches, terms)
            except Exception as error:
                self.before_retry(error)
            self.discard_gradients()
            restore_generators(generators, self.device)
            set_buffers(self.method.model, buffers)
        return self._backward(batches, terms)

    def _backward(self, batches: Sequence[TaskBatch], terms: float) -> torch.Tensor:
        losses = []
        for batch in batches:
            loss = self.loss.total(batch.to(self.device)) * (1 / terms)
            self.loss.mark("backward")
            (loss * self._factor if self.scale else loss).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def take(self, batches: Sequence[TaskBatch], untrained: bool = False) -> Outcome:
        """Under fp16 a step that overflows makes no update, so the rotation does not count it.

        While the model is `untrained`, whatever no loss scale can cure is a `BadStartError`.
        """
        loss = self.accumulate(batches)
        self.method.add_gradients(self._parameters, self.ranks)
        if untrained and not math.isfinite(self.ranks.sum(loss.item())[0]):
            raise BadStartError("loss", batches)
        if untrained and self._factor <= 1 and not gradients.are_finite(self._parameters):
            raise BadStartError("gradient", batches)
        if self.scale is None:
            self._apply()
            return Outcome(loss, {})
        skipped = not gradients.are_finite(self._parameters)  # Summed, so alike on every rank.
        self.discard_gradients() if skipped else self._apply()
        self.scale.update(self._factor, skipped)
        return Outcome(loss, {"loss_scale": self._factor, "skipped": skipped})

    def rehearse(self, batches: Sequence[TaskBatch]) -> None:
        """A step for measuring memory. It is never skipped, which would hide the optimizer's.

        With no batches the gradients are zeros, which is enough to make the optimizer's state.
        """
        if batches:
            self.accumulate(batches)
        else:
            for parameter in (p for p in self._parameters if p.requires_grad):
                parameter.grad = torch.zeros_like(parameter)
        if self.scale and not gradients.are_finite(self._parameters):
            gradients.zero_gradients(self._parameters)
        self._apply()

    def discard_gradients(self) -> None:
        self.method.model.zero_grad()
        self.inner_optimizer.zero_grad()

    def _apply(self) -> None:
        if self.update.clip:
            gradients.clip_gradients(self._parameters, self.update.clip, self._factor)
        self.loss.mark("update")
        self.optimizer.step()
        self.discard_gradients()

    def _unscale(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        """At the last moment, when BAdam has widened its fp16 gradients."""
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        gradients.scale_gradients(held, 1 / self._factor)
