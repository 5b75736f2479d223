"""Choosing an engine, falling back from `triton`, and which engines are emulations."""

import copy
import os
import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from support import VARIANTS, backend_or_skip, error, frozen_layer, rotating, train, uncalibrated

import qrotary_bench as qr
from qrotary_bench.backends import engines
from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines import self_check, torch_mm, triton
from qrotary_bench.backends.engines.base import Engine
from qrotary_bench.backends.registry import as_backend, build_backend
from qrotary_bench.kernels import trial

pytestmark = uncalibrated

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _own_keys(monkeypatch):
    """A backend that resolved to a faulty engine here must not stand for its equals afterwards."""
    monkeypatch.setattr("qrotary_bench.rotary.weights.ops._BACKENDS", {})


@pytest.mark.parametrize("name", VARIANTS)
def test_no_format_has_two_engines_of_one_name(name):
    backend = build_backend(name)
    assert [engine.name for engine in engines.ENGINES if engine.supports(backend)] == [
        *backend.engines
    ]


def test_triton_comes_first_wherever_it_has_a_kernel_and_a_real_gemm():
    first = {name: build_backend(name).engines[:2] for name in VARIANTS}
    # The block-scaled engine has Triton's casts too, and a GEMM that `triton` lacks.
    others = {n for n, e in first.items() if e[0] != "triton" and e != ("scaled-mm", "triton")}
    assert others == {"dense", "fp16", "bf16", "bnb-int8", "te-fp8:scaling=block"}


def test_a_new_engine_needs_no_change_to_a_format(monkeypatch):
    class Doubling(Engine):
        name = "doubling"

        def supports(self, backend):
            return backend.coded and backend.quantizer is None

        def unpack(self, weight, dtype):
            return 2 * super().unpack(weight, dtype)

    monkeypatch.setattr(engines, "ENGINES", (Doubling(), *engines.ENGINES))
    layer, original = frozen_layer("gptq-int8")
    assert error(layer(torch.eye(40)) - original.bias, 2 * original.weight.t()) < 0.02
    assert build_backend("int8").engine_on(CPU) != "doubling"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("name", [n for n in VARIANTS if n not in ("dense", "bnb-int8")])
def test_triton_layers_equal_emulated_ones_in_every_dtype(name, dtype):
    wide, linear, results = dtype == torch.float64, torch.nn.Linear(133, 67), []
    x = torch.randn(2, 133, 19, dtype=dtype if wide else torch.float32).transpose(1, 2)
    grad = torch.randn(67, dtype=dtype).expand(2, 19, 67)
    for engine in ("triton", "emulated"):
        layer = qr.RotaryLinear.from_linear(copy.deepcopy(linear), backend_or_skip(name, engine))
        layer.freeze()
        with torch.autocast("cpu", torch.bfloat16 if wide else dtype):
            out = layer(x.requires_grad_())
        results.append((out, torch.autograd.grad(out, x, grad)[0]))
    for ours, emulated in zip(*results, strict=True):
        assert ours.dtype == emulated.dtype
        assert error(ours, emulated) < max(1e-6, torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["msamp-fp8:scaling=delayed", "te-fp8:scaling=delayed"])
def test_delayed_scales_move_under_triton_as_under_emulated(name):
    runs = []
    for engine in ("triton", "emulated"):
        torch.manual_seed(0)
        model, _, optimizer = rotating(backend=backend_or_skip(name, engine), interval=2, lr=1e-3)
        runs.append(train(model, optimizer, 4))
    assert runs[0] == pytest.approx(runs[1], rel=1e-3)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """`auto` may take the interpreted kernels, which are then checked anew."""
    backend_or_skip("bnb-blockwise", "triton")
    original = triton.triton_unavailable_reason
    monkeypatch.setattr(
        triton, "triton_unavailable_reason", lambda d, c, named: original(d, c, True)
    )
    self_check.run_self_check.cache_clear()
    yield
    self_check.run_self_check.cache_clear()


