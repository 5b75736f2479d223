"""Underflow and saturation, against values that are worked out by hand and by float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from micro_cases import ALL_OPERANDS, quantized
from support import backend_or_skip

from qrotary_bench.backends.engines.base import QuantizedWeight
from qrotary_bench.training.sensitivity import count_lost_gradients, count_lost_inputs


def matrix(spec, size):
    backend = backend_or_skip(spec, "emulated")
    return QuantizedWeight(
        backend, backend.pack(torch.ones(size, size)), (size, size), backend.new_scaling()
    )


@pytest.mark.parametrize(
    ("spec", "values", "of_inputs", "of_gradients"),
    [
        # The least E4M3 is 2**-9 and the largest 448. For E5M2 they are 2**-16 and 57,344.
        ("te-fp8", [448, 2**-10, 2**-9, -(2**-30), 0], (4, 2, 0), (4, 1, 0)),
        ("fp8-rowwise", [448, 2**-11, 2**-8, 0], (3, 1, 0), (3, 1, 0)),
        ("int8:outliers=0", [127, 0.4, -0.4, 3, 0], (4, 2, 0), (4, 2, 0)),
        ("int8:outliers=1", [127, 0.4, -0.4, 3, 0], (4, 0, 0), (4, 0, 0)),
        ("mxfp8:scale_rule=floor", [500, 448, -449, 2**-10, 2**-9], (5, 1, 2), (5, 1, 2)),
        ("mxfp8", [500, 448, -449, 2**-10, 2**-9], (5, 2, 0), (5, 2, 0)),
        ("mxfp4:operands=all", [6, 6.5, -7.9, 0.25, 0.26, 0], (5, 1, 2), (5, 1, 2)),
        # The second block's scale rounds down to 1, and the third's up to 1.125.
        ("nvfp4:operands=all", [2688, *[0] * 15, 6.3, *[0] * 15, 6.5], (3, 0, 1), (3, 0, 1)),
        ("bnb-int8", [5, 0.01, 0.1, 100], (4, 1, 0), None),
        ("bnb-nf4", [5, 1e-9], None, None),
        ("mxfp8:operands=weight", [5, 1e-9], None, None),
    ],
)
def test_counts(spec, values, of_inputs, of_gradients):
    x = torch.zeros(1, 64)
    x[0, : len(values)] = torch.tensor(values)
    assert count_lost_inputs(x, matrix(spec, 64)) == of_inputs
    assert count_lost_gradients(x, matrix(spec, 64)) == of_gradients


@pytest.mark.parametrize("name", ALL_OPERANDS)
@given(columns=st.integers(1, 100), power=st.sampled_from([1, 3, 9]))
def test_what_underflows_is_what_the_oracle_quantizes_to_zero(name, columns, power):
    x = torch.randn(5, columns).pow(power)
    zeros = (quantized(name, x)[0] == 0) & (x != 0)
    assert count_lost_inputs(x, matrix(name, columns)).underflow == zeros.sum()


def test_a_scale_from_earlier_steps_saturates_what_has_grown():
    weight = matrix("te-fp8:scaling=delayed", 4)
    weight.scaling.input.recording = True
    count_lost_inputs(torch.ones(1, 4), weight)
    weight.scaling.input.advance()
    assert count_lost_inputs(torch.tensor([[1, 0.5, 1.1, -3]]), weight) == (4, 0, 2)
