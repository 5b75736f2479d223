"""A map's entries, read from JSON and checked. `source` is what a message calls the map."""

import collections
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qrotary_bench.errors import InputError
from qrotary_bench.text_files import read_text

UNNAMED = "The backend map"
_EXAMPLE = '{"*.down_proj": "int8", "*": "bnb-nf4"}'


def read_entries(path: str) -> Any:
    file = Path(os.path.expanduser(path))  # noqa: PTH111  Path's own raises for an unknown user.
    if not os.path.exists(file):  # noqa: PTH110  Path's own raises for a name that is too long.
        raise InputError(
            f"There is no file {path}. Check the path, or write a backend map there, such as "
            f"{_EXAMPLE}."
        )
    text = read_text(file)
    start = len(text) - len(text.lstrip())
    entries, end = decode_entries(text, start, path) if text.strip() else ({}, 0)
    if rest := text[end:].strip():
        line = text.count("\n", 0, text.index(rest, end)) + 1
        raise InputError(
            f"{path}, line {line}: there is more after the map. Write one object, such as "
            f"{_EXAMPLE}."
        )
    return entries


def decode_entries(text: str, start: int, source: str) -> tuple[Any, int]:
    """The JSON value that begins at `start`, and where it ends."""

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for glob, count in collections.Counter(glob for glob, _ in pairs).items():
            if count > 1:
                raise InputError(f"{source} has the glob {glob!r} twice. Keep one.")
        return dict(pairs)

    try:
        return json.JSONDecoder(object_pairs_hook=once_each).raw_decode(text, start)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        shell = " In a shell, put single quotes around it." * (source == UNNAMED)
        raise InputError(
            f"{source} is not valid JSON ({error}). Write it like {_EXAMPLE}, with double "
            f"quotes, no comma after the last entry, and no comment or code fence.{shell}"
        ) from error


def check_shape(entries: Any, source: str) -> None:
    """That it is flat, with at least one glob. What a backend may be is for the caller to say."""
    if not isinstance(entries, Mapping) or not entries:
        found = "is empty" if isinstance(entries, Mapping) else f"holds {brief(entries)}"
        raise InputError(f"{source} {found}. Give globs with their backends, such as {_EXAMPLE}.")
    for glob, member in entries.items():
        if not isinstance(glob, str) or not glob.strip():
            raise InputError(
                f"{source} has the key {glob!r}. Write a glob of matrices, such as '*.down_proj'."
            )
        if isinstance(member, Mapping):
            raise InputError(
                f"{source} has another map under {glob!r}. Write one flat map, such as "
                f"{_EXAMPLE}. In TOML, put quotes around each glob."
            )


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
