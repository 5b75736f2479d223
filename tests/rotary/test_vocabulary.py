"""A quantized embedding and head, against their chunks of 2,048 rows quantized one by one."""

import copy

import pytest
import torch
from support import VARIANTS, Net, backend_or_skip, error, uncalibrated
from torch import nn

import qrotary_bench as qr
from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.registry import as_backend
from qrotary_bench.memory import AllocationLog

pytestmark = uncalibrated


class Halves:
    def pack(self, weight):
        return (weight.half(),)

    def unpack(self, packed, shape, dtype):
        return packed[0].to(dtype)


def quantized(backend, rows, width):
    """Return a model, its rotation, and what its tied vocabulary dequantizes to."""
    model = Net(blocks=2)
    model.embed, model.head = nn.Embedding(rows, width), nn.Linear(width, rows, bias=False)
    model.head.weight = model.embed.weight
    model.embed.weight.data.mul_(torch.linspace(0.5, 9, rows)[:, None])  # Chunks differ in scale.
    chunks = model.embed.weight.detach().split(2048)
    values = torch.cat([backend.unpack(backend.pack(b), b.shape, torch.float32) for b in chunks])
    return model, qr.rotate(model, backend, embeddings="packed"), values


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(
        Backend, "merges_chunks_on", lambda backend, device: backend.can_merge_chunks
    )


@pytest.mark.parametrize("name", [*VARIANTS, "gptq-int4:group_size=10"])
def test_a_look_up_gives_the_rows_of_the_chunks_bit_for_bit(name):
    for rows, width in ((4097, 33), (2201, 136), (7, 64)):
        model, _, values = quantized(backend_or_skip(name), rows, width)
        ids = torch.randperm(rows).unsqueeze(0)
        assert torch.equal(model.embed(ids), values[ids])
        assert model.embed(ids[:, :0].int()).shape == (1, 0, width)
    for bad in (-1, 7):
        with pytest.raises(IndexError, match=r"\b7\b"):
            model.embed(torch.tensor([bad]))


def test_a_plug_in_is_looked_up_a_chunk_at_a_time():
    model, _, values = quantized(as_backend(Halves()), 4100, 8)
    ids = torch.tensor([4099, 0, 2048, 0])
    assert torch.equal(model.embed(ids), values[ids])


@pytest.mark.parametrize("name", ["bf16", "te-fp8", "nvfp4", "bnb-nf4:double_quant=true"])
def test_a_look_up_takes_memory_for_its_rows_alone(name):
    model, ids = quantized(backend_or_skip(name), 6000, 64)[0], torch.tensor([1, 2500, 5999])
    with AllocationLog(torch.device("cpu")) as log:
        rows = model.embed(ids)
    assert rows.nbytes <= sum(log.peak().values()) < 8 * rows.nbytes


def test_a_copy_a_conversion_and_a_loaded_state_look_up_alike(as_on_a_gpu):
    model, _, values = quantized(backend_or_skip("int8"), 9000, 8)
    ids, x = torch.arange(9000), torch.randn(3, 8)
    clone = copy.deepcopy(model).double()
    assert error(clone.embed(ids), values) < 1e-7
    assert error(clone.head(x.double()), model.head(x)) < 0.02
    model.embed.load_state_dict({"weight": 2 * values})
    assert error(model.embed(ids), 2 * values) < 1e-6
    assert error(model.head(x), 2 * clone.head(x.double())) < 0.02


@pytest.mark.parametrize("name", VARIANTS)
def test_on_a_gpu_a_head_is_four_matmuls_unless_each_chunk_has_one_scale(
    name, as_on_a_gpu, monkeypatch
):
    backend, calls, original = backend_or_skip(name, "emulated"), [], Backend.linear
    model, _, values = quantized(backend, 7 * 2048 + 5, 24)
    monkeypatch.setattr(Backend, "linear", lambda *a: calls.append(a[3][0]) or original(*a))
    x, grad = torch.randn(5, 24, requires_grad=True), torch.randn(5, len(values))
    logits = model.head(x)
    one_scale = ("msamp-fp8", "nvfp4", "double_quant", "block_size=4096")
    apart = any(part in name for part in one_scale) or name in ("te-fp8", "te-fp8:scaling=delayed")
    assert calls == ([2048] * 7 + [5] if apart else [4096] * 3 + [2053])
    chunks = model.embed.state_dict()["weight"].split(2048)
    each = [(backend.pack(b), tuple(b.shape), None, backend.new_scaling()) for b in chunks]
    expected = torch.cat([original(backend, x.detach(), *chunk) for chunk in each], dim=1)
    assert error(logits, expected) < 1e-6
    (x_grad,) = torch.autograd.grad(logits, x, grad)
    assert error(x_grad, grad.double() @ values.double()) < (0.1 if backend.quantizer else 1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("name", VARIANTS)
def test_on_a_real_gpu_a_look_up_never_synchronizes_and_the_head_is_right(name):
    model, _, values = quantized(backend_or_skip(name), 7 * 2048 + 16, 128)
    model, values, ids = model.cuda(), values.cuda(), torch.randperm(len(values)).cuda()
    model.embed(ids)  # A first call makes tables.
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows = model.embed(ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert error(rows, values[ids]) < 1e-6
    x = torch.randn(32, 128, device="cuda")
    assert error(model.head(x), x @ values.t()) < (0.2 if "fp4:operands" in name else 0.06)
