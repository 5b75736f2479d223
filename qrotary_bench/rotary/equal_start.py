"""Checking that the ranks begin alike. Nothing is broadcast, so those that differ would stay so."""

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.options import plain_options
from qrotary_bench.backends.plugin import Plugin
from qrotary_bench.errors import InputError
from qrotary_bench.machine.processes.ranks import Ranks, fingerprint
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.state import schedule_settings


def check_equal_start(rotary: RotaryModel, ranks: Ranks) -> None:
    """Of the settings, and of the weights that every rank has."""
    calibrating = rotary.backends.calibrating()
    if calibrating and rotary.settings.master == "none" and not rotary.shard:
        raise InputError(
            f"Each rank packs {calibrating.name} from its own batches, so with no master "
            "their weights would drift apart. Choose another master."
        )
    check_equal_settings(rotary, ranks)
    named = rotary.model.named_parameters()
    shared = {name: p for name, p in named if not rotary.shard or p not in rotary.weights}
    _refuse(ranks.differing({n: _fingerprint_of(rotary.exact(p)) for n, p in shared.items()}))


def check_equal_settings(rotary: RotaryModel, ranks: Ranks) -> None:
    facts = {
        "adapter_rank": None,
        **schedule_settings(rotary),
        "the model": [name for name, _ in rotary.model.named_parameters()],
        "what is packed": [
            (w.name, w.shape, str(w.parameter.dtype)) for w in rotary.weights.values()
        ],
        "backend": [_format_of(weight.backend) for weight in rotary.weights.values()],
        "active_precision": rotary.settings.active_precision,
    }
    _refuse(ranks.differing(facts))


def _refuse(differing: list[str]) -> None:
    if differing:
        raise InputError(
            f"The ranks differ in {differing[0]}. Give every rank the same settings and weights, "
            "and the same seed for any that are initialized at random."
        )


def _format_of(backend: Backend) -> object:
    """A plug-in's attributes may well differ by rank, as the number of its device does."""
    return backend.name, {} if isinstance(backend, Plugin) else plain_options(backend)


def _fingerprint_of(values: Tensor) -> int:
    return fingerprint(values.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
