"""One optimizer step, the same for every method and task."""

from collections.abc import Sequence

import torch

from qrotary_bench.machine.ranks import Ranks
from qrotary_bench.rotary.weights.gradients import add_across_ranks, clip_gradients
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.optimizers import UpdateSettings, make_optimizer, note_rate_factors
from qrotary_bench.training.tasks.base import Task, TaskBatch


class TrainingStep:
    """Without `ranks`, a process group that the caller has is left alone."""

    def __init__(
        self,
        method: Method,
        task: Task,
        update: UpdateSettings,
        checkpointing: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        self.method, self.update = method, update
        self.device = next(method.model.parameters()).device
        self.ranks, self._parameters = ranks or Ranks(self.device, alone=True), method.parameters()
        if checkpointing:
            task.enable_checkpointing(method.model)
        self.loss = task.loss(method.model)
        self.inner_optimizer = make_optimizer(
            update.optimizer, self._parameters, update.lr, update.weight_decay
        )
        self.inner_optimizer.register_step_post_hook(lambda *_: self.loss.mark("rotation"))
        self.optimizer = method.attach(self.inner_optimizer)
        note_rate_factors(self.inner_optimizer, update.lr)
        method.model.train()

    def accumulate(self, batches: Sequence[TaskBatch]) -> torch.Tensor:
        """Gradients of the mean loss per term, over all of the batches of all ranks."""
        weight = 1 / self.ranks.sum(sum(batch.terms for batch in batches))[0]
        losses = []
        for batch in batches:
            loss = self.loss.total(batch.to(self.device)) * weight
            self.loss.mark("backward")
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def take(self, batches: Sequence[TaskBatch]) -> torch.Tensor:
        loss = self.accumulate(batches)
        add_across_ranks(self._parameters, self.ranks)
        if self.update.clip:
            clip_gradients(self._parameters, self.update.clip)
        self.loss.mark("update")
        self.optimizer.step()
        self.discard_gradients()
        return loss

    def discard_gradients(self) -> None:
        self.method.model.zero_grad()
        self.inner_optimizer.zero_grad()
