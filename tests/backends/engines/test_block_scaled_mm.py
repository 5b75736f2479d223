"""The block-scaled engine, with interpreted casts and a strict stand-in for torch's GEMM."""

import copy

import pytest
import torch
import torch.nn.functional as F
from micro_cases import ALL_OPERANDS, block_scaled_mm, products
from support import Net, backend_or_skip, error, frozen_layer, loss_of

import qrotary_bench as qr
from qrotary_bench.backends.engines import self_check, triton
from qrotary_bench.backends.engines import torch_mm as engine
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.testing import check_backend

CPU = torch.device("cpu")
NAMES = ALL_OPERANDS[::2]


@pytest.fixture(scope="module")
def blackwell():
    backend_or_skip("bnb-blockwise", "triton")
    original = triton.triton_unavailable_reason
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qrotary_bench.rotary.weights.ops._BACKENDS", {})
        patch.setattr(triton, "triton_unavailable_reason", lambda d, c, named: original(d, c, True))
        patch.setattr(engine, "gpu_unavailable_reason", lambda device, capability: None)
        patch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
        patch.setattr(F, "scaled_mm", block_scaled_mm(F.scaled_mm))
        self_check.run_self_check.cache_clear()
        yield
    self_check.run_self_check.cache_clear()


def test_without_such_a_gpu_it_says_what_it_needs():
    reason = build_backend("mxfp8").unavailable_reason("scaled-mm", CPU)
    assert "10.0" in reason and "auto" in reason
    weight_only = build_backend("nvfp4")
    assert "scaled-mm" not in weight_only.engines
    assert "triton" in weight_only.unavailable_reason("scaled-mm", CPU)


@pytest.mark.usefixtures("blackwell")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("tokens", "shape"), [(130, (160, 256)), (7, (37, 133)), (1, (1, 1))])
def test_auto_chooses_it_and_both_matmuls_match_the_oracle(name, tokens, shape):
    backend, tolerance = build_backend(name), 4e-3 if "mxfp4" in name else 1e-6
    assert backend.engine_on(CPU) == "scaled-mm", backend.caveat(CPU)
    layer, original = frozen_layer(backend, shape[1], shape[0])
    x, grad = (torch.randn(tokens, size).pow(3) for size in shape[::-1])
    out = layer(x.requires_grad_())
    exact, exact_grad = products(name, original.weight.detach(), x.detach(), grad)
    assert error(out, exact + original.bias) < tolerance
    assert error(torch.autograd.grad(out, x, grad)[0], exact_grad) < tolerance
    grad[-1, -1] = torch.inf
    assert torch.autograd.grad(layer(x), x, grad)[0][-1].isnan().all()


@pytest.mark.usefixtures("blackwell")
def test_it_conforms_and_is_labelled_as_never_run(monkeypatch):
    backend = build_backend("nvfp4:operands=all")
    check_backend(backend)
    monkeypatch.setattr(triton, "_is_interpreted", lambda: False)
    assert backend.caveat(CPU) == engine._NEVER_RUN and not backend.is_emulated(CPU)


@pytest.mark.usefixtures("blackwell")
def test_mxfp4_is_left_to_triton_at_capability_12(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    mxfp8, mxfp4, nvfp4 = map(build_backend, NAMES)
    assert mxfp8.engine_on(CPU) == nvfp4.engine_on(CPU) == "scaled-mm"
    assert mxfp4.engine_on(CPU) == "triton" and "scaled-mm" not in mxfp4.caveat(CPU)
    assert "10.x" in mxfp4.unavailable_reason("scaled-mm", CPU)


@pytest.mark.usefixtures("blackwell")
def test_a_gemm_that_misreads_scales_fails_the_self_check(monkeypatch):
    stand_in = F.scaled_mm

    def misreading(a, b, scales, *rest, **options):
        scales = [scales[0].view(torch.uint8).clone().view(scales[0].dtype)]
        scales[0].view(torch.uint8)[:4] += 1
        return stand_in(a, b, scales, *rest, **options)

    monkeypatch.setattr(F, "scaled_mm", misreading)
    backend = build_backend("mxfp8:scale_rule=rceil")
    assert backend.engine_on(CPU) == "triton"
    note = backend.caveat(CPU)
    assert "scaled-mm" in note and "self-check" in note and backend.is_emulated(CPU)


@pytest.mark.usefixtures("blackwell")
def test_its_cast_goes_through_the_compiler():
    start, results = Net(blocks=2), []
    torch.compiler.reset()
    for compiled in (False, True):
        model = copy.deepcopy(start)
        qr.rotate(model, build_backend("nvfp4:operands=all"), active_blocks=1)
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        loss_of(run).backward()
        results.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        )
    assert error(*results) < 1e-5
