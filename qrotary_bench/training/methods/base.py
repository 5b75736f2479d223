"""A way to fine-tune, as a run sees it: a rotation under some backend, or a baseline."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.errors import UnavailableError
from qrotary_bench.machine.devices import import_unavailable_reason
from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.rotary.weights.gradients import all_reduce_gradients


class Method:
    """Matrices go by their names in the stock model."""

    model: Any
    engine = "vendor"
    is_emulated = False  # Whether its speed is that of an emulation, and not its format's own.
    is_exact = False  # Whether it is known to compute just what the stock model does.
    merges = False  # Whether shipping merges adapters, after which 16 bits round otherwise.

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def attach(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """The optimizer to step."""
        return optimizer

    def add_gradients(self, parameters: Sequence[nn.Parameter], ranks: Ranks) -> None:
        """After a step's last backward: make each gradient the sum over the ranks."""
        all_reduce_gradients(parameters, ranks)

    def blocks(self) -> list[str]:
        """Those that are active in turn, if any are."""
        return []

    def active(self) -> list[str]:
        return []

    def passes(self, steps: int, skipped: int = 0) -> int:
        """Whole passes after `steps` steps, had none been `skipped`: rows time the same steps.

        Without rotation every step is one.
        """
        return steps

    def freeze_all(self) -> None:
        """Pack everything that is ever packed, so that a loss does not depend on the position."""

    def resume(self) -> None:
        """Undo `freeze_all`."""

    def heavy_positions(self, steps: int) -> Iterator[int]:
        """Go to each position that may need the most memory, and yield the steps to take there."""
        yield 2

    def fixed_position(self) -> None:
        """Go to a position that is the same in every process."""

    def depths(self) -> list[list[str]]:
        """Sets of Parameters, each of which could be active, that sample the model's depth."""
        return []

    def trial(
        self, names: Sequence[str], rehearse: Callable[[], object]
    ) -> contextlib.AbstractContextManager[None]:
        """With everything frozen: make one of `depths` active, and then put all back as it was.

        `rehearse` is called first if scales are taken from earlier steps.
        """
        raise NotImplementedError

    def shipped(self, name: str) -> Tensor:
        """The Parameter as the user would export it."""
        return self.model.get_parameter(name).detach()

    def trained(self, name: str) -> bool:
        """False if it differs from the original only because it was rounded."""
        return True

    def unchanged(self, name: str) -> Tensor | None:
        """Before training, the model's own copy of the original, if it has one."""
        return self.shipped(name)

    def as_packed(self, name: str) -> Tensor | None:
        """The matrix as it computes while frozen; None if it is not frozen in any format."""
        return None

    def frozen_tensors(self) -> tuple[list[Tensor], int]:
        """All that the frozen matrices hold on the device now, and how many weights they are."""
        return [], 0

    def calibration_tensors(self) -> list[Tensor]:
        """What forward passes add up for the next packing. It is not an activation."""
        return []

    def master_bytes(self) -> int:
        return 0

    def notes(self) -> list[str]:
        return []

    def details(self) -> dict[str, Any]:
        return {}


class Baseline(Method):
    """A way to fine-tune other than ours, through its own library and set up as its docs advise."""

    lr: float  # The default.
    libraries: tuple[str, ...] = ()
    options: tuple[str, ...] = ("lr",)
    trains_everything = False  # At once, so that all of it has gradients and optimizer state.
    follows: tuple[str, ...] = ()  # The options of a rotation that it takes too.

    @classmethod
    def load(cls, **values: Any) -> "Baseline":
        """Every baseline is offered the run's values and its options, and takes those it names."""
        for library in cls.libraries:
            if problem := import_unavailable_reason(library):
                raise UnavailableError(problem)
        named = inspect.signature(cls).parameters
        return cls(**{name: value for name, value in values.items() if name in named})
