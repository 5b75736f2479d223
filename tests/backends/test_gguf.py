"""The GGUF formats against the `gguf` library."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qrotary_bench as qr

gguf = pytest.importorskip("gguf")
KINDS = ["Q8_0", "Q4_0"]


def library_values(weight, kind):
    kind = gguf.GGMLQuantizationType[kind]
    blocks = gguf.quants.quantize(weight.numpy(), kind)
    return torch.from_numpy(gguf.quants.dequantize(blocks, kind)), blocks.nbytes


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 999), power=st.integers(-20, 8), grid=st.sampled_from([0, 4, 254]))
def test_values_and_sizes_equal_the_librarys(kind, seed, power, grid):
    weight = torch.randn(6, 96, generator=torch.Generator().manual_seed(seed))
    if grid:  # Ties between two codes, and between the largest value and its negative.
        weight = (weight.clamp(-1, 1) * grid).round() / grid
    weight[2, :32] = 0
    weight = weight * 2.0**power
    backend = qr.get_backend(f"gguf-{kind.lower()}")
    packed, (expected, nbytes) = backend.pack(weight), library_values(weight, kind)
    values = backend.unpack(packed, weight.shape, torch.float32)
    assert torch.equal(values, expected)
    assert sum(tensor.nbytes for tensor in packed) == nbytes
    # An export holds these values, and llama.cpp quantizes them again.
    if power > -10:
        assert torch.equal(library_values(values, kind)[0], values)


@pytest.mark.parametrize(("kind", "limit"), [("q8_0", 127 * 65520), ("q4_0", 8 * 65520)])
def test_a_scale_that_overflows_fp16_is_refused(kind, limit):
    backend = qr.get_backend(f"gguf-{kind}")
    assert backend.pack(torch.full((1, 32), limit * 0.99))[1].isfinite().all()
    with pytest.raises(qr.InputError, match="fp16"):
        backend.pack(torch.full((1, 32), float(limit)))
