"""The backends that wrap a library, against that library used as its docs say."""

import pytest
import torch
from support import error, frozen_layer

import qrotary_bench as qr

bnb = pytest.importorskip("bitsandbytes")
torchao = pytest.importorskip("torchao.quantization")


def round_trip(name, weight, **options):
    backend = qr.get_backend(name, **options)
    return backend.unpack(backend.pack(weight), weight.shape, torch.float32)


@pytest.mark.parametrize("block_size", [64, 128, 4096])
@pytest.mark.parametrize("shape", [(64, 256), (37, 53)])
def test_blockwise(block_size, shape):
    weight = torch.randn(shape)
    theirs = bnb.functional.dequantize_blockwise(
        *bnb.functional.quantize_blockwise(weight, blocksize=block_size)
    )
    assert torch.equal(round_trip("bnb-blockwise", weight, block_size=block_size), theirs)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("shape", [(300, 256), (37, 53)])
def test_4bit(kind, double, shape):
    weight = torch.randn(shape)
    theirs = bnb.functional.dequantize_4bit(
        *bnb.functional.quantize_4bit(weight, quant_type=kind, compress_statistics=double)
    )
    assert torch.equal(round_trip(f"bnb-{kind}", weight, double_quant=double), theirs)


@pytest.mark.parametrize("engine", ["fused", "vendor", "emulated"])
@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_llm_int8_equals_linear8bitlt_in_eval_mode(engine, threshold):
    layer, original = frozen_layer(qr.get_backend("bnb-int8", engine, threshold=threshold), 64, 48)
    theirs = bnb.nn.Linear8bitLt(64, 48, has_fp16_weights=False, threshold=threshold)
    theirs.load_state_dict(original.state_dict())
    theirs = theirs.to("cpu").eval()
    values = bnb.functional.int8_vectorwise_dequant(theirs.weight.CB, theirs.weight.SCB)
    assert torch.equal(round_trip("bnb-int8", original.weight, engine=engine), values)
    x, grad = torch.randn(20, 64), torch.randn(20, 48)
    x[:, 7] *= 50
    ours, expected = layer(x.requires_grad_()), theirs(x)
    assert error(ours, expected) < 3e-5  # Its constant for 1 / 127**2 is 2e-5 too large.
    assert error(*(torch.autograd.grad(out, x, grad)[0] for out in (ours, expected))) < 1e-5
    assert (error(ours, original(x)) < 0.01) == (threshold > 0)


@pytest.mark.parametrize(
    ("name", "config"),
    [("torchao-int8", "Int8WeightOnlyConfig"), ("torchao-fp8", "Float8WeightOnlyConfig")],
)
def test_torchao(name, config):
    linear = torch.nn.Linear(53, 37)
    ours = round_trip(name, linear.weight)
    torchao.quantize_(linear, getattr(torchao, config)(set_inductor_config=False))
    assert torch.equal(ours, linear.weight.dequantize())


def test_torchao_int8_does_not_overflow_in_fp16():
    layer, original = frozen_layer(qr.get_backend("torchao-int8", "vendor"))
    x = torch.randn(4, 40)
    x[0, 0] = 1000
    assert error(layer(x.half()), original(x)) < 0.02
