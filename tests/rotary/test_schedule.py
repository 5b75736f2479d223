import collections
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qrotary_bench as qr
from qrotary_bench.rotary.schedule import ORDERS, RotationSettings, Schedule


def sets(count, blocks=6, **options):
    positions = Schedule([1] * blocks, RotationSettings(**options)).positions(count)
    return [sorted(position.active) for position in itertools.islice(positions, count)]


def test_the_plain_orders():
    assert sets(4, 5, active_blocks=2, order="ascending") == [[0, 1], [2, 3], [4], [0, 1]]
    assert sets(4, 5, active_blocks=2, order="descending") == [[3, 4], [1, 2], [0], [3, 4]]
    sliding = sets(4, 5, active_blocks=3, order="ascending", churn=1 / 3)
    assert sliding == [[0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 3, 4]]


@pytest.mark.parametrize("order", ["shuffled", "random"])
def test_the_seed_decides_the_order_and_each_pass_has_its_own(order):
    first = sets(24, 12, order=order, seed=1)
    assert first == sets(24, 12, order=order, seed=1) != sets(24, 12, order=order, seed=2)
    assert first[:12] != first[12:]


@settings(max_examples=300)
@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=12),
    budget=st.integers(9, 40),
    order=st.sampled_from(ORDERS),
    churn=st.sampled_from([1.0, 0.1, 0.34, 0.5]),
    seed=st.integers(0, 9),
)
def test_the_budget_is_a_ceiling_and_a_pass_activates_every_block(
    sizes, budget, order, churn, seed
):
    options = RotationSettings(active_params=budget, order=order, churn=churn, seed=seed)
    schedule, visits = Schedule(sizes, options), collections.defaultdict(list)
    for position in schedule.positions(3 * len(sizes)):
        active = sorted(position.active)
        assert 0 < sum(sizes[block] for block in active) <= budget
        assert len(set(active)) == len(active)
        if order != "random" and churn == 1:
            assert active == list(range(active[0], active[-1] + 1))
        visits[schedule.passes(position)] += active
    assert set(visits[0]) == set(range(len(sizes)))
    if churn == 1:
        assert all(sorted(visits[n]) == list(range(len(sizes))) for n in range(3))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("churn", "kept"), [(0.25, 3), (0.5, 2), (1.0, 0)])
def test_churn_replaces_that_fraction(order, churn, kept):
    history = sets(3, 12, active_blocks=4, order=order, churn=churn)
    assert [len({*a} & {*b}) for a, b in itertools.pairwise(history)] == [kept, kept]


def test_the_heaviest_sets_are_the_lowest_and_the_largest():
    assert Schedule([1, 1, 9, 1], RotationSettings()).heaviest_sets() == [(0,), (2,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"active_params": 4}, r"active_params=4\b.*\b5\b"),
        ({"active_blocks": 3}, r"active_blocks=3\b.*\b2\b"),
        ({"active_blocks": 1, "active_params": 9}, "active_blocks.*active_params"),
        ({"interval": 0}, r"interval.*\b1\b.*\b0\b"),
        ({"churn": 2}, r"churn.*\b1\b.*\b2\b"),
        ({"order": "shufled"}, "'shufled'.*'shuffled'"),
    ],
)
def test_impossible_settings(options, message):
    with pytest.raises(qr.InputError, match=message):
        Schedule([5, 3], RotationSettings(**options))
