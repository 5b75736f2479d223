"""Stochastic rounding on a format's own levels, against the expected value in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import VARIANTS, backend_or_skip, error

from qrotary_bench.backends.requantize import clusters, round_to_grid, without_codes

CODED = [name for name in VARIANTS if name not in ("dense", "fp16", "bf16")]
CODED.append("gptq-int4:group_size=-1")


def on_grid(name, shape=(256, 192)):
    backend = backend_or_skip(name)
    packed = backend.pack_calibrated(torch.randn(shape).bfloat16().float(), None)
    return backend, packed, backend.stored(packed, shape).decode()


@pytest.mark.parametrize("name", CODED)
def test_a_small_update_is_kept_on_average(name):
    backend, packed, before = on_grid(name)
    update = torch.randn_like(before).sign_() * 0.002
    rounded = [round_to_grid(backend, before + update, packed, f"{n}") for n in range(8)]
    assert all(torch.equal(a, b) for a, b in zip(packed[1:], rounded[0][1:], strict=True))
    mean = sum(backend.unpack(each, before.shape, torch.float64) for each in rounded) / 8
    assert ((mean - before) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.12)
    again = round_to_grid(backend, before + update, without_codes(packed), "0")
    assert torch.equal(again[0], rounded[0][0]) and not torch.equal(again[0], rounded[1][0])


@given(st.sampled_from(CODED), st.integers(40, 150), st.integers(33, 150))
def test_weights_on_their_levels_stay_there(name, rows, columns):
    backend, packed, before = on_grid(name, (rows, columns))
    again = round_to_grid(backend, before, packed, "seed")
    assert torch.equal(backend.stored(again, before.shape).decode(), before)


@pytest.mark.parametrize("name", CODED)
def test_other_weights_are_left_to_rounding_to_nearest(name):
    backend, packed, before = on_grid(name)
    pruned = torch.randn(256, 192) * (torch.rand(256, 192) < 0.5) + 1e-3 * torch.randn(256, 192)
    for weight in (torch.randn(256, 192).bfloat16().float(), torch.randn(3, 5), pruned):
        assert not clusters(backend, weight, backend.pack_calibrated(weight, None))
    for far in (before + 0.3 * torch.randn_like(before), before * 4):
        assert round_to_grid(backend, far, packed, "seed") is None


@pytest.mark.parametrize("name", ["gguf-q4_0", "gguf-q8_0"])
def test_llama_cpp_would_find_the_same_scales_again(name):
    backend, _, before = on_grid(name)
    weight = before + 2e-4 * torch.randn_like(before)
    values = backend.unpack(
        round_to_grid(backend, weight, backend.pack(weight), ""), weight.shape, weight.dtype
    )
    assert error(backend.unpack(backend.pack(values), weight.shape, weight.dtype), values) == 0