def refuse(*args):
    raise RuntimeError("ptxas fatal: no such target")


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("target", "fault", "cause"),
    [
        ("decode.transposed", lambda codes: codes.t().roll(1, 0).contiguous(), "self-check"),
        ("decode.transposed", lambda codes: (codes | 127).t().contiguous(), "self-check"),
        ("launch.Kernel.launch", refuse, "no such target"),
    ],
)
def test_auto_falls_back_from_kernels_that_fail_and_says_why(target, fault, cause, monkeypatch):
    monkeypatch.setattr(f"qrotary_bench.kernels.gpu.{target}", fault)
    backend = build_backend("fp8-rowwise")
    assert backend.engine_on(CPU) == "fused"
    assert re.search(f"triton.*{cause}", backend.caveat(CPU))
    with pytest.raises(qr.UnavailableError, match=cause):
        qr.get_backend("fp8-rowwise", "triton")


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("name", "gemm", "module"),
    [("fp8-rowwise", "scaled-mm", torch_mm), ("int8", "int-mm", torch_mm)],
)
def test_auto_skips_every_engine_whose_gemm_fails(name, gemm, module, monkeypatch):
    monkeypatch.setattr(engines, "ENGINES", [e for e in engines.ENGINES if e.name != "fused"])
    monkeypatch.setattr(module, "gpu_unavailable_reason", lambda device, capability: None)
    monkeypatch.setattr(torch, f"_{gemm.replace('-', '_')}", lambda *args, **options: refuse())
    backend = build_backend(name)
    layer, original = frozen_layer(backend)
    assert error(layer(torch.eye(40)), original(torch.eye(40))) < 0.1
    note = backend.caveat(CPU)
    assert backend.engine_on(CPU) == "emulated" and "engine auto" not in note
    assert re.search(f"triton.*no such target.*{gemm}.*no such target", note)


def in_fp16(constants, args):
    return str(constants.get("DTYPE")) == "fp16"


def in_a_wide_input(constants, args):
    return constants.get("COLUMNS", 0) > 2**14 and args[0].dtype == torch.float32


def in_a_wide_gradient(constants, args):
    return constants.get("COLUMNS", 0) > 2**14 and args[0].dtype == torch.bfloat16


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("faulty", [in_fp16, in_a_wide_input, in_a_wide_gradient])
@pytest.mark.parametrize("name", ["fp8-rowwise", "int8"])
def test_a_cast_that_is_wrong_only_in_fp16_or_in_wide_rows_is_found(name, faulty, monkeypatch):
    from qrotary_bench.kernels.gpu.launch import Kernel

    def launch(kernel, grid, args, constants, options):
        original(kernel, grid, args, constants, options)
        if "codes" in kernel.function.arg_names and faulty(constants, args):
            args[kernel.function.arg_names.index("codes")][:, -16:] = 0

    original = Kernel.launch
    monkeypatch.setattr(Kernel, "launch", launch)
    backend = build_backend(name)
    assert backend.engine_on(CPU) != "triton"
    assert "self-check" in backend.caveat(CPU)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_auto_falls_back_without_triton_or_beyond_its_limits(monkeypatch):
    assert re.search("triton.*64.*outliers", build_backend("int8:outliers=65").caveat(CPU))
    monkeypatch.setattr(trial, "import_unavailable_reason", lambda module: "NO_MODULE")
    monkeypatch.setattr(trial, "gpu_unavailable_reason", lambda device, capability: None)
    backend, gpu = build_backend("bnb-nf4"), torch.device("cuda")
    assert backend.engine_on(gpu) == "vendor"
    assert re.fullmatch(".*triton.*NO_MODULE", backend.caveat(gpu))


@pytest.mark.usefixtures("as_on_a_gpu")
def test_the_self_check_runs_once_and_disturbs_nothing(monkeypatch):
    calls, original, state = [], self_check._compare, torch.get_rng_state()
    monkeypatch.setattr(self_check, "_compare", lambda *args: calls.append(1) or original(*args))
    build_backend("int8").require(CPU)
    assert not calls
    with torch.autocast("cpu", torch.float16), torch._subclasses.FakeTensorMode():
        assert {build_backend("int8").engine_on(CPU) for _ in range(2)} == {"triton"}
    assert calls == [1] and torch.equal(torch.get_rng_state(), state)


@pytest.fixture
def matmul_costs(as_on_a_gpu, monkeypatch):
    """A clock on which each matmul takes the next of its seconds, and 1 once those run out."""
    costs, spent = {"_int_mm": [], "mm": []}, []

    def charged(name, original):
        return lambda a, b: spent.append(name) or original(a, b)

    def timed(device, work):
        result = work()
        return result, (costs[spent[-1]] or [1]).pop(0)

    for name in costs:
        monkeypatch.setattr(torch, name, charged(name, getattr(torch, name)))
    monkeypatch.setattr(self_check, "timed", timed)
    monkeypatch.setattr(self_check, "_TIMED_SIDE", 32)
    monkeypatch.setattr(self_check, "gpu_unavailable_reason", lambda device: None)
    monkeypatch.setattr(torch_mm, "gpu_unavailable_reason", lambda device, capability: None)
    monkeypatch.setattr(engines, "ENGINES", [e for e in engines.ENGINES if e.name != "fused"])
    self_check.slow_int8_note.cache_clear()
    yield costs
    self_check.slow_int8_note.cache_clear()


