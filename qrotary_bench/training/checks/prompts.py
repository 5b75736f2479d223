"""Held-out sequences as prompts, each with the reference that should follow it."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from qrotary_bench.data.sequences import Sequences

_OPENING_TOKENS = 32  # Of plain text, which has no prompt of its own.


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    reference: tuple[int, ...]  # Without its stop token.
    is_answer: bool  # Or else the reference is the rest of a plain text.
    whole: bool  # The sequence's length did not cut the reference off.


def held_out_prompts(path: Path, seq_len: int, stops: Collection[int]) -> list[Prompt]:
    """One for each sequence. In a chat it is all that stands before the last answer."""
    split = Sequences(path)
    return [_prompt(split.row(index).tolist(), seq_len, stops) for index in range(len(split))]


def until_stop(ids: Sequence[int], stops: Collection[int]) -> tuple[tuple[int, ...], bool]:
    """What comes before the first stop token, and whether there is one."""
    end = next((place for place, token in enumerate(ids) if token in stops), None)
    return tuple(ids[:end]), end is not None


def _prompt(marked: list[int], seq_len: int, stops: Collection[int]) -> Prompt:
    ids = [max(token, ~token) for token in marked]
    end = 1 + max(place for place, token in enumerate(marked) if token >= 0)
    start = 1 + max((place for place in range(end) if marked[place] < 0), default=-1)
    is_answer = start > 0
    start = start or min(_OPENING_TOKENS, end // 2)
    reference, stopped = until_stop(ids[start:end], stops)
    return Prompt(tuple(ids[:start]), reference, is_answer, stopped or end < seq_len)
