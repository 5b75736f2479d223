"""Times one frozen layer: backend x engine x Llama's shapes x tokens x operation.

Nothing here asserts a time. Each round also times a dense layer, just before, so that a ratio is
taken within one run and the machine's drift cancels. `summarize.py` checks the targets.
"""

import dataclasses
import statistics

import pytest
import torch
from torch import nn

import qrotary_bench as qr
from qrotary_bench.backends.registry import backend_names, build_backend
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import default_device, gpu_unavailable_reason, timed
from qrotary_bench.machine.environment import describe_hardware

pytestmark = [pytest.mark.matrix, pytest.mark.filterwarnings("ignore:.*no calibration data")]

DEVICE = default_device()
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
ATTENTION, MLP, SMALL, TOY = (4096, 4096), (11008, 4096), (2048, 2048), (128, 64)
CASES = [(ATTENTION, 64), (ATTENTION, 512), (MLP, 64), (MLP, 512), (SMALL, 2048)]
if DEVICE.type == "cuda":  # A GPU finishes the small cases faster than Python can launch them.
    CASES = [(ATTENTION, 512), (ATTENTION, 8192), (MLP, 512), (MLP, 8192)]
OPERATIONS = ["forward", "both"]  # The second is forward plus input gradient.
BASELINES = [
    *(
        ("torchao", recipe, how)
        for recipe in ("tensorwise", "rowwise")
        for how in ("eager", "compiled")
    ),
    ("transformer-engine", "current", "eager"),
]


def pytest_generate_tests(metafunc):
    toy, names = metafunc.config.getoption("--toy"), metafunc.fixturenames
    if "backend" in names:
        # Finding the engines imports every library, which a run without the matrix should not pay.
        wanted = "not matrix" not in metafunc.config.getoption("markexpr")
        pairs = list(engines()) if wanted and not toy else [("fp8-rowwise", "triton")]
        metafunc.parametrize("backend", pairs, ids="-".join, indirect=True, scope="module")
    if "baseline" in names:
        baselines = BASELINES if DEVICE.type == "cuda" else BASELINES[::2] if toy else []
        metafunc.parametrize("baseline", baselines, ids="-".join)
    if "tokens" in names:
        metafunc.parametrize(("shape", "tokens"), [(TOY, 32)] if toy else CASES, ids=str)
    else:
        metafunc.parametrize("shape", [TOY] if toy else [ATTENTION, MLP], ids=str)


def engines():
    """Yield every engine that works here, but the emulated one only where there is no other."""
    for name in backend_names():
        try:
            backend = build_backend(name)
        except qr.UnavailableError:
            continue
        working = [
            engine for engine in backend.engines if not backend.unavailable_reason(engine, DEVICE)
        ]
        yield from ((name, e) for e in working if e != "emulated" or len(working) == 1)
    if DEVICE.type == "cpu" and compat.onednn_beats_mkl():  # To show what decoding alone costs.
        yield from ((name, "fused", "on-mkl") for name in ("fp16", "bnb-blockwise", "msamp-fp8"))


@pytest.fixture(scope="module")
def backend(request):
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, len(request.param) == 2
    yield qr.get_backend(*request.param[:2])
    torch.backends.mkldnn.enabled = before


def linears(shape):
    """Return an fp32 layer to convert, and the dense layer that it is measured against."""
    pair = [nn.utils.skip_init(nn.Linear, *shape[::-1], False, device=DEVICE) for _ in range(2)]
    weight = torch.randn(64, shape[1], device=DEVICE).repeat(shape[0] // 64, 1) * 0.02
    for linear in pair:
        linear.weight.data.copy_(weight)
    return pair[0], pair[1].to(DTYPE).requires_grad_(False)


def torchao_layer(linear, recipe, how):
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, emulate=DEVICE.type == "cpu")
    frozen = nn.Sequential(linear.to(DTYPE).requires_grad_(False))
    layer = float8.convert_to_float8_training(frozen, config=config)
    caveat = "It keeps a 16-bit weight, and casts it at each call."
    if how == "eager":
        return layer, f"{caveat} Uncompiled, it also computes a frozen weight's gradient."
    torch.compiler.reset()
    return torch.compile(layer, dynamic=False), caveat


def transformer_engine_layer(linear, recipe, how):
    if reason := build_backend("te-fp8").unavailable_reason("vendor", DEVICE):
        pytest.skip(reason)
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8CurrentScaling

    scaling = Float8CurrentScaling()
    with torch.no_grad(), te.quantized_model_init(recipe=scaling):
        layer = te.Linear(linear.in_features, linear.out_features, bias=False, params_dtype=DTYPE)
        layer.weight.copy_(linear.weight.to(DTYPE))
    layer.requires_grad_(False)

    def forward(x):
        with te.autocast(recipe=scaling):
            return layer(x)

    return forward, "On Ada and Hopper it keeps a transposed copy, for 2 bytes a weight."


