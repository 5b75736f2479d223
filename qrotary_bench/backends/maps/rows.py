"""What the commands ask of a spec, whether it is one backend or a map."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Mapping

from qrotary_bench.backends.maps.spec import MapSpec, is_map
from qrotary_bench.backends.spec import parse_spec
from qrotary_bench.errors import InputError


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
        numbered = itertools.chain([stem], (f"{stem}#{number}" for number in itertools.count(2)))
        labels.append(next(label for label in numbered if label not in taken))
    return labels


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
