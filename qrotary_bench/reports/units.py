"""Numbers and users' text, made fit to show."""

import re


def size(nbytes: float) -> str:
    if nbytes >= 10 * 2**30:
        return f"{nbytes / 2**30:,.1f} GiB"
    return f"{nbytes / 2**20:,.{0 if nbytes >= 100 * 2**20 else 1}f} MiB"


def printable(text: object) -> str:
    """One line, with no control characters for a terminal to obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", " ", str(text))
