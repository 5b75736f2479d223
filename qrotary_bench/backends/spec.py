"""Backends, backend maps and baselines as users type them, parsed. It needs no torch.

A spec is `name:option=value`, or a map with any options after it: `plan.json` or `{"glob":
"backend"}`. A file is read once, by `read_spec`. Its spec's text is then `plan.json={"glob":
"backend"}`, which needs no file, and is what workers and records get.
"""

import collections
import contextlib
import dataclasses
import functools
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

# Options of the training mode that a spec may set for its own runs, as in `int8:adapter_rank=16`.
OVERRIDES = ("adapter_rank", "adapter_lr", "active_blocks", "embeddings")
DEFAULT_BACKEND = "bnb-blockwise"  # Unless the checkpoint is quantized.
UNNAMED = "The backend map"  # What a message calls a map that has no file.
_EXAMPLE = '{"*.down_proj": "int8", "*": "bnb-nf4"}'
_INLINE = re.compile(r"\s*(?:([^{},:=]+)=)?\s*(?=\{)")
_FILE = re.compile(r"(?is)\s*(.*?\.json)\s*((?::[^:/\\]*)*)")
# The value of a plug-in's option may end in .json too.
_WITH_OPTIONS = re.compile(r"(?i)\s*[\w.-]+(?<!\.json)\s*:[\w\s-]+=")


@dataclasses.dataclass(frozen=True)
class Option:
    text: str  # `key=value`, as it was typed.
    key: str = dataclasses.field(compare=False)
    value: Any = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Spec:
    """What both kinds of spec have. `str` gives back the text, by which stored runs are matched."""

    typed_options: tuple[Option, ...] = ()

    @property
    def options(self) -> dict[str, Any]:
        return {option.key: option.value for option in self.typed_options}

    @property
    def suffix(self) -> str:
        return "".join(f":{option.text}" for option in self.typed_options)


@dataclasses.dataclass(frozen=True)
class BackendSpec(_Spec):
    """One backend, or a baseline, with its options."""

    typed_name: str

    @classmethod
    def parse(cls, text: str) -> "BackendSpec":
        name, *pairs = text.split(":")
        return cls(name, typed_options=_parse_options(pairs, name.strip()))

    def __str__(self) -> str:
        return self.typed_name + self.suffix

    label = content = shortest = property(__str__)  # They differ only for a map.

    @property
    def name(self) -> str:
        return self.typed_name.strip()

    @property
    def names(self) -> list[str]:
        return [self.name]

    @property
    def members(self) -> dict[str, "BackendSpec"]:
        return {"*": self}

    def with_defaults(self, defaults: Mapping[str, Any]) -> "BackendSpec":
        """Return this spec with those of the options appended that it does not have."""
        added = (Option(f"{k}={v}", k, v) for k, v in defaults.items() if k not in self.options)
        return dataclasses.replace(self, typed_options=(*self.typed_options, *added))


@dataclasses.dataclass(frozen=True)
class MapSpec(_Spec):
    """Globs of matrices, each with its backend."""

    entries: tuple[tuple[str, BackendSpec], ...]
    file: str = ""  # As it was typed.

    def __str__(self) -> str:
        file = urllib.parse.quote(self.file, safe="/\\ ", errors="surrogateescape")
        return f"{file}{'=' * bool(file)}{self.content}"

    @property
    def content(self) -> str:
        """The text without the file's name. Two specs quantize alike if this is equal."""
        entries = {glob: str(member) for glob, member in self.entries}
        return json.dumps(entries, separators=(",", ":")) + self.suffix

    @property
    def label(self) -> str:
        names = [member.name for member in dict.fromkeys(member for _, member in self.entries)]
        # A map of one backend must not pass for that backend itself.
        return (self.file or "+".join(names) + " (map)" * (len(names) == 1)) + self.suffix

    @property
    def shortest(self) -> str:
        """The text for a user to type: the file's name, if the file still holds this map."""
        with contextlib.suppress(InputError):
            typed = self.file + self.suffix
            if os.path.isfile(self.file) and read_spec(typed).content == self.content:  # noqa: PTH113
                return typed
        return str(self)

    @property
    def source(self) -> str:
        return self.file or UNNAMED

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(member.name for _, member in self.entries))

    @property
    def members(self) -> dict[str, BackendSpec]:
        """Each glob's backend. An `engine` after the map goes to those that name none."""
        if others := [key for key in self.options if key != "engine"]:
            raise InputError(
                f"{self.source} cannot take the option {others[0]}. Write a format's options "
                "after its name inside the map, and a rotation's as arguments or flags."
            )
        return {glob: member.with_defaults(self.options) for glob, member in self.entries}


