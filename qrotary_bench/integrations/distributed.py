"""Data parallelism on torch.distributed, which reduces only the gradients that exist.

DDP fixes its set of parameters once, so it cannot follow a rotation.
"""

import contextlib
import hashlib
import json
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qrotary_bench.errors import FailedError, InputError, one_line
from qrotary_bench.pretrained import exact_values
from qrotary_bench.rotary.gradients import gradient, has_gradient, set_gradient
from qrotary_bench.rotary.rotation import Rotation
from qrotary_bench.rotary.state import schedule_settings

_CHECKED: "weakref.WeakSet[Rotation]" = weakref.WeakSet()


class LostRankError(FailedError):
    """Another process of the job has ended, or does not answer."""


class Ranks:
    """The processes of a job, or this one alone. Every rank must make the same calls."""

    def __init__(self, device: torch.device, alone: bool = False) -> None:
        grouped = not alone and dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        self.device = device

    def sum(self, *values: float) -> list[float]:
        return self._combined(values, "SUM")

    def highest(self, *values: float) -> list[float]:
        return self._combined(values, "MAX")

    def wait(self) -> None:
        self.sum(0)

    def differing(self, facts: Mapping[str, Any]) -> list[str]:
        """The keys whose values are not the same on every rank."""
        marks = [_mark(json.dumps(v, sort_keys=True).encode()) for v in facts.values()]
        ends = self.highest(*marks, *(-mark for mark in marks))
        return [key for i, key in enumerate(facts) if ends[i] != -ends[len(marks) + i]]

    def add_gradients(self, parameters: Sequence[nn.Parameter], weight: float = 1.0) -> None:
        """Each becomes the sum over the ranks of `weight` times their own."""
        if self.count == 1:
            return
        active = [parameter for parameter in parameters if parameter.requires_grad]
        # A branch that only some ranks took has a gradient on only some.
        for parameter, used in zip(active, self.sum(*map(has_gradient, active)), strict=True):
            if used:
                values = gradient(parameter).contiguous()
                # A rank with no tokens has a mean loss of NaN, and no say.
                values = values.mul_(weight) if weight else values.zero_()
                with reaching_others():
                    dist.all_reduce(values)
                set_gradient(parameter, values)

    def _combined(self, values: Sequence[float], operation: str) -> list[float]:
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        with reaching_others():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
            return tensor.tolist()


def reduce_gradients(rotation: Rotation, tokens: float | Tensor = 1) -> None:
    """Average the active gradients over the ranks of torch.distributed's default group.

    Call it once per step, after the last backward and before unscaling or clipping. `tokens` is how
    many this rank's loss is the mean of; with it the result is the gradient of the mean over all
    ranks' tokens. In a single process it does nothing.
    """
    parameters = rotation.parameters()
    ranks = Ranks(parameters[0].device)
    if ranks.count == 1:
        return
    if rotation not in _CHECKED:
        check_equal_start(rotation, ranks)
    if ranks.differing({"position": [rotation._position, rotation._steps]}):
        raise InputError(
            "The ranks are at different points of the rotation. Make the same steps, advance() and "
            "load_state_dict() calls on every rank."
        )
    (total,) = ranks.sum(float(tokens))
    ranks.add_gradients(parameters, float(tokens) / total if total else 0.0)


def check_equal_start(rotation: Rotation, ranks: Ranks) -> None:
    """Nothing is broadcast, so ranks that began apart would stay apart."""
    assembly = rotation._assembly
    if assembly.backend.calibrates and assembly.settings.master == "none":
        raise InputError(
            f"Each rank packs {assembly.backend.name} from its own batches, so with no master "
            "their weights would drift apart. Choose another master."
        )
    names = [name for name, _ in assembly.model.named_parameters()]
    facts = {**schedule_settings(assembly), "backend": assembly.backend.name, "the model": names}
    found = ranks.differing(facts) or ranks.differing(
        {name: _mark_of(exact_values(assembly.model, name)) for name in names}
    )
    if found:
        raise InputError(
            f"The ranks differ in {found[0]}. Give every rank the same settings and weights, and "
            "the same seed for any that are initialized at random."
        )
    _CHECKED.add(rotation)


def _mark_of(values: Tensor) -> int:
    return _mark(values.cpu().contiguous().flatten().view(torch.uint8).numpy().data)


def _mark(content: bytes | memoryview) -> int:
    """A hash that float64 holds exactly."""
    return int.from_bytes(hashlib.sha256(content).digest()[:6], "little")


@contextlib.contextmanager
def reaching_others() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRankError(
            f"Another rank has ended or does not answer ({one_line(error)[:160]}). See its output."
        ) from error