def measure(benchmark, work, before, rounds, **info):
    """Time `work`. `before` precedes each round, and returns the dense layer's seconds or None."""
    own, dense = [], []
    benchmark.pedantic(
        lambda: own.append(timed(DEVICE, work)[1]),
        setup=lambda: dense.append(before()),
        rounds=rounds * (10 if DEVICE.type == "cuda" else 1),
        warmup_rounds=1,
    )
    benchmark.extra_info.update(info, seconds=statistics.median(own[1:]), dtype=str(DTYPE))
    benchmark.extra_info["hardware"] = describe_hardware(DEVICE)
    if dense[0] is not None:
        benchmark.extra_info["dense_seconds"] = statistics.median(dense[1:])


def describe(backend, shape, operation):
    engine, size = backend.engine_on(DEVICE), "{} x {}".format(*shape)
    engine += "" if torch.backends.mkldnn.enabled else ", on MKL"
    about = {"backend": backend.name, "engine": engine, "shape": size, "operation": operation}
    return {**about, "caveat": backend.caveat(DEVICE)}


def time_matmul(benchmark, layer, dense, tokens, operation, queued, info):
    shape = tuple(dense.weight.shape)
    x = torch.randn(tokens, shape[1], device=DEVICE, dtype=DTYPE, requires_grad=True)
    grad = torch.randn(tokens, shape[0], device=DEVICE, dtype=DTYPE)

    def work(layer):
        if operation == "forward":
            return lambda: layer(x)
        # Transformer Engine frees what it saved, so each backward needs a forward of its own.
        return lambda: torch.autograd.grad(layer(x), x, grad)[0]

    ours, theirs = work(layer), work(dense)
    rounds = 1 if (shape, tokens) == (MLP, 512) else 7 if shape == ATTENTION else 3
    measure(benchmark, ours, lambda: timed(DEVICE, theirs)[1], rounds, tokens=tokens, **info)
    if queued:
        pairs = [[back_to_back(call) for call in (theirs, ours)] for _ in range(5)]
        medians = map(statistics.median, zip(*pairs, strict=True))
        names = ("dense_queued_seconds", "queued_seconds")
        benchmark.extra_info.update(zip(names, medians, strict=True))
    if DEVICE.type == "cuda":
        pairs = [[on_the_gpu_alone(call) for call in (theirs, ours)] for _ in range(3)]
        medians = map(statistics.median, zip(*pairs, strict=True))
        benchmark.extra_info.update(zip(("dense_gpu_seconds", "gpu_seconds"), medians, strict=True))
    exact = theirs().float()
    assert (ours().float() - exact).norm() < 0.2 * exact.norm()


def back_to_back(call):
    """Return the seconds per call when the host runs ahead of the device, as in a training step."""
    count = 20 if DEVICE.type == "cuda" else 2

    def calls():
        for _ in range(count):
            call()

    return timed(DEVICE, calls)[1] / count


def on_the_gpu_alone(call, count=10):
    """Return the seconds per call without the host's share: the GPU waits until all are queued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**8)  # Clock cycles, so about 50 ms.
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / count


@pytest.fixture
def queued(request):
    """A CPU has no queue of launches, so there single calls say everything."""
    return DEVICE.type == "cuda" or request.config.getoption("--toy")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_matmul(benchmark, backend, shape, tokens, operation, queued):
    linear, dense = linears(shape)
    layer = qr.RotaryLinear.from_linear(linear, backend)
    layer.freeze()
    time_matmul(
        benchmark, layer, dense, tokens, operation, queued, describe(backend, shape, operation)
    )


@pytest.mark.parametrize("operation", OPERATIONS)
def test_baseline(benchmark, baseline, shape, tokens, operation, queued):
    if DEVICE.type == "cuda" and (reason := gpu_unavailable_reason(DEVICE, (8, 9))):
        pytest.skip(reason)
    (library, recipe, how), (linear, dense) = baseline, linears(shape)
    build = torchao_layer if library == "torchao" else transformer_engine_layer
    layer, caveat = build(linear, recipe, how)
    info = {"backend": f"{library}'s own Linear, {recipe}", "engine": how, "caveat": caveat}
    info.update(shape="{} x {}".format(*shape), operation=operation)
    time_matmul(benchmark, layer, dense, tokens, operation, queued, info)


@pytest.mark.parametrize("operation", ["freeze", "activate"])
def test_rotation(benchmark, backend, shape, operation):
    layer = qr.RotaryLinear.from_linear(linears(shape)[0], backend)

    def before():
        if operation == "activate":
            return layer.freeze()
        layer.activate()
        layer.weight.data[0] += 1e-3  # An untrained layer would not save its master weights.

    measure(benchmark, getattr(layer, operation), before, 1, **describe(backend, shape, operation))
    assert layer.frozen == (operation == "freeze")