Spec = BackendSpec | MapSpec
ALL_BACKENDS = BackendSpec("all")


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """What a run trains under: a backend or a map with any overrides, or else a baseline."""

    given: Spec
    label: str  # The name of its row in a report.
    is_baseline: bool = False

    @classmethod
    def of(cls, given: Spec, is_baseline: bool = False) -> "RunSpec":
        return cls(given, given.label, is_baseline)

    @classmethod
    def parse(cls, text: str, is_baseline: bool = False, label: str | None = None) -> "RunSpec":
        given = BackendSpec.parse(text) if is_baseline else parse_spec(text)
        return cls(given, label or given.label, is_baseline)

    def __str__(self) -> str:
        return str(self.given)

    @functools.cached_property
    def backend(self) -> Spec:
        kept = (option for option in self.given.typed_options if option.key not in OVERRIDES)
        return dataclasses.replace(self.given, typed_options=tuple(kept))

    @property
    def overrides(self) -> dict[str, Any]:
        return {key: value for key, value in self.given.options.items() if key in OVERRIDES}

    @property
    def changes_only_the_format(self) -> bool:
        """Whether it trains the same Parameters as a comparison's reference does."""
        return not self.is_baseline and not self.overrides.keys() - {"embeddings"}


def parse_spec(text: str) -> Spec:
    """Parse a spec's text, as a record stores it. No file is read."""
    return _parse_map(text) if _INLINE.match(text) else BackendSpec.parse(text)


def read_spec(given: str | os.PathLike[str] | Mapping[str, Any]) -> Spec:
    """Parse a backend as a user gives it, which may be a dict or the path of a map."""
    if isinstance(given, Mapping):
        return _make_map(given, "", "")
    if not isinstance(given, str):
        return _make_map(_read_entries(os.fspath(given)), os.fspath(given), "")
    file = _FILE.fullmatch(given)
    if file and is_map(given) and (not _INLINE.match(given) or _names_a_file(given)):
        return _make_map(_read_entries(file[1]), file[1], file[2].strip())
    return parse_spec(given.strip())


def read_backend(given: Any) -> Any:
    """Read the value of `--backend` as a `RunSpec`. Other types pass, for the caller to refuse."""
    readable = isinstance(given, str | os.PathLike | Mapping)
    return RunSpec.of(read_spec(given)) if readable else given


def read_backends(given: Any) -> list[Any]:
    """Read the value of `--backends`: a list, or text with commas between the specs."""
    several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    parts = (_split(p) if isinstance(p, str) else [p] for p in (given if several else [given]))
    return [read_backend(item) for part in parts for item in part if str(item).strip()]


def is_map(given: Any) -> bool:
    """Return whether a backend is given as a dict, a `.json` file or JSON text. Reads nothing."""
    if not isinstance(given, str):
        return isinstance(given, Mapping | os.PathLike)
    return bool(_INLINE.match(given) or (_FILE.fullmatch(given) and not _WITH_OPTIONS.match(given)))


def with_distinct_labels(specs: Iterable[RunSpec], stored: Mapping[str, str]) -> list[RunSpec]:
    """Number the labels that are taken. `stored` has the text of a folder's specs, by label.

    A map with no file leaves those their labels, whereas an edited file replaces its old row.
    """
    labelled: list[RunSpec] = []
    for spec in specs:
        taken = {other.label for other in labelled}
        if isinstance(spec.given, MapSpec) and not spec.given.file:
            taken |= {label for label, text in stored.items() if text != str(spec)}
        labelled.append(dataclasses.replace(spec, label=unused_label(spec.given.label, taken)))
    return labelled


