"""One matmul library for every method, against float64."""

import pytest
import torch
import torch.nn.functional as F

import qrotary_bench as qr
from qrotary_bench.machine import compat, cpu_matmul

pytestmark = pytest.mark.skipif(
    not (compat.HAS_GET_KERNEL and torch.backends.mkldnn.is_available()), reason="needs oneDNN"
)


@pytest.fixture
def onednn_calls(monkeypatch):
    """Act as on a CPU where oneDNN is the faster, and list the shapes that it multiplies."""
    calls, original = [], torch.ops.mkldnn._linear_pointwise

    def counted(x, weight, *rest):
        calls.append(weight.shape)
        return original(x, weight, *rest)

    monkeypatch.setattr(compat, "onednn_beats_mkl", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", counted)
    return calls


FORMS = {
    "mm": lambda a, b, c: a @ b,
    "transposed": lambda a, b, c: a.t().contiguous().t() @ b.t().contiguous().t(),
    "strided": lambda a, b, c: a[:, ::2] @ b[::2],
    "expanded": lambda a, b, c: a[:1].expand_as(a) @ b[:1].expand_as(b),
    "out": lambda a, b, c: torch.mm(a, b, out=c.t().contiguous().t()),
    "bias": lambda a, b, c: F.linear(a, b.t(), c[0]),
    "addmm": lambda a, b, c: torch.addmm(c, a, b, alpha=0.5),
    "addmm out": lambda a, b, c: torch.addmm(c[0], a, b, out=torch.empty_like(c)),
    "in place": lambda a, b, c: (c.addmm_(a, b, alpha=2), c)[1],
}
LEFT_TO_TORCH = {
    "beta": lambda a, b, c: torch.addmm(c, a, b, beta=0.5),
    "column": lambda a, b, c: torch.addmm(c[:, :1], a, b),
    "small": lambda a, b, c: a[:4] @ b,
    "resized": lambda a, b, c: torch.mm(a, b, out=c.new_empty(0)),
}


@pytest.mark.parametrize("form", [*FORMS, *LEFT_TO_TORCH])
def test_every_form_of_matmul_matches_float64(form, onednn_calls):
    function = {**FORMS, **LEFT_TO_TORCH}[form]
    operands = torch.randn(300, 250), torch.randn(250, 290), torch.randn(300, 290)
    exact = function(*(operand.double() for operand in operands))
    with cpu_matmul.one_library("cpu"):
        result = function(*operands)
    assert (result - exact).norm() / exact.norm() < 1e-6
    assert len(onednn_calls) == (form in FORMS)


@pytest.mark.parametrize("allowed", [True, False])
def test_dense_and_quantized_layers_take_the_same_library(allowed, onednn_calls):
    layer, x = torch.nn.Linear(256, 256).requires_grad_(False), torch.randn(256, 256)
    backend = qr.get_backend("fp16", engine="fused")
    packed = backend.pack(layer.weight)
    with cpu_matmul.one_library("cpu", allow_onednn=allowed):
        layer(x.clone().requires_grad_()).sum().backward()
        assert len(onednn_calls) == 2 * allowed
        backend.linear(x, packed, (256, 256), None), backend.input_grad(x, packed, (256, 256))
        assert len(onednn_calls) == 4 * allowed
        with pytest.raises(RuntimeError, match="shapes"):
            x @ torch.randn(300, 300)
    onednn_calls.clear()
    layer(x), backend.linear(x, packed, (256, 256), None)
    assert len(onednn_calls) == 1  # Outside our commands, torch is left as it is.
