"""Whether a fine-tune worked: sample answers, exact match and forgetting, before and after."""

import dataclasses
import math
import re
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from qrotary_bench.errors import InputError
from qrotary_bench.training.generation import (
    CheckOutputs,
    CheckWork,
    Prompt,
    Request,
    batch_requests,
    held_out_prompts,
    until_stop,
    write_general_text,
)
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.tasks.causal_lm import CausalLmInputs

_Z = statistics.NormalDist().inv_cdf(0.975)
_SAMPLE_TOKENS = 48
_SPARE_TOKENS = 128  # Room past the longest whole row, for an answer longer than its reference.
_SLOW_WEIGHTS_READ = 10**11  # Reading this many weights takes minutes.
_OUTPUT_OF_CHECK = {"forgetting": "general_loss", "exact_match": "answers", "samples": "answers"}


class ExactMatch:
    """Scores answers against references. `asked` is True for whole answers, or else a regex."""

    def __init__(
        self, asked: str | bool, prompts: Sequence[Prompt], decode: Callable[[Sequence[int]], str]
    ) -> None:
        self.asked, self._pattern = asked, _compile_regex(asked) if isinstance(asked, str) else None
        answers = [prompt for prompt in prompts if prompt.is_answer]
        whole = [prompt for prompt in answers if prompt.whole]
        self.prompts = [prompt for prompt in whole if self._extract(decode(prompt.reference))]
        self._references = [self._extract(decode(prompt.reference)) for prompt in self.prompts]
        if not self.prompts:
            raise InputError(
                self._error_message(bool(answers), decode(whole[0].reference) if whole else None)
            )
        unmatched = "not matched by the expression" if self._pattern else "empty"
        left_out = {
            "plain text": len(prompts) - len(answers),
            "truncated at --seq-len": len(answers) - len(whole),
            unmatched: len(whole) - len(self.prompts),
        }
        causes = ", ".join(f"{count} {cause}" for cause, count in left_out.items() if count)
        note = f"Exact match leaves out some of the {len(prompts)} held-out references: {causes}."
        self.notes = [note] if causes else []

    def metrics(self, name: str, answers: Sequence[str]) -> dict[str, float]:
        """Return the accuracy and its interval, given a model's answer to each of `prompts`."""
        pairs = zip(map(self._extract, answers), self._references, strict=True)
        right = sum(answer == reference for answer, reference in pairs)
        low, high = _wilson_interval(right, len(answers))
        return {name: right / len(answers), f"{name}_low": low, f"{name}_high": high}

    def _extract(self, text: str) -> str:
        """Return the part to compare: the last match, as a worked answer ends with its result."""
        if self._pattern is None:
            return text.strip()
        group = min(1, self._pattern.groups)
        found = [(match[group] or "").strip() for match in self._pattern.finditer(text.strip())]
        return next(filter(None, reversed(found)), "")

    def _error_message(self, has_answers: bool, example: str | None) -> str:
        if not has_answers:
            return (
                "--exact-match needs prompts with answers, but the loss falls on every held-out "
                "token, as with plain text or --loss-on all. Give such data with --loss-on "
                "answers, or leave --exact-match out."
            )
        if example is None:
            return "--exact-match finds every held-out answer truncated. Give a longer --seq-len."
        return (
            f"--exact-match {self.asked} matches nothing in any held-out answer. One ends with "
            f"{example[-80:]!r}. Give an expression that matches that, or none for whole answers."
        )


def _wilson_interval(right: int, count: int) -> tuple[float, float]:
    """Return a 95% interval. Unlike the normal one, it has a width when none or all are right."""
    centre, total = right + _Z**2 / 2, count + _Z**2
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    low, high = (centre - half) / total, (centre + half) / total
    return low if right else 0.0, high if right < count else 1.0


def _compile_regex(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"--exact-match {expression} is not a regular expression: {error}. Write one such "
            "as '#### (.+)', or none for whole answers."
        ) from error


@dataclasses.dataclass(frozen=True)
class CheckPlan:
    """A command's checks. They are planned before training, so an impossible one starts no run.

    `entries` go into a record's `checks`, under `forgetting`, `exact_match` and `samples`. Each has
    its `notes`, and an `asked` value that is equal wherever the same thing was measured.
    """

    entries: Mapping[str, dict[str, Any]]
    exact: ExactMatch | None
    prompts: Sequence[Prompt]
    stops: Sequence[int]
    seq_len: int
    decode: Callable[[Sequence[int]], str]

    def missing(self, done: Mapping[str, object]) -> list[str]:
        """Return the checks still to run. `done` maps each finished one to its `asked` value."""
        return [name for name, entry in self.entries.items() if done.get(name) != entry["asked"]]

    def only(self, names: Collection[str]) -> "CheckPlan":
        entries = {name: entry for name, entry in self.entries.items() if name in names}
        exact = self.exact if "exact_match" in names else None
        return dataclasses.replace(self, entries=entries, exact=exact)

    @property
    def samples(self) -> list[Prompt]:
        """The prompts to show: first those that exact match needs, then others that are whole."""
        matched = self.exact.prompts if self.exact else []
        others = sorted(self.prompts, key=lambda prompt: not (prompt.is_answer and prompt.whole))
        count = self.entries.get("samples", {}).get("asked", 0)
        return [*dict.fromkeys([*matched, *others])][:count]

    @property
    def limits(self) -> dict[Prompt, int]:
        """The most new tokens for each prompt. `seq_len` is at least what it was in training."""
        limits = {p: min(_SAMPLE_TOKENS, self.seq_len - len(p.ids)) for p in self.samples}
        matched = self.exact.prompts if self.exact else []
        return limits | {prompt: self.seq_len - len(prompt.ids) for prompt in matched}

    @property
    def requests(self) -> list[Request]:
        return [Request(prompt.ids, limit) for prompt, limit in self.limits.items()]

    @property
    def work(self) -> CheckWork:
        return CheckWork("forgetting" in self.entries, self.requests, self.stops)


