"""A custom task: the user's model, batches and loss, given to `compare` as a function."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """What `compare(task=f)` trains. `f(seed)` returns one.

    Attributes:
        model: An `nn.Module` in float32, with a list of repeated blocks.
        train: Batches, taken in their order and again from the start if they run out.
        heldout: Batches that are only evaluated. Loss intervals are over these, so give several.
        loss: `loss(model, batch)`, the mean over the batch's examples, as a scalar tensor.
        metrics: `{name: f(model, batch)}`, more such means, reported before and after training.
    """

    model: Any
    train: Iterable[Any]
    heldout: Iterable[Any]
    loss: Callable[[Any, Any], Any]
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None
