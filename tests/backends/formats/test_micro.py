"""MXFP8, MXFP4 and NVFP4: torchao's values, and matmuls against a float64 oracle."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from micro_cases import ALL_OPERANDS, FORMATS, hard_matrices, products, quantized
from support import backend_or_skip, error, frozen_layer

import qrotary_bench as qr
from qrotary_bench.backends.engines.base import QuantizedWeight
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.memory import AllocationLog

CPU = torch.device("cpu")
ENGINES = ["emulated", "fused", "triton"]


def torchao_values(name, weight):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    whole = F.pad(weight, (0, -weight.shape[1] % 32)).contiguous()
    if name.startswith("nvfp4"):
        scale = nv.per_tensor_amax_to_scale(weight.abs().max())
        tensor = nv.NVFP4Tensor.to_nvfp4(whole, per_tensor_scale=scale)
    else:
        dtype = torch.float8_e4m3fn if "fp8" in name else torch.float4_e2m1fn_x2
        rule = mx.ScaleCalculationMode["RCEIL" if "rceil" in name else "FLOOR"]
        tensor = mx.MXTensor.to_mx(whole, dtype, 32, rule)
    return tensor.dequantize(torch.float32)[:, : weight.shape[1]]


def assert_torchaos(name, weight):
    backend, expected = build_backend(name, "emulated"), torchao_values(name, weight)
    assert torch.equal(backend.unpack(backend.pack(weight), weight.shape, torch.float32), expected)
    assert torch.equal(backend.quantizer.fake_quantize(weight), expected)


@pytest.mark.parametrize("name", ALL_OPERANDS)
def test_ties_zeros_and_extremes_dequantize_to_torchaos_values(name):
    for weight in (*hard_matrices(name), torch.randn(1031, 131)):  # The last takes several slices.
        assert_torchaos(name, weight)


@pytest.mark.parametrize("name", ALL_OPERANDS)
@given(rows=st.integers(1, 40), columns=st.integers(1, 150), exponent=st.integers(-30, 30))
def test_any_shape_and_size_dequantizes_to_torchaos_values(name, rows, columns, exponent):
    assert_torchaos(name, torch.randn(columns, rows).pow(3).t() * 10.0**exponent)


@pytest.mark.parametrize("size", [0, 1e-44, 1e-36])
def test_nvfp4_stays_finite_where_torchaos_tensor_scale_has_no_reciprocal(size):
    backend, weight = build_backend("nvfp4"), torch.randn(4, 32) * size
    values = backend.unpack(backend.pack(weight), weight.shape, torch.float32)
    assert (values - weight).abs().max() <= weight.abs().max()


@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.parametrize("name", ALL_OPERANDS)
def test_kernels_dequantize_and_quantize_hard_values_bit_for_bit(name, engine):
    ours, reference = backend_or_skip(name, engine), build_backend(name, "emulated")
    for x in hard_matrices(name):
        packed = reference.pack(x)
        values = (each.unpack(packed, x.shape, torch.float32) for each in (ours, reference))
        assert torch.equal(*values)
        if engine == "fused":  # Triton's casts are among its own kernels' tests.
            rounded = ours.resolve_engine(CPU).quantize_input(
                x, QuantizedWeight(ours, packed, x.shape)
            )
            assert torch.equal(rounded, reference.quantizer.fake_quantize(x).to(x.dtype))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ALL_OPERANDS)
@pytest.mark.parametrize("shape", [(64, 96), (37, 53), (665, 21), (1, 1)])
def test_both_matmuls_match_a_float64_oracle(name, engine, shape):
    layer, original = frozen_layer(backend_or_skip(name, engine), shape[1], shape[0])
    x, grad = (torch.randn(7, size).pow(3) for size in shape[::-1])
    out = layer(x.requires_grad_())
    exact, exact_grad = products(name, original.weight.detach(), x.detach(), grad)
    assert error(out, exact + original.bias) < 1e-6
    assert error(torch.autograd.grad(out, x, grad)[0], exact_grad) < 1e-6


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ALL_OPERANDS[1:3] + ALL_OPERANDS[4:])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_an_operand_that_is_not_finite_stays_so(name, engine, fault):
    layer = frozen_layer(backend_or_skip(name, engine), 40, 40)[0]
    good, bad = torch.randn(3, 40, requires_grad=True), torch.randn(3, 40)
    bad[1, 35] = fault
    assert layer(bad)[1].isnan().all()
    assert torch.autograd.grad(layer(good), good, bad)[0][1].isnan().all()


@pytest.mark.parametrize("name", FORMATS)
def test_quantizing_takes_less_scratch_than_the_weight_has_bytes(name):
    backend, weight, live, peak = build_backend(name), torch.randn(1024, 512), 0, 0
    with AllocationLog(CPU) as log:
        packed = backend.pack(weight)
    for allocation, sign in log.events:
        live += sign * allocation.nbytes
        peak = max(peak, live)
    assert weight.numel() < peak < 0.7 * weight.nbytes
    values, overall = quantized(name, weight[:4], packed[2].double() if packed[2:] else 1)
    assert error(backend.unpack(packed, weight.shape, torch.float32)[:4], values * overall) < 1e-6


def test_only_mxfp8_quantizes_activations_by_default():
    quantizes = [build_backend(name).quantizer is not None for name in ("mxfp8", "mxfp4", "nvfp4")]
    assert quantizes == [True, False, False]
    assert build_backend("mxfp8:operands=weight").quantizer is None


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("mxfp8:operands=inputs", "operands.*inputs.*weight"),
        ("mxfp4:scale_rule=ceil", "scale_rule.*rceil"),
        ("nvfp4:scale_rule=floor", "option.*scale_rule.*operands"),
    ],
)
def test_a_bad_option_is_refused_with_the_choices(spec, words):
    with pytest.raises(qr.InputError, match=words):
        qr.get_backend(spec)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_without_a_block_scaled_gemm_it_is_labelled_as_emulated(name, engine):
    backend = backend_or_skip(name, engine)
    assert backend.is_emulated(CPU) and "compute dtype" in backend.caveat(CPU)
    assert "engine:" not in backend.caveat(CPU)  # No engine was skipped.
