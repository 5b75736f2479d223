import pytest
import torch
from support import backend_or_skip, error, frozen_layer

import qrotary_bench as qr
from qrotary_bench.backends.engines import fused
from qrotary_bench.backends.engines.torch_mm import IntMm
from qrotary_bench.machine import compat


def oracle(x, weight, outliers, max_code):
    """Compute `x @ weight` in float64, with each token quantized except in the largest columns."""
    x = x.detach().double()
    channels = x.abs().amax(0).argsort(descending=True)[:outliers]
    rest = x.index_fill(1, channels, 0)
    step = rest.abs().amax(1, keepdim=True) / max_code
    return ((rest / step).round() * step + (x - rest)) @ weight.double()


@pytest.mark.parametrize("engine", ["triton", "fused", "int-mm", "emulated"])
@pytest.mark.parametrize("shape", [(20, 64, 48), (7, 133, 259), (1, 9, 17)])
def test_both_directions_match_float64(engine, shape):
    count, inputs, outputs = shape
    backend = backend_or_skip("int8:outliers=1", engine)
    layer, original = frozen_layer(backend, inputs, outputs)
    codes, scales = backend.pack(original.weight)
    x, grad = torch.randn(count, inputs, requires_grad=True), torch.randn(count, outputs)
    out, max_code = layer(x), fused.integer_gemm().max_code if engine == "fused" else 127
    out.backward(grad)
    assert error(out, oracle(x, codes.t() * scales, 1, max_code) + original.bias) < 5e-4
    assert error(x.grad, oracle(grad * scales, codes, 1, max_code)) < 5e-4


def test_outlier_channels_do_not_drown_the_rest():
    x = torch.randn(16, 256)
    x[:, [3, 77, 200]] *= 300
    errors = []
    for outliers in (0, 32):
        linear = torch.nn.Linear(256, 64, bias=False)
        linear.weight.data[:, [3, 77, 200]] = 0
        exact, layer = linear(x), qr.RotaryLinear.from_linear(linear, f"int8:outliers={outliers}")
        layer.freeze()
        errors.append(error(layer(x), exact))
    assert errors[0] > 0.3
    assert errors[1] < 0.02


def test_the_seven_bit_route(monkeypatch):
    gemm = fused.IntegerGemm(fused._qlinear, 63)
    if not compat.onednn_op("qlinear_pointwise"):
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(fused, "integer_gemm", lambda: gemm)
    test_both_directions_match_float64("fused", (7, 133, 259))
    assert "7 bits" in qr.get_backend("int8").caveat(torch.device("cpu"))


def test_without_a_fast_gemm_it_falls_back_and_says_so(monkeypatch):
    monkeypatch.setattr(fused, "integer_gemm", lambda: None)
    backend, cpu = qr.get_backend("int8"), torch.device("cpu")
    assert backend.engine_on(cpu) == "emulated"
    assert backend.is_emulated(cpu) and "emulated" in backend.caveat(cpu)
    with pytest.raises(qr.UnavailableError, match=r"fused.*GEMM"):
        qr.get_backend("int8", "fused")


def test_operands_are_padded_and_laid_out_as_cuda_wants(monkeypatch):
    def strict(a, b):
        assert len(a) > 16 and a.shape[1] % 8 == b.shape[1] % 8 == 0
        assert a.is_contiguous() and b.t().is_contiguous()
        return a.int() @ b.int()

    monkeypatch.setattr(torch, "_int_mm", strict)
    a, b = torch.randint(-9, 9, (3, 13)), torch.randint(-9, 9, (13, 5))
    assert torch.equal(IntMm().integer_matmul(a.float(), b.to(torch.int8)).long(), a @ b)
