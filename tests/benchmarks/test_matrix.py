"""Times one frozen layer: backend x engine x Llama's shapes x tokens x operation.

Nothing here asserts a time. Each round also times a dense layer, just before, so that a ratio is
taken within one run and the machine's drift cancels. `summarize.py` checks the targets.
"""

import statistics

import pytest
import torch
from torch import nn

import qrotary_bench as qr
from qrotary_bench import compat
from qrotary_bench.backends.registry import backend_names, build_backend, default_device
from qrotary_bench.bench.clock import timed
from qrotary_bench.bench.environment import hardware

pytestmark = [pytest.mark.matrix, pytest.mark.filterwarnings("ignore:.*no calibration data")]

DEVICE = default_device()
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
ATTENTION, MLP, SMALL = (4096, 4096), (11008, 4096), (2048, 2048)
CASES = [(ATTENTION, 64), (ATTENTION, 512), (MLP, 64), (MLP, 512), (SMALL, 2048)]
if DEVICE.type == "cuda":  # A GPU finishes the small cases faster than Python can launch them.
    CASES = [(ATTENTION, 512), (ATTENTION, 8192), (MLP, 512), (MLP, 8192)]


def pytest_generate_tests(metafunc):
    # Finding the engines imports every library, which a run without the matrix should not pay for.
    wanted = "not matrix" not in metafunc.config.getoption("markexpr")
    pairs = list(engines()) if wanted else [("dense", "vendor")]
    metafunc.parametrize("backend", pairs, ids="-".join, indirect=True, scope="module")


def engines():
    """Every engine that works here. The emulated one only where there is no other."""
    for name in backend_names():
        try:
            backend = build_backend(name)
        except qr.UnavailableError:
            continue
        working = [engine for engine in backend.engines if not backend.problem(engine, DEVICE)]
        yield from ((name, e) for e in working if e != "emulated" or len(working) == 1)
    if DEVICE.type == "cpu" and compat.onednn_beats_mkl():  # To show what decoding alone costs.
        yield from ((name, "fused", "on-mkl") for name in ("fp16", "bnb-blockwise", "msamp-fp8"))


@pytest.fixture(scope="module")
def backend(request):
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, len(request.param) == 2
    yield qr.get_backend(*request.param[:2])
    torch.backends.mkldnn.enabled = before


def layers(backend, shape):
    """A rotary layer, and the dense layer that it is measured against."""
    linears = [nn.utils.skip_init(nn.Linear, *shape[::-1], False, device=DEVICE) for _ in range(2)]
    weight = torch.randn(64, shape[1]).repeat(shape[0] // 64, 1) * 0.02
    for linear in linears:
        linear.weight.data.copy_(weight)
    rotary = qr.RotaryLinear.from_linear(linears[0], backend)
    return rotary, linears[1].to(DTYPE).requires_grad_(False)


def measure(benchmark, work, before, rounds, **info):
    """`before` runs ahead of each round, and returns the dense layer's seconds or None."""
    own, dense = [], []
    benchmark.pedantic(
        lambda: own.append(timed(DEVICE, work)[1]),
        setup=lambda: dense.append(before()),
        rounds=rounds * (10 if DEVICE.type == "cuda" else 1),
        warmup_rounds=1,
    )
    benchmark.extra_info.update(info, seconds=statistics.median(own[1:]), dtype=str(DTYPE))
    benchmark.extra_info["hardware"] = hardware(DEVICE)
    if dense[0] is not None:
        benchmark.extra_info["dense_seconds"] = statistics.median(dense[1:])


def describe(backend, shape, operation):
    engine, size = backend.engine_on(DEVICE), "{} x {}".format(*shape)
    engine += "" if torch.backends.mkldnn.enabled else ", on MKL"
    about = {"backend": backend.name, "engine": engine, "shape": size, "operation": operation}
    return {**about, "caveat": backend.caveat(DEVICE)}


@pytest.mark.parametrize("operation", ["forward", "backward"])
@pytest.mark.parametrize(("shape", "tokens"), CASES, ids=str)
def test_matmul(benchmark, backend, shape, tokens, operation):
    rotary, dense = layers(backend, shape)
    rotary.freeze()
    x = torch.randn(tokens, shape[1], device=DEVICE, dtype=DTYPE, requires_grad=True)
    grad = torch.randn(tokens, shape[0], device=DEVICE, dtype=DTYPE)

    def work(layer):
        if operation == "forward":
            return lambda: layer(x)
        out = layer(x)
        return lambda: torch.autograd.grad(out, x, grad, retain_graph=True)[0]

    ours, theirs = work(rotary), work(dense)
    rounds = 1 if (shape, tokens) == (MLP, 512) else 7 if shape == ATTENTION else 3
    info = describe(backend, shape, operation)
    measure(benchmark, ours, lambda: timed(DEVICE, theirs)[1], rounds, tokens=tokens, **info)
    exact = theirs().float()
    assert (ours().float() - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize("operation", ["freeze", "activate"])
@pytest.mark.parametrize("shape", [ATTENTION, MLP], ids=str)
def test_rotation(benchmark, backend, shape, operation):
    layer, _ = layers(backend, shape)

    def before():
        if operation == "activate":
            return layer.freeze()
        layer.activate()
        layer.weight.data[0] += 1e-3  # An untrained layer would not write its master.

    measure(benchmark, getattr(layer, operation), before, 1, **describe(backend, shape, operation))
    assert layer.frozen == (operation == "freeze")
