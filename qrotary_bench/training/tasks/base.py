"""What a run needs of a task. Methods, the loop and the meters know a task only through this."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qrotary_bench.rotary.discovery import drop_input_gradients
from qrotary_bench.rotary.weights.masters import WeightSource
from qrotary_bench.training.spec import TaskSpec

# What a run needs of a task. Methods, the loop and the meters know a task only through this.


class Weights(WeightSource, Protocol):
    """The model before training, a Parameter at a time, so that a dense copy need never exist."""

    names: list[str]

    def empty_model(self, device: torch.device) -> Any:
        """The model, with Parameters that are still to be filled from `read`."""

    def dense_model(self, device: torch.device) -> Any: ...

    def close(self) -> None:
        """Free whatever reading took. They can be read again."""


class TaskBatch(Protocol):
    @property
    def tokens(self) -> int:
        """What speed is counted in."""

    @property
    def num_loss_terms(self) -> int:
        """How many terms its loss is the sum of."""

    @property
    def padding(self) -> int | None:
        """The further positions that the model computes on. None if that is not known."""

    def to(self, device: torch.device) -> Any: ...


class BatchScores(NamedTuple):
    sums: list[float]  # The summed loss of each example, so that runs can be paired.
    num_loss_terms: list[int]
    divergences: list[float]  # Parts of the summed KL from a reference; empty without one.
    metrics: Mapping[str, float] = {}  # The task's own, each summed as the loss is.


# Gives the tensor that it keeps under a key, or else the one that the function makes.
Memo = Callable[[str, Callable[[], Tensor]], Tensor]


class Loss(Protocol):
    """A task's loss on one model."""

    model: Any
    mark: Callable[[str], None]  # Tells a memory meter what the next allocations are for.
    memo: Memo | None  # If set, `scores` may reuse what the same weights gave in another run.

    def total(self, batch: Any) -> Tensor:
        """Summed over the batch's terms, and ready for backward. The batch is on the device."""

    def scores(self, batch: Any, reference: Any = None) -> BatchScores:
        """Without gradients. `reference` is the same task's loss on another model."""

    def notes(self) -> list[str]:
        """What a reader of this run's memory and speed must know."""


class Task(Protocol):
    """A model, its batches and its loss, in the process that trains."""

    has_kl: bool  # Whether its loss can say how far two models' predictions lie apart.

    @property
    def weights(self) -> Weights: ...

    def loss(self, model: Any) -> Loss: ...

    def enable_checkpointing(self, model: Any) -> None: ...

    def training_batch(self, seed: int, start: int, size: int) -> TaskBatch:
        """Examples `start` onward of an endless stream, so that a step's number says which."""

    def held_out(self, split: str, size: int) -> Sequence[TaskBatch]:
        """All of `heldout` or `validation`."""

    def largest_batch(self, size: int) -> TaskBatch:
        """The most memory that a batch of that size can ask for."""

    def smallest_batch(self) -> TaskBatch:
        """One that is quick, and still gives every Parameter a gradient."""

    def calibration(self, seed: int, size: int, rank: int = 0, ranks: int = 1) -> list[Any]:
        """For a backend that calibrates: a few inputs of the model, or functions that call it.

        The ranks get equally many, and together what one process would with a larger `size`.
        """


class TaskInputs(Protocol):
    """A task before any run: what the user named, checked, and then written out for the runs."""

    empty_model: Any  # To plan the rotation on. It need not have values.

    def write_data(
        self, folder: Path, wanted: int | None, earlier: dict[str, Any] | None
    ) -> dict[str, Any]:
        """At least `wanted` training examples (None: all), and the splits that are set apart.

        With 0, the time budget says how many.

        Returns facts for the records: at least its `source`, a `digest`, and `sequences`, which
        counts `train`, `heldout` and `validation`. With no `--seq-len`, `longest` stands for it.
        `earlier` is those of a run that this continues.
        """

    def write_model(self, folder: Path) -> dict[str, Any]:
        """Returns facts for the records: at least `digest`, `parameters` and `pretrained`."""

    def describe(self, data: dict[str, Any]) -> str:
        """What `write_data` read, and any warnings, a line each."""

    def spec(self, folder: Path, seed: int) -> TaskSpec:
        """How a run of that seed opens what was written."""


# Checkpointing under which a forward updates its buffers once, as it does without.

_Buffers = dict[tuple[nn.Module, str], Tensor | None]


def checkpoint_layers(model: Any, switch: str) -> None:
    """Through the method `switch` of a transformers model, since that also turns caches off."""
    getattr(model, switch)({"use_reentrant": False})
    drop_input_gradients(model)
    for module in model.modules():
        if hasattr(module, "_gradient_checkpointing_func") and _buffers_of(module):
            own = functools.partial(_checkpoint, module, use_reentrant=False)
            module._gradient_checkpointing_func = own


def checkpoint_block(block: nn.Module) -> None:
    # Round the call and not `forward`, which --compile replaces.
    vars(block)["_call_impl"] = functools.partial(_called, block, block._call_impl)


def _called(block: nn.Module, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return call(*args, **kwargs)
    return _checkpoint(block, functools.partial(call, **kwargs), *args, use_reentrant=False)


def _checkpoint(module: nn.Module, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Backward recomputes on copies of the buffers as the forward found them.

    Restoring them afterwards would not do: an output may depend on them, as under spectral norm.
    """
    found, has_run = _copies(_buffers_of(module)), False

    def run(*inputs: Any, **keywords: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*inputs, **keywords)
        current = _buffers_of(module)
        _put(_copies(found))
        try:
            return function(*inputs, **keywords)
        finally:
            _put(current)

    return checkpoint(run, *args, **options)


def _buffers_of(module: nn.Module) -> _Buffers:
    return {(each, n): buffer for each in module.modules() for n, buffer in each._buffers.items()}


def _copies(buffers: _Buffers) -> _Buffers:
    """Ties hold among them."""
    made = {id(b): None if b is None else b.detach().clone() for b in buffers.values()}
    return {place: made[id(buffer)] for place, buffer in buffers.items()}


def _put(buffers: _Buffers) -> None:
    for (module, name), buffer in buffers.items():
        module._buffers[name] = buffer
