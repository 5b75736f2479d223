"""A task as it reaches the process that trains. This module does not import torch."""

import pkgutil
from typing import Any, NamedTuple


class TaskSpec(NamedTuple):
    """Plain JSON. No function can travel in that, so the one that opens the task goes by name."""

    opener: str  # module:function. It takes the precision and the arguments, and returns a `Task`.
    arguments: dict[str, Any]

    def open(self, precision: object) -> Any:
        return pkgutil.resolve_name(self.opener)(precision, **self.arguments)
