"""The loop's batches, timing and stopping."""

import pytest
from runs import measured

from qrotary_bench.errors import NonFiniteError


def test_accumulation_equals_the_large_batch_and_checkpointing_changes_nothing(start):
    changes = [
        {"batch_size": 4},
        {"batch_size": 1, "grad_accum": 4},
        {"batch_size": 4, "checkpointing": True},
    ]
    runs = [[step["loss"] for step in measured(start(**change))["steps"]] for change in changes]
    assert runs[1] == pytest.approx(runs[0], rel=1e-4)
    assert runs[2] == runs[0]


def test_speed_is_over_whole_passes_or_absent(start):
    result = measured(start(steps=7, interval=1))
    tokens, seconds = (
        sum(step[key] for step in result["steps"][:4]) for key in ("tokens", "seconds")
    )
    assert result["metrics"]["tokens_per_s"] == tokens / seconds
    short = measured(start(steps=3, interval=1))["metrics"]
    assert "tokens_per_s" not in short and 0.6 < short["trained_fraction"] < 0.75


def test_a_time_budget_ends_the_run_at_the_first_step_past_it(start):
    seconds = [step["seconds"] for step in measured(start(steps=None, time_budget=0.2))["steps"]]
    assert sum(seconds[:-1]) < 0.2 <= sum(seconds)


@pytest.mark.parametrize("lr", [10.0, 1e30])
def test_divergence_raises_and_blames_the_learning_rate(start, lr):
    with pytest.raises(NonFiniteError, match=r"--lr|learning rate"):
        start("full", True, lr=lr).measure()
