"""Baselines and tasks by name, so that settings and jobs can refer to them without torch."""

import os
import pkgutil
from typing import Any, NamedTuple

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.errors import InputError, check_choice, check_count
from qrotary_bench.options import split_list
from qrotary_bench.training import methods

# To add a baseline, write a `Baseline` subclass in `methods`, and list it here.
BASELINES = {
    "full": "baselines:Full",
    "full-float8": "baselines:FullFloat8",
    "lora": "baselines:Lora",
    "qlora": "baselines:QLora",
    "lora-torchao": "baselines:LoraTorchao",
    "badam": "baselines:BAdam",
}


class TaskSpec(NamedTuple):
    """A task as plain JSON values, for the process that trains."""

    opener: str  # A "module:function" that takes the precision and `arguments`, and gives a Task.
    arguments: dict[str, Any]

    def open(self, precision: object) -> Any:
        return pkgutil.resolve_name(self.opener)(precision, **self.arguments)


def read_baselines(given: Any) -> list[Any]:
    """Read the value of `--baselines` as `RunSpec`s. Other types pass, for the caller to refuse."""
    items = [os.fspath(i) if isinstance(i, os.PathLike) else i for i in split_list(given)]
    return [RunSpec.parse(i.strip(), is_baseline=True) if isinstance(i, str) else i for i in items]


def baseline_class(spec: RunSpec) -> Any:
    """Import the class of a baseline, and check the spec's options against it."""
    (name,), options = spec.given.names, spec.given.options
    check_choice("baseline", name, BASELINES)
    cls = pkgutil.resolve_name(f"{methods.__name__}.{BASELINES[name]}")
    for key in options:
        check_choice(f"{name} option", key, cls.options)
    check_count("rank", options.get("rank", 1))
    lr = options.get("lr", 1)
    if not isinstance(lr, int | float) or not 0 < lr < float("inf"):
        raise InputError(f"The lr of {name} must be a number above 0, not {lr!r}.")
    return cls