@pytest.mark.parametrize(
    ("name", "engine", "seconds", "slow"),
    [
        ("int8", "triton", [13] * 99, True),
        ("int8:outliers=65", "int-mm", [13] * 99, True),
        ("int8:outliers=65", "int-mm", [1.5] * 99, False),
        ("int8:outliers=65", "int-mm", [500, 9, 9], False),
    ],
)
def test_a_slow_int8_matmul_is_reported_once_and_changes_no_choice(
    name, engine, seconds, slow, matmul_costs
):
    matmul_costs["_int_mm"] += seconds
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert build_backend("fp8-rowwise").engine_on(CPU) == "triton"
        assert matmul_costs["_int_mm"] == seconds
        assert [build_backend(name).engine_on(CPU) for _ in range(2)] == [engine] * 2
    messages = [str(warning.message) for warning in caught if "int8" in str(warning.message)]
    assert len(messages) == slow and all("13.0" in message for message in messages)
    assert (self_check._SLOW_INT8 in build_backend(name).caveat(CPU)) == slow


def test_the_interpreter_runs_only_when_named_and_is_labelled():
    interpreted = backend_or_skip("fp8-rowwise", "triton")
    assert interpreted.is_emulated(CPU) and "interpreter" in interpreted.caveat(CPU)
    backend = build_backend("fp8-rowwise")
    assert backend.engine_on(CPU) == "fused" and "triton" not in backend.caveat(CPU)


FP8 = {name for name in VARIANTS if name.startswith(("msamp-fp8", "te-fp8", "fp8-rowwise"))}
MICRO = {name for name in VARIANTS if name.startswith(("mx", "nv"))}
ALL = set(VARIANTS)


@pytest.mark.parametrize(
    ("engine", "device", "interpreted", "emulated"),
    [
        ("emulated", "cpu", False, ALL),
        ("emulated", "cuda", False, ALL),
        ("fused", "cpu", False, FP8 | MICRO | {"bnb-int8"}),
        ("triton", "cuda", False, MICRO | {"te-fp8:scaling=block"}),
        ("triton", "cpu", True, ALL - {"fp16", "bf16"}),
        ("triton", "cuda", True, ALL - {"fp16", "bf16"}),
        ("scaled-mm", "cuda", False, set()),
        ("scaled-mm", "cuda", True, MICRO),
        ("scaled-mm", "cpu", True, ALL),
        ("int-mm", "cpu", False, set()),
        ("int-mm", "cuda", False, set()),
        ("vendor", "cpu", False, set()),
        ("vendor", "cuda", False, set()),
    ],
)
def test_the_flag_and_the_note_say_what_is_emulated(
    engine, device, interpreted, emulated, monkeypatch
):
    monkeypatch.setattr(Backend, "unavailable_reason", lambda *args: None)
    monkeypatch.setattr(triton, "_is_interpreted", lambda: interpreted)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    names, device = (
        [n for n in VARIANTS if engine in build_backend(n).engines],
        torch.device(device),
    )
    backends = {name: build_backend(name, engine) for name in names}
    flagged = {name for name in names if backends[name].is_emulated(device)}
    noted = {name for name in names if "emulated" in (backends[name].caveat(device) or "")}
    assert names and flagged == noted == emulated.intersection(names)


@pytest.mark.parametrize(
    ("label", "emulated"),
    [({}, True), ({"engine": "emulated"}, True), ({"engine": "vendor"}, False)],
)
def test_a_plug_in_is_emulated_unless_it_names_another_engine(label, emulated):
    assert as_backend(SimpleNamespace(pack=id, unpack=id, **label)).is_emulated(CPU) == emulated


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")
def test_without_a_gpu_or_the_interpreter_it_names_both():
    pytest.importorskip("triton", "3.6")
    script = "import qrotary_bench as qr; qr.get_backend('int8', 'triton')"
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    ended = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"NVIDIA" in ended.stderr and b"TRITON_INTERPRET=1" in ended.stderr


def test_a_copy_chooses_its_engine_anew():
    backend = qr.get_backend("int8")
    backend.engine_on(CPU)
    assert "_resolved" in vars(backend) and "_resolved" not in vars(copy.deepcopy(backend))
