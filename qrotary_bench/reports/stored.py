"""Reading a stored JSON file into dataclasses, validated by their annotations, and back."""

import dataclasses
import json
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from qrotary_bench import migrations
from qrotary_bench.backends.spec import (
    brief,
)
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.migrations import RECORD_VERSION, Json

StoredT = TypeVar("StoredT", bound="Stored")


class DamagedError(InputError):
    """A stored file is not as any release writes it. The caller adds its path and the remedy."""


@dataclass(frozen=True, kw_only=True)
class Stored:
    """A JSON object, typed. The field `class_` is the key `class`."""

    # The object as it was read, so that keys without a field survive a rewrite.
    original: Json = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_json(cls: type[StoredT], stored: Json, prefix: str = "") -> StoredT:
        """Build and validate the object, or raise a DamagedError that names the key."""
        values = {
            spec.name: parse_key(spec.type, stored, key, prefix)
            for key, (spec, default) in _json_fields(cls).items()
            if key in stored or default is dataclasses.MISSING
        }
        (parsed := cls(**values, original=stored)).validate()
        return parsed

    def to_json(self) -> Json:
        """Return plain JSON values. A key that was absent stays so while it has its default."""
        stored = dict(self.original)
        for key, (spec, default) in _json_fields(type(self)).items():
            if (value := getattr(self, spec.name)) != default or key in stored:
                stored[key] = _dump(value)
        return stored

    def validate(self) -> None:
        """Raise DamagedError if values that have the right types do not fit together."""


def read_stored(
    path: Path, cls: type[StoredT], upgrade: Callable[[Json], Json], newest: int = RECORD_VERSION
) -> StoredT:
    """Read, upgrade and validate a file. Raise DamagedError, or InputError if it is too new."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedError(one_line(error)) from error
    if not migrations.has_version(stored, newest, path):
        raise DamagedError("it has no format_version")
    try:
        parsed = cls.from_json(upgrade(stored))
        json.dumps(parsed.to_json(), allow_nan=False)  # Unknown keys must be writable too.
    except (ValueError, RecursionError) as error:
        raise DamagedError(str(error)) from error
    return parsed


def _json_fields(cls: type) -> dict[str, tuple[dataclasses.Field[Any], Any]]:
    """Return each field with its default, by its key in the JSON."""
    return {
        f.name.rstrip("_"): (f, f.default_factory() if callable(f.default_factory) else f.default)
        for f in dataclasses.fields(cls)[1:]
    }


def parse_key(kind: Any, stored: Json, key: str, prefix: str) -> Any:
    if key not in stored:
        raise DamagedError(f"{prefix}{key} is missing")
    return parse_value(kind, stored[key], prefix + key)


def parse_value(annotation: Any, value: Any, key: str) -> Any:
    """Return the JSON `value` as the annotated type."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    for kind in typing.get_args(annotation) if is_union else [annotation]:
        base, args = typing.get_origin(kind) or kind, typing.get_args(kind)
        base, low, high = args if base is Annotated else (base, -1e308, 1e308)
        if base is Any:
            return value
        if type(value) is dict and issubclass(base, Stored):
            return base.from_json(value, f"{key}.")
        if type(value) is base is dict:
            return {
                name: parse_value(args[1], item, f"{key}.{name}") for name, item in value.items()
            }
        if type(value) is base is list:
            return [parse_value(args[0], item, f"{key}[{i}]") for i, item in enumerate(value)]
        is_whole = base is float and type(value) is int and abs(value) < 2**63
        if is_whole or type(value) is base:
            if base not in (int, float) or low <= value <= high:
                return value
    raise DamagedError(f"{key} cannot be {brief(value)}")


def require(condition: object, key: str) -> None:
    if not condition:
        raise DamagedError(f"{key} is empty, or does not fit the rest")


def _dump(value: Any) -> Any:
    if isinstance(value, list):
        return [_dump(item) for item in value]
    if isinstance(value, dict):
        return {key: _dump(item) for key, item in value.items()}
    return value.to_json() if isinstance(value, Stored) else value
