"""Backends and backend maps as users type them. This module does not import torch."""

import collections
import contextlib
import dataclasses
import itertools
import json
import os
import re
import urllib.parse
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from qrotary_bench.errors import InputError
from qrotary_bench.text_files import read_text

# A backend as it is typed: `name:option=value:option=value`.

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


# A map's entries, read from JSON and checked. `source` is what a message calls the map.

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


# A map as a spec: `plan.json` or `{"glob": "backend"}`, and then any `:option=value`.
#
# A file is read when the settings are built, and goes on as `plan.json={"glob": "backend"}`. That
# text needs no file, so it is what workers and records get.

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


# What the commands ask of a spec, whether it is one backend or a map.


def label_of(spec: str) -> str:
    return MapSpec.of(spec).label if is_map(spec) else spec


def distinct_labels(specs: Iterable[str], earlier: Mapping[str, str] | None = None) -> list[str]:
    """A label that is taken gets a number.

    `earlier` has the specs of a folder's rows, by label. A map with no name leaves those their
    labels, whereas a file that was edited takes the place of its old row.
    """
    labels: list[str] = []
    for spec in specs:
        stem, taken = label_of(spec), set(labels)
        if earlier and is_map(spec) and not MapSpec.of(spec).name:
            taken |= {label for label, other in earlier.items() if other != spec}
        labels.append(unused_label(stem, taken))
    return labels


def unused_label(label: str, taken: Collection[str]) -> str:
    """Return the first of `label`, `label#2`, `label#3` and so on that is not taken."""
    numbered = itertools.chain([label], (f"{label}#{number}" for number in itertools.count(2)))
    return next(each for each in numbered if each not in taken)


def content_of(spec: str) -> str:
    """Equal for two specs that pack alike, wherever their maps were read from."""
    return MapSpec.of(spec).content if is_map(spec) else spec


def split_options(spec: str) -> tuple[str, list[str]]:
    """The backend's name or the map, and each `option=value` after it."""
    if not is_map(spec):
        name, *pairs = spec.split(":")
        return name, pairs
    found = MapSpec.of(spec)
    return str(dataclasses.replace(found, options="")), found.options.split(":")[1:]


def members_of(spec: str) -> dict[str, str]:
    """Each glob's own spec. An `engine` after a map goes to the members that name none."""
    if not is_map(spec):
        return {"*": spec}
    found = MapSpec.of(spec)
    options = parse_spec(f"MAP{found.options}")[1]
    engine = options.pop("engine", None)
    if options:
        raise InputError(
            f"{found.source} cannot take the option {next(iter(options))}. Write a format's "
            "options after its name inside the map, and a rotation's as arguments or flags."
        )
    return {
        glob: f"{member}:engine={engine}"
        if engine and "engine" not in parse_spec(member)[1]
        else member
        for glob, member in found.entries.items()
    }


def names_in(spec: str) -> list[str]:
    """Of the backend, or of a map's backends."""
    members = MapSpec.of(spec).entries.values() if is_map(spec) else [spec]
    return list(dict.fromkeys(parse_spec(member)[0] for member in members))


def shortest(spec: str) -> str:
    """For a user to type: a map's file, if that still holds it."""
    if is_map(spec) and os.path.isfile((found := MapSpec.of(spec)).name):  # noqa: PTH113
        with contextlib.suppress(InputError):
            if content_of(found.name + found.options) == found.content:
                return found.name + found.options
    return spec