def plan_checks(
    inputs: PreparedInputs[Any],
    scratch: Path,
    log: Callable[[str], None],
    forgetting: bool = True,
    samples: int | None = None,
) -> CheckPlan:
    settings, data = inputs.settings, inputs.shared["data"]
    model = cast(CausalLmInputs, inputs.source).model
    tokenizer = model.tokenizer()
    ends = [n for part in (data, data.get("heldout", {})) for n in part.get("stop_tokens", ())]
    stops = sorted({*ends, *model.stop_tokens(), tokenizer.eos_token_id} - {None})
    max_len = min(model.max_seq_len, settings.seq_len + _SPARE_TOKENS * ("longest" in data))
    prompts = held_out_prompts(scratch / "heldout", max_len, stops)

    def decode(ids: Sequence[int]) -> str:
        return tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    entries: dict[str, dict[str, Any]] = {}
    exact = ExactMatch(settings.exact_match, prompts, decode) if settings.exact_match else None
    if exact:
        count = len(exact.prompts)
        entries["exact_match"] = {"asked": exact.asked, "answers": count, "notes": exact.notes}
    if samples is not None:
        few = f"There are {len(prompts)} samples instead of {samples}, as no more are held out."
        entries["samples"] = {"asked": samples, "notes": [few] * (len(prompts) < samples)}
    try:
        if forgetting:
            entries["forgetting"] = write_general_text(scratch, model, settings, data, log)
    except InputError as error:
        if settings.general_data:
            raise
        log(f"Warning: forgetting is not measured, as the built-in text cannot be used. {error}")
    for note in (note for entry in entries.values() for note in entry["notes"]):
        log(f"Warning: {note}")
    plan = CheckPlan(entries, exact, prompts, stops, max_len, decode)
    requests, weights = plan.requests, sum(inputs.schedule.sizes)
    groups = batch_requests(requests, model.config, settings)
    reads = 2 * sum(max(requests[index].limit for index in group) for group in groups)
    if reads * weights > _SLOW_WEIGHTS_READ:
        remedy = "Lower --eval-sequences" if exact else "Give --samples 0"
        log(f"Warning: the checks read the model up to {reads:,} times. {remedy} to save time.")
    return plan


class _Answer(NamedTuple):
    text: str
    whole: bool


def score_checks(
    plan: CheckPlan, before: CheckOutputs, after: CheckOutputs
) -> tuple[dict[str, float], dict[str, dict[str, Any]]]:
    """Return a record's metrics and `checks`. A `failed` check has a note instead of metrics."""
    checks = {name: {**entry, "notes": [*entry["notes"]]} for name, entry in plan.entries.items()}
    failures = {**before["failures"], **after["failures"]}
    for name, entry in checks.items():
        if (output := _OUTPUT_OF_CHECK[name]) in failures and entry["asked"]:
            cause = f"No {name.replace('_', ' ')}: the model failed ({failures[output]})."
            entry.update(failed=True, notes=[cause])
    metrics: dict[str, float] = {}
    if "general_loss" in before and "general_loss" in after:
        first, last = before["general_loss"], after["general_loss"]
        metrics.update(initial_general_loss=first, general_loss=last, forgetting=last - first)
    if "answers" not in before or "answers" not in after:
        return metrics, checks
    old, new = _answers(plan, before), _answers(plan, after)
    if exact := plan.exact:
        for name, answers in (("initial_exact_match", old), ("exact_match", new)):
            metrics.update(exact.metrics(name, [answers[p].text for p in exact.prompts]))
        cut = [sum(not answers[p].whole for p in exact.prompts) for answers in (old, new)]
        if any(cut):
            checks["exact_match"]["notes"].append(
                f"Of {len(exact.prompts)} answers, {cut[0]} before training and {cut[1]} after it "
                "had not ended at --seq-len, and are scored as truncated there."
            )
    if "samples" in checks:
        checks["samples"]["shown"] = [_sample(plan, p, old[p], new[p]) for p in plan.samples]
    return metrics, checks


def _answers(plan: CheckPlan, outputs: CheckOutputs) -> dict[Prompt, _Answer]:
    ended = (until_stop(ids, plan.stops) for ids in outputs["answers"])
    answers = (_Answer(plan.decode(ids), whole) for ids, whole in ended)
    return dict(zip(plan.limits, answers, strict=True))


def _sample(plan: CheckPlan, prompt: Prompt, before: _Answer, after: _Answer) -> dict[str, Any]:
    """Return a sample for the record. Its `cut` names the texts that are truncated."""
    ids = prompt.reference[: None if prompt.is_answer else plan.limits[prompt]]
    reference = _Answer(plan.decode(ids), prompt.whole and ids == prompt.reference)
    parts = {"reference": reference, "before": before, "after": after}
    texts = {name: part.text for name, part in parts.items()}
    cut = [name for name, part in parts.items() if not part.whole]
    return {"prompt": plan.decode(prompt.ids), **texts, "cut": cut}
