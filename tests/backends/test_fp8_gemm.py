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
    fp8._passes_self_check.cache_clear()
    yield
    fp8._passes_self_check.cache_clear()


def assert_multiplies(dtype):
    a, b = ((torch.randn(rows, 64) * 99).clamp(-448, 448).to(E4M3) for rows in (7, 32))
    a_scale, b_scale, bias = torch.rand(7) / 99, torch.rand(32) / 99, torch.randn(32).to(dtype)
    exact = (a.double() * a_scale[:, None]) @ (b.double() * b_scale[:, None]).t() + bias
    out = fp8.matmul(a, a_scale, b, b_scale, dtype, bias)
    assert out.dtype == dtype and error(out, exact) < max(torch.finfo(dtype).eps, 1e-6)


def fake_gemm(fault, calls):
    """Imitate CUDA's GEMM, with that fault when it scales rows into another dtype than bf16."""

    def gemm(a, b, a_scale, b_scale, bias=None, *, out_dtype, use_fast_accum):
        assert bias is None or bias.dtype == out_dtype != FP32
        calls.append(b_scale.numel() > 1)
        active_fault = fault if calls[-1] and out_dtype != BF16 else None
        refused = {"any": True, "fp32": out_dtype == FP32, "bias": bias is not None}
        if refused.get(active_fault):
            raise ValueError("This output type is not supported.")
        sums = a.float() @ b.float()
        sums = sums.to(out_dtype) if active_fault == "narrow sums" else sums
        out = (
            sums
            * a_scale
            * (b_scale[0, 0] if active_fault == "one scale" and use_fast_accum else b_scale)
        )
        out = out if bias is None else out + bias
        return (out.to(BF16) if active_fault == "through bf16" else out).to(out_dtype)

    return gemm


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
def test_one_self_check_decides_and_the_result_is_right_either_way(
    dtype, fault, fused, monkeypatch
):
    calls = []
    monkeypatch.setattr(torch, "_scaled_mm", fake_gemm(fault, calls))
    monkeypatch.setattr(compat, "HAS_CPU_ROW_SCALES", True)
    assert_multiplies(dtype)
    calls.clear()
    assert_multiplies(dtype)
    assert calls == [dtype in fused]


@pytest.mark.skipif(not compat.HAS_CPU_ROW_SCALES, reason="needs torch 2.13")
@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_torchs_own_gemm_passes_and_the_self_check_disturbs_nothing(dtype):
    state = torch.get_rng_state()
    with torch.autocast("cpu", BF16), torch._subclasses.FakeTensorMode():
        assert fp8._fuses_row_scales(torch.device("cpu"), dtype)
    assert torch.equal(torch.get_rng_state(), state)
    assert_multiplies(dtype)


def test_a_shape_that_cublas_refuses_gets_its_row_scales_afterwards(monkeypatch):
    def gemm(a, b, a_scale, b_scale, *rest, **options):
        if b_scale.numel() > 1:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling ...")
        return fake_gemm(None, [])(a, b, a_scale, b_scale, *rest, **options)

    monkeypatch.setattr(torch, "_scaled_mm", gemm)
    assert_multiplies(BF16)