def unused_label(label: str, taken: Collection[str]) -> str:
    """Return the first of `label`, `label#2`, `label#3` and so on that is not taken."""
    numbered = itertools.chain([label], (f"{label}#{number}" for number in itertools.count(2)))
    return next(each for each in numbered if each not in taken)


def check_globs(entries: Any, source: str) -> None:
    """Raise InputError unless a map is a flat object with at least one glob."""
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


def parse_member(glob: str, member: Any, source: str) -> BackendSpec:
    """Parse the backend that a map gives a glob."""
    where = f"{source} gives {glob!r}"
    if is_map(member):
        raise InputError(f"{where} another map, {brief(member)}. Copy its entries into this one.")
    if not isinstance(member, str):
        raise InputError(f'{where} {brief(member)}. Write a backend\'s name, such as "int8".')
    try:
        spec = BackendSpec.parse(member.strip())
    except InputError as error:
        raise InputError(f"{where} a misspelled backend. {error}") from error
    if overrides := [key for key in spec.options if key in OVERRIDES]:
        raise InputError(
            f"{where} the option {overrides[0]}, which holds for the whole model. Give it outside "
            "the map, as an argument or a flag."
        )
    return spec


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _parse_options(pairs: list[str], name: str) -> tuple[Option, ...]:
    options = []
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals and text):
            raise InputError(
                f"Cannot read {pair.strip()!r} in {':'.join([name, *pairs])!r}. Write options as "
                f"{name}:option=value."
            )
        options.append(Option(pair, key.replace("-", "_"), _parse_value(text)))
    return tuple(options)


def _parse_value(text: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _parse_map(text: str) -> MapSpec:
    inline = _INLINE.match(text)
    file = urllib.parse.unquote((inline and inline[1]) or "", errors="surrogateescape").strip()
    entries, end = _decode_entries(text, text.index("{"), file or UNNAMED)
    return _make_map(entries, file, text[end:].strip())


def _make_map(entries: Any, file: str, suffix: str) -> MapSpec:
    source = file or UNNAMED
    check_globs(entries, source)
    members = tuple((glob, parse_member(glob, member, source)) for glob, member in entries.items())
    if suffix[:1] not in ("", ":"):
        raise InputError(
            f"{source} is followed by {brief(suffix)}. Put a colon before an option, and a comma "
            "between backends."
        )
    return MapSpec(members, file, typed_options=_parse_options(suffix.split(":")[1:], "MAP"))


def _read_entries(path: str) -> Any:
    file = Path(os.path.expanduser(path))  # noqa: PTH111  Path's own raises for an unknown user.
    if not os.path.exists(file):  # noqa: PTH110  Path's own raises for a name that is too long.
        raise InputError(
            f"There is no file {path}. Check the path, or write a backend map there, such as "
            f"{_EXAMPLE}."
        )
    text = read_text(file)
    start = len(text) - len(text.lstrip())
    entries, end = _decode_entries(text, start, path) if text.strip() else ({}, 0)
    if rest := text[end:].strip():
        line = text.count("\n", 0, text.index(rest, end)) + 1
        raise InputError(
            f"{path}, line {line}: there is more after the map. Write one object, such as "
            f"{_EXAMPLE}."
        )
    return entries


def _decode_entries(text: str, start: int, source: str) -> tuple[Any, int]:
    """Return the JSON value that begins at `start`, and where it ends."""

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


def _split(text: str) -> list[str]:
    """Split at the commas between specs, and not at those inside a map or a file's name."""
    specs = []
    while text and not _names_a_file(text):
        inline = _INLINE.match(text)
        end = _decode_entries(text, inline.end(), inline[1] or UNNAMED)[1] if inline else 0
        options, _, rest = text[end:].partition(",")
        specs.append(text[:end] + options)
        text = rest
    return [*specs, text]


def _names_a_file(text: str) -> bool:
    """Return whether `text` is an existing map file, so that any comma or brace is in its path."""
    file = _FILE.fullmatch(text)
    return bool(file and "," not in file[2] and os.path.isfile(file[1]))  # noqa: PTH113
