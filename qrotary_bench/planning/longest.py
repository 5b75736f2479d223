"""Searching for the longest row that fits, in few predictions: each takes seconds."""

import functools
import itertools
import math
from collections.abc import Callable

_MIN_SEQ_LEN = 16
_PRECISION = 1.01


def longest_fitting(load: Callable[[int], float], too_long: int) -> int | None:
    """Return a length whose `load` is at most 1, within 1% of the longest such, or None.

    `load` is what a length needs over what is available. It is close to linear, so most guesses
    come from the line through the last two. Every third halves the range, in case it is not.
    """
    load = functools.cache(load)
    low, high = _MIN_SEQ_LEN, too_long
    if high <= low or load(low) > 1:
        return None
    older, newer = low, high
    for count in itertools.count(1):
        least, most = max(low + 1, int(low * _PRECISION)), math.ceil(high / _PRECISION)
        if high <= least:
            break
        slope = (load(newer) - load(older)) / (newer - older)
        guess = newer + (1 - load(newer)) / slope if slope > 0 else high
        if (count % 3 == 0 and high > 2 * low) or not low <= guess < high:
            guess = (low + high) / 2
        older, newer = newer, max(least, min(int(guess), most, high - 1))
        low, high = (newer, high) if load(newer) <= 1 else (low, newer)
    return low
