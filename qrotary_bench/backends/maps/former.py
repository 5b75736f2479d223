"""Specs that were stored when a format had another default."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from qrotary_bench.backends.maps.spec import MapSpec, is_map
from qrotary_bench.backends.spec import parse_spec

# A record or a checkpoint has this entry if its spec means today's defaults.
TODAYS_DEFAULTS = {"format_defaults": 2}
_FORMER = {"mxfp8": {"scale_rule": "floor"}}


def as_stored(spec: str, stored: Mapping[str, Any]) -> str:
    """What `spec` means in that record or checkpoint, in today's words."""
    return spec if TODAYS_DEFAULTS.keys() <= stored.keys() else with_former_defaults(spec)


def with_former_defaults(spec: str) -> str:
    if not any(name in spec for name in _FORMER):
        return spec
    if is_map(spec):
        found = MapSpec.of(spec)
        entries = {glob: with_former_defaults(member) for glob, member in found.entries.items()}
        return str(dataclasses.replace(found, entries=entries))
    name, options = parse_spec(spec)
    missing = [f"{k}={value}" for k, value in _FORMER.get(name, {}).items() if k not in options]
    return ":".join([spec.strip(), *missing]) if missing else spec
