import pytest
from hypothesis import given
from hypothesis import strategies as st

import qrotary_bench as qr
from qrotary_bench.options import build
from qrotary_bench.training.settings import StepSettings
from qrotary_bench.units import size


@given(st.integers(1, 99_999), st.sampled_from([("k", 1), ("M", 10**3), ("b", 10**6)]))
def test_a_count_with_a_multiple_is_read_exactly(thousandths, multiple):
    for number in (thousandths, 4100):
        typed = f"{number // 1000}.{number % 1000:03d}{multiple[0]}"
        assert build(StepSettings, {"active_params": typed}).active_params == number * multiple[1]


@pytest.mark.parametrize("name", ["batch_size", "grad_accum"])
def test_a_step_of_a_million_sequences_is_refused_at_once(name):
    with pytest.raises(qr.InputError, match="at most 65,536, not '1m'"):
        build(StepSettings, {name: "1m"})


def test_a_small_size_is_not_shown_as_nothing():
    assert [size(n) for n in (0, 1, 40_000, 2**19)] == ["0.0 MiB", "1 KiB", "40 KiB", "0.5 MiB"]
