"""A map as a spec: `plan.json` or `{"glob": "backend"}`, and then any `:option=value`.

A file is read when the settings are built, and goes on as `plan.json={"glob": "backend"}`. That
text needs no file, so it is what workers and records get.
"""

import dataclasses
import json
import os
import re
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

from qrotary_bench.backends.maps.entries import (
    UNNAMED,
    brief,
    check_shape,
    decode_entries,
    read_entries,
)
from qrotary_bench.backends.spec import ROW_OPTIONS, parse_spec
from qrotary_bench.errors import InputError

_INLINE = re.compile(r"\s*(?:([^{},:=]+)=)?\s*(?=\{)")
_FILE = re.compile(r"(?is)\s*(.*?\.json)\s*((?::[^:/\\]*)*)")
# The value of a plug-in's option may end in .json too.
_WITH_OPTIONS = re.compile(r"(?i)\s*[\w.-]+(?<!\.json)\s*:[\w\s-]+=")


@dataclasses.dataclass(frozen=True)
class MapSpec:
    entries: Mapping[str, str]
    name: str = ""  # Its file, as that was typed.
    options: str = ""  # What follows it, from the first colon.

    def __post_init__(self) -> None:
        check_shape(self.entries, self.source)
        for glob in {repr(member): glob for glob, member in self.entries.items()}.values():
            check_member(glob, self.entries[glob], self.source)
        if self.options[:1] not in ("", ":"):
            raise InputError(
                f"{self.source} is followed by {brief(self.options)}. Put a colon before an "
                "option, and a comma between backends."
            )

    @classmethod
    def of(cls, given: Any) -> "MapSpec":
        """From anything that `is_map`."""
        if isinstance(given, Mapping):
            return cls(given)
        if isinstance(given, os.PathLike):
            return cls(read_entries(os.fspath(given)), os.fspath(given))
        inline, file = _INLINE.match(given), _FILE.fullmatch(given)
        if file and (not inline or _names_a_file(given)):
            return cls(read_entries(file[1]), file[1], file[2].strip())
        name = urllib.parse.unquote((inline and inline[1]) or "", errors="surrogateescape").strip()
        entries, end = decode_entries(given, given.index("{"), name or UNNAMED)
        return cls(entries, name, given[end:].strip())

    def __str__(self) -> str:
        name = urllib.parse.quote(self.name, safe="/\\ ", errors="surrogateescape")
        return f"{name}{'=' * bool(name)}{self.content}"

    @property
    def content(self) -> str:
        """The spec without its name. Runs are the same if this is."""
        entries = {glob: member.strip() for glob, member in self.entries.items()}
        return json.dumps(entries, separators=(",", ":")) + self.options

    @property
    def source(self) -> str:
        return self.name or UNNAMED

    @property
    def label(self) -> str:
        names = [parse_spec(member)[0] for member in dict.fromkeys(self.entries.values())]
        # A map of one backend must not pass for that backend's own row.
        return (self.name or "+".join(names) + " (map)" * (len(names) == 1)) + self.options


def is_map(given: Any) -> bool:
    """Whether a backend is given as a map: a dict, a `.json` file or JSON text. Reads nothing."""
    if not isinstance(given, str):
        return isinstance(given, Mapping | os.PathLike)
    return bool(_INLINE.match(given) or (_FILE.fullmatch(given) and not _WITH_OPTIONS.match(given)))


def check_member(glob: str, member: Any, source: str) -> None:
    where = f"{source} gives {glob!r}"
    if is_map(member):
        raise InputError(f"{where} another map, {brief(member)}. Copy its entries into this one.")
    if not isinstance(member, str):
        raise InputError(f'{where} {brief(member)}. Write a backend\'s name, such as "int8".')
    try:
        options = parse_spec(member)[1]
    except InputError as error:
        raise InputError(f"{where} a misspelled backend. {error}") from error
    if own := [key for key in options if key in ROW_OPTIONS]:
        raise InputError(
            f"{where} the option {own[0]}, which holds for the whole model. Give it outside the "
            "map, as an argument or a flag."
        )


def read_spec(given: Any) -> Any:
    """A map as text that needs no file. Anything else stays as it is."""
    return str(MapSpec.of(given)) if is_map(given) else given


def read_specs(given: Any) -> list[Any]:
    """The same for a list, or for text with commas between its specs."""
    several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    parts = given if several else [given]
    return [read_spec(s) for p in parts for s in (_split(p) if isinstance(p, str) else [p])]


def _split(text: str) -> list[str]:
    specs = []
    while text and not _names_a_file(text):
        inline = _INLINE.match(text)
        end = decode_entries(text, inline.end(), inline[1] or UNNAMED)[1] if inline else 0
        options, _, rest = text[end:].partition(",")
        specs.append(text[:end] + options)
        text = rest
    return [*specs, text]


def _names_a_file(text: str) -> bool:
    """One that is there, so that any comma or brace is a part of its path."""
    file = _FILE.fullmatch(text)
    return bool(file and "," not in file[2] and os.path.isfile(file[1]))  # noqa: PTH113
