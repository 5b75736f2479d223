"""One optimizer step, the same for every method."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from qrotary_bench.bench.method import Method
from qrotary_bench.bench.optimizers import make_optimizer
from qrotary_bench.bench.settings import StepSettings
from qrotary_bench.integrations.distributed import Ranks
from qrotary_bench.loss import NextTokenLoss
from qrotary_bench.rotary.gradients import clip_gradients
from qrotary_bench.workload.sequences import Batch


class Recipe(NamedTuple):
    """What `train` adds to a step."""

    clip: float = 0.0
    weight_decay: float = 0.0
    parallel: bool = False  # Otherwise a process group that the caller has is left alone.


PLAIN = Recipe()


class Learner:
    def __init__(
        self,
        method: Method,
        settings: StepSettings,
        lr: float,
        chunked: bool | None = None,
        recipe: Recipe = PLAIN,
    ) -> None:
        self.method, self.device = method, next(method.model.parameters()).device
        self.ranks = Ranks(self.device, alone=not recipe.parallel)
        self._clip, self._parameters = recipe.clip, method.parameters()
        if settings.checkpointing:
            getattr(method.model, checkpointing_switch(method.model))({"use_reentrant": False})
        target = torch.device(settings.device or self.device).type  # `estimate` traces on a CPU.
        self.loss = NextTokenLoss(method.model, settings.compute_dtype, chunked, target)
        self.inner_optimizer = make_optimizer(
            settings.optimizer, self._parameters, lr, recipe.weight_decay
        )
        self.inner_optimizer.register_step_post_hook(lambda *_: self.loss.mark("rotation"))
        self.optimizer = method.attach(self.inner_optimizer)
        method.model.train()

    def accumulate(self, batches: Sequence[Batch]) -> torch.Tensor:
        """Gradients of the mean loss per token, over all of the batches of all ranks."""
        weight = 1 / self.ranks.sum(sum(len(batch.targets) for batch in batches))[0]
        losses = []
        for batch in batches:
            loss = self.loss.total(batch.to(self.device)) * weight
            self.loss.mark("backward")
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def step(self, batches: Sequence[Batch]) -> torch.Tensor:
        loss = self.accumulate(batches)
        self.ranks.add_gradients(self._parameters)
        if self._clip:
            clip_gradients(self._parameters, self._clip)
        self.loss.mark("update")
        self.optimizer.step()
        self.discard_gradients()
        return loss

    def discard_gradients(self) -> None:
        self.method.model.zero_grad()
        self.inner_optimizer.zero_grad()


def checkpointing_switch(model: object) -> str:
    """The method that turns checkpointing on, which transformers 5 renamed."""
    new = "activation_checkpointing_enable"
    return new if hasattr(model, new) else "gradient_checkpointing_enable"
