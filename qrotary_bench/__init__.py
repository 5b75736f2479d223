"""Fine-tune a model a few blocks at a time, with the rest quantized, and compare the formats.

The public API is the names in `__all__`, and `qrotary_bench.testing`. Each loads on first use, so
that importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qrotary_bench.backends.registry import get_backend
    from qrotary_bench.bench.compare import compare
    from qrotary_bench.errors import InputError, UnavailableError
    from qrotary_bench.integrations.distributed import reduce_gradients
    from qrotary_bench.integrations.trainer import attach_trainer
    from qrotary_bench.models.pretrained import load_rotary, save_rotary
    from qrotary_bench.planning.estimate import estimate
    from qrotary_bench.planning.mix import mix_backends
    from qrotary_bench.planning.pick import Choice, pick_backend
    from qrotary_bench.reports.report import Report, load_report
    from qrotary_bench.rotary.compiling import compile_blocks
    from qrotary_bench.rotary.linear import RotaryLinear
    from qrotary_bench.rotary.rotation import Rotation, rotate
    from qrotary_bench.training.checkpointing import checkpoint_blocks
    from qrotary_bench.training.loss import next_token_loss
    from qrotary_bench.training.tasks.custom import Task

__version__ = "0.1.0"

__all__ = [
    "Choice",
    "InputError",
    "Report",
    "RotaryLinear",
    "Rotation",
    "Task",
    "UnavailableError",
    "attach_trainer",
    "checkpoint_blocks",
    "compare",
    "compile_blocks",
    "estimate",
    "get_backend",
    "load_report",
    "load_rotary",
    "mix_backends",
    "next_token_loss",
    "pick_backend",
    "reduce_gradients",
    "rotate",
    "save_rotary",
]

_HOMES = {
    "Choice": "planning.pick",
    "InputError": "errors",
    "Report": "reports.report",
    "RotaryLinear": "rotary.linear",
    "Rotation": "rotary.rotation",
    "Task": "training.tasks.custom",
    "UnavailableError": "errors",
    "attach_trainer": "integrations.trainer",
    "checkpoint_blocks": "training.checkpointing",
    "compare": "bench.compare",
    "compile_blocks": "rotary.compiling",
    "estimate": "planning.estimate",
    "get_backend": "backends.registry",
    "load_report": "reports.report",
    "load_rotary": "models.pretrained",
    "mix_backends": "planning.mix",
    "next_token_loss": "training.loss",
    "pick_backend": "planning.pick",
    "reduce_gradients": "integrations.distributed",
    "rotate": "rotary.rotation",
    "save_rotary": "models.pretrained",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
