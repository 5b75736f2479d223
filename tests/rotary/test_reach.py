"""Only blocks that the inputs reach get an active period."""

import copy

import pytest
import torch
from support import Block, changed, rotating, snapshot
from torch import nn


class TwoTowers(nn.Module):
    def __init__(self, tower):
        super().__init__()
        self.tower = tower
        self.add_module(tower, nn.Sequential(*(Block(8) for _ in range(3))))
        self.text, self.head = nn.ModuleList(Block(8) for _ in range(4)), nn.Linear(8, 1)

    def forward(self, images):
        x = torch.ones(2, 8)
        x = self.get_submodule(self.tower)(x) if images else x
        for block in self.text:
            x = block.forward(x)  # This bypasses the block's own hooks.
        return self.head(x).square().mean()


def step_through(model, rotation, optimizer, images):
    """Take a step for each flag in `images`, and return the blocks that were active in each."""
    seen = []
    for fed in images:
        seen.append(rotation.active)
        model(fed).backward()
        optimizer.step()
        optimizer.zero_grad()
    return seen


def blocks_of(names):
    return {".".join(name.split(".")[:2]) for name in names if not name.startswith("head")}


@pytest.mark.parametrize("order", ["shuffled", "ascending", "descending", "random"])
@pytest.mark.parametrize(("count", "churn"), [(1, 1), (2, 1), (2, 0.5), (5, 0.5)])
def test_text_alone_spends_no_active_period_on_a_tower_and_images_train_it(order, count, churn):
    for images, reached in ((False, 4), (True, 7)):
        run = rotating(TwoTowers("vision"), "dense", order=order, active_blocks=count, churn=churn)
        before, seen = snapshot(run[0]), []
        while not run[1].passes or len(seen) < 4:
            seen += step_through(*run, [images])
        assert all(len(set(active)) == len(active) for active in seen)
        assert len(blocks_of(changed(before, run[0]))) == reached
        assert len({name for active in seen for name in active}) == reached
        assert count > 1 or len(seen) == reached


def test_a_tower_of_any_name_costs_one_step_and_trains_once_it_is_fed():
    run = rotating(TwoTowers("other"), "dense", order="ascending", interval=3)
    seen = [name for (name,) in step_through(*run, [False] * 7 + [True] * 15)]
    expected = [f"text.{n}" for n in range(4)] + [f"other.{n}" for n in range(3)]
    assert seen == ["other.0", *(name for name in expected for _ in range(3))]


def test_what_was_reached_is_in_the_state():
    model = TwoTowers("vision")
    again, run = rotating(copy.deepcopy(model), "dense"), rotating(model, "dense")
    step_through(*run, [True, False])
    again[1].load_state_dict(run[1].state_dict())
    seen = step_through(*run, [False] * 20)
    assert step_through(*again, [False] * 20) == seen and all(
        "text" in name for (name,) in seen[-8:]
    )
