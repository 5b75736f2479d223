"""Quantized optimizer state, shared out among another number of ranks."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from qrotary_bench.rotary.sharding.optimizers import regroup
from qrotary_bench.training.optimizers import make_optimizer

SHAPE = (131, 100)  # Among 3 ranks a share has 8-bit moments, and among 4 it has fp32 ones.


def stepped(name, grad, state=None):
    """Return the update that `grad` causes, and the state after it."""
    parameter = nn.Parameter(torch.zeros_like(grad))
    optimizer = make_optimizer(name, [parameter], 1.0, 0.0)
    optimizer.state[parameter], parameter.grad = state or {}, grad.clone()
    optimizer.step()
    return parameter.detach(), optimizer.state[parameter]


@pytest.mark.parametrize("name", ["adamw-8bit", "adamw-fp8", "adamw"])
@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (4, 2), (2, 4), (3, 3)])
def test_the_next_update_is_that_of_plain_adamw(name, before, after):
    first, second = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0))
    exact, _ = stepped("adamw", second, stepped("adamw", first)[1])
    pieces, updates = [stepped(name, rows)[1] for rows in first.chunk(before)], []
    for rank, rows in enumerate(second.chunk(after)):
        rotary = SimpleNamespace(shard=[rank, after], shard_size=after)
        rotary.own_part = lambda _, whole, wrap, rank=rank: whole.chunk(after)[rank].clone()
        state = regroup(pieces, torch.zeros(SHAPE), rotary)
        if before == after:
            torch.testing.assert_close(state, pieces[rank], atol=0, rtol=0)
        updates.append(stepped(name, rows, state)[0])
    error = (torch.cat(updates) - exact).norm() / exact.norm()
    assert error < (1e-6 if name == "adamw" else 0.03)
