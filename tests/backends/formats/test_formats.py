"""What holds for every built-in backend."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import VARIANTS, backend_or_skip, error, frozen_layer, uncalibrated

import qrotary_bench as qr
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.errors import NonFiniteError
from qrotary_bench.memory import storage_bytes
from qrotary_bench.testing import check_backend

pytestmark = uncalibrated

BY_BLOCK = ("te-fp8:scaling=block", "mx", "nv")
ENGINES = [(name, engine) for name in VARIANTS for engine in build_backend(name).engines]
ON_CPU = [
    (n, e) for n, e in ENGINES if e != "vendor" or n.split(":")[0] not in ("msamp-fp8", "te-fp8")
]
# On a CPU torch's GEMM has no block scaling.
ON_CPU = [(n, e) for n, e in ON_CPU if e != "scaled-mm" or not n.startswith(BY_BLOCK)]

# name -> the most bytes per weight, and the most error on a Gaussian matrix
LIMITS = {
    "dense": (4, 0),
    "fp16": (2, 3e-4),
    "bf16": (2, 2e-3),
    "bnb-blockwise": (1.04, 0.011),
    "bnb-int8": (1.04, 0.01),
    "bnb-nf4": (0.58, 0.095),
    "bnb-nf4:double_quant=true": (0.52, 0.095),
    "bnb-fp4": (0.58, 0.125),
    "msamp-fp8": (1.001, 0.028),
    "te-fp8": (1.001, 0.028),
    "te-fp8:scaling=block": (1.001, 0.028),
    "fp8-rowwise": (1.01, 0.028),
    "mxfp8:scale_rule=floor": (1.04, 0.03),
    "mxfp8": (1.04, 0.028),
    "mxfp4": (0.54, 0.12),
    "nvfp4": (0.57, 0.097),
    "torchao-int8": (1.04, 0.01),
    "torchao-fp8": (1.04, 0.028),
    "int8": (1.04, 0.01),
    "gptq-int4": (0.58, 0.11),
    "gptq-int8": (1.04, 0.01),
}


@pytest.fixture
def uncompiled():
    """On a CPU bitsandbytes compiles its 4-bit code anew for each shape, at seconds a time."""
    stance = getattr(torch.compiler, "set_stance", None)
    with stance("force_eager") if stance else contextlib.nullcontext():
        yield


@pytest.mark.parametrize(("name", "engine"), ON_CPU)
def test_conformance(name, engine, uncompiled):
    backend = backend_or_skip(name, engine)
    check_backend(backend)
    assert backend.engine_on(torch.device("cpu")) == engine


@pytest.mark.parametrize("name", LIMITS)
def test_bytes_counted_from_storage_and_error(name):
    backend, weight = backend_or_skip(name), torch.randn(192, 576) * 0.02
    packed = backend.pack(weight)
    assert storage_bytes(packed, weight.device) / weight.numel() <= LIMITS[name][0]
    assert error(backend.unpack(packed, weight.shape, torch.float32), weight) <= LIMITS[name][1]


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("name", VARIANTS)
@given(rows=st.integers(1, 140), columns=st.integers(1, 200), exponent=st.integers(-3, 2))
def test_every_engine_dequantizes_to_the_same_values(name, rows, columns, exponent):
    weight, auto = torch.randn(rows, columns) * 10**exponent, backend_or_skip(name)
    packed = auto.pack(weight)
    values = auto.unpack(packed, weight.shape, torch.float32)
    assert error(values, weight) < 0.3
    for engine in (
        e for n, e in ON_CPU if n == name and not auto.unavailable_reason(e, weight.device)
    ):
        other = qr.get_backend(name, engine).unpack(packed, weight.shape, torch.float32)
        assert torch.equal(other, values)


@pytest.mark.parametrize(
    ("name", "engine"), [c for c in ON_CPU if build_backend(c[0]).quantizer is None]
)
@pytest.mark.parametrize("shape", [(24, 40), (531, 77), (3, 1)])
def test_weight_only_layers_match_float64(name, engine, shape, uncompiled):
    backend = backend_or_skip(name, engine)
    layer, original = frozen_layer(backend, shape[1], shape[0])
    matrix = backend.unpack(backend.pack(original.weight), shape, torch.float64)
    x, grad = torch.randn(2, 5, shape[1], requires_grad=True), torch.randn(2, 5, shape[0])
    out = layer(x)
    out.backward(grad)
    assert error(out, x.double() @ matrix.t() + original.bias.double()) < 1e-6
    assert error(x.grad, grad.double() @ matrix) < 1e-6


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_refused(name, fault):
    weight = torch.randn(8, 64)
    weight[3, 5] = fault
    with pytest.raises(NonFiniteError, match="NaN"):
        backend_or_skip(name).pack(weight)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_huge_weight_is_scaled_or_refused(name):
    backend, weight = backend_or_skip(name), torch.randn(8, 64) * 1e5
    if name in ("fp16", "bnb-int8"):
        with pytest.raises(NonFiniteError, match="fp16"):
            backend.pack(weight)
    else:
        assert (
            error(backend.unpack(backend.pack(weight), weight.shape, torch.float32), weight) < 0.2
        )


def test_the_vendors_compiled_decoder_gives_those_values_too():
    ours, vendor = (backend_or_skip("bnb-nf4", engine) for engine in ("emulated", "vendor"))
    packed = ours.pack(torch.randn(37, 53))
    assert torch.equal(*(each.unpack(packed, (37, 53), torch.float32) for each in (ours, vendor)))
