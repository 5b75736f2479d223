"""The model packed under one set of backends at a time, and measured against the stock one."""

import dataclasses
import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.errors import FailedError, one_line
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.memory.allocations import storage_bytes
from qrotary_bench.models.streamed import streamed_model
from qrotary_bench.planning.mixing.settings import MixSettings
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.settings import RotationSettings
from qrotary_bench.rotary.weights.weight import RotaryWeight
from qrotary_bench.training.evaluation import evaluate
from qrotary_bench.training.sensitivity import sensitivities
from qrotary_bench.training.tasks.base import Loss, Task


class Trial(NamedTuple):
    kl: float | None  # On the held-out data.
    engine: str
    nbytes: dict[str, int]
    sensitivity: dict[str, float | None]


@dataclasses.dataclass
class Trials:
    """Beside the packed weights, only one block of the stock model is ever in memory."""

    task: Task
    settings: MixSettings
    rotation: RotationSettings
    device: torch.device
    _outputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # The stock model's.

    def run(
        self, backends: BackendMap, progress: Callable[[str, float], None], by_matrix: bool = True
    ) -> Trial:
        settings, task, found = self.settings, self.task, {}
        self._tidy()
        rotary = RotaryModel(task.weights.skeleton(self.device), backends, self.rotation)
        calibration = task.calibration(settings.seed, settings.batch_size)
        rotary.install((), calibration if backends.calibrating() else None, task.weights)

        def stock() -> Loss:
            self._tidy()
            skeleton = task.weights.skeleton(self.device)
            return task.loss(streamed_model(skeleton, read, self.device))

        def read(name: str) -> Tensor:
            """A Parameter that is not packed is the original, and need not be held twice."""
            parameter = rotary.model.get_parameter(name)
            return task.weights.read(name) if parameter in rotary.weights else parameter.detach()

        if by_matrix:
            done = iter(range(1, settings.sequences + 2))

            def step() -> None:
                progress("measuring each matrix", 0.1 + 0.7 * next(done) / settings.sequences)

            try:
                found = sensitivities(rotary, stock, task, settings.seed, settings.sequences, step)
            except (AssertionError, RuntimeError) as error:
                raise FailedError(
                    f"Backward failed with one block loaded at a time ({one_line(error)}). If "
                    "memory ran out, lower --seq-len. Otherwise write this model's map by hand."
                ) from error
        progress("evaluating", 0.8)
        reference, batches = stock(), task.held_out("heldout", settings.batch_size)
        reference.memo = self._kept
        return Trial(
            evaluate(task.loss(rotary.model), batches, reference=reference).kl,
            backends.engine_on(self.device),
            {weight.name: self._held(weight) for weight in rotary.weights.values()},
            {name: figures.get("sensitivity") for name, figures in found.items()},
        )

    def _held(self, weight: RotaryWeight) -> int:
        windows = sum(tensor.nbytes for window in weight.windows() for tensor in window.tensors())
        return storage_bytes([t for part in weight.packed for t in part], self.device) + windows

    def _kept(self, key: str, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._outputs:
            self._outputs[key] = make().cpu()
        return self._outputs[key].to(self.device)

    def _tidy(self) -> None:
        self.task.weights.close()
        gc.collect()
        release_freed_memory()
