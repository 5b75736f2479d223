"""Stochastic rounding to 16 bits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from serving import stored_tensors
from support import hf_model

import qrotary_bench as qr
from qrotary_bench.models.rounding import round_stochastically

DTYPES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
@given(value=st.floats(-60000, 60000, width=32) | st.floats(-(2.0**-14), 2.0**-14, width=32))
def test_a_value_becomes_one_of_its_neighbours_and_keeps_its_mean(dtype, value):
    grid = torch.arange(2**16).to(torch.int16).view(dtype).double()
    low, high = grid[grid <= value].max().item(), grid[grid >= value].min().item()
    result = round_stochastically("w", torch.full((40_000,), value), dtype).double()
    assert set(result.unique().tolist()) <= {low, high}
    assert abs(result.mean().item() - value) <= 0.0125 * (high - low)  # Five standard errors.


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_value_on_the_grid_keeps_its_bits(dtype):
    bits = torch.arange(2**16).to(torch.int16)
    bits = bits[~bits.view(dtype).isnan()]
    values = torch.cat([bits.view(dtype).float(), torch.tensor([0.1])])
    assert torch.equal(round_stochastically("w", values, dtype).view(torch.int16)[:-1], bits)


def test_a_value_beyond_fp16_is_refused_by_name():
    with pytest.raises(qr.InputError, match=r"mlp\.weight"):
        round_stochastically("mlp.weight", torch.tensor([1.0, 7e4]), torch.float16)


def test_a_bf16_export_keeps_an_update_that_rounding_to_nearest_loses(tmp_path):
    model = hf_model(hidden_size=128, intermediate_size=512).bfloat16().float()
    original = {name: values.clone() for name, values in model.state_dict().items()}
    name = "model.layers.1.mlp.up_proj.weight"
    update = original[name] * torch.empty_like(original[name]).uniform_(-1e-3, 1e-3)
    model.get_parameter(name).data += update
    assert torch.equal(model.get_parameter(name).bfloat16().float(), original[name])
    state = torch.get_rng_state()
    for folder in ("a", "b"):
        qr.save_rotary(model, tmp_path / folder, dtype=torch.bfloat16)
    first, second = stored_tensors(tmp_path / "a"), stored_tensors(tmp_path / "b")
    assert torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(first[key], second[key]) for key in first)
    assert [key for key in first if not torch.equal(first[key].float(), original[key])] == [name]
    kept = ((first[name].float() - original[name]) * update).sum() / update.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.08)
