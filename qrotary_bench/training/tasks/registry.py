"""Which built-in task the settings ask for. `compare` gives `prepare` the user's own itself."""

from collections.abc import Mapping
from typing import Any

from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.tasks.causal_lm import CausalLmInputs


def task_inputs(
    settings: RunSettings, earlier: Mapping[str, Any] | None = None, date: str | None = None
) -> CausalLmInputs:
    """`earlier` is the record of a run that this one continues or joins."""
    began_random = bool(earlier and earlier["model"].get("pretrained") is False)
    return CausalLmInputs(settings, began_random, date)
