"""The checks of one command: refused or prepared before training, and scored after it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from qrotary_bench.errors import InputError
from qrotary_bench.training.checks.exact_match import ExactMatch
from qrotary_bench.training.checks.general_text import write_general_text
from qrotary_bench.training.checks.generation import Request, batches
from qrotary_bench.training.checks.outputs import Work
from qrotary_bench.training.checks.prompts import Prompt, held_out_prompts
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.tasks.causal_lm import CausalLmInputs

SAMPLE_TOKENS = 48
_SPARE_TOKENS = 128  # Past the longest of whole rows, for an answer that is longer than its own.
_SLOW_WEIGHTS_READ = 10**11  # Minutes of reading.


@dataclasses.dataclass(frozen=True)
class CheckPlan:
    """`entries` go into a record's `checks`, under `forgetting`, `exact_match` and `samples`.

    Each has its `notes`, and an `asked` that is equal wherever the same was measured.
    """

    entries: Mapping[str, dict[str, Any]]
    exact: ExactMatch | None
    prompts: Sequence[Prompt]
    stops: Sequence[int]
    seq_len: int
    decode: Callable[[Sequence[int]], str]

    def lacking(self, record: Mapping[str, Any]) -> list[str]:
        """The checks that the record does not hold as they are asked for now."""
        held = record.get("checks", {})
        return [n for n, e in self.entries.items() if held.get(n, {}).get("asked") != e["asked"]]

    def only(self, names: Collection[str]) -> "CheckPlan":
        entries = {name: entry for name, entry in self.entries.items() if name in names}
        exact = self.exact if "exact_match" in names else None
        return dataclasses.replace(self, entries=entries, exact=exact)

    @property
    def samples(self) -> list[Prompt]:
        """First those that exact match answers anyway, then those with a whole reference."""
        scored = self.exact.prompts if self.exact else []
        others = sorted(self.prompts, key=lambda prompt: not (prompt.is_answer and prompt.whole))
        return [*dict.fromkeys([*scored, *others])][
            : self.entries.get("samples", {}).get("asked", 0)
        ]

    @property
    def limits(self) -> dict[Prompt, int]:
        """The prompts to answer. Each with its answer has at least the room it had in training."""
        limits = {p: min(SAMPLE_TOKENS, self.seq_len - len(p.ids)) for p in self.samples}
        scored = self.exact.prompts if self.exact else []
        return limits | {prompt: self.seq_len - len(prompt.ids) for prompt in scored}

    @property
    def requests(self) -> list[Request]:
        return [Request(prompt.ids, limit) for prompt, limit in self.limits.items()]

    @property
    def work(self) -> Work:
        return Work("forgetting" in self.entries, self.requests, self.stops)


def plan_checks(
    inputs: PreparedInputs[Any],
    scratch: Path,
    say: Callable[[str], None],
    forgetting: bool = True,
    samples: int | None = None,
) -> CheckPlan:
    settings, data = inputs.settings, inputs.shared["data"]
    model = cast(CausalLmInputs, inputs.source).model
    tokenizer = model.tokenizer()
    ends = [n for part in (data, data.get("heldout", {})) for n in part.get("stop_tokens", ())]
    stops = sorted({*ends, *model.stop_tokens(), tokenizer.eos_token_id} - {None})
    room = min(model.context, settings.seq_len + _SPARE_TOKENS * ("longest" in data))
    prompts = held_out_prompts(scratch / "heldout", room, stops)

    def decode(ids: Sequence[int]) -> str:
        return tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    entries: dict[str, dict[str, Any]] = {}
    exact = ExactMatch(settings.exact_match, prompts, decode) if settings.exact_match else None
    if exact:
        count = len(exact.prompts)
        entries["exact_match"] = {"asked": exact.asked, "answers": count, "notes": exact.notes}
    if samples is not None:
        few = f"The samples are all that is held out: {len(prompts)}, and not {samples}."
        entries["samples"] = {"asked": samples, "notes": [few] * (len(prompts) < samples)}
    try:
        if forgetting:
            entries["forgetting"] = write_general_text(scratch, model, settings, data, say)
    except InputError as error:
        if settings.general_data:
            raise
        say(f"Warning: forgetting is not measured, as the built-in text cannot be used. {error}")
    for note in (note for entry in entries.values() for note in entry["notes"]):
        say(f"Warning: {note}")
    plan = CheckPlan(entries, exact, prompts, stops, room, decode)
    requests, weights = plan.requests, sum(inputs.schedule.sizes)
    groups = batches(requests, model.config, settings)
    reads = 2 * sum(max(requests[index].limit for index in group) for group in groups)
    if reads * weights > _SLOW_WEIGHTS_READ:
        less = "Lower --eval-sequences" if exact else "Give --samples 0"
        say(f"Warning: the checks read the model up to {reads:,} times. {less} to save time.")
    return plan
