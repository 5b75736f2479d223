"""Row scales go into torch's FP8 GEMM in those dtypes in which it applies them correctly."""

import pytest
import torch
from support import error, needs_new_torch

from qrotary_bench.backends import fp8
from qrotary_bench.backends.fp8 import E4M3
from qrotary_bench.machine import compat

pytestmark = needs_new_torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def _tried_anew():
    fp8._passes_trial.cache_clear()
    yield
    fp8._passes_trial.cache_clear()


def assert_multiplies(dtype):
    a, b = ((torch.randn(rows, 64) * 99).clamp(-448, 448).to(E4M3) for rows in (7, 32))
    of_a, of_b, bias = torch.rand(7) / 99, torch.rand(32) / 99, torch.randn(32).to(dtype)
    exact = (a.double() * of_a[:, None]) @ (b.double() * of_b[:, None]).t() + bias
    out = fp8.matmul(a, of_a, b, of_b, dtype, bias)
    assert out.dtype == dtype and error(out, exact) < max(torch.finfo(dtype).eps, 1e-6)


def stand_in(fault, calls):
    """CUDA's GEMM, with that fault when it scales rows into another dtype than bf16."""

    def product(a, b, of_a, of_b, bias=None, *, out_dtype, use_fast_accum):
        assert bias is None or bias.dtype == out_dtype != FP32
        calls.append(of_b.numel() > 1)
        own = fault if calls[-1] and out_dtype != BF16 else None
        refused = {"any": True, "fp32": out_dtype == FP32, "bias": bias is not None}
        if refused.get(own):
            raise ValueError("This output type is not supported.")
        sums = a.float() @ b.float()
        sums = sums.to(out_dtype) if own == "narrow sums" else sums
        out = sums * of_a * (of_b[0, 0] if own == "one scale" and use_fast_accum else of_b)
        out = out if bias is None else out + bias
        return (out.to(BF16) if own == "through bf16" else out).to(out_dtype)

    return product


@pytest.mark.parametrize(
    ("fault", "fused"),
    [
        (None, [BF16, FP16, FP32]),
        ("any", [BF16]),
        ("fp32", [BF16, FP16]),
        ("bias", [BF16, FP32]),
        ("narrow sums", [BF16, FP32]),
        ("one scale", [BF16]),
        ("through bf16", [BF16]),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_one_trial_decides_and_the_product_is_right_either_way(dtype, fault, fused, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "_scaled_mm", stand_in(fault, calls))
    monkeypatch.setattr(compat, "HAS_CPU_ROW_SCALES", True)
    assert_multiplies(dtype)
    calls.clear()
    assert_multiplies(dtype)
    assert calls == [dtype in fused]


@pytest.mark.skipif(not compat.HAS_CPU_ROW_SCALES, reason="needs torch 2.13")
@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_torchs_own_gemm_passes_and_the_trial_disturbs_nothing(dtype):
    state = torch.get_rng_state()
    with torch.autocast("cpu", BF16), torch._subclasses.FakeTensorMode():
        assert fp8._scales_rows(torch.device("cpu"), dtype)
    assert torch.equal(torch.get_rng_state(), state)
    assert_multiplies(dtype)
