"""The share of answers that equal their references, with its interval."""

import math
import re
import statistics
from collections.abc import Callable, Sequence

from qrotary_bench.errors import InputError
from qrotary_bench.training.checks.prompts import Prompt

_Z = statistics.NormalDist().inv_cdf(0.975)


class ExactMatch:
    """`asked` is the option's value: True for whole answers, or a regular expression."""

    def __init__(
        self, asked: str | bool, prompts: Sequence[Prompt], decode: Callable[[Sequence[int]], str]
    ) -> None:
        self.asked, self._pattern = asked, _compiled(asked) if isinstance(asked, str) else None
        answers = [prompt for prompt in prompts if prompt.is_answer]
        whole = [prompt for prompt in answers if prompt.whole]
        self.prompts = [prompt for prompt in whole if self._picked(decode(prompt.reference))]
        self._references = [self._picked(decode(prompt.reference)) for prompt in self.prompts]
        if not self.prompts:
            raise InputError(
                self._refusal(bool(answers), decode(whole[0].reference) if whole else None)
            )
        unmatched = "not matched by the expression" if self._pattern else "empty"
        left_out = {
            "plain text": len(prompts) - len(answers),
            "cut off at --seq-len": len(answers) - len(whole),
            unmatched: len(whole) - len(self.prompts),
        }
        causes = ", ".join(f"{count} {cause}" for cause, count in left_out.items() if count)
        note = f"Exact match leaves out some of the {len(prompts)} held-out references: {causes}."
        self.notes = [note] if causes else []

    def figures(self, name: str, answers: Sequence[str]) -> dict[str, float]:
        """`answers` are a model's, one for each of `prompts`."""
        pairs = zip(map(self._picked, answers), self._references, strict=True)
        right = sum(answer == reference for answer, reference in pairs)
        low, high = wilson_interval(right, len(answers))
        return {name: right / len(answers), f"{name}_low": low, f"{name}_high": high}

    def _picked(self, text: str) -> str:
        """The last match counts, because a worked answer ends with its result."""
        if self._pattern is None:
            return text.strip()
        group = min(1, self._pattern.groups)
        found = [(match[group] or "").strip() for match in self._pattern.finditer(text.strip())]
        return next(filter(None, reversed(found)), "")

    def _refusal(self, has_answers: bool, example: str | None) -> str:
        if not has_answers:
            return (
                "--exact-match needs prompts with answers, but the loss falls on every held-out "
                "token, as with plain text or --loss-on all. Give such data with --loss-on "
                "answers, or leave --exact-match out."
            )
        if example is None:
            return "--exact-match finds every held-out answer cut off. Give a longer --seq-len."
        return (
            f"--exact-match {self.asked} picks nothing out of any held-out answer. One ends with "
            f"{example[-80:]!r}. Give an expression that matches that, or none for whole answers."
        )


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """95%. Unlike the normal interval, it has a width when none or all are right."""
    centre, total = right + _Z**2 / 2, count + _Z**2
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    low, high = (centre - half) / total, (centre + half) / total
    return low if right else 0.0, high if right < count else 1.0


def _compiled(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"--exact-match {expression} is no regular expression: {error}. Write one such as "
            "'#### (.+)', or none for whole answers."
        ) from error
