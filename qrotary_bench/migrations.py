"""Reading what earlier releases stored."""

from collections.abc import Mapping

from qrotary_bench.errors import InputError


def readable_version(stored: object, newest: int, name: object) -> int | None:
    """The version of `stored`, or None if it names none. One from a later release is refused."""
    version = stored.get("format_version") if isinstance(stored, Mapping) else None
    if not isinstance(version, int) or version < 1:
        return None
    if version > newest:
        raise InputError(
            f"{name} has format version {version}, and this release reads up to {newest}. "
            "Upgrade qrotary-bench (pip install --upgrade)."
        )
    return version
