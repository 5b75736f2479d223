"""Everything that only a GPU can check. `tox -e cuda` runs these, and fails without one."""

import copy
import gc
import warnings

import pytest
import torch
from micro_cases import ALL_OPERANDS, products
from support import VARIANTS, Net, error, frozen_layer, rotating, train, uncalibrated, wait_for

import qrotary_bench as qr
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.machine.devices import timed
from qrotary_bench.testing import check_backend
from qrotary_bench.training import loss

pytestmark = [pytest.mark.cuda, uncalibrated]

GPU = torch.device("cuda")
PAIRS = [(n, e) for n in VARIANTS for e in build_backend(n).engines if e != "fused"]


def on_gpu(name, engine):
    backend = build_backend(name, engine)
    if reason := backend.unavailable_reason(engine, GPU):
        pytest.skip(reason)
    return backend


@pytest.mark.parametrize(("name", "engine"), PAIRS)
def test_conformance(name, engine):
    backend = on_gpu(name, engine)
    check_backend(backend, device=GPU)
    assert backend.engine_on(GPU) == engine


@pytest.mark.parametrize(("name", "engine"), [pair for pair in PAIRS if pair[1] != "emulated"])
@pytest.mark.parametrize("shape", [(256, 512, 384), (10, 72, 40)])
def test_each_engine_agrees_with_the_emulated_one_and_keeps_no_copy(name, engine, shape):
    count, inputs, outputs = shape
    linear, results = torch.nn.Linear(inputs, outputs, device=GPU), []
    x, grad = (
        torch.randn(count, inputs, device=GPU, requires_grad=True),
        torch.randn(count, outputs, device=GPU),
    )
    for backend in (on_gpu(name, engine), build_backend(name, "emulated")):
        layer = qr.RotaryLinear.from_linear(copy.deepcopy(linear), backend)
        layer.freeze()
        with torch.autocast("cuda", torch.bfloat16):
            out = layer(x)
        results.append((out.detach(), torch.autograd.grad(out, x, grad.bfloat16())[0]))
    assert all(error(ours, emulated) < 0.02 for ours, emulated in zip(*results, strict=True))

    layer = qr.RotaryLinear.from_linear(copy.deepcopy(linear), on_gpu(name, engine))
    layer.freeze()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(layer(x), x, grad)
    # Autograd's thread frees the result a moment later. The margin is only for amax histories.
    wait_for(lambda: torch.cuda.memory_allocated() - before < 16_384, seconds=2)


@pytest.mark.parametrize("name", ["msamp-fp8", "te-fp8", "te-fp8:scaling=block"])
def test_the_vendor_quantizes_to_the_same_bytes(name):
    weight = torch.randn(256, 384, device=GPU)
    quantized = [on_gpu(name, engine).pack(weight) for engine in ("vendor", "emulated")]
    torch.testing.assert_close(*quantized, rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["vendor", "emulated"])
@pytest.mark.parametrize("scaling", ["current", "delayed", "block"])
def test_te_fp8_computes_what_transformer_engines_linear_does(scaling, engine):
    on_gpu(f"te-fp8:scaling={scaling}", "vendor")
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe

    # Their delayed recipe also casts the weight at a scale of 1 at first, so make ours 1 too.
    linear = torch.nn.Linear(512, 384, bias=False, device=GPU)
    linear.weight.data *= 448 / linear.weight.data.abs().max()
    original = te.Linear(512, 384, bias=False, params_dtype=torch.float32).requires_grad_(False)
    original.weight.copy_(linear.weight.data)
    layer = qr.RotaryLinear.from_linear(linear, on_gpu(f"te-fp8:scaling={scaling}", engine))
    layer.freeze()
    x, grad = torch.randn(256, 512, device=GPU).requires_grad_(), torch.randn(256, 384, device=GPU)
    recipes = {
        "current": recipe.Float8CurrentScaling,
        "delayed": recipe.DelayedScaling,
        "block": recipe.Float8BlockScaling,
    }
    with te.autocast(recipe=recipes[scaling]()):
        expected = original(x)
    out = layer(x)
    assert error(out, expected) < 2e-3
    assert error(*(torch.autograd.grad(y, x, grad)[0] for y in (out, expected))) < 2e-3


@pytest.mark.parametrize("name", ["fp16", "bnb-blockwise", "msamp-fp8", "int8"])
def test_a_frozen_layer_moves_to_the_gpu_and_back(name):
    (layer, original), x = frozen_layer(name, 64, 32), torch.randn(32, 64)
    expected = layer(x)
    assert error(layer.cuda()(x.cuda()).cpu(), expected) < 0.02
    layer.activate()
    assert torch.equal(layer.weight.cpu(), original.weight)
    layer.weight.data += 1
    layer.freeze()
    assert layer._weights["weight"].master.load().is_pinned()
    assert torch.equal(layer.cpu().state_dict()["weight"], original.weight + 1)


