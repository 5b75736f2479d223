import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import measured
from transformers import get_scheduler

from qrotary_bench.training.optimizers import UpdateSettings


@pytest.mark.parametrize(
    ("optimizer", "precision", "low", "high"),
    [("adamw", "full", 8, 8.01), ("adamw-8bit", "full", 2, 2.2), ("adamw-fp8", "fp8", 3, 3.1)],
)
def test_each_optimizer_learns_in_the_bytes_that_it_promises(
    start, optimizer, precision, low, high
):
    metrics = measured(start("fp16", optimizer=optimizer, active_precision=precision))["metrics"]
    assert metrics["export_loss"] < metrics["initial_loss"] - 0.1
    assert low <= metrics["optimizer_bytes_per_param"] <= high


@given(st.sampled_from(["linear", "cosine"]), st.integers(0, 20), st.integers(1, 50))
def test_schedules_follow_transformers_but_never_reach_zero(name, warmup, rest):
    update = UpdateSettings(
        optimizer="adamw", lr=1.0, schedule=name, warmup_steps=warmup, steps=warmup + rest
    )
    optimizer = torch.optim.SGD([torch.zeros(1)])
    (theirs,) = get_scheduler(name, optimizer, warmup, warmup + rest).lr_lambdas
    for done in range(warmup + rest):
        assert 0 < update.lr_at(done) == pytest.approx(theirs(done + (done < warmup)))
