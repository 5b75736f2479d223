"""Held-out loss, KL from the dense model, and what packing and training did to each matrix."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.bench.method import Method
from qrotary_bench.errors import NonFiniteError
from qrotary_bench.head_loss import CHUNK_TOKENS
from qrotary_bench.host import release_freed_memory
from qrotary_bench.loss import NextTokenLoss
from qrotary_bench.rotary.calibration import evaluating
from qrotary_bench.workload.checkpoint import Checkpoint
from qrotary_bench.workload.sequences import Batch


class Scores(NamedTuple):
    sums: list[float]  # Per sequence, for pairing.
    tokens: list[int]
    kl: float | None

    @property
    def loss(self) -> float:
        return math.fsum(self.sums) / sum(self.tokens)


def evaluate(
    loss: NextTokenLoss,
    batches: Sequence[Batch],
    progress: Callable[[], None],
    reference: NextTokenLoss | None = None,
) -> Scores:
    """With a `reference`, also the mean KL from it. Training is not affected."""
    sums, tokens, divergence = [], [], 0.0
    device = next(loss.model.parameters()).device
    with evaluating(loss.model):
        for batch in batches:
            release_freed_memory()  # Or the heap grows with each batch, past what training took.
            moved, losses = batch.to(device), []
            references = reference.log_probabilities(moved) if reference else None
            chunks = zip(
                loss.log_probabilities(moved), moved.targets.split(CHUNK_TOKENS), strict=True
            )
            for scores, targets in chunks:
                losses.append(-scores.gather(1, targets.unsqueeze(1)).squeeze(1))
                if references:
                    exact = next(references)
                    divergence += scores.neg_().add_(exact).mul_(exact.exp_()).sum().item()
            owners, count = batch.places // batch.ids.shape[1], len(batch.ids)
            totals = torch.zeros(count, dtype=torch.float64)
            sums += totals.index_add_(0, owners, torch.cat(losses).double().cpu()).tolist()
            tokens += owners.bincount(minlength=count).tolist()
            progress()
    if not all(map(math.isfinite, sums)):
        raise NonFiniteError("The held-out loss is not finite. Lower the learning rate.")
    return Scores(sums, tokens, max(0.0, divergence / sum(tokens)) if reference else None)


def packing_errors(method: Method, checkpoint: Checkpoint) -> tuple[dict[str, float], float | None]:
    """The relative Frobenius error of each frozen matrix, and of all together."""
    errors, squares = {}, [0.0, 0.0]
    for name in checkpoint.names:
        packed = method.as_packed(name)
        if packed is not None:
            error, norm = _distance(packed, checkpoint.read(name))
            errors[name] = error / norm if norm else error
            squares = [squares[0] + error**2, squares[1] + norm**2]
    return errors, math.sqrt(squares[0] / squares[1]) if squares[1] else None


def movement(
    method: Method, checkpoint: Checkpoint, errors: dict[str, float]
) -> tuple[list[dict[str, Any]], float]:
    """A record for each matrix, and the share of all parameters in tensors that changed."""
    layers, moved, total = [], 0, 0
    for name in checkpoint.names:
        original = checkpoint.read(name)
        size, is_matrix = original.numel(), original.dim() > 1
        distance, norm = _distance(method.shipped(name), original)
        if not math.isfinite(distance):
            raise NonFiniteError(f"{name} is not finite after training. Lower the learning rate.")
        moved, total = moved + size * (distance > 0 and method.trained(name)), total + size
        if is_matrix:
            record = {"layer": name, "parameters": size, "weight_error": errors.get(name)}
            layers.append({**record, "distance": distance / norm if norm else distance})
    return layers, moved / total


def _distance(values: Tensor, original: Tensor) -> tuple[float, float]:
    """The norms of the difference and of the original, which is overwritten."""
    original = original.to(values.device)
    norm = _norm(original)
    return _norm(original.sub_(values)), norm


def _norm(values: Tensor) -> float:
    # By rows first: one fp32 sum over millions of values loses digits.
    return torch.linalg.vector_norm(torch.atleast_2d(values), dim=-1).double().norm().item()
