"""Which task the settings ask for. A new one is a file beside this one, and its case here."""

from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.tasks.base import TaskInputs
from qrotary_bench.training.tasks.causal_lm import CausalLmInputs


def task_inputs(settings: RunSettings) -> TaskInputs:
    return CausalLmInputs(settings)
