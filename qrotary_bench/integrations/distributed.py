"""Data parallelism on torch.distributed, which reduces only the gradients that exist.

DDP fixes its set of parameters once, so it cannot follow a rotation.
"""

import weakref

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.options import plain_options
from qrotary_bench.backends.plugin import Plugin
from qrotary_bench.errors import InputError
from qrotary_bench.machine.ranks import Ranks, fingerprint
from qrotary_bench.rotary.driver import RotationDriver
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.rotation import Rotation, driver_of
from qrotary_bench.rotary.state import schedule_settings
from qrotary_bench.rotary.weights.gradients import (
    add_across_ranks,
)

_CHECKED: "weakref.WeakSet[RotationDriver]" = weakref.WeakSet()


def reduce_gradients(rotation: Rotation, tokens: float | Tensor = 1) -> None:
    """Average the active gradients over the ranks of torch.distributed's default group.

    Call it once per step, after the last backward and before unscaling or clipping. `tokens` is how
    many this rank's loss is the mean of; with it the result is the gradient of the mean over all
    ranks' tokens. In a single process it does nothing.
    """
    driver = driver_of(rotation)
    parameters = list(driver.rotary.trained().values())
    ranks = Ranks(parameters[0].device)
    if ranks.count == 1:
        return
    if driver not in _CHECKED:
        check_equal_start(driver.rotary, ranks)
        _CHECKED.add(driver)
    if ranks.differing({"position": [driver.position, driver.steps]}):
        raise InputError(
            "The ranks are at different points of the rotation. Make the same steps, advance() and "
            "load_state_dict() calls on every rank."
        )
    (total,) = ranks.sum(float(tokens))
    add_across_ranks(parameters, ranks, float(tokens) / total if total else 0.0)


def check_equal_start(rotary: RotaryModel, ranks: Ranks) -> None:
    """Nothing is broadcast, so ranks that began apart would stay apart."""
    calibrating = rotary.backends.calibrating()
    if calibrating and rotary.settings.master == "none":
        raise InputError(
            f"Each rank packs {calibrating.name} from its own batches, so with no master "
            "their weights would drift apart. Choose another master."
        )
    names = [name for name, _ in rotary.model.named_parameters()]
    formats = [_format_of(weight.backend) for weight in rotary.weights.values()]
    facts = {
        "adapter_rank": None,
        **schedule_settings(rotary),
        "the model": names,
        "backend": formats,
    }
    found = ranks.differing(facts) or ranks.differing(
        {name: _fingerprint_of(rotary.exact(p)) for name, p in rotary.model.named_parameters()}
    )
    if found:
        raise InputError(
            f"The ranks differ in {found[0]}. Give every rank the same settings and weights, and "
            "the same seed for any that are initialized at random."
        )


def _format_of(backend: Backend) -> object:
    """A plug-in's attributes may well differ by rank, as the number of its device does."""
    return backend.name, {} if isinstance(backend, Plugin) else plain_options(backend)


def _fingerprint_of(values: Tensor) -> int:
    return fingerprint(values.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
