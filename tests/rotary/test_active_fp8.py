import copy
import dataclasses

import pytest
import torch
from support import (
    Net,
    backend_or_skip,
    error,
    hf_model,
    needs_new_torch,
    rotating,
    saved_for_backward,
    tokens,
    train,
)
from torch import nn

import qrotary_bench as qr
from qrotary_bench.memory import storage_bytes
from qrotary_bench.rotary import active_fp8
from qrotary_bench.training.optimizers import AdamWFp8


def by_row(values):
    """Fake-quantize in float64, with a power of two as each row's scale."""
    values = values.detach().cpu()
    scale = 2 ** (448 / values.abs().amax(1, keepdim=True)).log2().floor()
    return (values * scale).to(torch.float8_e4m3fn).double() / scale


def active_layer(engine, inputs=37, outputs=21, bias=True):
    backend = backend_or_skip("fp8-rowwise", engine)
    linear = nn.Linear(inputs, outputs, bias)
    return qr.RotaryLinear.from_linear(linear, backend, active_precision="fp8")


@pytest.mark.parametrize("engine", ["emulated", "triton"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=needs_new_torch)])
def test_each_matmul_takes_operands_that_are_cast_by_row(engine, compiled):
    layer = active_layer(engine)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    x = (torch.randn(9, 37) * torch.randn(9, 1).mul(3).exp()).requires_grad_()
    out, grad = run(x), torch.randn(9, 21)
    out.backward(grad)
    assert error(out, by_row(x) @ by_row(layer.weight).t() + layer.bias) < 1e-6
    assert error(x.grad, by_row(grad) @ by_row(layer.weight.t()).t()) < 1e-6
    assert error(layer.weight.grad, by_row(grad.t()) @ by_row(x.t()).t()) < 1e-6
    assert torch.equal(layer.bias.grad, grad.sum(0))
    with torch.no_grad():
        assert torch.equal(layer(x), out)


def test_it_computes_what_torchaos_rowwise_recipe_does():
    float8 = pytest.importorskip("torchao.float8")
    ours = active_layer("emulated", 64, 32, bias=False)
    theirs = nn.Sequential(nn.Linear(64, 32, bias=False))
    theirs[0].weight.data = ours.weight.detach().clone()
    recipe = float8.Float8LinearConfig.from_recipe_name("rowwise")
    float8.convert_to_float8_training(theirs, config=dataclasses.replace(recipe, emulate=True))
    x, grad, results = torch.randn(48, 64), torch.randn(48, 32), []
    for layer in (ours, theirs):
        inputs = x.clone().requires_grad_()
        out = layer(inputs)
        results.append([out, *torch.autograd.grad(out, [inputs, *layer.parameters()], grad)])
    assert max(map(error, *results)) < 1e-6


@pytest.mark.parametrize("gpu_lacks_fp8", [False, True])
def test_it_is_emulated_where_there_is_no_fp8_gemm(gpu_lacks_fp8, monkeypatch):
    assert not active_fp8.has_fp8_gemm(torch.device("cpu"))
    monkeypatch.setattr(active_fp8.compat, "HAS_SCALED_MM", True)
    monkeypatch.setattr(
        active_fp8, "gpu_unavailable_reason", lambda *args: "old" if gpu_lacks_fp8 else None
    )
    assert active_fp8.has_fp8_gemm(torch.device("cuda")) != gpu_lacks_fp8


def test_backward_keeps_one_byte_of_each_input_value():
    layer, x = active_layer("emulated"), torch.randn(9, 37, requires_grad=True)
    saved = saved_for_backward(lambda: layer(x))
    kept = [tensor for tensor in saved if tensor.data_ptr() != layer.weight.data_ptr()]
    assert sum(tensor.nbytes for tensor in kept) == x.numel() + 4 * 37


@pytest.mark.parametrize("engine", ["emulated", "triton"])
def test_an_overflow_reaches_the_gradients(engine):
    layer, x = active_layer(engine), torch.randn(9, 37, requires_grad=True)
    layer(x).backward(torch.ones(9, 21).index_fill(0, torch.tensor([4]), torch.inf))
    assert x.grad[4].isnan().all() and x.grad[:4].isfinite().all()
    assert layer.weight.grad.isnan().all()


@needs_new_torch
@pytest.mark.parametrize("engine", ["emulated", "triton"])
def test_a_compiled_block_is_one_graph_for_all_lengths(engine, graphs):
    model = hf_model(num_hidden_layers=2).train()
    rotation = qr.rotate(
        model,
        backend_or_skip("bf16", engine),
        active_precision="fp8",
        active_blocks=2,
        skip="*attn*",
    )
    AdamWFp8(rotation.parameters(), 1e-2)
    qr.compile_blocks(model)
    for length in (5, 7, 16, 8):
        loss = model(ids := tokens(shape=(2, length)), labels=ids).loss
        loss.backward()
    assert graphs.calls == 2 * 4 and graphs.compiled <= 2 * 2
    weight = model.model.layers[0].mlp.up_proj.weight
    assert weight.grad is None and weight.fp8_grad.total.dequantize().any()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_recomputation_does_not_advance_the_windows(kind):
    start, runs = hf_model(kind, use_cache=False).train(), []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        model = copy.deepcopy(start)
        if checkpointing:
            model.gradient_checkpointing_enable()
        options = {"active_precision": "fp8", "interval": 19, "order": "ascending"}
        model, _, optimizer = rotating(model, "msamp-fp8:scaling=delayed", **options)
        runs.append(train(model, optimizer, 20))
    assert runs[0] == runs[1]


def test_adamw_fp8_follows_adamw_in_three_bytes_a_weight():
    start = torch.randn(64, 64)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    optimizers = AdamWFp8([ours], 1e-2, 0.1), torch.optim.AdamW([theirs], 1e-2, weight_decay=0.1)
    for _ in range(20):
        ours.grad = theirs.grad = torch.randn(64, 64) * 1e-5
        for optimizer in optimizers:
            optimizer.step()
    assert error(ours - start, theirs - start) < 0.1
    assert storage_bytes(optimizers[0].state[ours].values(), ours.device) / ours.numel() < 3.01


def test_with_adamw_fp8_gradients_take_one_byte_and_the_loss_falls():
    model = Net()
    rotation = qr.rotate(model, "msamp-fp8", active_precision="fp8", interval=5, order="ascending")
    optimizer = AdamWFp8(rotation.parameters(), 1e-2)
    rotation.attach(optimizer)
    model(torch.tensor([[1, 2]])).sum().backward()
    weight = model.blocks[0].fc.weight
    assert weight.grad is None and weight.fp8_grad.total.codes.nbytes == weight.numel()
    optimizer.zero_grad()
    losses = [train(model, optimizer, 1)[0] for _ in range(20)]
    assert losses[-1] < 0.8 * losses[0]
