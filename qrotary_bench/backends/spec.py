"""A backend as it is typed: `name:option=value:option=value`."""

import contextlib
from typing import Any

from qrotary_bench.errors import InputError

# Options of a rotation that a row of a comparison may have for itself, after its backend's.
ROW_OPTIONS = ("adapter_rank", "adapter_lr", "active_blocks", "embeddings")


def parse_spec(spec: str) -> tuple[str, dict[str, Any]]:
    name, *pairs = (part.strip() for part in spec.split(":"))
    options = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals and text):
            raise InputError(
                f"Cannot read {pair!r} in {spec!r}. Write options as {name}:option=value."
            )
        options[key.replace("-", "_")] = _value(text)
    return name, options


def _value(text: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)
