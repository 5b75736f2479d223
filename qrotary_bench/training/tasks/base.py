"""The interface of a task.

Methods, the training loop and the memory meters know a task only through these protocols.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from qrotary_bench.rotary.weights.masters import WeightSource
from qrotary_bench.training.offloading import Offloader
from qrotary_bench.training.spec import TaskSpec

# Returns the tensor that is cached under a key, or else calls the function to compute it.
Memo = Callable[[str, Callable[[], Tensor]], Tensor]


class Weights(WeightSource, Protocol):
    """The original weights, read a Parameter at a time so that a full copy need never exist."""

    names: list[str]

    def empty_model(self, device: torch.device) -> Any:
        """Return the model without weights, to be filled from `read`."""

    def dense_model(self, device: torch.device) -> Any: ...

    def close(self) -> None:
        """Free the memory that reading took. The weights can still be read afterwards."""


class TaskBatch(Protocol):
    @property
    def tokens(self) -> int:
        """The number of tokens without padding, which is what speed is measured in."""

    @property
    def num_loss_terms(self) -> int:
        """The number of terms that the batch's loss sums, such as its labelled tokens."""

    @property
    def padding(self) -> int | None:
        """The number of padding positions that the model computes on, or None if unknown."""

    def to(self, device: torch.device) -> Any: ...


class BatchScores(NamedTuple):
    sums: list[float]  # The summed loss of each example, so that runs can be paired.
    num_loss_terms: list[int]
    divergences: list[float]  # Parts of the summed KL from a reference; empty without one.
    metrics: Mapping[str, float] = {}  # A custom task's metrics, each summed as the loss is.


class Loss(Protocol):
    """A task's loss on one model."""

    model: Any
    mark: Callable[[str], None]  # Tells a memory meter what the next allocations are for.
    memo: Memo | None  # If set, `scores` may reuse what the same weights gave in another run.

    def total(self, batch: Any) -> Tensor:
        """Return the summed loss, ready for backward, of a batch that is on the device."""

    def scores(self, batch: Any, reference: Any = None) -> BatchScores:
        """Evaluate without gradients. `reference` is the same task's loss on another model."""

    def notes(self) -> list[str]:
        """Return any caveats about this run's memory and speed."""


class Task(Protocol):
    """A model, its batches and its loss, in the process that trains."""

    has_kl: bool  # Whether its loss can measure the KL between two models' predictions.

    @property
    def weights(self) -> Weights: ...

    def loss(self, model: Any) -> Loss: ...

    def enable_checkpointing(self, model: Any, offloader: Offloader | None = None) -> None: ...

    def reference_model(self, device: torch.device) -> Any:
        """Return an empty model to evaluate, whose long batches fit where the trained one's do."""

    def training_batch(self, seed: int, start: int, size: int) -> TaskBatch:
        """Return `size` examples from position `start` of the seed's endless, fixed stream."""

    def held_out(self, split: str, size: int) -> Sequence[TaskBatch]:
        """Return all the batches of a split, such as `heldout` or `validation`."""

    def largest_batch(self, size: int) -> TaskBatch:
        """Return a batch that needs as much memory as any of that size can."""

    def smallest_batch(self) -> TaskBatch:
        """Return a batch that is quick, and still gives every Parameter a gradient."""

    def calibration(self, seed: int, size: int, rank: int = 0, ranks: int = 1) -> list[Any]:
        """Return calibration data: a few inputs of the model, or functions that call it.

        The ranks get equally many, and together what one process would with a larger `size`.
        """


class TaskInputs(Protocol):
    """A task in the parent process, which checks it and writes it to a folder for the runs."""

    empty_model: Any  # For planning the rotation. It need not have weights.

    def write_data(
        self, folder: Path, wanted: int | None, earlier: dict[str, Any] | None
    ) -> dict[str, Any]:
        """Write the splits, with `wanted` or more training examples (None: all; 0: by time budget).

        Return the records' `data`: at least its `source`, a `digest`, and `sequences`, which
        counts `train`, `heldout` and `validation`. With no `--seq-len`, `longest` stands for it.
        `earlier` is the `data` of a run that this one continues.
        """

    def write_model(self, folder: Path) -> dict[str, Any]:
        """Return the records' `model`: at least `digest`, `parameters` and `pretrained`."""

    def describe(self, data: dict[str, Any]) -> str:
        """Return a summary of what `write_data` read, and any warnings, a line each."""

    def spec(self, folder: Path, seed: int) -> TaskSpec:
        """Return the spec with which a run of that seed opens what was written."""