@pytest.mark.parametrize("precision", ["full", "fp8"])
@pytest.mark.parametrize("name", ["bnb-blockwise", "msamp-fp8", "te-fp8:scaling=delayed", "int8"])
def test_rotation_learns_in_flat_memory(name, precision):
    on_gpu(name, "emulated")
    model, _, optimizer = rotating(
        Net(width=64).cuda(), name, order="ascending", interval=2, active_precision=precision
    )
    losses, sizes = [], []
    for _ in range(4):
        losses += [train(model, optimizer, 1)[0] for _ in range(8)]
        sizes.append(torch.cuda.memory_allocated())
    assert losses[-1] < 0.8 * losses[0] and sizes[2] == sizes[3]


@pytest.mark.parametrize("name", ["fp16", "bnb-blockwise", "te-fp8", "fp8-rowwise", "int8"])
def test_a_frozen_layer_never_synchronizes(name):
    layer, x = (
        frozen_layer(name, 64, 32)[0].cuda(),
        torch.randn(32, 64, device=GPU, requires_grad=True),
    )
    layer(x).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("name", [n for n in VARIANTS if build_backend(n).engines[0] == "triton"])
def test_auto_does_not_fall_back_from_triton(name):
    """The other tests skip an engine that fails its self-check, so this one must not."""
    backend = build_backend(name)
    if torch.cuda.get_device_capability() < backend.candidates["triton"].capability:
        pytest.skip("this GPU is too old for the format")
    assert backend.engine_on(GPU) == "triton", backend.caveat(GPU)
    assert loss.kernel_unavailable_reason(GPU) is None


@pytest.mark.parametrize("name", ALL_OPERANDS)
def test_auto_chooses_the_block_scaled_gemm_where_there_is_one_and_it_is_right(name):
    major, backend = torch.cuda.get_device_capability()[0], build_backend(name)
    if major < 8 or torch.version.hip:
        pytest.skip("needs compute capability 8.0")
    native = major == 10 or (major > 10 and "mxfp4" not in name)
    assert backend.engine_on(GPU) == ("scaled-mm" if native else "triton"), backend.caveat(GPU)
    weight, x, grad = torch.randn(200, 136), torch.randn(37, 136), torch.randn(37, 200)
    packed, (exact, exact_grad) = backend.pack(weight.cuda()), products(name, weight, x, grad)
    assert all(map(torch.equal, (tensor.cpu() for tensor in packed), backend.pack(weight)))
    assert error(backend.linear(x.cuda(), packed, weight.shape, None).cpu(), exact) < 3e-3
    assert error(backend.input_grad(grad.cuda(), packed, weight.shape).cpu(), exact_grad) < 3e-3
    x[1, 135] = torch.inf
    assert not backend.linear(x.cuda(), packed, weight.shape, None)[1].isfinite().any()


@pytest.mark.parametrize("name", ["fp8-rowwise", "te-fp8", "int8"])
def test_an_input_of_over_two_billion_values(name):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB free")
    layer = frozen_layer(name, 4096, 64)[0].cuda()
    x = torch.randn(2**13, 4096, device=GPU, dtype=torch.bfloat16)
    assert error(layer(x.repeat(65, 1))[-len(x) :], layer(x)) < 0.01


@pytest.mark.parametrize("name", ["bf16", "fp8-rowwise", "int8"])
def test_a_rotation_synchronizes_once_and_its_master_weights_are_exact(name):
    model, rotation, optimizer = rotating(Net(width=1024).cuda(), name, interval=9)
    train(model, optimizer, 1)
    expected = {key: values.clone() for key, values in model.state_dict().items()}
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            rotation.advance()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing CUDA operation" in str(wait.message) for wait in waits) == 1
    for _ in range(8):  # These would land on the freed weights if a copy still needed them.
        torch.full((2048, 1024), torch.nan, device=GPU)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0, check_device=False)


def test_the_clock_returns_only_when_the_gpu_is_done():
    x = torch.randn(4096, 4096, device=GPU)
    assert timed(GPU, lambda: x @ x)[1] > 0 and torch.cuda.current_stream().query()


def test_the_bytes_of_master_weights_are_what_the_pinned_allocator_took():
    gc.collect()
    layer = qr.RotaryLinear.from_linear(torch.nn.Linear(3000, 3000, device=GPU), "fp16")
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    layer.freeze()
    taken = torch.cuda.host_memory_stats()["allocated_bytes.current"] - before
    assert layer._weights["weight"].master.nbytes == pytest.approx(taken, abs=2**10)
