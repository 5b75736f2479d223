"""Our side of the FP8 vendors' engines, on fakes that saturate as the real libraries do."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch

from qrotary_bench.backends.engines import vendors
from qrotary_bench.backends.engines.base import QuantizedWeight
from qrotary_bench.backends.registry import build_backend


class FakeFp8Tensor:
    """An FP8 tensor of either library, with a scale of 1."""

    def __init__(self, data, meta=None, **fields):
        self.data, self.meta = data.float().nan_to_num(posinf=448), meta
        self._scale_inv = self._rowwise_scale_inv = meta.scale_inv if meta else torch.ones(1)

    def update_usage(self, **usage):
        pass

    def fp8_transpose(self):
        return self


class Meta:
    in_time_scaling_context = staticmethod(contextlib.nullcontext)

    def __init__(self, kind, scale=None, scale_inv=None):
        self.amax, self.scale_inv = torch.zeros(1), torch.ones(())


def cast_to_fp8(x, meta):
    meta.amax[0] = x.abs().max()
    return x


@pytest.fixture(params=["msamp-fp8", "te-fp8", "te-fp8:scaling=block"])
def vendor(request, monkeypatch):
    """Return (engine, weight, the tensors whose device was current during each GEMM)."""
    current, seen = [], []

    def gemm(weight, operand, *rest, **options):
        seen.append([*current])
        return operand.data * operand._scale_inv

    @contextlib.contextmanager
    def device_of(tensor):
        current.append(tensor)
        yield
        current.pop()

    kinds = SimpleNamespace(kfloat8_e4m3=0, kfloat8_e5m2=1, kFloat8E4M3=0, kFloat8E5M2=1)
    cast = SimpleNamespace(cast_to_fp8=cast_to_fp8)
    tensor = SimpleNamespace(ScalingMeta=Meta, ScalingTensor=FakeFp8Tensor, TypeCast=cast)
    monkeypatch.setitem(sys.modules, "msamp.common.dtype", SimpleNamespace(Dtypes=kinds))
    monkeypatch.setitem(sys.modules, "msamp.common.tensor", tensor)
    library = SimpleNamespace(
        DType=kinds,
        Float8Tensor=FakeFp8Tensor,
        Float8BlockwiseQTensor=lambda rowwise_data, **fields: FakeFp8Tensor(rowwise_data),
        Float8CurrentScalingQuantizer=lambda *args, **options: FakeFp8Tensor,
        Float8BlockQuantizer=lambda *args, **options: FakeFp8Tensor,
    )
    monkeypatch.setattr(vendors, "_te", lambda: library)
    for name in ("_msamp_gemm", "_te_gemm"):
        monkeypatch.setattr(vendors, name, gemm)
    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    backend = build_backend(request.param, "emulated")
    weight = QuantizedWeight(backend, backend.pack(torch.randn(128, 128)), (128, 128))
    return backend.candidates["vendor"], weight, seen


def test_an_infinite_operand_reaches_a_grad_scaler_on_the_operands_device(vendor):
    (engine, weight, seen), x = vendor, torch.randn(128, 128)
    for finite in (True, False):
        x[3, 4] = 1 if finite else torch.inf
        for out in (engine.linear(x, weight, None), engine.input_grad(x, weight)):
            assert out.isfinite().all() == finite
    assert len(seen) == 4 and all(len(tensors) == 1 and tensors[0] is x for tensors in seen)
