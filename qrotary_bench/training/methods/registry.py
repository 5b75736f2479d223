"""The methods by name. This module does not import torch.

A new baseline is a file beside this one, and a line in `BASELINES`.
"""

import pkgutil
from typing import Any, NamedTuple

from qrotary_bench.backends.spec import parse_spec
from qrotary_bench.errors import InputError, check_choice, check_count
from qrotary_bench.training import methods

BASELINES = {
    "full": "full:Full",
    "full-float8": "full:FullFloat8",
    "lora": "lora:Lora",
    "qlora": "lora:QLora",
    "lora-torchao": "lora:LoraTorchao",
    "badam": "badam:BAdam",
}


class MethodSpec(NamedTuple):
    """Rotation under the backend that `spec` names, or that baseline."""

    label: str
    spec: str
    baseline: bool


def parse_baseline(spec: str) -> tuple[Any, dict[str, Any]]:
    """Its class, and its options, checked."""
    name, options = parse_spec(spec)
    check_choice("baseline", name, BASELINES)
    cls = pkgutil.resolve_name(f"{methods.__name__}.{BASELINES[name]}")
    for key in options:
        check_choice(f"{name} option", key, cls.options)
    check_count("rank", options.get("rank", 1))
    rate = options.get("lr", 1)
    if not isinstance(rate, int | float) or not 0 < rate < float("inf"):
        raise InputError(f"The lr of {name} must be a number above 0, not {rate!r}.")
    return cls, options
