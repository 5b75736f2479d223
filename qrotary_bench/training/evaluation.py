"""Held-out loss, and KL from another model."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from qrotary_bench.errors import NonFiniteError
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.rotary.weights.calibration import evaluating
from qrotary_bench.training.tasks.base import Loss, TaskBatch


class Scores(NamedTuple):
    sums: list[float]  # Per example, for pairing.
    terms: list[int]
    kl: float | None

    @property
    def loss(self) -> float:
        return math.fsum(self.sums) / sum(self.terms)


def evaluate(
    loss: Loss,
    batches: Sequence[TaskBatch],
    progress: Callable[[], None] = lambda: None,
    reference: Loss | None = None,
) -> Scores:
    """With a `reference`, also the mean KL from it. Training is not affected."""
    sums, terms, divergences = [], [], []
    with evaluating(loss.model):
        for batch in batches:
            release_freed_memory()  # Or the heap grows with each batch, past what training took.
            scores = loss.scores(batch, reference)
            sums += scores.sums
            terms += scores.terms
            divergences += scores.divergences
            progress()
    if not all(map(math.isfinite, sums)):
        raise NonFiniteError("The held-out loss is not finite. Lower the learning rate.")
    kl = max(0.0, sum(divergences) / sum(terms)) if divergences else None
    return Scores(sums, terms, kl)
