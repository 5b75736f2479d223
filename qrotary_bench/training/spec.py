"""What a run trains: its method and its task, as plain values. This module does not import
torch."""

import pkgutil
from typing import Any, NamedTuple

from qrotary_bench.backends.spec import parse_spec
from qrotary_bench.errors import InputError, check_choice, check_count
from qrotary_bench.training import methods

# A task as it reaches the process that trains. This module does not import torch.


class TaskSpec(NamedTuple):
    """Plain JSON. No function can travel in that, so the one that opens the task goes by name."""

    opener: str  # module:function. It takes the precision and the arguments, and returns a `Task`.
    arguments: dict[str, Any]

    def open(self, precision: object) -> Any:
        return pkgutil.resolve_name(self.opener)(precision, **self.arguments)


# The methods by name. This module does not import torch.
#
# A new baseline is a file beside this one, and a line in `BASELINES`.

BASELINES = {
    "full": "baselines:Full",
    "full-float8": "baselines:FullFloat8",
    "lora": "baselines:Lora",
    "qlora": "baselines:QLora",
    "lora-torchao": "baselines:LoraTorchao",
    "badam": "baselines:BAdam",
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
