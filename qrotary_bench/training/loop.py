"""The training loop, its optimizer step, and evaluation. They serve every method and task."""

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
from qrotary_bench.machine.devices import (
    FP32,
    Precision,
    get_rng_states,
    set_rng_states,
    timed,
)
from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.rotary.weights import gradients
from qrotary_bench.rotary.weights.calibration import evaluating
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.optimizers import (
    LossScale,
    UpdateSettings,
    make_optimizer,
    note_rate_factors,
    set_rate,
)
from qrotary_bench.training.tasks.base import Loss, Task, TaskBatch

# Held-out loss, and KL from another model, and the buffers that a measurement must leave alone.


class Scores(NamedTuple):
    sums: list[float]  # Per example, for pairing.
    num_loss_terms: list[int]
    kl: float | None
    metrics: dict[str, float | None]  # The means of the task's own; None if not finite.

    @property
    def loss(self) -> float:
        return math.fsum(self.sums) / sum(self.num_loss_terms)


def evaluate(
    loss: Loss,
    batches: Sequence[TaskBatch],
    progress: Callable[[], None] = lambda: None,
    reference: Loss | None = None,
) -> Scores:
    """With a `reference`, also the mean KL from it. Training is not affected."""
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
    return Scores(sums, terms, kl, means)


def copied_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer.detach().clone() for name, buffer in model.named_buffers()}


def set_buffers(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """In place, so that ties hold. A cache that has changed its size is left as it is."""
    for name, buffer in model.named_buffers():
        if name in values and values[name].shape == buffer.shape:
            buffer.data = values[name]


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """For passes that only measure. BatchNorm would learn from them, held-out data included."""
    values = copied_buffers(model)
    yield
    set_buffers(model, values)


# One optimizer step, the same for every method and task.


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
        terms = self.ranks.all_reduce_sum(sum(batch.num_loss_terms for batch in batches))[0]
        self._factor = self.scale.factor(terms) if self.scale else 1.0
        if self.before_retry:
            generators, buffers = get_rng_states(self.device), copied_buffers(self.method.model)
            try:
                return self._backward(batches, terms)
            except Exception as error:
                self.before_retry(error)
            self.discard_gradients()
            set_rng_states(generators, self.device)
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
        if untrained and not math.isfinite(self.ranks.all_reduce_sum(loss.item())[0]):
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


# The one training loop.


@dataclasses.dataclass
class History:
    """A run's steps so far. It is plain JSON, and also the position in the data."""

    steps: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tokens: int = 0
    seconds: float = 0.0
    done: float = 0.0  # From 0 to 1, by steps or by the time budget.
    # Over the whole passes, because a step's time depends on how deep its active blocks lie.
    tokens_per_s: float | None = None
    initial_loss: float | None = None
    # A step that compiled is no timing: its first calls also load and tune kernels. It counts
    # here, and neither in `seconds` nor in the speed.
    compile_seconds: float = 0.0
    compile_tokens: int = 0
    skipped: int = 0  # Steps that overflowed in fp16, and made no update.

    def add(self, tokens: int, seconds: float, compiled: bool) -> None:
        self.tokens += tokens
        if compiled:
            self.compile_tokens += tokens
            self.compile_seconds += seconds
        else:
            self.seconds += seconds

    @property
    def padding_share(self) -> float | None:
        """Of the positions that the steps computed on. None unless every step says."""
        if not self.steps or any("padding" not in step for step in self.steps):
            return None
        padding = sum(step["padding"] for step in self.steps)
        return padding / (padding + self.tokens)

    def notes(self, blocks: Sequence[str]) -> list[str]:
        """On what did not train. `blocks` are those that were to be active in turn."""
        notes = []
        if self.skipped:
            notes.append(
                f"Skipped {self.skipped} of {len(self.steps)} steps, which overflowed in fp16: "
                "they made no update, and did not move the rotation."
            )
        reached = {name for s in self.steps if not s.get("skipped") for name in s["active"]}
        if missed := [name for name in blocks if name not in reached]:
            notes.append(
                f"The run ended before {len(missed)} of the {len(blocks)} blocks were active, so "
                f"their own weights never trained: {', '.join(missed)}. Train for longer, or give "
                "a shorter --interval or more --active-blocks."
            )
        return notes

    def measure(self, steps: int | None, time_budget: float | None) -> None:
        """Set `done`, for a run of that length."""
        by_time = self.seconds / (time_budget or math.inf)
        self.done = min(1, max(len(self.steps) / (steps or math.inf), by_time))


def step_text(record: Mapping[str, Any]) -> str:
    """For a progress bar."""
    outcome = "skipped" if record.get("skipped") else f"loss {record['loss']:.3f}"
    return f"step {record['step']}, {outcome}"


def training_steps(
    step: TrainingStep,
    batches_of: Callable[[int], Sequence[TaskBatch]],
    history: History,
    steps: int | None,
    time_budget: float | None,
) -> Iterator[dict[str, Any]]:
    """Train to the end, and yield each step's record. What the caller does then is not timed."""
    method, ranks = step.method, step.ranks
    while history.done < 1:
        number = len(history.steps) + 1
        batches, active = batches_of(number - 1), method.active()
        passes = method.passes(number - 1, history.skipped)
        set_rate(step.inner_optimizer, step.update.rate(number - 1))
        compiled_before = compat.num_compilations()
        take = functools.partial(step.take, batches, len(history.steps) == history.skipped)
        (value, scaling), seconds = timed(step.device, take)
        counts = sum(b.tokens for b in batches), sum(b.padding or 0 for b in batches)
        loss, tokens, padding = ranks.all_reduce_sum(value.item(), *counts)
        seconds, compiled = ranks.all_reduce_max(
            seconds, compat.num_compilations() != compiled_before
        )
        if not math.isfinite(loss) and not scaling.get("skipped"):
            raise NonFiniteError(f"The loss is {loss} at step {number}. Lower --lr.")
        record = {"step": number, "loss": loss if math.isfinite(loss) else None}
        record.update(seconds=seconds, tokens=int(tokens))
        if batches[0].padding is not None:
            record["padding"] = int(padding)
        history.steps.append({**record, "active": active, "compiled": bool(compiled), **scaling})
        history.skipped += scaling.get("skipped", 0)
        history.add(int(tokens), seconds, bool(compiled))
        if method.passes(number, history.skipped) > passes and history.seconds:
            history.tokens_per_s = (history.tokens - history.compile_tokens) / history.seconds
        history.measure(steps, time_budget)
        yield history.steps[-1]
