"""How `mix` spends its budget, against a search of every choice."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from qrotary_bench.planning.mix import Format, allocate

pairs = st.lists(st.tuples(st.integers(1, 30), st.integers(0, 100)), min_size=1, max_size=3)


def totals(formats):
    return sum(f.nbytes for f in formats), sum(f.sensitivity for f in formats)


@settings(max_examples=300)
@given(st.lists(pairs, min_size=1, max_size=5), st.integers(0, 90))
def test_the_allocation_fits_and_is_within_one_upgrade_of_the_optimum(matrices, spare):
    options = {
        str(name): [Format(*pair, str(backend)) for backend, pair in enumerate(formats)]
        for name, formats in enumerate(matrices)
    }
    budget = sum(min(formats).nbytes for formats in options.values()) + spare
    chosen = allocate(options, budget)
    used, sensitivity = totals(chosen.values())
    upgrade = max(max(formats).nbytes - min(formats).nbytes for formats in options.values())
    every = map(totals, itertools.product(*options.values()))
    assert used <= budget and all(sensitivity <= s for size, s in every if size <= budget - upgrade)
    for name, formats in options.items():  # No byte is left that could help.
        room = chosen[name].nbytes + budget - used
        assert chosen[name].sensitivity == min(o.sensitivity for o in formats if o.nbytes <= room)


def test_gain_counts_per_byte():
    sizes = {"large": (100, 9.0), "a": (10, 2.0), "b": (10, 1.0)}
    options = {k: [Format(n, s, "small"), Format(2 * n, 0.0, "big")] for k, (n, s) in sizes.items()}
    assert [o.backend for o in allocate(options, 135).values()] == ["small", "big", "small"]
