"""From two models' outputs to the figures and the `checks` of a record."""

from typing import Any, NamedTuple

from qrotary_bench.training.checks.outputs import Outputs
from qrotary_bench.training.checks.plan import CheckPlan
from qrotary_bench.training.checks.prompts import Prompt, until_stop

# The output that each check needs.
_NEEDS = {"forgetting": "general_loss", "exact_match": "answers", "samples": "answers"}


class _Answer(NamedTuple):
    text: str
    whole: bool


def scored(
    plan: CheckPlan, before: Outputs, after: Outputs
) -> tuple[dict[str, float], dict[str, dict[str, Any]]]:
    """A check that `failed` has no figures, and a note says why."""
    checks = {name: {**entry, "notes": [*entry["notes"]]} for name, entry in plan.entries.items()}
    failures = {**before["failures"], **after["failures"]}
    for name, entry in checks.items():
        if _NEEDS[name] in failures and entry["asked"]:
            cause = f"No {name.replace('_', ' ')}: the model failed ({failures[_NEEDS[name]]})."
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
            metrics.update(exact.figures(name, [answers[p].text for p in exact.prompts]))
        cut = [sum(not answers[p].whole for p in exact.prompts) for answers in (old, new)]
        if any(cut):
            checks["exact_match"]["notes"].append(
                f"Of {len(exact.prompts)} answers, {cut[0]} before training and {cut[1]} after it "
                "had not ended at --seq-len, and are judged as they stood."
            )
    if "samples" in checks:
        checks["samples"]["shown"] = [_sample(plan, p, old[p], new[p]) for p in plan.samples]
    return metrics, checks


def _answers(plan: CheckPlan, outputs: Outputs) -> dict[Prompt, _Answer]:
    ended = (until_stop(ids, plan.stops) for ids in outputs["answers"])
    answers = (_Answer(plan.decode(ids), whole) for ids, whole in ended)
    return dict(zip(plan.limits, answers, strict=True))


def _sample(plan: CheckPlan, prompt: Prompt, before: _Answer, after: _Answer) -> dict[str, Any]:
    """`cut` names the texts that would have gone on."""
    ids = prompt.reference[: None if prompt.is_answer else plan.limits[prompt]]
    reference = _Answer(plan.decode(ids), prompt.whole and ids == prompt.reference)
    parts = {"reference": reference, "before": before, "after": after}
    texts = {name: part.text for name, part in parts.items()}
    cut = [name for name, part in parts.items() if not part.whole]
    return {"prompt": plan.decode(prompt.ids), **texts, "cut": cut}
