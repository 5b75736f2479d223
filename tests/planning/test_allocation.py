import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from qrotary_bench.planning.mix import Offer, allocate

pairs = st.lists(st.tuples(st.integers(1, 30), st.integers(0, 100)), min_size=1, max_size=3)


def totals(offers):
    return sum(o.nbytes for o in offers), sum(o.sensitivity for o in offers)


@settings(max_examples=300)
@given(st.lists(pairs, min_size=1, max_size=5), st.integers(0, 90))
def test_it_fits_and_is_within_one_upgrade_of_the_best(matrices, spare):
    offers = {
        str(name): [Offer(*pair, str(backend)) for backend, pair in enumerate(own)]
        for name, own in enumerate(matrices)
    }
    budget = sum(min(own).nbytes for own in offers.values()) + spare
    chosen = allocate(offers, budget)
    used, harm = totals(chosen.values())
    upgrade = max(max(own).nbytes - min(own).nbytes for own in offers.values())
    every = map(totals, itertools.product(*offers.values()))
    assert used <= budget and all(harm <= h for size, h in every if size <= budget - upgrade)
    for name, own in offers.items():  # No byte is left that could help.
        room = chosen[name].nbytes + budget - used
        assert chosen[name].sensitivity == min(o.sensitivity for o in own if o.nbytes <= room)


def test_gain_counts_per_byte():
    sizes = {"large": (100, 9.0), "a": (10, 2.0), "b": (10, 1.0)}
    offers = {k: [Offer(n, s, "small"), Offer(2 * n, 0.0, "big")] for k, (n, s) in sizes.items()}
    assert [o.backend for o in allocate(offers, 135).values()] == ["small", "big", "small"]
