"""Formatting and parsing byte sizes, and escaping user text for display."""

import html
import math
import re

from qrotary_bench.errors import InputError


def display_unit(nbytes: float) -> tuple[int, str]:
    """Return the unit to display a size in, as (bytes per unit, name)."""
    return (2**30, "GiB") if nbytes >= 10 * 2**30 else (2**20, "MiB")


def format_size(nbytes: float) -> str:
    unit, name = display_unit(nbytes)
    if 0 < nbytes < unit / 20:
        return f"{math.ceil(nbytes / 2**10)} KiB"
    return f"{nbytes / unit:,.{int(name == 'GiB' or nbytes < 100 * unit)}f} {name}"


def parse_size(text: str) -> int:
    """Parse a size into bytes. `GB` is a power of 1000, and `GiB` and Docker's `g` of 1024."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d+)?) *(?:([kmgt])(i?b?)|b)?", text.strip().lower())
    if match:
        base, power = 1000 if match[3] == "b" else 1024, " kmgt".index(match[2] or " ")
        nbytes = float(match[1]) * base**power
        if 0 < nbytes < 2**63 and (match[2] or nbytes >= 10**6):
            return int(nbytes)
    raise InputError(
        f"Cannot read the budget {text!r}. Write it with a unit, such as 24GB or 1.5GiB."
    )


def escape_markdown(text: object) -> str:
    """Escape text so that Markdown renders it literally, on one line."""
    # An underscore inside a word is not markup, and names are full of them.
    plain = re.sub(r"[\\`*\[\]|~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return html.escape(plain, quote=False)


def printable(text: object) -> str:
    """Replace line breaks, and control characters that a terminal would obey, with spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", " ", str(text))
