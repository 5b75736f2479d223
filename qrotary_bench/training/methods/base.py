"""The interface of a fine-tuning method: rotation or LoRA on some backend, or a baseline."""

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
    """A model that is set up for training. Parameters go by their names in the original model.

    Training needs only the methods down to `num_passes`. The rest serve to measure and export.
    """

    model: Any
    engine = "vendor"
    is_emulated = False  # Whether its arithmetic is emulated, so that its speed is not real.
    is_exact = False  # Whether it is known to compute exactly what the original model does.
    merges_adapters = False  # Whether exporting merges LoRA, which changes 16-bit rounding.

    def parameters(self) -> list[nn.Parameter]:
        """Return every Parameter that will ever train, for the optimizer."""
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def attach(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Hook into the optimizer or wrap it, and return the one to step."""
        return optimizer

    def reduce_gradients(self, parameters: Sequence[nn.Parameter], ranks: Ranks) -> None:
        """Sum the gradients over the ranks, after a step's last backward."""
        all_reduce_gradients(parameters, ranks)

    def rotating_blocks(self) -> list[str]:
        """Return the names of the blocks that rotate, if any do."""
        return []

    def active_blocks(self) -> list[str]:
        return []

    def num_passes(self, steps: int, skipped: int = 0) -> int:
        """Return the number of whole passes after `steps` steps. Without rotation, a step is one.

        The `skipped` steps count too, so that all runs are timed over the same steps.
        """
        return steps

    def freeze_all(self) -> None:
        """Freeze the active blocks too, so that a loss does not depend on which they are."""

    def resume(self) -> None:
        """Undo `freeze_all`."""

    def activate_worst_cases(self, steps: int) -> Iterator[int]:
        """Activate each set of blocks that may need the most memory, and yield a step count."""
        yield 2

    def activate_fixed_blocks(self) -> None:
        """Activate blocks that are the same in every process, to time equal work."""

    def probe_groups(self) -> list[list[str]]:
        """Return groups of Parameters from several depths. Each group could be active at once."""
        return []

    def temporarily_active(
        self, names: Sequence[str], warm_up: Callable[[], object]
    ) -> contextlib.AbstractContextManager[None]:
        """Activate one group of `probe_groups` in an all-frozen model, and restore it afterwards.

        `warm_up` is called first if a backend takes its scales from earlier steps.
        """
        raise NotImplementedError

    def exported_weight(self, name: str) -> Tensor:
        """Return a Parameter's values as they would be exported."""
        return self.model.get_parameter(name).detach()

    def was_trained(self, name: str) -> bool:
        """Return False if a Parameter differs from the original only by rounding."""
        return True

    def original_copy(self, name: str) -> Tensor | None:
        """Return the model's exact copy of an original Parameter, if any. Call before training."""
        return self.exported_weight(name)

    def frozen_weight(self, name: str) -> Tensor | None:
        """Return the values that a frozen matrix computes with, or None for other Parameters."""
        return None

    def frozen_tensors(self) -> tuple[list[Tensor], int]:
        """Return the tensors that the frozen matrices keep on the device, and the weight count."""
        return [], 0

    def calibration_tensors(self) -> list[Tensor]:
        """Return the statistics gathered for the next quantization. They are not activations."""
        return []

    def master_bytes(self) -> int:
        return 0

    def notes(self) -> list[str]:
        return []

    def details(self) -> dict[str, Any]:
        """Return further entries for the run's record."""
        return {}


class Baseline(Method):
    """Another library's method, run through that library and set up as its docs advise."""

    lr: float  # The default learning rate.
    libraries: tuple[str, ...] = ()
    options: tuple[str, ...] = ("lr",)  # What its spec may set, as in `lora:rank=32`.
    trains_everything = False  # Whether all weights have gradients and optimizer state at once.
    rotation_options: tuple[str, ...] = ()  # The rotation options that apply to it too.
    served_as = "dense"  # The backend that has its format.

    @classmethod
    def load(cls, **values: Any) -> "Baseline":
        """Build the baseline from those of `values` that its constructor has parameters for."""
        for library in cls.libraries:
            if reason := import_unavailable_reason(library):
                raise UnavailableError(reason)
        accepted = inspect.signature(cls).parameters
        return cls(**{name: value for name, value in values.items() if name in accepted})
